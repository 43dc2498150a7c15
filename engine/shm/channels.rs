//! Sends and receives, as messages through a channel for each ordered pair of ranks.

use super::choice::streams_output;
use super::copy::copy_to_output;
use super::layout::Layout;
use crate::engine::{Call, Transfer};
use crate::error::Result;
use crate::shmem::{Inflow, Outflow};

/// Our ends of the two channels with one peer.
#[derive(Default)]
struct ChannelPair {
    outflow: Outflow,
    inflow: Inflow,
    /// Whether its pages are allocated: for the incoming channel, then the outgoing one.
    committed: [bool; 2],
    /// The last exchange that has a cursor on each channel.
    last_exchange: [u64; 2],
}

/// How far the current transfer on one channel has got.
struct Cursor {
    transfer: usize,
    moved: usize,
}

#[derive(Default)]
pub(super) struct Channels {
    pairs: Vec<ChannelPair>,
    cursors: Vec<Cursor>,
    exchanges: u64,
}

impl Channels {
    pub(super) fn exchange(
        &mut self,
        layout: &Layout,
        call: &Call<'_>,
        transfers: &[Transfer],
    ) -> Result<()> {
        self.start(layout, transfers)?;

        let wakeup = layout.wakeup();
        while !self.cursors.is_empty() {
            call.wait_at(wakeup, || self.advance(layout, call, transfers))?;
            // A first message is usually followed by a wait, which wakes the peers before it sleeps.
            if self.cursors.iter().any(|cursor| cursor.moved > 0) {
                wakeup.notify_all();
            }
        }
        wakeup.notify_all();
        if call.digest.is_none() {
            // A plain send ends when it has been received, whatever its size. So the sender learns
            // of a mismatch, and a program that needs buffering fails with small messages too.
            for &Transfer { peer, .. } in transfers.iter().filter(|transfer| transfer.sends) {
                call.wait_at(wakeup, || {
                    self.pairs[peer].outflow.is_drained(layout.receipt(layout.rank, peer))
                })?;
            }
        }
        Ok(())
    }

    /// Puts a cursor on the first transfer of each channel.
    fn start(&mut self, layout: &Layout, transfers: &[Transfer]) -> Result<()> {
        self.pairs.resize_with(layout.size, ChannelPair::default);
        self.cursors.clear();
        self.exchanges += 1;
        for (index, &Transfer { sends, peer, .. }) in transfers.iter().enumerate() {
            let (pair, direction) = (&mut self.pairs[peer], usize::from(sends));
            if !pair.committed[direction] {
                let (from, to) = if sends { (layout.rank, peer) } else { (peer, layout.rank) };
                layout.commit_channel(from, to)?;
                pair.committed[direction] = true;
            }
            if std::mem::replace(&mut pair.last_exchange[direction], self.exchanges) != self.exchanges {
                self.cursors.push(Cursor { transfer: index, moved: 0 });
            }
        }
        Ok(())
    }

    /// Moves at most one message on each channel, and says whether any moved.
    #[inline]
    fn advance(&mut self, layout: &Layout, call: &Call<'_>, transfers: &[Transfer]) -> bool {
        let mut any = false;
        self.cursors.retain_mut(|cursor| {
            let transfer = &transfers[cursor.transfer];
            let digest = transfer.digest(call);
            let Some(bytes) = self.pairs[transfer.peer].move_message(layout, transfer, cursor.moved, digest)
            else {
                return true;
            };
            any = true;
            cursor.moved += bytes;
            if cursor.moved < transfer.bytes() {
                return true;
            }
            let same_channel = |&index: &usize| {
                (transfers[index].peer, transfers[index].sends) == (transfer.peer, transfer.sends)
            };
            let next = (cursor.transfer + 1..transfers.len()).find(same_channel);
            next.map(|transfer| *cursor = Cursor { transfer, moved: 0 }).is_some()
        });
        any
    }
}

impl ChannelPair {
    /// Moves the part of `transfer` that starts at `offset`, if it can, and returns its size.
    #[inline]
    fn move_message(
        &mut self,
        layout: &Layout,
        transfer: &Transfer,
        offset: usize,
        digest: u64,
    ) -> Option<usize> {
        let (rank, peer, total) = (layout.rank, transfer.peer, transfer.bytes());
        let bytes = layout.message_bytes.min(total - offset);
        let part = (transfer.address as *mut u8).wrapping_add(offset);
        if transfer.sends {
            let slot = layout.channel_slot(rank, peer, self.outflow.free_slot(layout.receipt(rank, peer))?);
            // SAFETY: the part lies within the transfer and fits the slot, which is free.
            unsafe { layout.stager.stage(part, slot.data(bytes), bytes) };
            self.outflow.publish(slot.stamp, digest, &self.inflow);
        } else {
            let slot = layout.channel_slot(peer, rank, self.inflow.slot());
            self.inflow.has_arrived(slot.stamp, digest).then_some(())?;
            // SAFETY: the part lies within the transfer and fits the slot, which has been released.
            unsafe { copy_to_output(slot.data(bytes), part, bytes, streams_output(total)) };
            self.inflow.take(slot.stamp, layout.receipt(peer, rank), &mut self.outflow);
        }
        Some(bytes)
    }
}
