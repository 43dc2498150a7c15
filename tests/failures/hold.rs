//! A program that waits for a device's stream by itself never gets past a failed call unawares.

use std::sync::Barrier;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use ringops::{ErrorKind, Reduction, Runtime, Task};

use crate::assert_fails;
use crate::support::vendor::{self, Fabric, Queue};
use crate::support::{TIMEOUT, assert_mentions, on_threads, processes};

/// Rank 0 launches a sum, and then rank 1 a maximum, which is refused. `then` gets rank 0's runtime, and a
/// signal from its stream that the call has ended.
fn after_a_mismatch(then: impl Fn(&Runtime, Receiver<()>) + Sync) {
    let (fabric, both) = (Fabric::default(), Barrier::new(2));
    on_threads(2, |options| {
        let runtime = vendor::register(options, &fabric).place(vendor::PLACE).start().unwrap();
        runtime.hold_failed_calls();
        let group = runtime.new_group(&[0, 1]).unwrap();
        let data = runtime.upload(&[runtime.rank() as i32, 7][..]).unwrap();
        if runtime.rank() == 1 {
            both.wait();
            assert_fails(group.all_reduce(data, Reduction::Max), ErrorKind::Mismatch, &["sum", "max"]);
        } else {
            let _output = group.all_reduce(data, Reduction::Sum).and_then(Task::join_calc_stream).unwrap();
            let (signal, has_ended) = mpsc::channel();
            let stream = runtime.device_context().stream().clone();
            stream.native::<Queue>().unwrap().launch(move || _ = signal.send(()));
            both.wait();
            then(&runtime, has_ended);
        }
        both.wait();
    });
}

#[test]
fn a_failed_call_blocks_its_stream_until_its_error_is_returned() {
    after_a_mismatch(|runtime, has_ended| {
        assert!(has_ended.recv_timeout(Duration::from_millis(500)).is_err());
        assert_fails(runtime.synchronize(), ErrorKind::Mismatch, &["sum", "max"]);
        has_ended.recv_timeout(TIMEOUT).unwrap();
    });
}

#[test]
fn a_process_that_only_waits_for_the_stream_ends_with_the_cause() {
    let read =
        |_| after_a_mismatch(|_, has_ended| println!("read it: {:?}", has_ended.recv_timeout(TIMEOUT)));
    let output = processes::spawn(1, false, read).unwrap().remove(0).wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(!String::from_utf8_lossy(&output.stdout).contains("read it"));
    assert_mentions(String::from_utf8_lossy(&output.stderr), &["ranks disagree", "rank 0 ends here"]);
}
