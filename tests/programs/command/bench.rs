//! What `bench` prints. Its times are not judged.

use serde_json::{Value, json};

use super::Folder;

#[test]
fn a_line_of_json_describes_what_was_timed() {
    for folder in Folder::both() {
        let printed = folder.succeed("bench all_to_all --nproc 2 --dtype float64 --sizes 8,40 --json");
        assert_eq!(printed.lines().count(), 2);
        for (line, (bytes, timed_bytes)) in printed.lines().zip([(8, 16), (40, 32)]) {
            let mut row: Value = serde_json::from_str(line).unwrap();
            assert!(row["time_us"].take().is_f64());
            let expected = json!({
                "op": "all_to_all", "ranks": 2, "device": "cpu", "time_us": null,
                "dtype": "float64", "bytes": bytes, "timed_bytes": timed_bytes,
            });
            assert_eq!(row, expected);
        }
    }
}

#[test]
fn an_option_of_another_subject_gets_one_warning() {
    let line = "bench barrier --nproc 2 --num-classes 3 --mode step --sizes 8 --dtype bool --buffers planned";
    let [_, warnings] = Folder::new().expect(0, line);
    let warning = |option| format!("warning: --{option} has no effect on \"barrier\"\n");
    assert_eq!(warnings, ["buffers", "dtype", "num-classes", "sizes"].map(warning).concat());
}
