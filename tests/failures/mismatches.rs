//! One rank's call differs from the others' in one field. Every rank must hear of both sides.

use ringops::operator::CallKind::{self, *};
use ringops::{
    DType, ErrorKind, Executor, OpDesc, Place, Plan, Program, Reduction, Result, Ring, Runtime, Tensor,
};

use crate::support::{on_bare_ranks, on_ranks, vendor};
use crate::{assert_fails, on_each_device, under_both_flags};

const COLLECTIVES: [CallKind; 8] =
    [AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, Scatter, AllToAll, Barrier];
/// Counts that two and three ranks divide: one that shares a cache line with its stamp, and one
/// that takes several slots.
const COUNTS: [usize; 2] = [6, 120_000];

/// One rank's call.
#[derive(Clone, Copy)]
struct Side {
    kind: CallKind,
    dtype: DType,
    count: usize,
    reduction: Reduction,
    root: usize,
}

impl Side {
    fn new(kind: CallKind, count: usize) -> Self {
        Self { kind, dtype: DType::F32, count, reduction: Reduction::Sum, root: 0 }
    }

    fn reduces(self) -> bool {
        matches!(self.kind, AllReduce | Reduce | ReduceScatter)
    }

    fn is_rooted(self) -> bool {
        matches!(self.kind, Reduce | Broadcast | Scatter)
    }

    fn describe(self) -> String {
        let part = |present, text| if present { text } else { String::new() };
        [
            self.kind.to_string(),
            part(self.reduces(), format!("({})", self.reduction)),
            part(self.kind != Barrier, format!(" of {} {}", self.count, self.dtype)),
            part(self.is_rooted(), format!(" with root {}", self.root)),
        ]
        .concat()
    }

    fn zeros(self, count: usize) -> Tensor {
        Tensor::zeros(self.dtype, &[count]).unwrap()
    }

    fn call(self, runtime: &Runtime, ring: &Ring<'_>) -> Result<()> {
        let Self { kind, count, reduction, root, .. } = self;
        let output_count = match kind {
            AllGather => count * ring.size(),
            ReduceScatter | Scatter => count / ring.size(),
            _ => count,
        };
        let input = &runtime.upload(&self.zeros(count))?;
        let output = &mut runtime.upload(&self.zeros(output_count))?;
        match kind {
            AllReduce => ring.all_reduce((input, output), reduction),
            Reduce => ring.reduce((input, output), reduction, root),
            ReduceScatter => ring.reduce_scatter(input, output, reduction),
            AllGather => ring.all_gather((input, output)),
            Broadcast => ring.broadcast((input, output), root),
            Scatter => ring.scatter(input, output, root),
            AllToAll => ring.all_to_all(input, output),
            Send => ring.send(input, 1),
            Recv => ring.recv(output, 0),
            _ => ring.barrier(),
        }
    }

    fn operator(self) -> String {
        match self.kind {
            AllReduce => format!("c_allreduce_{}", self.reduction),
            Broadcast => "c_broadcast".to_owned(),
            _ => "c_allgather".to_owned(),
        }
    }

    /// Runs a plan whose operator 1 makes the call.
    fn run_plan(self, runtime: &Runtime, on_calc_stream: bool) -> Result<()> {
        let (mut program, x) = (Program::new(), self.zeros(self.count));
        let op = OpDesc::new(self.operator()).input("X", "y").output("Out", "z");
        let op = if self.is_rooted() { op.attr("root", self.root as i64) } else { op };
        let copy = |to| OpDesc::new("scale").input("X", "x").output("Out", to);
        program.declare_input("x", *x.spec()).push(copy("y"));
        program.push(op.attr("use_calc_stream", on_calc_stream)).push(copy("overlapped"));
        let mut executor = Executor::new(Plan::new(runtime, &program, &["z"])?);
        executor.feed("x", &x)?;
        executor.run().inspect_err(|_| assert!(executor.fetch("z").is_err()))
    }
}

/// What most ranks call, what one calls instead, and the field in which those differ.
#[derive(Clone, Copy)]
struct Case {
    usual: Side,
    odd: Side,
    field: &'static str,
}

