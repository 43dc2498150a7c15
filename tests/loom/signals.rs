//! Slots, channels and wake-ups.
//!
//! A slot's data is a loom cell, so any access that the signals do not order is reported. Sleeps
//! have no time limit here, so a lost wake-up is a deadlock.

use std::convert::Infallible;
use std::time::Duration;

use loom::cell::Cell;

use crate::signal::{CHANNEL_SLOTS, COLLECTIVE_SLOTS, EventCount, Inflow, Outflow, Receipt, Stamp, Steps};

const DIGEST: u64 = 0x5eed << 32;

#[derive(Default)]
struct Slot {
    stamp: Stamp,
    data: Cell<u64>,
}

/// What the ranks share. Slots and receipts are indexed by the rank that writes them.
#[derive(Default)]
struct Memory {
    wakeup: EventCount,
    collectives: [[Slot; COLLECTIVE_SLOTS]; 2],
    channels: [[Slot; CHANNEL_SLOTS]; 2],
    receipts: [Receipt; 2],
}

impl Memory {
    /// As the monitor waits: it rings for what this rank has published, and then sleeps.
    fn wait(&self, mut ready: impl FnMut() -> bool) {
        if !ready() {
            self.wakeup.notify_all();
            while !self.wakeup.sleep(Duration::MAX, &mut ready) {}
        }
    }

    /// As the monitor waits for what all ranks publish.
    fn wait_for_all(&self, mut have_all: impl FnMut() -> bool) {
        if !self.wakeup.notify_if_last(&mut have_all) {
            while !self.wakeup.sleep(Duration::MAX, &mut have_all) {}
        }
    }
}

fn explore(size: usize, rank: fn(&Memory, usize)) {
    crate::explore(size, Memory::default, rank);
}

#[test]
fn no_sleeper_misses_what_was_published() {
    explore(3, |memory, rank| {
        let slot = &memory.collectives[0][0];
        if rank == 0 {
            slot.data.set(7);
            slot.stamp.publish(1, DIGEST, 0);
            memory.wakeup.notify_all();
        } else {
            while !memory.wakeup.sleep(Duration::MAX, || slot.stamp.shows(1, DIGEST)) {}
            assert_eq!(slot.data.get(), 7);
            assert!(!slot.stamp.shows(1, 2 * DIGEST) && !slot.stamp.shows(2, DIGEST));
        }
    });
}

#[test]
fn the_last_rank_to_come_wakes_the_others() {
    explore(3, |memory, rank| {
        let slots = &memory.collectives[0][..3];
        slots[rank].stamp.publish(1, DIGEST, 0);
        memory.wait_for_all(|| slots.iter().all(|slot| slot.stamp.shows(1, DIGEST)));
    });
}

#[test]
fn a_collective_reuses_a_slot_only_after_its_reader() {
    explore(2, |memory, rank| {
        let value = |rank: usize, step: u64| 10 * step + rank as u64;
        let post = |_, step| {
            let slot = &memory.collectives[rank][Steps::slot(step)];
            slot.data.set(value(rank, step));
            slot.stamp.publish(step, DIGEST, 0);
        };
        let collect = |_, step| {
            let slot = &memory.collectives[1 - rank][Steps::slot(step)];
            memory.wait_for_all(|| slot.stamp.shows(step, DIGEST));
            assert_eq!(slot.data.get(), value(1 - rank, step));
            Ok::<(), Infallible>(())
        };
        let mut steps = Steps::default();
        for count in [COLLECTIVE_SLOTS + 1, 1] {
            let Ok(()) = steps.pipeline(count, post, collect);
        }
    });
}

/// One rank's ends of the channels to and from the other.
struct Link<'a> {
    memory: &'a Memory,
    rank: usize,
    outflow: Outflow,
    inflow: Inflow,
}

impl<'a> Link<'a> {
    fn new(memory: &'a Memory, rank: usize) -> Self {
        Self { memory, rank, outflow: Outflow::default(), inflow: Inflow::default() }
    }

    fn send(&mut self, value: u64) {
        let (memory, mut free) = (self.memory, None);
        memory.wait(|| {
            free = self.outflow.free_slot(&memory.receipts[1 - self.rank]);
            free.is_some()
        });
        let slot = &memory.channels[self.rank][free.unwrap()];
        slot.data.set(value);
        self.outflow.publish(&slot.stamp, DIGEST, &self.inflow);
    }

    fn receive(&mut self) -> u64 {
        let slot = &self.memory.channels[1 - self.rank][self.inflow.slot()];
        self.memory.wait(|| self.inflow.has_arrived(&slot.stamp, DIGEST));
        let value = slot.data.get();
        self.inflow.take(&slot.stamp, &self.memory.receipts[self.rank], &mut self.outflow);
        value
    }

    fn drain(&mut self) {
        self.memory.wakeup.notify_all();
        self.memory.wait(|| self.outflow.is_drained(&self.memory.receipts[1 - self.rank]));
    }
}

/// One more than a channel holds.
const MESSAGES: u64 = CHANNEL_SLOTS as u64 + 1;

#[test]
fn a_receipt_frees_a_channels_slot() {
    explore(2, |memory, rank| {
        let mut link = Link::new(memory, rank);
        for message in 1..=MESSAGES {
            if rank == 0 { link.send(message) } else { assert_eq!(link.receive(), message) }
        }
        link.drain();
    });
}

#[test]
fn a_reply_frees_a_channels_slot() {
    explore(2, |memory, rank| {
        let mut link = Link::new(memory, rank);
        if rank == 0 {
            (1..MESSAGES).for_each(|message| link.send(message));
            assert_eq!(link.receive(), 10);
            link.send(MESSAGES);
        } else {
            let first = link.receive();
            link.send(10 * first);
            (2..=MESSAGES).for_each(|message| assert_eq!(link.receive(), message));
        }
        link.drain();
    });
}
