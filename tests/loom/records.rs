//! The monitor's records, which others read without a lock while their owner rewrites them.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::cells::ErrorCell;
use crate::error::{Error, ErrorKind};
use crate::explore;
use crate::lanes::{Counters, Log};
use crate::payloads::{Label, RankSet, ShapeCode, Signature, Site, SiteId, TypeInfo};
use crate::stall_record::{Stall, StallCounters, StallRecord};

/// Holds only atomics.
trait Record {}
impl Record for ErrorCell {}
impl Record for Log {}
impl Record for StallRecord {}

/// A record as it first lies in shared memory. It is made in place, since loom's threads have small stacks.
fn zeroed<R: Record>() -> Box<R> {
    // SAFETY: the atomics are valid as zeros.
    unsafe { Box::from_raw(std::alloc::alloc_zeroed(std::alloc::Layout::new::<R>()).cast()) }
}

#[test]
fn the_first_error_is_read_whole_or_not_at_all() {
    const ERRORS: [(ErrorKind, &str); 2] = [(ErrorKind::Mismatch, "ab"), (ErrorKind::Timeout, "cde")];
    explore(3, zeroed::<ErrorCell>, |cell, rank| match ERRORS.get(rank) {
        Some(&(kind, message)) => cell.put(rank, &Error::new(kind, message)),
        None => assert!(cell.get().is_none_or(|got| ERRORS.contains(&(got.kind(), &got.to_string())))),
    });
}

/// Posts the entry with this number, in a lane of one entry. Every field holds that number plus one.
fn post(log: &Log, number: u64) {
    let word = number + 1;
    let signature =
        Signature { kind: word as u8, count: word as usize, info: TypeInfo { shape: ShapeCode(word) } };
    let label = Label { name: [word; 4], position: 0, site: Site::Unknown };
    log.post(1, word, &signature, &label, SiteId(word as u32));
}

fn log_with_one_entry() -> Box<Log> {
    let log = zeroed();
    post(&log, 0);
    log
}

fn finish_and_post_another(log: &Log) {
    log.finished.store(1, Release);
    post(log, 1);
}

/// Reads the last entry as a peer does, and asserts that it is whole unless it has finished.
fn check_last_entry(log: &Log) {
    let posted = log.posted.load(Acquire);
    let record = log.read(posted - 1, 1);
    if !log.has_finished(posted - 1) {
        let Signature { kind, count, info } = record.signature;
        let fields = [record.call, kind.into(), count as u64, info.shape.0, record.site.0.into()];
        assert_eq!((fields, record.label.name), ([posted; 5], [posted; 4]));
    }
}

#[test]
fn an_entry_that_is_overwritten_shows_as_finished() {
    explore(2, log_with_one_entry, |log, rank| match rank {
        0 => check_last_entry(log),
        _ => finish_and_post_another(log),
    });
}

#[test]
fn so_it_does_in_the_relays_copy() {
    explore(2, log_with_one_entry, |log, rank| match rank {
        0 => {
            let (copy, mirror) = (log.copy_since(&mut Counters::default(), 1, None), zeroed::<Log>());
            mirror.replay(&copy.unwrap(), 1, None);
            check_last_entry(&mirror);
        }
        _ => finish_and_post_another(log),
    });
}

#[test]
fn and_while_the_relay_overwrites_it_on_another_host() {
    let new_memory = || {
        let log = log_with_one_entry();
        finish_and_post_another(&log);
        (log.copy_since(&mut Counters::default(), 1, None).unwrap(), log_with_one_entry())
    };
    explore(2, new_memory, |(copy, mirror), rank| match rank {
        // Loom misses the race if the reader starts, since the relay loads each word before it writes it.
        0 => mirror.replay(copy, 1, None),
        _ => check_last_entry(mirror),
    });
}

/// Those of two epochs differ in every field.
fn stall_of(epoch: u64) -> Stall {
    Stall {
        waiting_for: RankSet([epoch]),
        calls: epoch.to_string(),
        site: SiteId(epoch as u32),
        is_only_caller: epoch == 1,
        is_behind_queued_calls: epoch != 1,
    }
}

/// Begins the stall of this odd epoch, in a record whose epoch is the one before.
///
/// A rank counts epochs with `SeqCst`. Loom would then never let a `SeqCst` load return an older one, though ARM
/// may make that load before the relaxed ones that precede it.
fn begin_stall(record: &StallRecord, epoch: u64) {
    record.write(&stall_of(epoch));
    record.epoch.fetch_add(1, AcqRel);
}

fn stalled() -> Box<StallRecord> {
    let record = zeroed();
    begin_stall(&record, 1);
    record
}

fn stall_anew(record: &StallRecord) {
    record.epoch.fetch_add(1, AcqRel);
    begin_stall(record, 3);
}

#[test]
fn a_stall_is_never_mixed_with_the_next() {
    explore(2, stalled, |record, rank| match rank {
        0 => assert!(record.read_in(1).is_none_or(|stall| stall == stall_of(1))),
        _ => stall_anew(record),
    });
}

#[test]
fn nor_is_it_in_the_relays_copy() {
    explore(2, stalled, |record, rank| match rank {
        0 => {
            let (_, stall) = record.copy_since(StallCounters::default());
            assert!(stall.is_none_or(|stall| stall == stall_of(1) || stall == stall_of(3)));
        }
        _ => stall_anew(record),
    });
}
