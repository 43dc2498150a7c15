//! Rings, groups and tasks move between threads, outlive their runtime, and can be awaited.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};
use std::time::Duration;

use ringops::{DType, ErrorKind, Flags, Reduction};

use crate::on_each_device;
use crate::support::{UNIFIED, on_bare_ranks, on_threads, with_flag};

/// The smallest executor: it polls again only when it is woken.
fn block_on<F: Future + Send + 'static>(future: F) -> F::Output {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (waker, mut future) = (Arc::new(Unpark(thread::current())).into(), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn a_ring_keeps_its_rank_in_the_job_on_another_thread() {
    for unified in [true, false] {
        let sums = on_threads(3, |options| {
            let ring = with_flag(options, unified).start().unwrap().world().unwrap();
            let sum = move || {
                thread::sleep(Duration::from_millis(30 * ring.rank() as u64));
                let mut total = [10_i32.pow(ring.rank() as u32)];
                ring.all_reduce(&mut total, Reduction::Sum).map(|()| total[0])
            };
            thread::spawn(sum).join().unwrap().unwrap()
        });
        assert_eq!(sums, [111; 3]);
    }
}

#[test]
fn threads_share_a_runtime_and_use_a_ring_each() {
    for unified in [true, false] {
        on_threads(2, |options| {
            let runtime = options.flags(Flags::default().with(UNIFIED, unified)).start().unwrap();
            let sum = |ring_id: u32| {
                runtime.world().unwrap();
                runtime.create_ring(ring_id, &[0, 1]).unwrap();
                for round in 0..50 {
                    let mut total = [ring_id * (round + runtime.rank() as u32)];
                    runtime.ring(ring_id).unwrap().all_reduce(&mut total, Reduction::Sum).unwrap();
                    assert_eq!(total, [ring_id * (2 * round + 1)]);
                }
            };
            thread::scope(|scope| (1..4).for_each(|ring_id| drop(scope.spawn(move || sum(ring_id)))));
        });
    }
}

on_each_device! {
    #[vendor]
    fn a_task_is_a_future(place) {
        on_bare_ranks(place, 2, |runtime| {
            let (group, rank) = (runtime.new_group(&[0, 1]).unwrap(), runtime.rank());
            let data = runtime.upload(&[1 + rank as i32, 10]).unwrap();
            let odd = runtime.upload(&ringops::Tensor::zeros(DType::F32, &[1 + rank]).unwrap()).unwrap();
            thread::sleep(Duration::from_millis(100 * rank as u64));
            let (twice, mismatch) = block_on(async move {
                let once = group.all_reduce(data, Reduction::Sum).unwrap().await.unwrap();
                let twice = group.all_reduce(once, Reduction::Sum).unwrap().await.unwrap();
                (twice, async { group.all_reduce(odd, Reduction::Sum)?.await }.await)
            });
            assert_eq!(mismatch.unwrap_err().kind(), ErrorKind::Mismatch);
            assert_eq!(runtime.download(&twice).unwrap().as_slice::<i32>().unwrap(), [6, 40]);
        });
    }
}
