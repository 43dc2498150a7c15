//! The verifier in `while`, `conditional_block` and `if`.

use std::sync::Arc;

use ringops::{Plan, Program, Result, RuntimeOptions, Verifier};

use crate::support::assert_mentions;
use crate::support::sketch::sketch;

const DECLARED: &str = "input x float32 [4]; input wide float32 [6]; input go bool [1]; input stop bool [1];";
const SUM: &str = "x = c_allreduce_sum x";
const SEND: &str = "send_v2 x peer=1 use_calc_stream=true";
const RECV: &str = "x = recv_v2 peer=0 out_shape=[4] use_calc_stream=true";
const MAY_DIFFER: &str = "its calls match only if the ranks' conditions agree";

/// The calls matched and the undecided lines, for each rank's startup program and main program.
fn check_job(ranks: &[(String, String)]) -> Result<(usize, Vec<String>)> {
    let verdict = |convert: &dyn Fn(Program) -> Program| {
        let mut verifier = Verifier::new(ranks.len())?;
        for (startup, main) in ranks {
            let [startup, main] = [startup, main].map(|text| convert(sketch(&format!("{DECLARED}{text}"))));
            verifier.add_rank(&Arc::new(main), Some(&Arc::new(startup)), [])?;
        }
        verifier.finish().map(|report| (report.calls(), report.undecided().collect::<Vec<_>>()))
    };
    let shown = |program: Program| {
        let file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
        std::fs::write(&file, program.to_toml()).unwrap();
        Program::load(&file).unwrap()
    };
    // What `show` prints gets the same verdict, but for the lines in its messages.
    let [original, copy] = [verdict(&|program| program), verdict(&shown)];
    let gist = |verdict: &Result<(usize, Vec<String>)>| {
        verdict.as_ref().map(|(calls, notes)| (*calls, notes.len())).map_err(|fault| fault.kind())
    };
    assert_eq!(gist(&original), gist(&copy));
    original
}

fn check(programs: &[&str]) -> Result<(usize, Vec<String>)> {
    check_job(&programs.iter().map(|main| (String::new(), main.to_string())).collect::<Vec<_>>())
}

#[track_caller]
fn assert_undecided(verdict: Result<(usize, Vec<String>)>, reason: &str) {
    assert_mentions(verdict.unwrap().1.join("\n"), &[reason]);
}

fn constant(name: &str, value: usize) -> String {
    format!("{name} = fill_constant shape=[1] dtype=int64 value={value};")
}

fn when(condition: &str, body: &str) -> String {
    format!("conditional_block Cond:{condition} {{; {body}; }};")
}

fn counted(first: usize, end: usize, body: &str) -> String {
    let test = "more = less_than i Y:end";
    let start = constant("i", first) + &constant("end", end);
    format!("{start} {test}; while Condition:more {{; {body}; i = increment i; {test}; }};")
}

/// Gradient merging's startup program and main program.
fn merging(steps: usize) -> (String, String) {
    let count = "step = increment step; step = elementwise_mod step Y:k; now = equal step Y:zero;";
    (
        constant("k", steps) + &constant("zero", 0) + &constant("step", 0),
        format!("{count} {}", when("now", SUM)),
    )
}

#[test]
fn calls_in_blocks_are_compared_and_placed() {
    let nested = |call| format!("y = relu x; while Condition:go {{; z = relu x; {} }}", when("stop", call));
    assert_mentions(
        check(&[&nested(SUM), &nested("wide = c_allreduce_sum wide")]).unwrap_err(),
        &[
            "the count",
            "rank 1, op 0 (c_allreduce_sum) in op 1 (conditional_block) in op 1 (while), variable",
        ],
    );
    let branches = |call| format!("if Cond:go {{; {SUM}; }} {{; {call}; }}");
    assert_mentions(
        check(&[&branches(SUM), &branches("barrier")]).unwrap_err(),
        &["the operator", "in block 1 of op 0 (if)", "is false"],
    );
    let fault = check(&[&when("go", "y = c_allreduce_sum x ring_id=7")]).unwrap_err();
    assert_mentions(fault, &["rank 0: op 0 (c_allreduce_sum) in op 0", "ring 7 does not exist"]);
}

#[test]
fn a_deadlock_in_a_loop_is_found() {
    let forever = |body: &str| format!("{} while Condition:on {{; {body}; }}", constant("on", 1));
    let back = ["x = recv_v2 peer=1 out_shape=[4] use_calc_stream=true", "send_v2 x peer=0"];
    let second = forever(&format!("{RECV}; {}", back[1]));
    assert_eq!(check(&[&forever(&format!("{SEND}; {}", back[0])), &second]).unwrap(), (4, vec![]));
    assert_mentions(check(&[&forever(&format!("{}; {SEND}", back[0])), &second]).unwrap_err(), &["deadlock"]);
}

#[test]
fn a_call_that_only_some_ranks_reach_is_a_fault() {
    let flagged = |value| constant("on", value) + &when("on", SUM);
    let own_condition = "x = c_allreduce_sum x Cond:go";
    let negated = format!("no = logical_not go; {}", when("no", SUM));
    for programs in [
        [&when("go", SUM), ""],
        [&when("go", SUM), SUM],
        [own_condition, SUM],
        [&when("go", SUM), &negated],
        [&flagged(1), &flagged(0)],
        [&format!("while Condition:go {{; {SUM}; }}"), SUM],
        [&counted(0, 100, SUM), &counted(0, 101, SUM)],
    ] {
        assert_mentions(check(&programs).unwrap_err(), &["a call on ring 0 is missing"]);
    }
    assert_mentions(check_job(&[merging(200), merging(100)]).unwrap_err(), &["is missing", "in run 100 "]);
}

