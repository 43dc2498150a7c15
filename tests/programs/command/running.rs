//! What `ringops run` prints, repeats and traces.

use ringops::Tensor;
use serde_json::Value;

use super::Folder;
use crate::support::{assert_mentions, values};

fn vector(values: &[f32]) -> Tensor {
    Tensor::from_slice(values, &[values.len()]).unwrap()
}

#[test]
fn results_are_printed_in_rank_order() {
    for folder in Folder::both() {
        folder.write_program(
            "p.toml",
            "sum = c_allreduce_sum x; flags = fill_constant shape=[2,1] dtype=bool value=1",
        );
        folder.write_tensors("0.safetensors", &[("x", vector(&[1.0, 2.5]))]);
        folder.write_tensors("1.safetensors", &[("x", vector(&[10.0, 20.0]))]);
        assert_eq!(
            folder.succeed("run p.toml --nproc 2 --input {rank}.safetensors --fetch x,sum,x"),
            "rank 0\n  x: float32[2] = [1.0, 2.5]\n  sum: float32[2] = [11.0, 22.5]\n\
             rank 1\n  x: float32[2] = [10.0, 20.0]\n  sum: float32[2] = [11.0, 22.5]\n"
        );
        assert_eq!(
            folder.succeed("run p.toml --input 0.safetensors --fetch flags"),
            "flags: bool[2, 1] =\n  [[true],\n   [true]]\n"
        );
    }
}

#[test]
fn each_repeat_has_fresh_inputs_and_the_last_parameters() {
    for folder in Folder::both() {
        folder.write_program(
            "start.toml",
            "w = fill_constant shape=[2] value=100; seed = fill_constant shape=[1] value=1",
        );
        folder.write_program(
            "p.toml",
            "parameter w float32 [2]
             x = c_allreduce_sum x; w = elementwise_add w Y:x; w = elementwise_add x Y:w; seed = c_allgather seed",
        );
        folder.write_tensors("x.safetensors", &[("x", vector(&[1.0, 2.0]))]);
        folder.write_tensors("w.safetensors", &[("w", vector(&[0.0, 0.5]))]);
        // A tensor that is given wins over the startup program's.
        for (extra, w) in [("", [124.0, 148.0]), ("--input w.safetensors", [24.0, 48.5])] {
            folder.succeed(&format!(
                "run p.toml --startup start.toml --nproc 3 --repeat 4 --input x.safetensors {extra} \
                 --fetch w,x,seed --output out{{rank}}.safetensors"
            ));
            let results = folder.tensors("out2.safetensors");
            assert_eq!(
                ["w", "x", "seed"].map(|name| values(&results[name])),
                [&w[..], &[3.0, 6.0], &[1.0; 3]]
            );
        }
    }
}

fn events(folder: &Folder, name: &str, phase: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_slice(&std::fs::read(folder.path(name)).unwrap()).unwrap();
    trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == phase).cloned().collect()
}

#[test]
fn a_trace_has_every_rank_and_stream_and_keeps_odd_names_as_text() {
    const ODD: &str = "größe\"}]},\\\u{1b}</script>";
    let folder = Folder::new();
    folder.write_program("0.toml", &format!("{ODD} = fill_constant shape=[2]; send_v2 {ODD} peer=1"));
    folder.write_program("1.toml", "y = recv_v2 out_shape=[2] use_calc_stream=true");
    folder.succeed("run {rank}.toml --nproc 2 --repeat 2 --trace all.json");
    let mut spans = events(&folder, "all.json", "X");
    assert!(spans.iter().all(|span| span["dur"].as_f64().unwrap() >= 0.0));
    spans.sort_by_key(|span| (span["pid"].as_u64(), span["tid"].as_u64()));
    let brief =
        |span: &Value| serde_json::json!([span["pid"], span["tid"], span["name"], span["args"]["variable"]]);
    let expected = [(0, 0, "fill_constant", ODD), (0, 1, "send_v2", ODD), (1, 0, "recv_v2", "y")];
    let twice = expected.iter().flat_map(|span| [span; 2]).map(|span| serde_json::json!(span));
    assert_eq!(spans.iter().map(brief).collect::<Vec<_>>(), twice.collect::<Vec<_>>());
    assert_mentions(
        Value::from(events(&folder, "all.json", "M")),
        &["rank 1", "calc stream", "comm stream of ring 0"],
    );

    folder.succeed("run {rank}.toml --nproc 2 --trace own{rank}.json");
    assert_eq!(["own0.json", "own1.json"].map(|name| events(&folder, name, "X").len()), [2, 1]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_repeats_add_up_whether_replayed_traced_or_not_optimised() {
    for folder in Folder::both() {
        folder.write_program("p.toml", "parameter n float32 [1]; m = c_allreduce_sum n; n = scale m bias=1");
        folder.write_tensors("n.safetensors", &[("n", vector(&[0.5]))]);
        for option in ["", "--no-optimize", "--trace t.json"] {
            let line =
                format!("run p.toml --device cuda --input n.safetensors --fetch n --repeat 9 {option}");
            assert_mentions(folder.succeed(&line), &["[9.5]"]);
        }
        assert_eq!(events(&folder, "t.json", "X").len(), 2 * 9);
    }
}

#[test]
fn a_trace_is_written_on_failure_too() {
    let folder = Folder::new();
    for rank in 0..2 {
        let program = format!("a\"b = fill_constant shape=[{}]; y = c_allreduce_sum a\"b", rank + 2);
        folder.write_program(&format!("{rank}.toml"), &program);
    }
    folder.fail(1, "run {rank}.toml --nproc 2 --no-verify --trace t.json", &["count"]);
    let failed: Vec<_> =
        events(&folder, "t.json", "X").into_iter().filter(|span| span["args"]["error"].is_string()).collect();
    assert_eq!((failed.len(), events(&folder, "t.json", "i").len()), (2, 2));
    assert_mentions(&failed[0], &["c_allreduce_sum", "2 float32", "3 float32"]);
}

#[test]
fn no_optimize_runs_every_operator_as_written() {
    let folder = Folder::new();
    folder.write_program(
        "p.toml",
        "x = fill_constant shape=[2] value=3; y = c_allreduce_sum x; z = c_allreduce_sum x",
    );
    for (option, spans) in [("", 4), ("--no-optimize", 6)] {
        let printed = folder.succeed(&format!("run p.toml --nproc 2 --fetch z --trace t.json {option}"));
        assert_eq!((printed.matches("[6.0, 6.0]").count(), events(&folder, "t.json", "X").len()), (2, spans));
    }
}
