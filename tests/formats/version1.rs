//! Files of the first release, which every later one must read and write alike.

use ringops::{Executor, Plan, RuntimeOptions, load_tensors, save_tensors};

use crate::*;

const INPUTS: &str = "version1/inputs.safetensors";

#[test]
fn the_program_runs_on_its_inputs() -> Result<()> {
    let (program, runtime) =
        (program("version1/program.toml"), RuntimeOptions::local_job(1)?.remove(0).start()?);
    let mut executor = Executor::new(Plan::new(&runtime, &program, program.default_fetch())?);
    for (name, tensor) in load_tensors(fixture(INPUTS))? {
        executor.feed_owned(&name, tensor)?;
    }
    executor.run()?;
    executor.run()?;
    let total = executor.fetch("total")?;
    assert_eq!((total.dims(), total.as_slice::<f32>()?), (&[2, 2][..], &[1.5, 2.0, -0.5, 3.0][..]));
    assert_eq!(executor.fetch("layer.count")?.as_slice::<i64>()?, [12]);
    Ok(())
}

#[test]
fn the_tensors_are_saved_as_the_same_bytes() {
    let tensors = load_tensors(fixture(INPUTS)).unwrap();
    let saved = with_file("t.safetensors", "", |path| {
        save_tensors(path, tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.view()))).unwrap();
        std::fs::read(path).unwrap()
    });
    assert_eq!(saved, fixture_bytes(INPUTS));
}

#[test]
fn later_versions_are_refused_by_their_number() {
    let text = String::from_utf8(fixture_bytes("version1/program.toml")).unwrap();
    let later = load("p.toml", text.replace("version = 1", "version = 2"));
    assert_refused(later, &["version 2 is newer than this ringops, which reads version 1"]);

    // Of the tensor files, safetensors has no version; these two have it at a fixed place.
    let model = program("paddle2/inference.pdmodel");
    for (name, place, message) in [
        ("arrays/plain.npy", 6, ".npy version 4 is not one of 1, 2, 3"),
        ("paddle2/inference.pdiparams", 0, "tensor version 4 is not 0"),
    ] {
        let mut bytes = fixture_bytes(name);
        bytes[place] = 4;
        let prefix = if name.ends_with(".npy") { "x=" } else { "" };
        let read = |path: &Path| model.load_inputs(format!("{prefix}{}", path.display()));
        assert_refused(with_file(&name.replace('/', "-"), bytes, read), &[message]);
    }
}
