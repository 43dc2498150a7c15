//! Runs the example on distilgpt2, which is downloaded the first time.

use std::process::{Command, Output, Stdio};

const PROMPT: &str = "The quick brown fox jumps over the";
/// What transformers generates from the prompt, and the first logits of its last step.
const TEXT: &str =
    "The quick brown fox jumps over the fence and the fox jumps over the fence and the fox jumps\n";
const LAST_LOGITS: [f32; 3] = [-52.07922, -53.38366, -57.33213];
const VOCABULARY: usize = 50257;
/// The logits are about 100 in size, and ranks add in another order than one matrix product does.
const TOLERANCE: f32 = 1e-3;

fn example() -> Command {
    Command::new(env!("CARGO_BIN_EXE_ringops-candle"))
}

/// Checks the text that `launch` prints when given the arguments, and returns the logits.
fn logits_of(launch: impl FnOnce(&[&str]) -> Output) -> Vec<f32> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("logits.safetensors");
    let output = launch(&[PROMPT, "--tokens", "12", "--logits", file.to_str().unwrap()]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout), TEXT);
    let logits = &ringops::load_tensors(file).unwrap()["logits"];
    assert_eq!(logits.dims(), [12, VOCABULARY]);
    logits.as_slice().unwrap().to_vec()
}

fn on_threads(size: usize) -> Vec<f32> {
    logits_of(|arguments| example().args(arguments).arg(format!("--ranks={size}")).output().unwrap())
}

fn on_two_processes() -> Vec<f32> {
    logits_of(|arguments| {
        let job = format!("candle-{}", std::process::id());
        let [first, mut second] = ["0", "1"].map(|rank| {
            let seat = [("RINGOPS_JOB", &*job), ("WORLD_SIZE", "2"), ("RANK", rank)];
            example().args(arguments).envs(seat).stdout(Stdio::piped()).spawn().unwrap()
        });
        let output = first.wait_with_output().unwrap();
        assert!(second.wait().unwrap().success());
        output
    })
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    let gap = actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
    println!("largest difference: {gap:e}");
    assert!(gap < TOLERANCE);
}

#[test]
fn several_ranks_give_what_one_gives() {
    let [one, two, four] = [1, 2, 4].map(on_threads);
    assert_close(&one[11 * VOCABULARY..], &LAST_LOGITS);
    assert_close(&two, &one);
    assert_close(&four, &one);
    assert!(on_two_processes() == two);
}

#[test]
fn mistakes_are_named() {
    let empty = tempfile::tempdir().unwrap();
    let mistakes: [(&[&str], &str); 3] = [
        (&[PROMPT, "--ranks=5"], "5 ranks cannot share 12 attention heads"),
        (&[PROMPT, "--tokens=1018"], "1025 tokens, past the model's 1024"),
        (&[PROMPT, "--model", empty.path().to_str().unwrap()], "cannot read tokenizer.json"),
    ];
    for (arguments, message) in mistakes {
        let output = example().args(arguments).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(message), "{said}");
    }
}
