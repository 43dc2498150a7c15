//! Messages with a tag other than 0, which share one ring for each direction.
//!
//! Each follows a header with its tag. One that arrives before its receive is kept in a buffer, so
//! that it does not hold up the ones behind it.

use std::sync::Arc;

use super::{LazyRingOptions, Mailbox, RECEIVER, Receive, SENDER, State, with_opaque_dtype};
use crate::comm::{Ring, WorkSource, host_callback};
use crate::device::{Allocator, Stream, lock};
use crate::error::{Result, error};
use crate::monitor::Marker;
use crate::tensor::{DType, Shape, Tensor, TensorSpec, TensorView};

/// All tags but 0 select the same ring.
const ANY_TAG: i64 = 1;

/// The tag, the dtype's number, the opaque dtype's tag or -1, the number of axes, and their lengths.
type Header = [i64; 4 + Shape::MAX_DIMS];

/// A message that arrived before its receive.
pub(super) struct Message {
    pub(super) peer: usize,
    pub(super) tag: i64,
    /// Whether an error has said that it has no receive.
    pub(super) is_named: bool,
    data: Tensor,
    opaque_dtype: Option<u16>,
}

pub(super) fn header(tag: i64, data: &TensorView<'_>, opaque_dtype: Option<u16>) -> Header {
    let fields = [tag, data.dtype() as i64, opaque_dtype.map_or(-1, i64::from), data.dims().len() as i64];
    let mut values = fields.into_iter().chain(data.dims().iter().map(|&length| length as i64));
    std::array::from_fn(|_| values.next().unwrap_or_default())
}

impl Mailbox {
    /// Posts a receive with a tag other than 0.
    pub(super) fn post_tagged(
        self: &Arc<Self>,
        state: &mut State,
        peer: usize,
        receive: Receive,
    ) -> Result<()> {
        if !state.unexpected.iter().any(|message| receive.takes(message.peer, message.tag)) {
            receive.completion.serve_by(&self.reader(state, peer)?);
        }
        state.posted.push(receive);
        self.deliver_unexpected(state);
        Ok(())
    }

    /// The callback that takes the next tagged message from `peer`. One is queued if there is none.
    pub(super) fn reader(self: &Arc<Self>, state: &mut State, peer: usize) -> Result<Arc<Marker>> {
        if let Some(reader) = state.readers.get(&peer) {
            return Ok(Arc::clone(reader));
        }
        let (ring, mailbox) = (self.ring(state, peer, false, ANY_TAG)?, Arc::clone(self));
        let read = ring.prepare(self.labels[RECEIVER], move |ring| mailbox.receive_tagged(ring, peer))?;
        let mailbox = Arc::clone(self);
        let callback = host_callback(move || mailbox.after_reading(peer, read()));
        let reader = Arc::new(self.monitor().submit(ring.queue(), callback)?);
        Ok(Arc::clone(state.readers.entry(peer).or_insert(reader)))
    }

    /// Hands the receives from `peer` that are left to the next reader, or fails them.
    fn after_reading(self: &Arc<Self>, peer: usize, outcome: Result<()>) {
        let state = &mut *lock(&self.state);
        state.readers.remove(&peer);
        let is_left = |receive: &Receive| receive.is_from(peer);
        let Some(next) = state.posted.iter().find(|receive| is_left(receive)) else { return };
        let _site = next.site.enter();
        match outcome.and_then(|()| self.reader(state, peer)) {
            Ok(reader) => {
                let left = state.posted.iter().filter(|receive| is_left(receive));
                left.for_each(|receive| receive.completion.serve_by(&reader));
            }
            Err(cause) => {
                let failed = state.posted.extract_if(.., |receive| is_left(receive)).collect();
                state.fail(failed, cause);
            }
        }
    }

    /// Takes the next tagged message from `peer`, straight into its receive if that has been posted.
    fn receive_tagged(&self, ring: &Ring<'_>, peer: usize) -> Result<()> {
        let mut header = Header::default();
        ring.recv(&mut header, SENDER)?;
        let [tag, dtype, opaque_dtype, axes, lengths @ ..] = header;
        let mut state = lock(&self.state);
        let index = state.posted.iter().position(|receive| receive.takes(peer, tag));
        let receive = index.map(|index| state.posted.remove(index));
        drop(state);
        if let Some(Receive { mut payload, completion, .. }) = receive {
            let ring = with_opaque_dtype(ring, payload.opaque_dtype());
            let outcome = payload.view().and_then(|buffer| ring.recv(buffer, SENDER));
            drop(payload);
            completion.complete(outcome.clone());
            return outcome;
        }
        let shape = Shape::from_signed(&lengths[..lengths.len().min(axes as usize)])?;
        let spec = TensorSpec::new(DType::ALL[dtype as usize % DType::ALL.len()], shape);
        let (mut data, opaque_dtype) =
            (Tensor::allocate(&Allocator::HOST, spec)?, opaque_dtype.try_into().ok());
        with_opaque_dtype(ring, opaque_dtype).recv(&mut data, SENDER)?;
        let mut state = lock(&self.state);
        state.unexpected.push_back(Message { peer, tag, is_named: false, data, opaque_dtype });
        self.deliver_unexpected(&mut state);
        Ok(())
    }

    /// Completes the posted receive, if any, that a buffered message is for. There is at most one
    /// such pair, since this runs whenever either is added.
    fn deliver_unexpected(&self, state: &mut State) {
        let pair = state.posted.iter().enumerate().find_map(|(index, receive)| {
            let message =
                state.unexpected.iter().position(|message| receive.takes(message.peer, message.tag));
            Some((index, state.unexpected.remove(message?)?))
        });
        let Some((index, Message { peer, tag, data, opaque_dtype, .. })) = pair else { return };
        let Receive { mut payload, completion, .. } = state.posted.remove(index);
        let is_same_type = payload.opaque_dtype() == opaque_dtype;
        let outcome = payload.view().and_then(|buffer| {
            let (sent, wanted) = (data.view(), *buffer.view().spec());
            let fields = [
                ("dtype", is_same_type && sent.dtype() == wanted.dtype),
                ("count", sent.numel() == buffer.view().numel()),
                ("shape", sent.spec().shape.code().agrees_with(wanted.shape.code())),
            ];
            let Some((field, _)) = fields.into_iter().find(|(_, same)| !same) else {
                return Stream::cpu().copy(sent, buffer);
            };
            let LazyRingOptions { name, members, .. } = &state.options;
            Err(error!(
                Mismatch,
                "ranks disagree on the {field} on {name}: rank {} sent {} with tag {tag}, but rank {} receives {wanted}",
                members[peer],
                sent.spec(),
                self.runtime.rank()
            ))
        });
        completion.complete(outcome);
    }
}
