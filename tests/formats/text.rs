//! Programs as Paddle prints them.

use std::sync::Arc;

use ringops::{Plan, Program, Result, RuntimeOptions, Verifier};
use toml::Value;

use crate::*;

const DESC: &str = "{ // block 0
    persist var x : LOD_TENSOR.shape(4, 2).dtype(float32).stop_gradient(True)

    {Out=['x']} = c_allreduce_sum(inputs={Cond=[], X=['x']}, op_device = , ring_id = 0, use_calc_stream = True)
}
";

const PROTOBUF: &str = r#"blocks {
  idx: 0
  vars { name: "x" persistable: true type { type: LOD_TENSOR lod_tensor { tensor { data_type: FP32 dims: 4 dims: 2 } } } }
  ops {
    inputs { parameter: "X" arguments: "x" }
    outputs { parameter: "Out" arguments: "x" }
    type: "c_allreduce_sum"
    attrs { name: "ring_id" type: INT i: 0 }
    attrs { name: "use_calc_stream" type: BOOLEAN b: true }
  }
}
"#;

const PIR: &str = r#"{
    (%0) = "pd_op.data" () {dtype:float32,name:"x",persistable:[true],place:Place(undefined:0),shape:[4,2]} : () -> tensor<4x2xf32>
    (%1) = "pd_op.c_allreduce_sum_" (%0) {ring_id:0,use_calc_stream:true} : (tensor<4x2xf32>) -> tensor<4x2xf32>
}
"#;

fn text(contents: impl AsRef<[u8]>) -> Result<Program> {
    load("main_program.txt.0", contents)
}

fn shown(contents: impl AsRef<[u8]>) -> String {
    text(contents).unwrap().to_toml()
}

/// The number of calls that were matched.
fn check(programs: [Program; 2]) -> Result<usize> {
    let mut verifier = Verifier::new(2)?;
    for program in programs {
        verifier.add_rank(&Arc::new(program), None, [])?;
    }
    Ok(verifier.finish()?.calls())
}

/// Paddle prints no attributes that only steer its own executor, and in PIR a whole float like an integer.
fn as_printed(value: Value) -> Value {
    let is_printed = |key: &str| !key.contains("dnn") && key != "skip_eager_deletion_vars";
    match value {
        Value::Integer(value) => Value::Float(value as f64),
        Value::Array(items) => Value::Array(items.into_iter().map(as_printed).collect()),
        Value::Table(table) => {
            let kept = table.into_iter().filter(|(key, _)| is_printed(key));
            Value::Table(kept.map(|(key, value)| (key, as_printed(value))).collect())
        }
        other => other,
    }
}

#[test]
fn the_three_forms_say_the_same() {
    let expected = shown(PROTOBUF);
    assert_mentions(
        &expected,
        &["shape = [4, 2], persistable = true", "ring_id = 0, use_calc_stream = true"],
    );
    assert_eq!([shown(DESC), shown(PIR)], [expected.clone(), expected]);
}

#[test]
fn a_printed_program_is_shown_as_the_saved_one() {
    for (printed, saved) in [
        ("branch.paddle2.txt", "paddle2/branch.pdmodel"),
        ("branch.paddle3.txt", "paddle2/branch.pdmodel"),
        ("branch.paddle2.pbtxt", "paddle2/branch.pdmodel"),
        ("branch.paddle3.pbtxt", "paddle2/branch.pdmodel"),
        ("five_families1.paddle2.txt", "paddle2/five_families1.pdmodel"),
        ("startup1.paddle2.txt", "paddle2/startup1.pdmodel"),
        ("branch.pir.txt", "paddle3/branch.json"),
        ("collectives.pir.txt", "paddle3/collectives.json"),
        ("printed_loop.pir.txt", "paddle3/printed_loop.json"),
        ("training.pir.txt", "paddle3/training.json"),
    ] {
        let [printed, saved] = [&format!("printed/{printed}"), saved].map(program);
        let [shown, expected] =
            [&printed, &saved].map(|each| as_printed(toml::from_str(&each.to_toml()).unwrap()));
        assert_eq!(shown, expected);
        let verdict = |each: Program| check([each.clone(), each]).ok();
        assert_eq!(verdict(printed), verdict(saved), "{shown}");
    }
}

