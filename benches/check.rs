//! The verifier's time and memory for 1,024 ranks, as programs grow tenfold.

#[path = "../tests/support/heap.rs"]
mod heap;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringops::{DType, OpDesc, Program, Result, Shape, TensorSpec, Verifier};

const RANKS: usize = 1024;
/// The ranks that split a layer between them.
const GROUP: usize = 8;

/// Layers of tensor and data parallelism. With `rank`, layers also trade a tensor with a neighbour,
/// so that no two ranks have the same program.
fn program(operators: usize, rank: Option<usize>) -> Result<Program> {
    let mut program = Program::new();
    program.declare_input("v0", TensorSpec::new(DType::F32, Shape::new(&[64, 64])?));
    program
        .declare_ring(1, (0..RANKS).step_by(GROUP).map(|first| (first..first + GROUP).collect()).collect());
    for index in 0..operators {
        let (x, y) = (format!("v{index}"), format!("v{}", index + 1));
        let unary = |name| OpDesc::new(name).input("X", &x).output("Out", &y);
        let transfer =
            |op: OpDesc, rank: usize| op.attr("peer", rank as i64 ^ 1).attr("use_calc_stream", true);
        program.push(match (index % 5, rank) {
            (0, _) => unary("matmul_v2").input("Y", "v0"),
            (1, _) => unary("c_allreduce_sum").attr("ring_id", 1).attr("use_calc_stream", true),
            (2, _) => unary("relu"),
            (3, Some(rank)) if rank % 2 == 0 => transfer(OpDesc::new("send_v2").input("X", &x), rank),
            (3, Some(rank)) => {
                transfer(OpDesc::new("recv_v2").output("Out", &x).attr("out_shape", vec![64, 64]), rank)
            }
            (3, None) => OpDesc::new("c_broadcast").input("X", &x).output("Out", &x),
            _ => OpDesc::new("c_allreduce_sum").input("X", format!("v{}", index - 1)).output("Out", &y),
        });
    }
    Ok(program)
}

/// The time in the verifier, and the most memory in use. Programs are made and freed one at a time,
/// outside that time.
fn measure(operators: usize, per_rank: bool) -> Result<(Duration, usize)> {
    heap::PEAK_BYTES.store(heap::BYTES.load(Relaxed), Relaxed);
    let (shared, mut verifier, mut time) =
        (Arc::new(program(operators, None)?), Verifier::new(RANKS)?, Duration::ZERO);
    // The verifier keeps the last program of each form, and would otherwise be the one to free it.
    let mut last = [Arc::clone(&shared), Arc::clone(&shared)];
    for rank in 0..RANKS {
        let program = if per_rank { Arc::new(program(operators, Some(rank))?) } else { Arc::clone(&shared) };
        let start = Instant::now();
        verifier.add_rank(&program, None, [])?;
        time += start.elapsed();
        drop(std::mem::replace(&mut last[rank % 2], program));
    }
    let start = Instant::now();
    let report = verifier.finish()?;
    time += start.elapsed();
    let calls_per_layer = RANKS / GROUP + 1 + if per_rank { RANKS / 2 } else { 1 };
    assert_eq!((report.calls(), report.undecided().count()), (operators / 5 * calls_per_layer, 0));
    Ok((time, heap::PEAK_BYTES.load(Relaxed)))
}

fn main() -> Result<()> {
    for (per_rank, title) in [(false, "one program"), (true, "a program each")] {
        for operators in [1_000, 10_000] {
            let (time, peak) = measure(operators, per_rank)?;
            let (seconds, mebibytes) = (time.as_secs_f64(), peak as f64 / f64::from(1 << 20));
            println!("{RANKS} ranks, {title} of {operators} operators: {seconds:.2} s, {mebibytes:.1} MiB");
        }
    }
    Ok(())
}
