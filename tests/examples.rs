//! Runs the programs in `examples/` by the commands in their first lines.

#![cfg(feature = "cli")]

mod support;

use std::fs;
use std::path::Path;
use std::process::Command;

use ringops::{Place, load_tensors};
use support::values;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const DATA_PARALLEL: &str = "examples/data_parallel/step.toml";
const PARTIAL_FC: &str = "examples/partial_fc/step.toml";

/// The arguments of a `ringops` command.
struct Run(Vec<String>);

fn read(program: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(program)).unwrap()
}

impl Run {
    /// The command in a program's opening comment, where only it is indented.
    fn given_in(program: &str) -> Self {
        let text = read(program);
        let words = text.lines().filter_map(|line| line.strip_prefix("#   ")).flat_map(str::split_whitespace);
        let mut words = words.filter(|&word| word != "\\").map(|word| word.trim_matches('\'').to_owned());
        assert_eq!(words.next().unwrap(), "ringops");
        Self(words.collect())
    }

    /// Replaces the word after `option`.
    fn with(mut self, option: &str, value: impl ToString) -> Self {
        let at = self.0.iter().position(|word| word == option).unwrap();
        self.0[at + 1] = value.to_string();
        self
    }

    /// Rank `rank`'s loss in the last step, with the flag on and with it off.
    fn losses(&self, place: Place, rank: usize) -> [f64; 2] {
        ["true", "false"].map(|unified| {
            let folder = tempfile::tempdir().unwrap();
            let output = Command::new(env!("CARGO_BIN_EXE_ringops"))
                .current_dir(ROOT)
                .env("FLAGS_dynamic_static_unified_comm", unified)
                .args(&self.0)
                .args(support::place_arguments(place).split(' '))
                .arg("--output")
                .arg(folder.path().join("{rank}.safetensors"))
                .output()
                .unwrap();
            assert!(output.status.success(), "{:?}: {}", self.0, String::from_utf8_lossy(&output.stderr));
            values(&load_tensors(folder.path().join(format!("{rank}.safetensors"))).unwrap()["loss"])[0]
        })
    }

    /// The loss of a program that draws nothing anew, so that both paths give the same bits.
    fn loss(&self, place: Place, rank: usize) -> f64 {
        let [unified, legacy] = self.losses(place, rank);
        assert_eq!(unified, legacy, "{:?}", self.0);
        unified
    }

    #[track_caller]
    fn assert_loss(&self, place: Place, rank: usize, expected: f64) {
        let loss = self.loss(place, rank);
        assert!((loss - expected).abs() < 1e-4 * expected, "{:?} gives {loss}, not {expected}", self.0);
    }
}

on_each_device! {
    fn three_ways_to_split_a_network_train_as_one_rank_does(place) {
        let alone = || Run::given_in(DATA_PARALLEL).with("--nproc", 1);
        let (first, last) = (alone().with("--repeat", 1).loss(place, 0), alone().loss(place, 0));
        assert!(last < 0.8 * first, "the loss went from {first} to {last}");
        for program in [DATA_PARALLEL, "examples/tensor_parallel/step.toml", "examples/pipeline/stage0.toml"] {
            Run::given_in(program).assert_loss(place, 1, last);
        }
    }

    fn partial_fc_lowers_its_loss(place) {
        let first = Run::given_in(PARTIAL_FC).with("--repeat", 1).losses(place, 0);
        let last = Run::given_in(PARTIAL_FC).losses(place, 0);
        assert!(first.iter().zip(last).all(|(first, last)| last < 0.1 * first), "from {first:?} to {last:?}");
    }

    fn partial_fc_that_samples_every_class_trains_as_one_rank_does(place) {
        let folder = tempfile::tempdir().unwrap();
        let [alone, sharded] = [1, 4].map(|ranks| {
            let (program, shard) = (folder.path().join(format!("{ranks}.toml")), 1000 / ranks);
            let every_class = format!("num_classes = {shard}, num_samples = {shard}, fix_seed = true");
            fs::write(&program, read(PARTIAL_FC).replace("num_classes = 250, num_samples = 50", &every_class)).unwrap();
            Run::given_in(PARTIAL_FC).with("run", program.display()).with("--nproc", ranks).with("--repeat", 5)
        });
        sharded.assert_loss(place, 3, alone.loss(place, 0));
    }
}
