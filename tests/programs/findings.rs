//! What the verifier says, word for word.

use std::sync::Arc;

use ringops::ErrorKind::{self, Deadlock, Invalid, Mismatch};
use ringops::{Result, Verifier, VerifierReport};

use crate::job::Job;
use crate::support::assert_mentions;
use crate::support::sketch::{sketch, spec};

const DECLARED: &str = "input x float32 [4]; input wide float32 [6]; input whole int32 [4]
    input rows float32 [-1,4]; input label int64 [4];";
const SUM: &str = "y = c_allreduce_sum x";

fn check(programs: &[&str]) -> Result<VerifierReport> {
    Job::of(&programs.iter().map(|program| DECLARED.to_owned() + program).collect::<Vec<_>>()).check()
}

#[track_caller]
fn assert_finding(programs: &[&str], kind: ErrorKind, lines: &[&str]) {
    let fault = check(programs).unwrap_err();
    assert_eq!((fault.kind(), fault.to_string()), (kind, lines.join("\n  --> ")));
}

#[test]
fn ranks_that_disagree_on_a_collective_are_shown_side_by_side() {
    let cases = [
        ("operator", "y = c_allgather x", "(c_allgather), variable `x`: all_gather of 4 float32"),
        ("operator", "barrier", "(barrier): barrier"),
        (
            "dtype",
            "y = c_allreduce_sum whole",
            "(c_allreduce_sum), variable `whole`: all_reduce(sum) of 4 int32",
        ),
        (
            "count",
            "y = c_allreduce_sum wide",
            "(c_allreduce_sum), variable `wide`: all_reduce(sum) of 6 float32",
        ),
        (
            "reduction",
            "y = c_allreduce_max x",
            "(c_allreduce_max), variable `x`: all_reduce(max) of 4 float32",
        ),
    ];
    for (field, odd, call) in cases {
        assert_finding(
            &[SUM, SUM, &format!("z = relu x; {odd}")],
            Mismatch,
            &[
                &format!("ranks disagree on the {field} on ring 0"),
                "rank 0, op 0 (c_allreduce_sum), variable `x`: all_reduce(sum) of 4 float32",
                &format!("rank 2, op 1 {call}"),
            ],
        );
    }
    assert_finding(
        &["y = c_broadcast x root=0", "y = c_broadcast x root=1"],
        Mismatch,
        &[
            "ranks disagree on the root on ring 0",
            "rank 0, op 0 (c_broadcast), variable `x`: broadcast of 4 float32 with root 0",
            "rank 1, op 0 (c_broadcast), variable `x`: broadcast of 4 float32 with root 1",
        ],
    );
}

#[test]
fn attributes_that_ranks_must_share_are_compared() {
    let sample = "RemappedLabel:r SampledLocalClassCenter:s = class_center_sample Label:label num_classes=9";
    let fault = check(&[&format!("{sample} num_samples=4"), &format!("{sample} num_samples=5")]).unwrap_err();
    assert_mentions(
        fault,
        &["disagree on the num_samples on ring 0", "num_samples = 4\n", "num_samples = 5"],
    );
    let fault = check(&["send_v2 x peer=1 dynamic_shape=true", "y = recv_v2 out_shape=[4]"]).unwrap_err();
    assert_mentions(fault, &["disagree on the dynamic_shape on ring 0"]);
}

#[test]
fn a_transfer_names_ranks_of_the_job_and_not_positions() {
    assert_finding(
        &[
            "ring 5 [[2,0]]; send_v2 x ring_id=5 peer=0",
            "",
            "ring 5 [[2,0]]; y = recv_v2 ring_id=5 peer=1 out_shape=[5]",
        ],
        Mismatch,
        &[
            "ranks disagree on the count on ring 5",
            "rank 0, op 0 (send_v2), variable `x`: send of 4 float32 to rank 2",
            "rank 2, op 0 (recv_v2), variable `y`: recv of 5 float32 from rank 0",
        ],
    );
}

