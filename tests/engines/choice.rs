use ringops::{ErrorKind, Reduction};

use crate::on_hosts;
use crate::support::assert_mentions;

#[test]
fn a_ring_on_one_host_of_several_needs_no_network() {
    let sums = on_hosts(&[0, 1, 0, 1], |options| {
        let runtime = options.engine("shm").start().unwrap();
        let mut value = [1 << runtime.rank()];
        runtime.create_ring(1, &[runtime.rank() % 2 + 2, runtime.rank() % 2]).unwrap();
        runtime.ring(1).unwrap().all_reduce(&mut value[..], Reduction::Sum).unwrap();
        runtime.finish().unwrap();
        value[0]
    });
    assert_eq!(sums, [5, 10, 5, 10]);
}

#[test]
fn shm_is_refused_across_hosts() {
    for cause in on_hosts(&[0, 0, 1], |options| options.engine("shm").start()?.world().map(drop)) {
        assert_mentions(cause.unwrap_err(), &["spans 2 hosts", "the shm engine stays on one host"]);
    }
}

#[test]
fn an_unknown_engine_is_told_the_known_ones() {
    let cause = on_hosts(&[0], |options| options.engine("glue").start().err()).remove(0).unwrap();
    assert_eq!(cause.kind(), ErrorKind::Unavailable);
    assert_mentions(cause, &["`glue`", "shm, gloo, nccl"]);
}

#[test]
#[cfg(not(feature = "gloo"))]
fn a_build_without_gloo_says_how_to_get_it() {
    let named = on_hosts(&[0], |options| options.engine("gloo").start().map(drop));
    let needed = on_hosts(&[0, 1], |options| options.start()?.world().map(drop));
    for cause in named.into_iter().chain(needed) {
        assert_mentions(cause.unwrap_err(), &["libgloo-dev", "--features gloo"]);
    }
}