impl Case {
    /// Every way to differ from `usual` in one field, with these operators to choose from.
    fn all(usual: Side, operators: &[CallKind]) -> Vec<Self> {
        let has_data = usual.kind != Barrier;
        let fields = [
            (has_data, "dtype", Side { dtype: DType::I32, ..usual }),
            (has_data, "count", Side { count: usual.count + 6, ..usual }),
            (has_data, "count", Side { count: 0, ..usual }),
            (usual.reduces(), "reduction", Side { reduction: Reduction::Max, ..usual }),
            (usual.is_rooted(), "root", Side { root: 1, ..usual }),
        ];
        let operators =
            operators.iter().map(|&kind| (kind != usual.kind, "operator", Side { kind, ..usual }));
        let applicable = fields.into_iter().chain(operators).filter(|(applies, ..)| *applies);
        applicable.map(|(_, field, odd)| Self { usual, odd, field }).collect()
    }

    /// Has each rank `act` on its side, which messages write as `describe` does.
    fn check(
        self,
        runtime: &Runtime,
        odd_rank: usize,
        describe: fn(Side) -> String,
        act: &dyn Fn(Side) -> Result<()>,
    ) {
        let parts = [
            format!("ranks disagree on the {} on ring", self.field),
            format!("rank {odd_rank} is in {}", describe(self.odd)),
            format!(" is in {}", describe(self.usual)),
        ];
        let outcome = act(if runtime.rank() == odd_rank { self.odd } else { self.usual });
        assert_fails(outcome, ErrorKind::Mismatch, &parts.each_ref().map(String::as_str));
    }

    fn check_plan(self, runtime: &Runtime, odd_rank: usize, on_calc_stream: bool) {
        let describe = |side: Side| format!("op 1 ({}), {}", side.operator(), side.describe());
        self.check(runtime, odd_rank, describe, &|side| side.run_plan(runtime, on_calc_stream));
    }
}

/// Tries each case on a ring of its own, every other one after a call that all agree on.
fn check_calls(runtime: &Runtime, cases: &[Case]) {
    let members = Vec::from_iter(0..runtime.size());
    for (index, case) in cases.iter().enumerate() {
        let ring_id = index as u32 + 1;
        case.check(runtime, index % runtime.size(), Side::describe, &|side| {
            runtime.create_ring(ring_id, &members)?;
            let ring = runtime.ring(ring_id)?;
            if index / runtime.size() % 2 == 1 {
                case.usual.call(runtime, &ring)?;
            }
            side.call(runtime, &ring)
        });
        runtime.destroy_ring(ring_id);
    }
}

#[test]
fn every_field_of_every_collective() {
    let sides = COLLECTIVES.into_iter().flat_map(|kind| COUNTS.map(|count| Side::new(kind, count)));
    let cases: Vec<_> = sides.flat_map(|usual| Case::all(usual, &COLLECTIVES)).collect();
    for size in [2, 3] {
        on_bare_ranks(Place::Cpu, size, |runtime| check_calls(runtime, &cases));
    }
}