#[test]
fn a_missing_call_names_the_rank_that_lacks_it() {
    let cases = [
        (format!("{SUM}; {SUM}"), SUM, "op 1 (c_allreduce_sum), variable `x`: all_reduce(sum) of 4 float32"),
        ("send_v2 x peer=1".to_owned(), "", "op 0 (send_v2), variable `x`: send of 4 float32 to rank 1"),
        (
            "y = recv_v2 peer=1 out_shape=[2]".to_owned(),
            "",
            "op 0 (recv_v2), variable `y`: recv of 2 float32 from rank 1",
        ),
    ];
    for (longer, shorter, call) in cases {
        let lines = [
            "a call on ring 0 is missing",
            &format!("rank 0, {call}"),
            "rank 1 makes no more calls on that ring",
        ];
        assert_finding(&[&longer, shorter], Mismatch, &lines);
    }
}

#[test]
fn no_send_counts_on_a_buffer() {
    let swap = |peer| format!("send_v2 x peer={peer}; y = recv_v2 peer={peer} out_shape=[4]");
    assert_finding(
        &[&swap(1), &swap(0)],
        Deadlock,
        &[
            "deadlock: ranks wait for each other",
            "rank 0, op 0 (send_v2), variable `x`: send of 4 float32 to rank 1 on ring 0, waits for rank 1",
            "rank 1, op 0 (send_v2), variable `x`: send of 4 float32 to rank 0 on ring 0, waits for rank 0",
        ],
    );
}

#[test]
fn rings_in_opposite_orders_deadlock_unless_their_calls_overlap() {
    let order = |[first, second]: [u32; 2], on_calc: bool, operand: &str| {
        format!(
            "ring 1 [[0,1]]
             y = c_allreduce_sum x ring_id={first} use_calc_stream={on_calc}
             z = c_allreduce_sum {operand} ring_id={second} use_calc_stream={on_calc}"
        )
    };
    let cycle = [
        "deadlock: ranks wait for each other",
        "rank 0, op 0 (c_allreduce_sum), variable `x`: all_reduce(sum) of 4 float32 on ring 0, waits for rank 1",
        "rank 1, op 0 (c_allreduce_sum), variable `x`: all_reduce(sum) of 4 float32 on ring 1, waits for rank 0",
    ];
    for (on_calc, operand) in [(true, "x"), (false, "y")] {
        assert_finding(
            &[&order([0, 1], on_calc, operand), &order([1, 0], on_calc, operand)],
            Deadlock,
            &cycle,
        );
    }
    assert_eq!(check(&[&order([0, 1], false, "x"), &order([1, 0], false, "x")]).unwrap().calls(), 2);
}

#[test]
fn a_cycle_leaves_out_bystanders_and_is_cut_when_long() {
    let recv = |peer: usize| format!("y = recv_v2 peer={peer} out_shape=[4];");
    let send = |peer: usize| format!("send_v2 x peer={peer};");
    let mut programs = vec![recv(1)];
    programs.extend((0..20).map(|link| recv(1 + (link + 1) % 20) + &send(1 + (link + 19) % 20) + &send(0)));
    let text = check(&programs.iter().map(String::as_str).collect::<Vec<_>>()).unwrap_err().to_string();
    assert!(text.starts_with("deadlock: ranks wait for each other\n  --> rank 1, op 0"), "{text}");
    assert!(text.ends_with("waits for rank 17\n  and 4 more"), "{text}");
}

#[test]
fn what_one_rank_gets_wrong_alone_is_placed() {
    let cases = [
        (
            "y = c_allreduce_sum x ring_id=7",
            "op 0 (c_allreduce_sum), variable `x`: ring 7 does not exist on this rank, whose rings so far are: \
             none; a startup program or a [rings] table makes rings",
        ),
        ("ring 1 [[0,3]]", "ring 1 lists rank 3, but the job has 3 ranks"),
        ("ring 1 [[0,1],[1]]", "ring 1 lists rank 1 twice"),
        ("send_v2 x peer=3", "op 0 (send_v2), variable `x`: attribute `peer` is 3, but the ring has 3 ranks"),
        (
            "send_v2 x peer=1",
            "op 0 (send_v2), variable `x`: attribute `peer` is 1, which is this rank's own position",
        ),
        (
            "y = c_allgather x nranks=2",
            "op 0 (c_allgather), variable `x`: attribute `nranks` is 2, but the ring has 3 ranks",
        ),
        (
            "y = alltoall x",
            "op 0 (alltoall), variable `x`: 3 ranks do not divide 4, dimension 0 of shape [4]",
        ),
        (
            "y = c_allreduce_sum x ring=1",
            "op 0 (c_allreduce_sum): unknown attribute `ring`; did you mean `ring_id`?",
        ),
    ];
    for (program, message) in cases {
        assert_finding(&["", program, ""], Invalid, &[&format!("rank 1: {message}")]);
    }
}

