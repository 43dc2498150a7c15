//! Calls that are queued on a device: when their deadlines start, and what becomes of their memory.

use std::ffi::c_void;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use ringops::{
    DType, ErrorKind, Executor, OpDesc, Place, Plan, Reduction, Registry, Result, Runtime, RuntimeOptions,
    Stream, Task, internal,
};

use crate::support::sketch::sketch;
use crate::support::vendor::{self, Fabric, Queue};
use crate::support::{TIMEOUT, processes, with_place};
use crate::{assert_fails, under_both_flags};

const DEADLINE: Duration = Duration::from_secs(2);

fn on_two_ranks(timeout: Duration, body: impl Fn(&Runtime) + Sync) {
    let (fabric, both_are_done) = (Fabric::default(), Barrier::new(2));
    under_both_flags(2, |options| {
        let runtime =
            vendor::register(options, &fabric).place(vendor::PLACE).timeout(timeout).start().unwrap();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&runtime)));
        both_are_done.wait();
        outcome.unwrap();
    });
}

/// Keeps a simulated stream busy until the result is dropped.
fn occupy(stream: &Stream) -> Sender<()> {
    let (busy, released) = mpsc::channel();
    stream.native::<Queue>().unwrap().launch(move || _ = released.recv());
    busy
}

fn bytes_held(runtime: &Runtime) -> usize {
    runtime.device_context().stream().native::<Queue>().unwrap().usage().bytes_held
}

/// Keeps the calc stream busy for longer than the deadline.
fn compute(runtime: &Runtime) {
    extern "C" fn sleep(_: *mut c_void) {
        thread::sleep(DEADLINE * 3 / 2);
    }
    if let Ok(queue) = runtime.device_context().stream().native::<Queue>() {
        return queue.launch(|| sleep(ptr::null_mut()));
    }
    let _current = cudarc::driver::CudaContext::new(0).unwrap();
    // SAFETY: the function ignores its argument, and both calls name the default stream.
    unsafe {
        cudarc::driver::sys::cuLaunchHostFunc(ptr::null_mut(), Some(sleep), ptr::null_mut())
            .result()
            .unwrap();
        internal::follow_cuda_stream(runtime, 0).unwrap();
    }
}

fn sum_after_long_compute(runtime: &Runtime) {
    let (group, rank) = (runtime.new_group(&[0, 1]).unwrap(), runtime.rank() as i32);
    let mut data = runtime.upload(&[rank, 10 + rank][..]).unwrap();
    group.ring().all_reduce(&mut data, Reduction::Sum).unwrap();
    compute(runtime);
    group.ring().all_reduce(&mut data, Reduction::Sum).unwrap();
    compute(runtime);
    let data = group.all_reduce(data, Reduction::Sum).and_then(Task::wait).unwrap();
    assert_eq!(runtime.download(&data).unwrap().as_slice::<i32>().unwrap(), [4, 84]);
}

