//! Pipelines that alternate one forward and one backward pass (1F1B).

use ringops::{DType, ErrorKind};

use crate::job::{Job, Rank};
use crate::support::{assert_same, small, tensor};

const BATCHES: usize = 6;

/// Forward, a stage doubles and adds its number. Backward, it adds its own activation.
fn stage(rank: usize, stages: usize, numel: usize, backward_rings: usize, sends_on_calc: bool) -> Rank {
    let (is_first, is_last) = (rank == 0, rank + 1 == stages);
    // Each pair of neighbours has a ring for each direction, where the earlier stage is position 0.
    let ring = |pair: usize, backward: bool| 1 + pair + if backward { backward_rings } else { 0 };
    let send = |name: String, ring, peer| {
        format!("send_v2 {name} ring_id={ring} peer={peer} use_calc_stream={sends_on_calc}\n")
    };
    let recv = |name: String, ring, peer| {
        format!("{name} = recv_v2 ring_id={ring} peer={peer} out_shape=[{numel}] use_calc_stream=true\n")
    };
    let forward = |batch: usize| {
        let mut text =
            if is_first { String::new() } else { recv(format!("x{batch}"), ring(rank - 1, false), 0) };
        text += &format!("y{batch} = scale x{batch} scale=2 bias={rank}\n");
        if is_last { text } else { text + &send(format!("y{batch}"), ring(rank, false), 1) }
    };
    let backward = |batch: usize| {
        let mut text = match is_last {
            true => format!("dy{batch} = assign y{batch}\n"),
            false => recv(format!("dy{batch}"), ring(rank, true), 1),
        };
        text += &format!("dx{batch} = elementwise_add dy{batch} Y:y{batch}\n");
        if is_first { text } else { text + &send(format!("dx{batch}"), ring(rank - 1, true), 0) }
    };
    let mut stage = Rank::default();
    for (pair, backward) in (0..stages - 1).flat_map(|pair| [(pair, false), (pair, true)]) {
        stage.program += &format!("ring {} [[{pair},{}]]\n", ring(pair, backward), pair + 1);
    }
    let warm_up = stages - 1 - rank;
    for tick in 0..BATCHES + warm_up {
        stage.program.extend((tick < BATCHES).then(|| forward(tick)));
        stage.program.extend(tick.checked_sub(warm_up).map(backward));
    }
    for batch in (0..BATCHES).filter(|_| is_first) {
        stage.inputs.insert(format!("x{batch}"), tensor(DType::F32, &[numel], |index| small(batch, index)));
        stage.fetch.push(format!("dx{batch}"));
    }
    stage
}

fn pipeline(stages: usize, numel: usize, backward_rings: usize, sends_on_calc: bool) -> Job {
    Job((0..stages).map(|rank| stage(rank, stages, numel, backward_rings, sends_on_calc)).collect())
}

#[test]
fn a_ring_for_each_direction_is_accepted_and_runs_at_any_size() {
    for (stages, numel, unified) in [(2, 1, true), (4, 5, false), (2, 1 << 20, false), (3, 300_001, true)] {
        let job = pipeline(stages, numel, stages, false);
        let report = job.check().unwrap();
        assert_eq!((report.calls(), report.undecided().count()), (2 * BATCHES * (stages - 1), 0));
        let results: Vec<_> = job.run(unified).into_iter().map(Result::unwrap).collect();
        for batch in 0..BATCHES {
            let expected = tensor(DType::F32, &[numel], |index| {
                let advance = |(y, sum): (f64, f64), rank| (2.0 * y + rank, sum + 2.0 * y + rank);
                let (y, sum) = (0..stages).map(|rank| rank as f64).fold((small(batch, index), 0.0), advance);
                y + sum
            });
            assert_same(&results[0][&format!("dx{batch}")], &expected);
        }
    }
}

#[test]
fn pipelines_that_need_a_buffered_send_are_refused() {
    for (backward_rings, sends_on_calc) in [(0, false), (3, true)] {
        let fault = pipeline(3, 1, backward_rings, sends_on_calc).check().unwrap_err();
        assert_eq!(fault.kind(), ErrorKind::Deadlock, "{fault}");
    }
}
