//! Groups of sends and receives, and the collectives that are made of them.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;

use super::Ring;
use super::communicator::Posted;
use crate::engine::{Call, Engine, Transfer};
use crate::error::{Result, ensure};
use crate::monitor::{CallKind, Signature};
use crate::tensor::{DType, InOut, Tensor, TensorView, TensorViewMut};

thread_local! {
    /// The last exchange's list, so that the next one allocates nothing.
    static SPARE: Cell<Vec<Transfer>> = const { Cell::new(Vec::new()) };
}

/// Sends and receives that progress together, so that two ranks can both send first.
///
/// Transfers with one peer pair up in order. There can be 256 each way with each peer.
///
/// ```
/// let runtime = ringops::Runtime::from_env()?;
/// let ring = runtime.world()?;
/// let (next, previous) = ((ring.rank() + 1) % ring.size(), (ring.rank() + ring.size() - 1) % ring.size());
/// let (own, mut received) = ([ring.rank() as i32], [-1]);
/// ring.exchange().send(&own, next)?.recv(&mut received, previous)?.run()?;
/// assert_eq!(received, [previous as i32]);
/// # Ok::<(), ringops::Error>(())
/// ```
#[must_use = "nothing is sent until it is run"]
pub struct Exchange<'r, 't> {
    ring: &'r Ring<'r>,
    transfers: Vec<Transfer>,
    /// What this rank sends to itself, and where it receives that.
    own_sends: Vec<TensorView<'t>>,
    own_receives: Vec<TensorViewMut<'t>>,
    /// Device copies of host tensors, each with where it goes afterwards if it is received.
    staged: Vec<(Tensor, Option<TensorViewMut<'t>>)>,
    borrows: PhantomData<&'t mut [u8]>,
}

impl<'r, 't> Exchange<'r, 't> {
    #[inline]
    pub(super) fn new(ring: &'r Ring<'r>) -> Self {
        let mut transfers = SPARE.take();
        transfers.clear();
        Self {
            ring,
            transfers,
            own_sends: Vec::new(),
            own_receives: Vec::new(),
            staged: Vec::new(),
            borrows: PhantomData,
        }
    }

    /// Adds a send to the member at position `peer`.
    pub fn send(&mut self, data: impl Into<TensorView<'t>>, peer: usize) -> Result<&mut Self> {
        let data = data.into();
        self.ring.check_member("the peer", peer)?;
        if peer == self.ring.rank() {
            self.own_sends.push(data);
        } else if data.place() == self.ring.place() {
            self.add(true, peer, &data);
        } else {
            self.add_staged(true, peer, self.ring.stage(&data)?, None);
        }
        Ok(self)
    }

    /// Adds a receive from the member at position `peer`.
    pub fn recv(&mut self, data: impl Into<TensorViewMut<'t>>, peer: usize) -> Result<&mut Self> {
        let data = data.into();
        self.ring.check_member("the peer", peer)?;
        if peer == self.ring.rank() {
            self.own_receives.push(data);
        } else if data.view().place() == self.ring.place() {
            self.add(false, peer, data.view());
        } else {
            self.add_staged(false, peer, self.ring.stage(data.view())?, Some(data));
        }
        Ok(self)
    }

    /// Runs them all, which leaves the exchange empty.
    #[track_caller]
    pub fn run(&mut self) -> Result<()> {
        self.run_and_clear(None)
    }

    /// Runs them as this rank's part of a ragged collective, which all members make. Each pair of
    /// ranks compares the blocks that it exchanges.
    #[doc(hidden)]
    #[track_caller]
    pub fn run_as(&mut self, kind: CallKind, root: Option<usize>) -> Result<()> {
        root.map_or(Ok(()), |root| self.ring.check_member("the root", root))?;
        self.run_and_clear(Some(&Signature { is_ragged: true, root, ..Signature::new(kind, DType::U8, 0) }))
    }

    #[inline]
    #[track_caller]
    fn run_and_clear(&mut self, collective: Option<&Signature>) -> Result<()> {
        let outcome = self.transfer(collective);
        self.transfers.clear();
        self.own_sends.clear();
        self.own_receives.clear();
        self.staged.clear();
        outcome
    }

    #[track_caller]
    fn transfer(&mut self, collective: Option<&Signature>) -> Result<()> {
        let (ring, sends, receives) = (self.ring, self.own_sends.len(), self.own_receives.len());
        ensure!(
            sends == receives,
            "a rank's sends to itself ({sends}) and receives from itself ({receives}) must pair up in one exchange"
        );
        for (from, to) in self.own_sends.drain(..).zip(self.own_receives.drain(..)) {
            if to.view().place() != ring.place() {
                ring.synchronize()?;
            }
            ring.stream().copy(from, to)?;
        }
        ring.submit(Posted { collective, transfers: &self.transfers }, |engine, call| {
            engine.exchange(call, &self.transfers)?;
            // A collective ends on no rank unless all have made it, though some exchange nothing.
            collective.map_or(Ok(()), |_| engine.barrier(call))
        })?;
        if !self.staged.is_empty() {
            ring.synchronize()?;
        }
        for (staged, destination) in self.staged.drain(..) {
            destination.map_or(Ok(()), |destination| ring.stream().copy(staged.view(), destination))?;
        }
        ring.complete()
    }

    #[inline]
    fn add(&mut self, sends: bool, peer: usize, data: &TensorView<'_>) {
        let info = self.ring.type_info(data.dtype(), data.spec().shape.code());
        self.transfers.push(Transfer {
            info,
            ..Transfer::new(sends, peer, data.address(), data.dtype(), data.numel())
        });
    }

    fn add_staged(
        &mut self,
        sends: bool,
        peer: usize,
        staged: Tensor,
        destination: Option<TensorViewMut<'t>>,
    ) {
        self.add(sends, peer, &staged.view());
        self.staged.push((staged, destination));
    }

    /// The ring has checked the tensors of this collective and the next, and posted the call.
    #[inline(never)]
    pub(super) fn all_to_all(
        mut self,
        engine: &mut dyn Engine,
        call: &Call<'_>,
        data: InOut<'t>,
    ) -> Result<()> {
        let ((input, output), rank, size) = (data.separate()?, self.ring.rank(), self.ring.size());
        let block = input.numel() / size;
        // Each rank starts with its neighbour, so that they do not all start with the same one.
        for peer in (rank + 1..size).chain(0..rank) {
            self.add(true, peer, &input.partial(peer * block, block)?);
            self.add(false, peer, &output.view().partial(peer * block, block)?);
        }
        call.stream().copy(input.partial(rank * block, block)?, output.partial(rank * block, block)?)?;
        engine.exchange(call, &self.transfers)
    }

    #[inline(never)]
    pub(super) fn scatter(
        mut self,
        engine: &mut dyn Engine,
        call: &Call<'_>,
        data: InOut<'t>,
        root: usize,
    ) -> Result<()> {
        let (input, output) = data.separate()?;
        let block = output.view().numel();
        if self.ring.rank() == root {
            for peer in (0..self.ring.size()).filter(|&peer| peer != root) {
                self.add(true, peer, &input.partial(peer * block, block)?);
            }
            call.stream().copy(input.partial(root * block, block)?, output)?;
        } else {
            self.add(false, root, &output.view().partial(0, block)?);
        }
        engine.exchange(call, &self.transfers)?;
        // The root has heard from nobody, and the others only from the root.
        engine.barrier(call)
    }
}

impl Drop for Exchange<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        SPARE.set(std::mem::take(&mut self.transfers));
    }
}
