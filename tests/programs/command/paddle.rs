//! Programs that Paddle saved, run and checked by the command.

use ringops::{DType, Place};

use super::Folder;
use crate::on_each_device;
use crate::support::{assert_mentions, assert_same, tensor, values};

const FIVE_FAMILIES: &str =
    "--nproc 2 --input in{rank}.safetensors --fetch total,gathered,swapped,remapped,sampled";

/// Rank 0's `x` counts from 0 and rank 1's from 10.
fn with_inputs(folder: Folder) -> Folder {
    for rank in 0..2 {
        let x = tensor(DType::F32, &[2, 3], |index| (10 * rank + index) as f64);
        let label = tensor(DType::I64, &[4], |index| [12.0, 7.0, 19.0, 7.0][index]);
        folder.write_tensors(&format!("in{rank}.safetensors"), &[("x", x), ("label", label)]);
    }
    folder
}

fn run(folder: &Folder, place: Place, arguments: &str) -> [crate::job::Tensors; 2] {
    let place = crate::support::place_arguments(place);
    folder.expect(0, &format!("run {arguments} {place} --output out{{rank}}.safetensors"));
    ["out0.safetensors", "out1.safetensors"].map(|name| folder.tensors(name))
}

fn numbers<const N: usize>(numbers: [u8; N]) -> Vec<f64> {
    numbers.map(f64::from).to_vec()
}

#[track_caller]
fn assert_moved([first, second]: &[crate::job::Tensors; 2]) {
    assert_eq!(values(&second["gathered"]), numbers([0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14, 15]));
    assert_eq!(values(&first["swapped"]), numbers([0, 1, 2, 10, 11, 12]));
    assert_eq!(values(&second["swapped"]), numbers([3, 4, 5, 13, 14, 15]));
}

on_each_device! {
    fn the_five_families_run_as_paddle_2_saved_them(place) {
        let samples = Folder::both().map(with_inputs).map(|folder| {
            let files = "fixtures/paddle2/five_families{rank}.pdmodel --startup fixtures/paddle2/startup{rank}.pdmodel";
            let ranks = run(&folder, place, &format!("{files} {FIVE_FAMILIES}"));
            assert_moved(&ranks);
            for results in &ranks {
                assert_eq!(values(&results["total"]), numbers([10, 12, 14, 16, 18, 20]));
                assert_eq!(values(&results["remapped"]), numbers([3, 0, 4, 0]));
            }
            ranks.map(|results| values(&results["sampled"]))
        });
        assert_eq!(samples[0], samples[1]);
        assert!(matches!((&samples[0][0][..], &samples[0][1][..]), ([7.0, _, _], [2.0, 9.0, _])), "{samples:?}");
    }

    fn collectives_run_as_paddle_3_saved_them(place) {
        for folder in Folder::both().map(with_inputs) {
            let ranks = run(&folder, place, "fixtures/paddle3/collectives.json --nproc 2 --input in{rank}.safetensors");
            assert_moved(&ranks);
            assert_eq!(values(&ranks[0]["local"]), [1.0, 1.5, 2.0, 2.5, 3.0, 3.5]);
            assert_eq!(values(&ranks[0]["total"]), numbers([7, 8, 9, 10, 11, 12]));
            assert_eq!(values(&ranks[0]["x"]), numbers([10, 11, 12, 13, 14, 15]));
            assert_eq!(values(&ranks[1]["floor"]), [f64::NEG_INFINITY; 2]);
        }
    }
}

#[test]
fn inference_models_run_with_their_parameters() {
    for folder in Folder::both().map(with_inputs) {
        for (version, extension) in [(2, "pdmodel"), (3, "json")] {
            let model = format!("fixtures/paddle{version}/inference");
            let printed = folder.succeed(&format!(
                "run {model}.{extension} --input {model}.pdiparams --input in0.safetensors"
            ));
            assert!(printed.ends_with("float32[2, 2] =\n  [[4.5, 0.0],\n   [4.5, 0.0]]\n"), "{printed}");
        }
    }
}

#[test]
fn check_holds_each_ranks_program_against_shared_parameters() {
    let folder = Folder::new();
    let program = folder.succeed("show fixtures/paddle2/inference.pdmodel");
    let line = "check {rank}.toml --nproc 2 --input fixtures/paddle2/inference.pdiparams";
    folder.write("0.toml", &program);
    folder.write("1.toml", &program);
    assert_eq!(folder.succeed(line), "ok: no fault found (ranks: 2, calls matched: 0)\n");
    folder.write("1.toml", program.replace("[3, 2]", "[2, 3]"));
    folder.fail(1, line, &["`weight`", "holds float32[3, 2]", "declares float32[2, 3]"]);
}

#[test]
fn a_paddle_3_program_trains() {
    for folder in Folder::both() {
        let ones = |dims: &[usize]| tensor(DType::F32, dims, |_| 1.0);
        let rows = tensor(DType::I64, &[2], |index| 2.0 * index as f64);
        folder.write_tensors(
            "in.safetensors",
            &[("x", ones(&[2, 3])), ("rows", rows), ("weight", ones(&[4, 3]))],
        );
        let files = "fixtures/paddle3/training.json --startup fixtures/paddle3/training_startup.json";
        // A step takes 0.5 * 2/4 from each of a row's three weights.
        assert_eq!(
            folder.succeed(&format!("run {files} --input in.safetensors --repeat 3")),
            "loss: float32[] = 1.5\n"
        );
    }
}

#[test]
fn programs_that_cannot_run_can_be_checked() {
    let folder = Folder::new();
    folder.write_program("p.toml", "input x float32 [4]; h = log_loss x; x = c_allreduce_sum x; y = lamb x");
    assert_mentions(
        folder.succeed("check p.toml --nproc 2"),
        &["note: ", "lamb, log_loss\n", "ok: no fault found (ranks: 2, calls matched: 1)\n"],
    );
    folder.fail(1, "run p.toml --nproc 2", &["unknown operators", "`lamb`", "`log_loss`"]);
    for branch in ["paddle2/branch.pdmodel", "paddle3/branch.json"] {
        let report = folder.succeed(&format!("check fixtures/{branch} --nproc 2"));
        assert_mentions(
            report,
            &["undecided: rank 0", "only if the ranks' conditions agree", "calls matched: 1"],
        );
    }
    folder.fail(
        1,
        "check fixtures/paddle2/five_families0.pdmodel --nproc 2",
        &["rank 1", "attribute `rank` is 0"],
    );
}

#[test]
fn what_show_prints_runs_the_same_and_shows_the_same() {
    let folder = with_inputs(Folder::new());
    for name in ["five_families0", "five_families1", "startup0", "startup1"] {
        let shown = folder.succeed(&format!("show fixtures/paddle2/{name}.pdmodel"));
        folder.write(&format!("{name}.toml"), &shown);
        assert_eq!(folder.succeed(&format!("show {name}.toml")), shown);
    }
    let [saved, shown] = [("fixtures/paddle2/", "pdmodel"), ("", "toml")].map(|(path, extension)| {
        let files =
            format!("{path}five_families{{rank}}.{extension} --startup {path}startup{{rank}}.{extension}");
        run(&folder, Place::Cpu, &format!("{files} {FIVE_FAMILIES}"))
    });
    for (saved, shown) in saved.iter().zip(&shown) {
        saved.iter().for_each(|(name, tensor)| assert_same(&shown[name], tensor));
    }
}
