//! Paddle's parameter files: of recurrent layers, and one for each parameter.

use std::collections::BTreeMap;
use std::fs;

use ringops::Tensor;

use crate::*;

const MODELS: [&str; 2] = ["paddle2/recurrent/static.pdmodel", "paddle3/recurrent/static.json"];

/// The values are those of `make_recurrent.py`.
#[track_caller]
fn assert_saved_values(tensors: &BTreeMap<String, Tensor>, count: usize) {
    assert_eq!(tensors.len(), count, "{:?}", tensors.keys());
    for (name, tensor) in tensors {
        let start: usize = name.bytes().zip(1..).map(|(byte, position)| usize::from(byte) * position).sum();
        let expected: Vec<_> = (start..start + tensor.view().numel()).map(|value| value as f32).collect();
        assert_eq!(tensor.as_slice::<f32>().unwrap(), expected, "{name}");
    }
}

#[test]
fn recurrent_layers_load_whether_or_not_their_dropout_state_was_saved() {
    for name in MODELS.into_iter().chain(["paddle3/recurrent/jit.json"]) {
        let tensors = program(name).load_inputs(fixture(name).with_extension("pdiparams")).unwrap();
        assert_saved_values(&tensors, 8);
    }
}

#[test]
fn parameters_load_from_a_folder_or_one_by_one() {
    for name in MODELS {
        let (model, folder) = (program(name), fixture(name).with_file_name("separate"));
        assert_saved_values(&model.load_inputs(&folder).unwrap(), 8);
        let file = folder.join("lstm_cell_0.w_0");
        assert_saved_values(&model.load_inputs(&file).unwrap(), 1);
        let renamed = Program::new().load_inputs(format!("w={}", file.display())).unwrap();
        assert_eq!(renamed["w"].dims(), [4, 2]);
        let misnamed = model.load_inputs(format!("gru_cell_0.w_0={}", file.display()));
        assert_refused(misnamed, &["lstm_cell_0.w_0", "holds float32[4, 2]", "declares float32[3, 1]"]);
        assert_refused(
            model.load_inputs(format!("w={}", folder.display())),
            &["only for a file of one tensor"],
        );
    }
}

#[test]
fn a_damaged_parameter_file_is_refused() {
    let whole = fixture_bytes("paddle3/recurrent/separate/gru_cell_0.b_0");
    let cases = [
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (whole.repeat(2), "more than one tensor"),
        (b"1.0, 2.0, 3.0".to_vec(), "needs a .npy file or one of Paddle's parameter files"),
        (Vec::new(), "empty"),
    ];
    for (contents, part) in cases {
        let loaded = with_file("gru_cell_0.b_0", contents, |path| {
            program(MODELS[1]).load_inputs(path.parent().unwrap())
        });
        assert_refused(loaded, &["gru_cell_0.b_0", part]);
    }
}

#[test]
fn a_name_may_lead_into_the_folder_but_not_out_of_it() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("step=9");
    fs::create_dir_all(folder.join("scope")).unwrap();
    let mut model = Program::new();
    for name in ["scope/w", "../w", outer.path().join("absolute").to_str().unwrap()] {
        fs::copy(fixture("paddle2/recurrent/separate/gru_cell_0.b_0"), folder.join(name)).unwrap();
        let spec = ringops::TensorSpec::new(ringops::DType::F32, ringops::Shape::new(&[3]).unwrap());
        model.declare_parameter(name, spec);
    }
    assert_eq!(Vec::from_iter(model.load_inputs(&folder).unwrap().keys()), ["scope/w"]);
}