#[test]
fn a_fault_is_found_with_its_line() {
    for (form, from, to, line) in
        [(DESC, "(4, 2)", "(4, 3)", "line 4"), (PROTOBUF, "dims: 2", "dims: 3", "line 4")]
    {
        let ranks = [form.to_owned(), form.replace(from, to)].map(|each| text(each).unwrap());
        assert_refused(check(ranks), &["disagree on the count", line]);
    }
    let ranks = [PIR.to_owned(), PIR.replace("4x2", "4x3")].map(|each| text(each).unwrap());
    assert_refused(check(ranks), &["disagree on the count"]);
}

#[test]
fn only_protobuf_text_runs() {
    let runtime = RuntimeOptions::local_job(1).unwrap().remove(0).start().unwrap();
    let plan = |form| Plan::new(&runtime, &text(form).unwrap(), &["x"]).map(drop);
    plan(PROTOBUF).unwrap();
    assert_refused(plan(DESC), &["types of attributes", "not run"]);
    assert_refused(plan(PIR), &["six digits", "not run"]);
}

#[test]
fn the_name_and_the_surroundings_do_not_matter() {
    for form in [DESC, PROTOBUF, PIR] {
        let expected = shown(form);
        for name in ["p.pbtxt", "p.pdmodel", "p.json", "p.toml", "workerlog"] {
            assert_eq!(load(name, format!("\n{form}")).unwrap().to_toml(), expected, "{name}");
        }
        let on_each_line = |prefix: &dyn Fn(usize) -> String| {
            form.lines().enumerate().map(|(index, line)| format!("{}{line}\n", prefix(index))).collect()
        };
        for variant in [
            format!("\u{feff}{}", form.replace('\n', " \t\r\n")),
            form.trim_end().replace("    ", "\t"),
            format!("version {{ 3 }} {{\nINFO 12:00:01 main program: {form}\nINFO step 1 {{loss: 2}}\n"),
            on_each_line(&|_| "# ".to_owned()),
            on_each_line(&|index| format!("[12:00:{}] worker: ", 8 + index)),
        ] {
            assert_eq!(shown(&variant), expected, "{variant}");
        }
        assert_eq!(shown([b"\xb3\xcc\xd0\xf2\n", form.as_bytes()].concat()), expected);
    }
}

#[test]
fn a_program_file_may_quote_a_printed_program() {
    let quoted: String = DESC.lines().map(|line| format!("# {line}\n")).collect();
    assert_eq!(load("p.toml", format!("{quoted}version = 1\n")).unwrap(), Program::new());
}

#[test]
fn older_versions_print_the_same_program() {
    let python2 = DESC
        .replace(
            "LOD_TENSOR.shape(4, 2).dtype(float32)",
            "fluid.VarType.LOD_TENSOR.shape(4L, 2L).astype(VarType.FP32)",
        )
        .replace("['x']", "[u'x']");
    let annotated = DESC
        .replace("(True)", "(True), dist_attr = {tensor name: x, dims_mapping (annotated): [0, -1] }")
        .replace("= True)", "= True, dist_attr = {op id: 28, x's dims_mapping (input): [-1], ring_id = 1 })");
    let typed = PIR
        .replace("tensor<", "builtin.tensor<")
        .replace("ring_id:", "ring_id:(Int32)")
        .replace("place:", "place:(pd_op.Place)")
        .replace("shape:", "shape:(pd_op.IntArray)")
        .replace("_\" (", "_\" [id:7] (");
    let by_hand = PROTOBUF.replace("dims: 4 dims: 2", "dims: [4, 2]").replace("ops {", "ops: { # a comment");
    for variant in [python2, annotated, typed, by_hand.replace("\"x\"", "'\\170' ''")] {
        assert_eq!(shown(&variant), shown(DESC), "{variant}");
    }
}

#[test]
fn attributes_keep_their_values() {
    let attrs = "a = [1, -2], b = [0.5, 1e-07], c = ['p, q', \"it's\"], d = -inf, e = 127.0.0.1:1,127.0.0.1:2, \
                 f = Scalar(float64(1.5)), message = two\nlines, str_value = 1.0";
    let program = shown(format!("{{ // block 0\n    unheard_of(inputs={{}}, {attrs})\n}}"));
    let table: toml::Table = program.parse().unwrap();
    let expected = r#"a = [1, -2]
        b = [0.5, 1e-7]
        c = ["p, q", "it's"]
        d = -inf
        e = "127.0.0.1:1,127.0.0.1:2"
        f = 1.5
        message = "two\nlines"
        str_value = "1.0""#;
    assert_eq!(table["op"][0]["attrs"], Value::Table(expected.parse().unwrap()));
}

