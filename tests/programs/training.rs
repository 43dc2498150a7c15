//! Training jobs that Paddle saved, which must end with the weights of Paddle's own unsharded run.
//! `tests/fixtures/make_training.sh` makes them.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use ringops::{Place, load_tensors};

use crate::support::{place_arguments, values};

fn train(name: &str, unified: bool, options: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/training").join(name);
    let extension = if folder.join("main0.json").exists() { "json" } else { "pdmodel" };
    let line = format!(
        "run main{{rank}}.{extension} --startup startup{{rank}}.{extension} --rings rings{{rank}}.toml \
         --input inputs{{rank}}.npz --nproc 2 --repeat 3 {options} --output"
    );
    let results = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_ringops"))
        .current_dir(&folder)
        .env("FLAGS_dynamic_static_unified_comm", unified.to_string())
        .args(line.split_whitespace())
        .arg(results.path().join("{rank}.safetensors"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));

    // A rank of a pipeline or a sharded job has only some of the weights.
    let (mut compared, mut all) = (BTreeSet::new(), BTreeSet::new());
    for rank in 0..2 {
        let trained = load_tensors(results.path().join(format!("{rank}.safetensors"))).unwrap();
        for (weight, expected) in load_tensors(folder.join(format!("expected{rank}.npz"))).unwrap() {
            all.insert(weight.clone());
            let Some(got) = trained.get(&weight).or(trained.get(&format!("{weight}.dist"))) else { continue };
            assert_eq!(got.spec(), expected.spec(), "{name}: rank {rank}'s {weight}");
            for (got, expected) in values(got).into_iter().zip(values(&expected)) {
                assert!(
                    (got - expected).abs() < 2e-5,
                    "{name}: rank {rank}'s {weight} has {got}, not {expected}"
                );
            }
            compared.insert(weight);
        }
    }
    assert_eq!(compared, all, "{name}");
}

fn train_every_way(name: &str, place: Place) {
    for (unified, option) in [(true, ""), (false, ""), (true, "--no-optimize")] {
        train(name, unified, &format!("{} {option}", place_arguments(place)));
    }
}

macro_rules! saved_jobs {
    ($($job:ident),+) => {
        crate::on_each_device! {$(fn $job(place) { train_every_way(stringify!($job), place) })+}
    };
}

saved_jobs!(
    fleet_dp_adam_clip_gelu_dynamic,
    fleet_pp_momentum_mse,
    fleet_sharding_momentum_decay,
    fleet_tp_rmsprop_layers,
    fleet_arcface_momentum,
    engine_sharding_adamw_schedule,
    engine_tp_adamw_clip_tanh,
    pir_partialfc_momentum
);
