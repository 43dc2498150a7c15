//! What the readers keep for the verifier, and what `show` keeps of that.

use std::sync::Arc;

use ringops::{Program, Result, Verifier};

use crate::*;

/// The calls matched, the number of undecided lines and the opaque operators.
fn check(programs: [Program; 2]) -> Result<(usize, usize, Vec<String>)> {
    let mut verifier = Verifier::new(2)?;
    programs.into_iter().try_for_each(|program| verifier.add_rank(&Arc::new(program), None, []))?;
    let report = verifier.finish()?;
    Ok((report.calls(), report.undecided().count(), report.opaque_operators().map(str::to_owned).collect()))
}

fn dump(text: &str) -> Program {
    load("dump.txt", text).unwrap()
}

fn shown(program: &Program) -> Program {
    load("shown.toml", program.to_toml()).unwrap()
}

#[test]
fn what_show_prints_checks_as_the_original_does() {
    let computed_shape = dump(
        "{ // block 0
            var size : LOD_TENSOR.shape(1,).dtype(int32)
            var x : LOD_TENSOR.shape(6,).dtype(float32)
            {Out=['x']} = fill_constant(inputs={ShapeTensor=['size']}, dtype = 5, shape = [2])
            {Out=['x']} = c_allreduce_sum(inputs={X=['x']}, ring_id = 0)
        }",
    );
    let verdict = |program: &Program| check([program.clone(), program.clone()]).map_err(|fault| fault.kind());
    assert_eq!(verdict(&computed_shape), Ok((1, 0, vec!["fill_constant".to_owned()])));
    for original in PROGRAMS.into_iter().chain(PRINTED).map(program).chain([computed_shape]) {
        let copy = shown(&original);
        assert_eq!(verdict(&copy), verdict(&original), "{}", original.to_toml());
        assert_eq!(copy.to_toml(), original.to_toml());
    }
}

#[test]
fn a_pir_loop_makes_its_calls_once_for_each_pass() {
    let text = String::from_utf8(fixture_bytes("printed/printed_loop.pir.txt")).unwrap();
    let (calls, undecided, _) = check([program("paddle3/printed_loop.json"), dump(&text)]).unwrap();
    assert_eq!((calls, undecided), (3 + 1, 0));
    let longer = dump(&text.replace("value:3", "value:4"));
    assert_refused(
        check([dump(&text), longer]),
        &["rank 0, op 7 (all_gather)", "rank 1, op 1 (all_reduce) in op"],
    );
}

#[test]
fn a_pir_counter_may_be_incremented_in_place() {
    let counting = |end: usize| {
        dump(&format!(
            r#"{{
    (%0) = "pd_op.full" () {{value:0}} : () -> tensor<1xi64>
    (%1) = "pd_op.full" () {{value:{end}}} : () -> tensor<1xi64>
    (%2) = "pd_op.less_than" (%0, %1) {{}} : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xb>
    () = "pd_op.while" (cond=%2, inputs=) {{
        (%3) = "pd_op.increment_" (%0) {{value:2}} : (tensor<1xi64>) -> tensor<1xi64>
        (%4) = "pd_op.all_reduce" (%1) {{reduce_type:0,ring_id:0}} : (tensor<1xi64>) -> tensor<1xi64>
        (%5) = "pd_op.less_than" (%0, %1) {{}} : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xb>
        () = "cf.yield" (%5) {{}} : (tensor<1xb>) ->
    }}
}}"#
        ))
    };
    let (calls, undecided, _) = check([9, 10].map(counting)).unwrap();
    assert_eq!((calls, undecided), (5, 0));
    assert_refused(check([10, 11].map(counting)), &["is missing"]);
}

#[test]
fn every_negative_size_is_unknown() {
    let program = dump(
        "{ // block 0
            var mean : LOD_TENSOR.shape(-50, 2).dtype(float32)
            {Out=['mean']} = c_allreduce_sum(inputs={X=['mean']}, ring_id = 0)
        }",
    );
    assert_mentions(&program.to_toml(), &["shape = [-1, 2]"]);
}

#[test]
fn a_list_keeps_the_places_of_gradients_that_nothing_needs() {
    let program = dump(
        "{ // block 0
            {X@GRAD=['@EMPTY@', 'db'], Y@GRAD=['@EMPTY@']} = concat_grad(inputs={Out@GRAD=['g'], X=['a', 'b']})
        }",
    );
    assert_mentions(&program.to_toml(), &[r#"outputs = { "X@GRAD" = ["@EMPTY@", "db"] }"#]);
}

#[test]
fn a_pir_operator_is_not_taken_for_another_of_its_name() {
    // The registry's takes its operands in other slots.
    let program = load("p.json", pir(r##"{"#":"1.reduce_sum","I":[],"O":[]}"##)).unwrap();
    assert_mentions(&program.to_toml(), &[r#"type = "pd_op.reduce_sum""#]);
}

#[test]
fn a_parameter_that_only_a_block_reads_is_an_input() {
    let program = "version = 1
        inputs.weight = { dtype = 'float32', shape = [3, 2], persistable = true }
        inputs.bias = { dtype = 'float32', shape = [2], persistable = true }
        [[op]]
        type = 'while'
        block = [{ op = [{ type = 'mul', inputs = { X = 'weight', Y = 'bias' } }] }]";
    let tensors =
        load("p.toml", program).unwrap().load_inputs(fixture("paddle2/inference.pdiparams")).unwrap();
    assert_eq!(Vec::from_iter(tensors.keys()), ["bias", "weight"]);
}