#[test]
fn conditions_that_follow_from_constants_are_decided() {
    assert_eq!(check_job(&[merging(4), merging(4)]).unwrap(), (1, vec![]));
    assert_eq!(check(&[&counted(0, 3, SUM), &counted(5, 8, SUM)]).unwrap(), (3, vec![]));
    assert_eq!(check(&[&counted(0, 3, SEND), &[RECV; 3].join(";")]).unwrap(), (3, vec![]));
    let billion = counted(0, 1_000_000_000, SUM);
    assert_eq!(check(&[&billion, &billion]).unwrap().1, [""; 0]);
    // Each rank has a branch whose peer is itself, and does not take it.
    let by_role = |first| format!("{} if Cond:first {{; {SEND}; }} {{; {RECV}; }}", constant("first", first));
    assert_eq!(check(&[&by_role(1), &by_role(0)]).unwrap(), (1, vec![]));
    assert_mentions(check(&[&by_role(1), &by_role(1)]).unwrap_err(), &["rank 1", "own position"]);
}

#[test]
fn a_condition_is_decided_once_the_ranks_have_agreed_on_it() {
    let skipping = |agree: &str| {
        let found = "ring 1 [[0,1],[2,3]]; input found int32 [1]; input flag int32 [1]; flag = assign found";
        let decide = "bad = cast flag out_dtype=bool; good = logical_not bad";
        let program =
            format!("{found}; {agree}; {decide}; {}", when("good", "x = c_allreduce_sum x ring_id=1"));
        let wider = format!("{program} {}", when("good", SUM));
        [program, wider].map(|program| check(&[program.as_str(); 4]).unwrap().1.len())
    };
    assert_eq!(skipping("flag = c_allreduce_max flag"), [0, 0]);
    assert_eq!(skipping("flag = c_broadcast flag ring_id=1"), [0, 1]);
    assert_eq!(skipping("flag = c_reduce_max flag"), [1, 2]);
    assert_eq!(skipping("flag = c_allreduce_max flag; flag = elementwise_add flag Y:found"), [1, 2]);
    assert_eq!(skipping(&when("go", "flag = c_allreduce_max flag")), [2, 3]);
    assert_eq!(skipping("flag = randint shape=[1] high=2 dtype=int32"), [1, 2]);
}

#[test]
fn what_may_differ_by_rank_is_undecided() {
    let fed = when("go", SUM);
    assert_eq!(
        check(&[&fed, &fed]).unwrap(),
        (1, vec![format!("rank 0, op 0 (conditional_block): {MAY_DIFFER}, which they may not")])
    );
    // Without the startup program, the counter's start is not known.
    assert_undecided(check(&[&merging(4).1, &merging(4).1]), MAY_DIFFER);
    let data_ends_it = counted(0, 3, &format!("{SUM}; {}", when("stop", &constant("i", 9))));
    assert_undecided(check(&[&data_ends_it, &data_ends_it]), MAY_DIFFER);
    let by_role = format!("if Cond:go {{; {SEND}; }} {{; {RECV}; }}");
    assert_undecided(check(&[&by_role, &by_role]), "only other ranks can run its block");
    let unknown = format!("pylayer {{; {SUM}; }}");
    assert_undecided(check(&[&unknown, &unknown]), MAY_DIFFER);
    assert_undecided(check(&["while Condition:go"]), "does not have its blocks");
    let growing = counted(0, 3, "x = c_allgather x");
    assert_undecided(check(&[&growing, &growing]), "`x` has another shape after the first pass");
}

#[test]
fn right_programs_that_are_written_differently_are_not_refused() {
    let other = "wide = c_allreduce_sum wide";
    let plain = format!("if Cond:go {{; {SUM}; }} {{; {other}; }}");
    let turned = format!("no = logical_not go; {} {}", when("no", other), when("go", SUM));
    assert_undecided(check(&[&plain, &turned]), MAY_DIFFER);
    assert_undecided(check(&[&format!("if Cond:go {{; {SUM}; }} {{; {SUM}; }}"), SUM]), MAY_DIFFER);
    // The first stage counts, and tells the second.
    let teller = counted(0, 9, "send_v2 more peer=1");
    let told = "while Condition:go {; go = recv_v2 peer=0 out_shape=[1] dtype=bool; }";
    assert_undecided(check(&[&teller, told]), MAY_DIFFER);
}

#[test]
fn what_lies_past_the_limits_is_undecided() {
    let long = |end| counted(0, end, SUM);
    assert_undecided(check(&[&long(50_000), &long(50_001)]), "as far as that was followed");
    let twice = counted(0, 25_000, &format!("{SUM}; {SUM}"));
    assert_undecided(check(&[&long(50_000), &twice]), "within the passes that were followed");
    assert_undecided(check_job(&[merging(1 << 30), merging(1 << 30)]), "no run that was followed reaches");
}

#[test]
fn run_lists_control_flow_with_the_missing_operators_inside() {
    let runtime = RuntimeOptions::local_job(1).unwrap().remove(0).start().unwrap();
    let program = sketch(&format!("{DECLARED} {}", counted(0, 3, &when("go", "y = unheard_of x"))));
    let fault = Plan::new(&runtime, &program, &["x"]).err().unwrap();
    assert_mentions(fault, &["`while`", "`conditional_block`", "`unheard_of`"]);
}
