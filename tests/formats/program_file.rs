//! The TOML program file.

use ringops::{Attr, OpDesc, Program};

use crate::*;

fn sample() -> String {
    String::from_utf8(fixture_bytes("toml/rings.toml")).unwrap()
}

#[test]
fn every_part_of_the_file_is_read() {
    assert_mentions(
        &program("toml/rings.toml").to_toml(),
        &[
            r#"fetch = ["total", "größe"]"#,
            r#""layer.weight" = { dtype = "bfloat16", shape = [], persistable = true }"#,
            "[rings]\n1 = [[0, 1], [3, 2]]\n",
            r#"inputs = { X = ["total", "layer.weight"] }"#,
            "inputs = { X = \"total\" }\noutputs = { Out = \"scaled\" }\nattrs = { bias = 16, scale = 0.25 }",
        ],
    );
}

#[test]
fn editors_and_letter_case_make_no_difference() {
    let text = format!("\u{feff}{}", sample().replace('\n', "\r\n").replace("float32", "Float32"));
    assert_eq!(load("RINGS.TOML", text).unwrap(), program("toml/rings.toml"));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let mistakes: &[(&str, &str, &[&str])] = &[
        ("version = 1", "", &["line 1:", "version = 1"]),
        ("version = 1", "version = 2\nnovelty = 1", &["line 2:", "version 2 is newer"]),
        ("version = 1", "version = \"1\"", &["line 2:", "`version` must be an integer"]),
        ("fetch =", "fetches =", &["line 3:", "`fetches`", "did you mean `fetch`?"]),
        ("dtype = \"float32\"", "dtyp = \"float32\"", &["line 6:", "did you mean `dtype`?"]),
        ("dtype = \"float32\", ", "", &["line 6:", "`x` has no `dtype`"]),
        ("\"float32\"", "\"uint128\"", &["line 6:", "uint128", "bfloat16"]),
        ("[-1, 4]", "[-2, 4]", &["line 6:", "negative"]),
        ("[-1, 4]", "[1, 1, 1, 1, 1, 1, 1, 1, 1, 1]", &["line 6:", "limit of 9"]),
        ("[-1, 4]", "[99999999999999999999]", &["line 6:", "does not fit"]),
        ("persistable = true", "persistable = 1", &["line 7:", "true or false"]),
        ("1 = [[", "one = [[", &["line 10:", "`one`"]),
        ("[3, 2]", "[3, 1]", &["line 10:", "rank 1 of ring 1 is listed twice"]),
        ("[3, 2]", "[]", &["line 10:", "empty group"]),
        ("[[0, 1], [3, 2]]", "[0, 1]", &["line 10:", "a list of groups"]),
        ("type = \"c_allreduce_sum\"", "", &["line 12:", "no `type`"]),
        ("\"c_allreduce_sum\"", "c_allreduce_sum", &["line 13:", "at `c_allreduce_sum`"]),
        ("X = \"x\"", "X = 1", &["line 14:", "`X` must be a name"]),
        ("attrs = {", "atrs = {", &["line 16:", "did you mean `attrs`?"]),
        ("ring_id = 1", "ring_id = 1, ring_id = 2", &["line 16:", "duplicate", "ring_id"]),
        ("2.5e-1", "2026-01-02", &["line 29:", "`scale`", "datetime"]),
        ("2.5e-1", "1e999", &["line 29:", "does not fit"]),
    ];
    for (from, to, parts) in mistakes {
        let result = load("p.toml", sample().replacen(from, to, 1));
        assert_refused(result, &[&["p.toml: "], *parts].concat());
    }
    assert_refused(load("p.toml", b"version = 1\nfetch = \"gr\xf6\xdfe\""), &["line 2:", "UTF-8"]);
}

#[test]
fn any_name_and_number_survives_being_shown() {
    let names = ["", "a.b", "a\"b'c", "'''\"\"\"", "two\nlines\r", "\\", "\0\u{7f}", "# 名前 ="];
    let floats = [1e-300, -1e300, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -0.0, 0.1];
    for name in names {
        let op = OpDesc::new(name).input(name, name).attr(name, vec![name]).attr("low", i64::MIN);
        let op = op.attr("floats", floats.to_vec()).attr("none", Vec::<Attr>::new());
        let shown = Program::new().push(op.clone()).to_toml();
        let loaded = format!("{:?}", load("p.toml", shown).unwrap());
        assert_eq!(loaded, format!("{:?}", Program::new().push(op)).replace("line: None", "line: Some(3)"));
    }
}