#[test]
fn compute_before_a_call_does_not_count_towards_its_deadline() {
    on_two_ranks(DEADLINE, sum_after_long_compute);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_compute_before_a_call_does_not_count_towards_its_deadline() {
    processes::run(2, true, |options| {
        let start = |options: RuntimeOptions| with_place(options, Place::Cuda(0)).start().unwrap();
        // A process's first use of the GPU and its libraries can take longer than the deadline.
        let warm = start(options.clone().timeout(TIMEOUT));
        warm.world().unwrap().all_reduce(&mut [1_i32][..], Reduction::Sum).unwrap();
        sum_after_long_compute(&start(options.timeout(DEADLINE)));
    });
}

#[test]
fn calls_on_another_ring_do_not_put_a_deadline_off() {
    on_two_ranks(DEADLINE, |runtime| {
        let (idle, busy) = (runtime.new_group(&[0, 1]).unwrap(), runtime.world().unwrap());
        let _unmet = (runtime.rank() == 0).then(|| idle.recv(DType::U8, &[1], 1).unwrap());
        let start = Instant::now();
        let calls = std::iter::repeat_with(|| busy.all_reduce(&mut [1_u8][..], Reduction::Max));
        let outcome: Result<()> = calls.take_while(|_| start.elapsed() < TIMEOUT).collect();
        assert_fails(outcome, ErrorKind::Timeout, &["timed out after 2s"]);
    });
}

/// `call` fails with a mismatch while compute keeps its work from starting, and drops its buffers.
fn assert_frees_wait_for_the_stream(call: fn(&Runtime, Reduction) -> Result<()>) {
    on_two_ranks(TIMEOUT, |runtime| {
        runtime.world().unwrap();
        let (before, busy) = (bytes_held(runtime), occupy(runtime.device_context().stream()));
        let reduction = [Reduction::Sum, Reduction::Max][runtime.rank()];
        assert_fails(call(runtime, reduction), ErrorKind::Mismatch, &["the reduction"]);
        assert!(bytes_held(runtime) >= before + 4000);
        drop(busy);
        let start = Instant::now();
        while bytes_held(runtime) > before {
            assert!(start.elapsed() < TIMEOUT, "the memory is never freed");
            thread::sleep(Duration::from_millis(5));
        }
    });
}

#[test]
fn a_failed_task_keeps_its_tensor_until_its_work_has_ended() {
    assert_frees_wait_for_the_stream(|runtime, reduction| {
        let group = runtime.new_group(&[0, 1])?;
        group.all_reduce(runtime.upload(&[1_i32; 1000][..])?, reduction)?.wait().map(drop)
    });
}

#[test]
fn a_task_that_is_polled_until_it_fails_keeps_its_tensor_too() {
    assert_frees_wait_for_the_stream(|runtime, reduction| {
        let group = runtime.new_group(&[0, 1])?;
        let task = group.all_reduce(runtime.upload(&[1_i32; 1000][..])?, reduction)?;
        while !task.is_done()? {
            thread::yield_now();
        }
        Ok(())
    });
}

#[test]
fn a_failure_that_a_future_has_returned_is_not_reported_again() {
    on_two_ranks(TIMEOUT, |runtime| {
        let (group, data) = (runtime.new_group(&[0, 1]).unwrap(), runtime.upload(&[1_i32][..]).unwrap());
        let busy = occupy(runtime.device_context().stream());
        let mut task = group.all_reduce(data, [Reduction::Sum, Reduction::Max][runtime.rank()]);
        while let Ok(pending) = &mut task {
            if let Poll::Ready(outcome) = Pin::new(pending).poll(&mut Context::from_waker(Waker::noop())) {
                task = Err(outcome.unwrap_err());
            }
        }
        assert_fails(task, ErrorKind::Mismatch, &["the reduction"]);
        drop(busy);
        // Long enough for the watchdog to look again.
        thread::sleep(Duration::from_millis(200));
        runtime.synchronize().unwrap();
    });
}

#[test]
fn a_failed_call_keeps_its_staged_copies_until_its_work_has_ended() {
    assert_frees_wait_for_the_stream(|runtime, reduction| {
        runtime.world()?.all_reduce(&mut [1_i32; 1000][..], reduction)
    });
}

#[test]
fn a_failed_plan_keeps_its_buffers_until_its_work_has_ended() {
    assert_frees_wait_for_the_stream(|runtime, reduction| {
        let name = if reduction == Reduction::Sum { "sum" } else { "max" };
        let program =
            sketch(&format!("input x int32 [1000]; x = c_allreduce_{name} x use_calc_stream=false"));
        let mut executor = Executor::new(Plan::new(runtime, &program, &["x"])?);
        executor.feed("x", &[1_i32; 1000][..])?;
        executor.run()
    });
}

#[test]
fn later_compute_waits_for_a_failed_call_on_a_borrowed_tensor() {
    on_two_ranks(TIMEOUT, |runtime| {
        let manager = runtime.context_manager();
        runtime.set_flag(crate::support::UNIFIED, true);
        manager.create_comm_context(runtime.store(), "0", runtime.rank(), 2).unwrap();
        let busy = occupy(manager.get("0").unwrap().device_context().stream());
        let name = ["c_allreduce_sum", "c_allreduce_max"][runtime.rank()];
        let op = Registry::builtin().create(&OpDesc::new(name).attr("use_calc_stream", false)).unwrap();
        let mut data = runtime.upload(&[1_i32; 1000][..]).unwrap();
        assert_fails(op.call(runtime).in_place(&mut data).run(), ErrorKind::Mismatch, &["the reduction"]);

        let (is_released, (report, seen)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let flag = Arc::clone(&is_released);
        let context = runtime.device_context();
        context.stream().native::<Queue>().unwrap().launch(move || report.send(flag.load(SeqCst)).unwrap());
        thread::sleep(Duration::from_millis(100));
        is_released.store(true, SeqCst);
        drop(busy);
        assert!(seen.recv_timeout(TIMEOUT).unwrap());
    });
}