fn comm_init(ring_id: u32, position: usize, labels: &[&str]) -> String {
    let mut others = labels.to_vec();
    let own = others.remove(position);
    format!(
        "id = c_gen_nccl_id ring_id={ring_id} rank={position} endpoint={own} other_endpoints={}
         c_comm_init id ring_id={ring_id} rank={position} nranks={};",
        serde_json::json!(others),
        labels.len()
    )
}

#[test]
fn ranks_must_make_the_same_rings() {
    let [first, second] = [0, 1].map(|position| comm_init(1, position, &["a", "b"]));
    let [other_first, other_second] = [0, 1].map(|position| comm_init(2, position, &["a", "b"]));
    let cases = [
        (
            ["ring 1 [[0,1]]", "ring 1 [[1,0]]"],
            "rank 0 makes ring 1 of ranks 0, 1, but rank 1 does not make that ring",
        ),
        ([&first, ""], "rank 0 makes ring 1 of a, b, but the rank at b does not make that ring"),
        (
            [&first, &first],
            "rank 1: op 1 (c_comm_init), variable `id`: rank 0 also claims position 0 in ring 1",
        ),
        (["ring 0 [[0]]", SUM], "rank 1 uses ring 0 without making it, but rank 0 makes its own rings"),
    ];
    for (programs, message) in cases {
        assert_finding(&programs, Mismatch, &[message]);
    }
    let crossed = check(&[&(first + &other_first), &(other_second + &second)]).unwrap_err();
    assert_mentions(crossed, &["deadlock", "rank 0, op 1 (c_comm_init)", "on ring 2, waits for rank 0"]);
}

fn check_with_startup(startups: [&str; 2], program: &str) -> Result<VerifierReport> {
    let mut verifier = Verifier::new(2)?;
    for startup in startups {
        verifier.add_rank(&Arc::new(sketch(program)), Some(&Arc::new(sketch(startup))), [])?;
    }
    verifier.finish()
}

#[test]
fn a_startup_program_gives_rings_and_shapes() {
    let [first, second] = [0, 1].map(|position| comm_init(3, position, &["a", "b"]) + "x = fill_constant");
    let sizes = |size: usize| [format!("{first} shape=[2]"), format!("{second} shape=[{size}]")];
    let verdict = |[first, second]: [String; 2]| {
        check_with_startup([&first, &second], "y = c_allreduce_sum x ring_id=3")
    };
    assert_eq!(verdict(sizes(2)).unwrap().undecided().count(), 0);
    assert_mentions(verdict(sizes(3)).unwrap_err(), &["the count on ring 3", "of 2 float32", "of 3 float32"]);
    assert_mentions(
        check_with_startup(["barrier", ""], "").unwrap_err(),
        &["startup program: a call on ring 0 is missing"],
    );
    assert_mentions(
        check_with_startup(["", "barrier ring_id=1"], "").unwrap_err(),
        &["rank 1, startup program: op 0"],
    );
}

#[test]
fn opaque_operators_have_their_declared_shapes() {
    let program = |size| {
        format!(
            "input h float16 [{size}]; h = cast x; y = c_allreduce_sum h; ParamOut:x = adam Param:x Grad:y"
        )
    };
    let report = check(&[&program(4), &program(4)]).unwrap();
    assert_eq!(report.opaque_operators().collect::<Vec<_>>(), ["adam", "cast"]);
    assert_eq!((report.calls(), report.undecided().count()), (1, 0));
    assert_mentions(
        check(&[&program(4), &program(2)]).unwrap_err(),
        &["the count", "of 4 float16", "of 2 float16"],
    );
    // One that seems to communicate is a misspelling.
    assert_mentions(check(&["y = c_alreduce_sum x"]).unwrap_err(), &["did you mean `c_allreduce_sum`?"]);
    assert_mentions(check(&["y = al_reduce x ring_id=0"]).unwrap_err(), &["did you mean `all_reduce`?"]);
    assert_mentions(check(&["y = allreduce_sum x"]).unwrap_err(), &["did you mean `c_allreduce_sum`?"]);
    assert_mentions(check(&["y = AllGather x"]).unwrap_err(), &["`AllGather`"]);
}

