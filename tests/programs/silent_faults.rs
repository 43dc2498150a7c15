//! Jobs whose calls all meet, but whose results would be wrong.

use std::sync::Arc;

use ringops::{Result, Verifier};

use crate::job::Job;
use crate::support::assert_mentions;
use crate::support::sketch::sketch;

const DECLARED: &str = "input a float32 [4]; input b float32 [4]; input c float32 [4]; input ids int64 [4]
    input table float32 [8,2]; input logits float32 [4,3];";

/// The undecided lines.
fn check(programs: &[impl AsRef<str>]) -> Result<Vec<String>> {
    let programs: Vec<_> = programs.iter().map(|program| DECLARED.to_owned() + program.as_ref()).collect();
    Job::of(&programs).check().map(|report| report.undecided().collect())
}

#[track_caller]
fn assert_passes(programs: &[impl AsRef<str>]) {
    assert_eq!(check(programs).unwrap(), [""; 0]);
}

/// `call` for each of the one-letter variables, which replace its `?`.
fn each(call: &str, variables: &str) -> String {
    variables.chars().map(|name| call.replace('?', &name.to_string()) + ";").collect()
}

#[test]
fn calls_in_another_order_are_refused() {
    let sums = |variables| each("? = c_allreduce_sum ?", variables);
    assert_eq!(
        check(&["ab", "ab", "ba"].map(sums)).unwrap_err().to_string(),
        "ranks disagree on the order of variables on ring 0
  --> rank 1, op 0 (c_allreduce_sum), variable `a`
  --> meets rank 2, op 0 (c_allreduce_sum), variable `b`
  --> rank 1, op 1 (c_allreduce_sum), variable `b`
  --> meets rank 2, op 1 (c_allreduce_sum), variable `a`"
    );
    let (send, recv) = ("send_v2 ? peer=1", "? = recv_v2 peer=0 out_shape=[4]");
    let fused = |[first, second]: [&str; 2]| {
        format!(
            "Output:{first} Output:{second} FusedOutput:all = coalesce_tensor Input:{first} Input:{second} \
             dtype=float32 copy_data=true; all = c_allreduce_sum all"
        )
    };
    for programs in [
        ["abc", "bca"].map(sums),
        ["ab", "ba"].map(|variables| each("? = c_broadcast ?", variables)),
        [each(send, "ab"), each(recv, "ba")],
        [["a", "b"], ["b", "a"]].map(fused),
    ] {
        assert_mentions(check(&programs).unwrap_err(), &["the order of variables"]);
    }
}

#[test]
fn ranks_may_name_their_variables_as_they_like() {
    // Generated names are often shifted against each other.
    assert_passes(&["ab", "bc"].map(|variables| each("? = c_allreduce_sum ?", variables)));
    // Buffers that are used again hold other things each time.
    assert_passes(&["aba", "bac"].map(|variables| each("? = c_allreduce_sum ?", variables)));
    // Each rank calls its own `a`, and the other's `b`.
    assert_passes(&[
        "send_v2 a peer=1; b = recv_v2 peer=1 out_shape=[4]",
        "b = recv_v2 peer=0 out_shape=[4]; send_v2 a peer=0",
    ]);
    assert_passes(&[
        "a = c_broadcast a root=0; b = c_broadcast b root=1",
        "b = c_broadcast b root=0; a = c_broadcast a root=1",
    ]);
}