#[test]
fn every_field_of_every_collective_on_a_device() {
    let sides = COLLECTIVES.map(|kind| Side::new(kind, COUNTS[0]));
    let cases: Vec<_> = sides.into_iter().flat_map(|usual| Case::all(usual, &[AllGather, Barrier])).collect();
    on_bare_ranks(vendor::PLACE, 3, |runtime| check_calls(runtime, &cases));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_every_field_of_a_call() {
    let mut cases = Case::all(Side::new(AllReduce, COUNTS[1]), &[AllGather]);
    cases.extend(Case::all(Side::new(Broadcast, COUNTS[0]), &[]).pop());
    on_bare_ranks(Place::Cuda(0), 2, |runtime| check_calls(runtime, &cases));
}

#[test]
fn every_field_in_a_plan() {
    let sides = [Side::new(AllReduce, COUNTS[0]), Side::new(Broadcast, COUNTS[1])];
    let cases = sides.into_iter().flat_map(|usual| Case::all(usual, &[AllReduce, Broadcast, AllGather]));
    for (index, case) in cases.enumerate() {
        for place in [Place::Cpu, vendor::PLACE] {
            for on_calc_stream in [true, false] {
                on_bare_ranks(place, 3, |runtime| case.check_plan(runtime, index % 3, on_calc_stream));
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_dtypes_differ_in_a_plan() {
    let case = Case::all(Side::new(AllReduce, COUNTS[1]), &[])[0];
    on_bare_ranks(Place::Cuda(0), 2, |runtime| case.check_plan(runtime, 1, false));
}

on_each_device! {
    #[vendor]
    fn a_send_and_its_receive_differ(place) {
        on_bare_ranks(place, 2, |runtime| {
            for (ring_id, Case { usual, odd, field }) in (0..).zip(Case::all(Side::new(Send, 6), &[])) {
                let sides = [usual, Side { kind: Recv, ..odd }];
                let outcome = runtime
                    .create_ring(ring_id, &[0, 1])
                    .and_then(|()| sides[runtime.rank()].call(runtime, &runtime.ring(ring_id)?));
                let [send, recv] = sides.map(Side::describe);
                let both = format!("rank 0 is in {send} to rank 1, but rank 1 is in {recv} from rank 0");
                assert_fails(outcome, ErrorKind::Mismatch, &[field, &both]);
            }
        });
    }
}

#[test]
fn tasks_that_differ_give_no_tensor_back() {
    for place in [Place::Cpu, vendor::PLACE] {
        on_bare_ranks(place, 3, |runtime| {
            let dtype = if runtime.rank() == 1 { DType::I32 } else { DType::F32 };
            let data = runtime.upload(&Tensor::zeros(dtype, &[4]).unwrap()).unwrap();
            let outcome = runtime
                .new_group(&[2, 0, 1])
                .and_then(|group| group.all_reduce(data, Reduction::Sum)?.wait());
            assert_fails(
                outcome,
                ErrorKind::Mismatch,
                &["rank 1 is in all_reduce(sum) of 4 int32", "4 float32"],
            );
        });
    }
}

#[test]
fn a_call_too_many_is_named_when_the_peer_leaves() {
    on_ranks(Place::Cpu, 2, |runtime| {
        if runtime.rank() == 0 {
            let outcome = runtime.ring(0).unwrap().barrier();
            assert_fails(
                outcome,
                ErrorKind::PeerLost,
                &["rank 1 ", "rank 0 waits for it in barrier on ring 0"],
            );
        }
    });
}

#[test]
fn ranks_disagree_on_a_rings_size() {
    let outcomes = under_both_flags(3, |options| {
        let runtime = options.start()?;
        let size = if runtime.rank() == 1 { 2 } else { 3 };
        runtime.context_manager().create_comm_context(runtime.store(), "7", runtime.rank(), size)
    });
    for outcome in outcomes {
        assert_fails(outcome, ErrorKind::Mismatch, &["the size of ring 7", "has 3, but rank 1 has 2"]);
    }
}

#[test]
fn dropping_a_task_does_not_hide_that_a_joined_one_failed() {
    let queued = std::sync::Barrier::new(2);
    on_ranks(vendor::PLACE, 2, |runtime| {
        let group = runtime.split(&runtime.world().unwrap(), Some(0), 0).unwrap().unwrap();
        let sum = |count| group.all_reduce(runtime.upload(&vec![1.5_f32; count][..])?, Reduction::Sum);
        if runtime.rank() == 0 {
            let (first, second) = (sum(4).unwrap(), sum(4).unwrap());
            let output = first.join_calc_stream().unwrap();
            queued.wait();
            drop(second);
            assert_fails(runtime.download(&output), ErrorKind::Mismatch, &["count"]);
        } else {
            queued.wait();
            assert_fails(sum(5).and_then(ringops::Task::wait), ErrorKind::Mismatch, &["count"]);
        }
    });
}

#[test]
fn the_output_of_a_failed_call_is_not_passed_on_through_another_ring() {
    let queued = std::sync::Barrier::new(2);
    on_ranks(vendor::PLACE, 2, |runtime| {
        let [group, other] =
            [(); 2].map(|()| runtime.split(&runtime.world().unwrap(), Some(0), 0).unwrap().unwrap());
        let values = |count| runtime.upload(&vec![1.5 + runtime.rank() as f32; count]).unwrap();
        let sum = |count| group.all_reduce(values(count), Reduction::Sum);
        let passed_on = if runtime.rank() == 0 {
            let (first, second) = (sum(4).unwrap(), sum(4).unwrap());
            let output = first.join_calc_stream().unwrap();
            queued.wait();
            drop(second);
            output
        } else {
            queued.wait();
            assert_fails(sum(5).and_then(ringops::Task::wait), ErrorKind::Mismatch, &["count"]);
            values(4)
        };
        let outcome = other.all_reduce(passed_on, Reduction::Sum).and_then(ringops::Task::wait);
        assert!(outcome.expect_err("no result").to_string().contains("count"));
    });
}