#[test]
fn a_rounded_integer_is_no_constant() {
    let full = |value| {
        let op = format!(r#"(%0) = "pd_op.full" () {{shape:[1],value:{value}}} : () -> tensor<1xi64>"#);
        shown(format!(
            "{{\n{op}\n() = \"builtin.shadow_output\" (%0) {{output_name:\"n\"}} : (tensor<1xi64>) ->\n}}"
        ))
    };
    assert_mentions(&full("999999"), &["fill_constant", "999999"]);
    assert!(!full("1.23457e+06").contains("fill_constant"));
}

#[test]
fn nothing_is_passed_over_that_could_hide_a_call() {
    for form in [DESC, PROTOBUF, PIR] {
        let lines = form.lines().count();
        let next_line = format!("line {}:", lines + 1);
        assert_refused(text(form.repeat(2)), &["a second program"]);
        assert_refused(text(format!("{form}and {form}")), &[&next_line, "a second program"]);
        let operator = form
            .lines()
            .find(|line| line.contains("c_allreduce_sum(") || line.contains("%1") || line.contains("ops {"));
        assert_refused(text(format!("{form}{}", operator.unwrap())), &[&next_line, "outside"]);
        assert_refused(text(format!("{}\n\n{form}", operator.unwrap())), &["line 1:", "outside"]);
        let unclosed = form.strip_suffix("}\n").unwrap();
        assert_refused(text(unclosed), &["cut short"]);
        for stray in ["...", "I1229 step 7"] {
            assert_refused(text(format!("{unclosed}{stray}\n}}")), &[&format!("line {lines}:")]);
        }
        (0..form.len() - 1).for_each(|length| assert!(text(&form[..length]).is_err(), "{}", &form[..length]));
    }
}

#[test]
fn errors_name_the_line_and_the_cause() {
    for (form, from, to, parts) in [
        (DESC, "float32", "float23", ["line 2:", "float23"]),
        (DESC, "ring_id = 0", "shape = [1, ..., 9]", ["line 4:", "attribute `shape`"]),
        (DESC, "ring_id = 0", "shape = [1, 'a']", ["line 4:", "one kind"]),
        (DESC, "ring_id = 0", "ring_id = 0, ring_id = 1", ["line 4:", "twice"]),
        (DESC, "= True)", "= Tr", ["line 4:", "cut short"]),
        (DESC, "block 0", "block 1", ["line 1:", "expected block 0"]),
        (DESC, "ring_id = 0", "sub_block = block[1]", ["block 1", "missing"]),
        (PROTOBUF, "ops {", "opps {", ["line 4:", "did you mean `ops`?"]),
        (PROTOBUF, "i: 0", "i: 4294967296", ["line 8:", "32 bits"]),
        (PROTOBUF, "FP32", "FP31", ["line 3:", "FP31"]),
        (PROTOBUF, "\"Out\"", "\"\\q\"", ["line 6:", "escape"]),
        (PIR, "_\" (%0)", "_\" (%7)", ["line 3:", "value %7"]),
        (PIR, "(%1)", "(%0)", ["line 3:", "twice"]),
        (PIR, "shape:[4,2]", "shape:[4,...]", ["line 2:", "..."]),
        (PIR, "pd_op.c_allreduce_sum_", "c_allreduce_sum(phi_kernel)", ["line 3:", "lowered"]),
    ] {
        assert_refused(text(form.replace(from, to)), &parts);
    }
    assert_refused(
        text(
            DESC.replace("'x'", "'\0'")
                .bytes()
                .map(|byte| if byte == 0 { 0xff } else { byte })
                .collect::<Vec<_>>(),
        ),
        &["line 4:", "UTF-8"],
    );
    assert_refused(text(b"\xff\xfe{\0"), &["UTF-16"]);
}

#[test]
fn deep_nesting_is_refused_or_passed_over() {
    let branch = "() = \"pd_op.if\" (%0) {} -> {\n".repeat(100_000);
    assert_refused(text(PIR.replace("\n}", &format!("\n{branch}"))), &["nested past the limit"]);
    assert_refused(text(PIR.replace("[4,2]", &"[".repeat(100_000))), &["line 2:"]);
    assert_refused(text(PIR.replace("-> tensor", &format!("-> {}", "vec[".repeat(100_000)))), &["line 2:"]);
    let unread = format!("{PROTOBUF}version {}{}", "{".repeat(100_000), "}".repeat(100_000));
    assert_eq!(shown(unread), shown(PROTOBUF));
}