#[test]
fn embedding_shards_must_make_one_table() {
    let lookup = |start: usize| {
        format!(
            "rows = c_embedding W:table Ids:ids start_index={start}; y = scale rows; y = mp_allreduce_sum y"
        )
    };
    assert_passes(&[8, 0, 16].map(lookup));
    assert_mentions(
        check(&[0, 8, 15].map(lookup)).unwrap_err(),
        &["shards that ring 0 sums overlap", "rank 1, op 2", "ids from 8 to 15\n", "ids from 15 to 22"],
    );
    assert_mentions(check(&[0, 0].map(lookup)).unwrap_err(), &["overlap"]);
    assert_mentions(check(&[0, 9].map(lookup)).unwrap_err(), &["leave a gap"]);
    assert_mentions(check(&[8, 16].map(lookup)).unwrap_err(), &["leave out the first", "ids from 8 to 15"]);
    let of_ids =
        |size: usize| [0, 8].map(|start| lookup(start).replacen(';', &format!(" vocab_size={size};"), 1));
    assert_passes(&of_ids(16));
    assert_passes(&of_ids(15));
    assert_mentions(check(&of_ids(17)).unwrap_err(), &["or the last ids", "to 15, with vocab_size 17"]);
    let in_pairs = |start| format!("ring 1 [[0,1],[2,3]]; {} ring_id=1", lookup(start));
    assert_passes(&[0, 8, 0, 8].map(in_pairs));
    assert_mentions(check(&[0, 16, 8, 24].map(in_pairs)).unwrap().concat(), &["other ranks may fill"]);
    // Ranks that each have the whole table may sum what they like.
    assert_passes(&["y = c_embedding W:table Ids:ids vocab_size=8; y = c_allreduce_sum y"; 2]);

    let backward = lookup(8) + "; W@GRAD:g = c_embedding_grad W:table Ids:ids Out@GRAD:y start_index=0";
    assert_mentions(check(&[backward]).unwrap_err(), &["`start_index` is 0, but 8 in this table's"]);
}

#[test]
fn the_settings_of_losses_are_compared() {
    let loss = |name: &str, attrs: &str| format!("Softmax:p Loss:l = {name} Logits:logits Label:ids {attrs}");
    let margin = |attrs: &str| loss("margin_cross_entropy", attrs);
    assert_passes(&[margin("margin2=0.3 return_softmax=true"), margin("margin2=0.30000001192092896")]);
    for name in ["margin1", "margin2", "margin3", "scale"] {
        let fault = check(&[margin(&format!("{name}=0.25")), margin(&format!("{name}=0.75"))]).unwrap_err();
        assert_mentions(fault, &[&format!("disagree on the {name} on"), "= 0.25\n", "= 0.75"]);
    }
    let softmax = |attrs| loss("c_softmax_with_cross_entropy", attrs);
    assert_mentions(check(&[softmax("ignore_index=1"), softmax("")]).unwrap_err(), &["the ignore_index"]);
    assert_mentions(check(&[softmax(""), margin("")]).unwrap_err(), &["disagree on the loss"]);
}

#[test]
fn a_misspelt_call_is_no_opaque_operator() {
    for name in ["sendv2", "send_v3", "brodcast", "global_scater", "al_gather", "recieve", "barier"] {
        for program in [format!("y = {name} a"), format!("while Condition:a {{; y = {name} a; }}")] {
            assert_mentions(check(&[program]).unwrap_err(), &[&format!("unknown operator `{name}`")]);
        }
    }
    for name in ["adam", "mul", "reduce_sum", "reduce_amax", "scatter", "broadcast_to", "elementwise_sub"] {
        assert_passes(&[format!("y = {name} a")]);
    }
}

#[test]
fn a_buffer_that_the_startup_program_fuses_has_its_views_in_the_main_one() {
    let verdict = |orders: [[&str; 2]; 2]| {
        let mut verifier = Verifier::new(2)?;
        for [first, second] in orders {
            let startup = format!(
                "a = fill_constant shape=[2]; b = fill_constant shape=[2]; Output:{first} Output:{second} \
                 FusedOutput:all = coalesce_tensor Input:{first} Input:{second} dtype=float32"
            );
            let [startup, main] = [&startup, "all = c_allreduce_sum all"].map(|text| Arc::new(sketch(text)));
            verifier.add_rank(&main, Some(&startup), [])?;
        }
        verifier.finish()
    };
    assert_eq!(verdict([["a", "b"]; 2]).unwrap().undecided().count(), 0);
    assert_mentions(
        verdict([["a", "b"], ["b", "a"]]).unwrap_err(),
        &["rank 1, op 0 (c_allreduce_sum), variable `all`, where it holds `b`"],
    );
}
