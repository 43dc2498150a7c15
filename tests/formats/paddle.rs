//! Programs and parameters that Paddle saved.

use ringops::Program;

use crate::*;

#[test]
fn every_program_is_shown_as_a_file_that_loads_unchanged() {
    let without_comments =
        |text: &str| Vec::from_iter(text.lines().filter(|line| !line.starts_with('#'))).join("\n");
    for name in PROGRAMS {
        let shown = program(name).to_toml();
        let again = load("shown.toml", &shown).unwrap().to_toml();
        assert_eq!(without_comments(&again), without_comments(&shown), "{name}");
    }
}

#[test]
fn a_program_desc_keeps_operators_slots_and_attributes() {
    let shown = program("paddle2/five_families1.pdmodel").to_toml();
    let types: Vec<_> = shown.lines().filter_map(|line| line.strip_prefix("type = ")).collect();
    assert_eq!(
        types.join(" ").replace('"', ""),
        "c_allreduce_sum c_allgather alltoall fill_constant barrier class_center_sample"
    );
    assert_mentions(
        &shown,
        &[
            "[inputs]\nlabel = { dtype = \"int64\", shape = [4] }\nx = { dtype = \"float32\", shape = [-1, 3] }\n\n",
            r#"outputs = { RemappedLabel = "remapped", SampledLocalClassCenter = "sampled" }"#,
            "{ fix_seed = true, nranks = 2, num_classes = 10, num_samples = 3, rank = 1, ring_id = 0, seed = 7 }",
        ],
    );
    assert!(!shown.contains("op_role") && !shown.contains("use_model_parallel"), "{shown}");
    assert_mentions(
        &program("paddle2/startup1.pdmodel").to_toml(),
        &[r#"other_endpoints = ["127.0.0.1:6170"]"#],
    );
}

#[test]
fn feed_and_fetch_lose_their_holders() {
    assert_mentions(
        &program("paddle2/inference.pdmodel").to_toml(),
        &[
            "fetch = [\"save_infer_model/scale_0.tmp_0\"]",
            "type = \"feed\"\noutputs = { Out = \"x\" }\n",
            "type = \"fetch\"\ninputs = { X = \"save_infer_model/scale_0.tmp_0\" }\nattrs",
        ],
    );
}

#[test]
fn a_file_without_an_extension_is_a_program_desc() {
    let name = "paddle2/inference.pdmodel";
    assert_eq!(load("__model__", fixture_bytes(name)).unwrap(), program(name));
    assert_refused(load("model.onnx", fixture_bytes(name)), &["model.onnx", ".pdmodel"]);
}

#[test]
fn operators_that_cannot_run_still_load() {
    let training = program("paddle2/training0.pdmodel").to_toml();
    assert_mentions(&training, &["type = \"adam\"", "type = \"cast\"", "type = \"reshape2\""]);
    assert_mentions(
        &program("paddle2/branch.pdmodel").to_toml(),
        &["[[op.block.op]]\ntype = \"c_allreduce_sum\""],
    );
    assert_mentions(
        &program("paddle3/branch.json").to_toml(),
        &[r#"X = ["x", "x"]"#, r#"Out = ["%7.0", "%7.1"]"#, "[[op.block.op]]\ntype = \"all_reduce\""],
    );
}

#[test]
fn blocks_that_control_each_other_do_not_loop() {
    let block = |name: &str, child: u8| {
        let sub_block = [field(1, "sub_block"), vec![2 << 3, 8, 12 << 3, child]].concat();
        field(1, field(4, [field(3, name), field(4, sub_block)].concat()))
    };
    let cycle = load("cycle.pdmodel", [block("while", 1), block("a", 2), block("b", 1)].concat());
    assert_refused(cycle, &["block 1 is inside itself"]);
    assert_refused(load("short.pdmodel", block("while", 1)), &["operator 0", "block 1 is missing"]);
}

#[test]
fn a_cut_file_is_refused_unless_it_lost_only_its_version() {
    for name in ["paddle2/startup0.pdmodel", "paddle3/inference.json"] {
        let (bytes, whole) = (fixture_bytes(name), program(name));
        let extension = name.rsplit('.').next().unwrap();
        let loaded = (0..bytes.len()).filter_map(|len| parse_program(extension, &bytes[..len]).ok());
        let loaded: Vec<_> = loaded.collect();
        assert!(loaded.len() <= 2 && loaded.iter().all(|program| *program == whole), "{name}");
        let file = format!("cut.{extension}");
        assert_refused(load(&file, &bytes[..100]), &[&file, "truncated"]);
        assert_refused(load(&file, ""), &[&file, "empty"]);
    }
}

#[test]
fn a_pir_value_is_copied_if_it_is_overwritten_after_its_fetch() {
    assert_mentions(
        &program("paddle3/collectives.json").to_toml(),
        &[
            r#"fetch = ["total", "local", "gathered", "x", "swapped", "floor"]"#,
            "bias = 1.0, bias_after_scale = true, scale = 0.5 }\n\n[[op]]\ntype = \"assign\"\n\
             inputs = { X = \"total\" }\noutputs = { Out = \"local\" }\n\n[[op]]\ntype = \"all_reduce\"\n\
             inputs = { x = \"total\" }\noutputs = { out = \"total\" }",
            "value = -inf",
        ],
    );
}

#[test]
fn pir_operators_take_the_names_of_paddle_2() {
    assert_mentions(
        &program("paddle3/training.json").to_toml(),
        &[
            "learning_rate_0 = { dtype = \"float32\", shape = [], persistable = true }",
            "type = \"matmul_v2_grad\"",
            "outputs = { \"Y@GRAD\" = \"%16\" }\nattrs = { trans_x = false, trans_y = true }",
            "reduce_all = true",
            "LearningRate = \"learning_rate_0\", Param = \"weight\" }\noutputs = { ParamOut = \"weight\" }",
        ],
    );
    let startup = program("paddle3/training_startup.json").to_toml();
    assert_mentions(&startup, &["\"uniform_random\"\noutputs = { Out = \"weight\" }", "shape = [4, 3]"]);
}

#[test]
fn a_pir_operand_is_folded_only_while_it_is_constant() {
    let result = |id| format!(r##"[{{"%":{id},"TT":{{"#":"0.t_dtensor","D":[{{"#":"0.t_f32"}},[1]]}}}}]"##);
    let op = |name: &str, operands: &[u8], id: u8| {
        let operands: Vec<_> = operands.iter().map(|id| format!(r#"{{"%":{id}}}"#)).collect();
        format!(r##"{{"#":"1.{name}","I":[{}],"O":{}}}"##, operands.join(","), result(id))
    };
    let full =
        op("full", &[], 1).replace(r#""I""#, r##""A":[{"N":"value","AT":{"#":"0.a_f64","D":0.1}}],"I""##);
    let ops = [
        full,
        op("scale", &[1, 1], 2),
        op("relu_", &[1], 3),
        op("scale", &[2, 1], 4),
        op("gather", &[2, 2, 3], 5),
    ];
    assert_mentions(
        &load("p.json", pir(&ops.join(","))).unwrap().to_toml(),
        &["attrs = { scale = 0.10000000149011612 }", r#"{ ScaleTensor = "%1", X = "%2" }"#, "pd_op.gather"],
    );
    assert_refused(load("p.json", pir(&op("relu", &[9], 1))), &["p.json", "operator 0 (relu)", "%9"]);
    assert_refused(load("p.json", "{\"name\": 1}"), &["not a program saved by Paddle 3"]);
}

#[test]
fn a_newer_pir_version_is_refused() {
    let name = "paddle3/collectives.json";
    let text = String::from_utf8(fixture_bytes(name)).unwrap();
    let with_version =
        |version| load("p.json", text.replace(r#""version":4"#, &format!(r#""version":{version}"#)));
    assert_eq!(with_version(1).unwrap(), program(name));
    assert_refused(with_version(5), &["p.json", "PIR version 5 is newer", "up to version 4"]);
}

#[test]
fn parameters_take_the_names_of_the_persistable_variables() {
    for name in ["paddle2/inference.pdmodel", "paddle3/inference.json"] {
        let tensors = program(name).load_inputs(fixture(name).with_extension("pdiparams")).unwrap();
        assert_eq!(Vec::from_iter(tensors.keys()), ["bias", "weight"]);
        assert_eq!(tensors["bias"].as_slice::<f32>().unwrap(), [0.5, -100.0]);
        assert_eq!(tensors["weight"].dims(), [3, 2]);
        assert_eq!(tensors["weight"].as_slice::<f32>().unwrap(), [-2.0, -1.0, 0.0, 1.0, 2.0, 3.0]);
    }
}

#[test]
fn parameters_of_another_program_are_refused() {
    let parameters = fixture("paddle2/inference.pdiparams");
    let model = program("paddle2/inference.pdmodel").to_toml();
    let edited = |from, to| load("p.toml", model.replacen(from, to, 1)).unwrap().load_inputs(&parameters);
    assert_refused(edited("[3, 2]", "[2, 3]"), &["inference.pdiparams", "`weight`", "[3, 2]", "[2, 3]"]);
    assert_refused(edited("\"float32\"", "\"int32\""), &["`bias`", "float32[2]", "int32[2]"]);
    let extra = "[inputs]\nz = { dtype = \"int8\", shape = [], persistable = true }";
    assert_refused(edited("[inputs]", extra), &["before `z`", "2 of the program's 3"]);
    assert_refused(Program::new().load_inputs(&parameters), &["more than the program's 0"]);
}
