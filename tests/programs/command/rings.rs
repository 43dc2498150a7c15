//! `--rings`: rings that no program makes.

use ringops::Tensor;

use super::Folder;
use crate::support::values;

const JOB: &str = "p.toml --nproc 4 --rings rings{rank}.toml --input in{rank}.safetensors";

fn write_rings(folder: &Folder, tables: [&str; 4]) {
    for (rank, table) in tables.into_iter().enumerate() {
        folder.write(&format!("rings{rank}.toml"), format!("version = 1\n[rings]\n{table}\n"));
        let x = Tensor::from_slice(&[10.0 + rank as f32], &[1]).unwrap();
        folder.write_tensors(&format!("in{rank}.safetensors"), &[("x", x)]);
    }
}

#[test]
fn an_id_names_each_ranks_own_group_in_the_order_listed() {
    for folder in Folder::both() {
        write_rings(
            &folder,
            [
                "12 = [[0, 1]]\n13 = [[2, 0]]\n14 = [[0]]",
                "12 = [[0, 1]]\n13 = [[1, 3]]\n14 = [[0]]",
                "12 = [[3, 2]]\n13 = [[2, 0]]",
                "12 = [[0, 1], [3, 2]]\n13 = [[1, 3]]",
            ],
        );
        folder.write_program("start.toml", "s = c_allgather x ring_id=13");
        folder.write_program("p.toml", "y = c_allgather x ring_id=12; z = c_allgather x ring_id=13");
        let rows = [[10.0, 11.0], [10.0, 11.0], [13.0, 12.0], [13.0, 12.0]];
        let columns = [[12.0, 10.0], [11.0, 13.0], [12.0, 10.0], [11.0, 13.0]];
        for (startup, calls) in [("", 4), ("--startup start.toml", 6)] {
            let checked = folder.succeed(&format!("check {JOB} {startup}"));
            assert_eq!(checked, format!("ok: no fault found (ranks: 4, calls matched: {calls})\n"));
            folder.succeed(&format!("run {JOB} {startup} --fetch y,z --output out{{rank}}.safetensors"));
            for rank in 0..4 {
                let results = folder.tensors(&format!("out{rank}.safetensors"));
                assert_eq!([values(&results["y"]), values(&results["z"])], [rows[rank], columns[rank]]);
            }
        }
    }
}

#[test]
fn members_that_differ_on_a_rings_id_or_order_are_refused() {
    for folder in Folder::both() {
        folder.write_program("p.toml", "y = relu x");
        for second in ["13 = [[0, 1]]", "12 = [[1, 0]]"] {
            write_rings(&folder, ["12 = [[0, 1]]", second, "", ""]);
            folder.fail(1, &format!("check {JOB}"), &["ring 12", "rank 1"]);
            folder.fail(1, &format!("run {JOB} --no-verify"), &["deadlock", "ring 12"]);
        }
    }
}

#[test]
fn a_rings_file_holds_only_rings_that_fit_the_job_and_the_programs() {
    let folder = Folder::new();
    let rings = |table: &str| format!("version = 1\n[rings]\n{table}\n");
    folder.write_program("p.toml", "y = fill_constant");
    folder.write("own.toml", rings("1 = [[0, 1]]"));
    folder.write("reversed.toml", rings("1 = [[1, 0]]"));
    folder.write("large.toml", rings("1 = [[0, 2]]"));
    folder.write("fetching.toml", "version = 1\nfetch = ['y']");
    let conflict = "ring 1 is [1, 0] in reversed.toml, but [0, 1] in own.toml";
    let cases = [
        ("own.toml --rings reversed.toml", conflict),
        ("p.toml --startup own.toml --rings reversed.toml", conflict),
        ("own.toml --startup p.toml --rings reversed.toml", conflict),
        ("p.toml --rings large.toml", "large.toml: ring 1 lists rank 2, but the job has 2 ranks"),
        (
            "own.toml --rings p.toml",
            "p.toml: a rings file holds only `version` and [rings], but this one has op",
        ),
        ("p.toml --rings fetching.toml", "this one has results to fetch"),
        ("p.toml --rings absent{rank}.toml", "No such file"),
    ];
    for command in ["check", "run", "run --no-verify"] {
        folder.succeed(&format!("{command} own.toml --nproc 2 --rings own.toml"));
        for (arguments, part) in cases {
            folder.fail(1, &format!("{command} {arguments} --nproc 2"), &[part]);
        }
    }
}
