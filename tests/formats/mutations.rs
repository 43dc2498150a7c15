//! Seeded damage to every fixture: a loader may accept or refuse it, but never panics.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use ringops::{load_tensors, save_tensors};

use crate::*;

const ROUNDS: usize = 400;

fn mutate(original: &[u8], random: &mut TestRng) -> Vec<u8> {
    const TELLING: &[u8] = b"\x00\x01\x7f\x80\xff0129-.,\"[]{}\n";
    let mut below = |bound: usize| random.next_u32() as usize % bound;
    let mut bytes = original.to_vec();
    for _ in 0..=below(2) {
        let at = below(bytes.len());
        let span = at..bytes.len().min(at + 1 + below(24));
        match below(6) {
            0 => bytes[at] ^= 1 << below(8),
            1 => bytes[at] = TELLING[below(TELLING.len())],
            2 => bytes[span].fill(0xff),
            3 => bytes.truncate(at + 1),
            4 => drop(bytes.drain(at + 1..span.end)),
            _ => {
                let to = below(bytes.len());
                bytes.splice(to..to, bytes[span].to_vec());
            }
        }
    }
    bytes
}

/// Checks that the damage is neither always fatal nor always harmless.
fn survives(name: &str, original: &[u8], accepts: impl Fn(&[u8]) -> bool) {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let accepted = (0..ROUNDS).filter(|_| accepts(&mutate(original, &mut random))).count();
    assert!((1..ROUNDS).contains(&accepted), "{name}: {accepted} of {ROUNDS} mutants were accepted");
}

#[test]
fn programs() {
    for name in PROGRAMS.into_iter().chain(PRINTED) {
        let extension = name.rsplit('.').next().unwrap();
        survives(name, &fixture_bytes(name), |bytes| {
            let shown = parse_program(extension, bytes).map(|program| program.to_toml());
            shown.map(|text| parse_program("toml", text.as_bytes()).expect(&text)).is_ok()
        });
    }
}

#[test]
fn tensor_files() {
    let model = program("paddle2/inference.pdmodel");
    let arrays = load_tensors(fixture("arrays/stored.npz")).unwrap();
    let safetensors = with_file("t.safetensors", "", |path| {
        save_tensors(path, arrays.iter().map(|(name, array)| (name.as_str(), array.view()))).unwrap();
        std::fs::read(path).unwrap()
    });
    let names =
        ["arrays/fortran.npy", "arrays/stored.npz", "arrays/compressed.npz", "paddle2/inference.pdiparams"];
    let files = names.map(|name| (name, fixture_bytes(name)));
    for (name, original) in files.into_iter().chain([("t.safetensors", safetensors)]) {
        let prefix = if name.ends_with(".npy") { "x=" } else { "" };
        survives(name, &original, |bytes| {
            with_file(&name.replace('/', "-"), bytes, |path| {
                model.load_inputs(format!("{prefix}{}", path.display()))
            })
            .is_ok()
        });
    }
}