#[test]
fn what_only_running_can_tell_is_reported_as_undecided() {
    let notes = |programs: &[&str]| check(programs).unwrap().undecided().collect::<Vec<_>>();
    assert_eq!(
        notes(&[SUM, "y = c_allreduce_sum rows"]),
        ["rank 1, op 0 (c_allreduce_sum), variable `rows`: its size is dynamic"]
    );
    assert_eq!(
        notes(&["h = cast x; y = c_allreduce_sum h", SUM]),
        ["rank 0, op 1 (c_allreduce_sum), variable `h`: its dtype and size are not declared"]
    );
    assert_eq!(notes(&["y = c_allreduce_sum rows"]), [""; 0]);
}

#[test]
fn a_rank_that_states_little_hides_no_disagreement_between_the_others() {
    for vague in ["y = c_allreduce_sum rows", "y = c_allreduce_sum undeclared"] {
        for at in 0..3 {
            let mut programs = vec![SUM, "y = c_allreduce_sum wide"];
            programs.insert(at, vague);
            assert_mentions(check(&programs).unwrap_err(), &["the count", "of 4 float32", "of 6 float32"]);
        }
    }
    let fault = check(&["y = c_allreduce_sum rows", "y = c_allreduce_sum whole"]).unwrap_err();
    assert_mentions(fault, &["the dtype", "of a dynamic number of float32", "of 4 int32"]);
}

#[test]
fn inputs_settle_dynamic_shapes() {
    let program = Arc::new(sketch("input rows float32 [-1,4]; y = c_allreduce_sum rows"));
    let verdict = |shapes: [&str; 2]| {
        let mut verifier = Verifier::new(2)?;
        shapes
            .iter()
            .try_for_each(|dims| verifier.add_rank(&program, None, [("rows", spec("float32", dims))]))?;
        verifier.finish()
    };
    assert_eq!(verdict(["[2,4]", "[2,4]"]).unwrap().undecided().count(), 0);
    assert_mentions(
        verdict(["[2,4]", "[3,4]"]).unwrap_err(),
        &["the count", "of 8 float32", "of 12 float32"],
    );
    assert_eq!(
        verdict(["[2,4]", "[2,5]"]).unwrap_err().to_string(),
        "rank 1: input `rows` is float32[2, 5], but the program declares float32[-1, 4]"
    );
}

#[test]
fn the_verifier_counts_its_ranks() {
    assert_mentions(Verifier::new(0).err().unwrap(), &["1 to 65536 ranks"]);
    assert_mentions(Verifier::new(2).unwrap().finish().unwrap_err(), &["only 0 of 2 ranks"]);
    let (mut verifier, program) = (Verifier::new(1).unwrap(), Arc::default());
    verifier.add_rank(&program, None, []).unwrap();
    assert_mentions(
        verifier.add_rank(&program, None, []).unwrap_err(),
        &["the job has 1 rank, and no more can be added"],
    );
}

#[test]
fn shapes_may_differ_only_by_merged_axes() {
    let sum = |shape| format!("m = fill_constant shape={shape}; y = c_allreduce_sum m");
    check(&[&sum("[24]"), &sum("[2,1,12]"), &sum("[2,3,4]")]).unwrap();
    let call = "op 1 (c_allreduce_sum), variable `m`: all_reduce(sum) of 6 float32";
    assert_finding(
        &[&sum("[6]"), &sum("[2,3]"), &sum("[3,2]")],
        Mismatch,
        &[
            "ranks disagree on the shape on ring 0",
            &format!("rank 1, {call}, in shape [2, 3]"),
            &format!("rank 2, {call}, in shape [3, 2]"),
        ],
    );
    let send = "m = fill_constant shape=[2,3]; send_v2 m peer=1";
    assert_mentions(check(&[send, "m = recv_v2 peer=0 out_shape=[3,2]"]).unwrap_err(), &["on the shape"]);
}
