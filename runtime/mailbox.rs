//! Sends and receives on the CPU that match by tag and source, as MPI's and Gloo's do.
//!
//! A ring's calls run in order, and a send ends when it is received. So each direction between two
//! ranks has rings of its own: one for tag 0, and one for all other tags. There each message follows
//! a header with its tag, and one that arrives before its receive is kept in a buffer.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::{LazyRing, LazyRingOptions, Runtime};
use crate::comm::{Completion, Ring, Work, WorkSource, host_callback};
use crate::device::{Allocator, Stream, lock};
use crate::error::{Error, Result, ensure, error, list};
use crate::monitor::{Marker, MemberWait, Monitor, PendingWait, RankSet, WaitKind};
use crate::tensor::{DType, Shape, ShapeCode, Tensor, TensorSpec, TensorViewMut};

/// Positions in the ring of one direction.
const SENDER: usize = 0;
const RECEIVER: usize = 1;

/// The tag, the dtype's number, the opaque dtype's tag or -1, the number of axes, and their lengths.
type Header = [i64; 4 + Shape::MAX_DIMS];

/// The caller's buffer for a send or a receive, which is held until that has ended.
pub trait Payload: Send + 'static {
    /// A send only reads it.
    fn view(&mut self) -> Result<TensorViewMut<'_>>;

    /// As for [`Ring::with_opaque_dtype`].
    fn opaque_dtype(&self) -> Option<u16>;
}

/// The sends and receives of one group of ranks. Peers are positions in the group.
pub struct Mailbox {
    runtime: Arc<Runtime>,
    position: usize,
    /// What messages call a send and a receive, such as "dist.send".
    labels: [&'static str; 2],
    state: Mutex<State>,
    /// Its thread finds the senders for receives from any rank.
    matcher: Stream,
}

struct State {
    options: LazyRingOptions,
    /// By peer, whether this rank sends, and whether messages have tags.
    rings: BTreeMap<(usize, bool, bool), Arc<LazyRing>>,
    /// Tagged receives that have no message yet, in the order posted.
    posted: Vec<Receive>,
    /// Receives from any rank, and later ones with the same tag, which must not overtake them.
    unassigned: Vec<Receive>,
    /// Tagged messages that have no receive yet, in the order of arrival.
    unexpected: VecDeque<Message>,
    is_closed: bool,
}

struct Receive {
    /// Unset until a receive from any rank has found its sender.
    peer: Arc<OnceLock<usize>>,
    tag: i64,
    payload: Box<dyn Payload>,
    completion: Arc<Completion>,
}

struct Message {
    peer: usize,
    tag: i64,
    data: Tensor,
    opaque_dtype: Option<u16>,
}

impl Mailbox {
    /// `options` describe the group. It takes no memory or thread until a pair of ranks uses it.
    pub fn new(
        runtime: &Arc<Runtime>,
        options: LazyRingOptions,
        labels: [&'static str; 2],
    ) -> Result<Arc<Self>> {
        let position = options.members.iter().position(|&rank| rank == runtime.rank());
        let position = position.ok_or_else(|| error!(Invalid, "{} does not list this rank", options.name))?;
        let (rings, posted, unassigned, unexpected, is_closed) = Default::default();
        let state = Mutex::new(State { options, rings, posted, unassigned, unexpected, is_closed });
        Ok(Arc::new(Self {
            runtime: Arc::clone(runtime),
            position,
            labels,
            state,
            matcher: Stream::cpu().sibling(),
        }))
    }

    /// Starts a send.
    pub fn send(&self, peer: usize, tag: i64, mut payload: Box<dyn Payload>) -> Result<Work> {
        let ring = self.ring(&mut lock(&self.state), peer, true, tag)?;
        ring.start(self.labels[SENDER], move |ring| {
            let opaque_dtype = payload.opaque_dtype();
            let (ring, data, mut header) =
                (carrying(ring, opaque_dtype), payload.view()?.into_view(), Header::default());
            let mut exchange = ring.exchange();
            if tag != 0 {
                let fields =
                    [tag, data.dtype() as i64, opaque_dtype.map_or(-1, i64::from), data.dims().len() as i64];
                let values = fields.into_iter().chain(data.dims().iter().map(|&length| length as i64));
                header.iter_mut().zip(values).for_each(|(to, from)| *to = from);
                exchange.send(&header, RECEIVER)?;
            }
            exchange.send(data, RECEIVER)?.run()
        })
    }

    /// Starts a receive from `peer`, or else from any rank. The cell holds the sender once it has ended.
    pub fn recv(
        self: &Arc<Self>,
        peer: Option<usize>,
        tag: i64,
        payload: Box<dyn Payload>,
    ) -> Result<(Work, Arc<OnceLock<usize>>)> {
        let (sender, completion) =
            (Arc::new(peer.map_or_else(OnceLock::new, OnceLock::from)), Arc::default());
        let receive =
            Receive { peer: Arc::clone(&sender), tag, payload, completion: Arc::clone(&completion) };
        let mut state = lock(&self.state);
        let rings =
            self.senders(&state, &receive).into_iter().map(|peer| self.ring(&mut state, peer, false, tag));
        let ring = rings.collect::<Result<Vec<_>>>()?.pop();
        let ring = ring.ok_or_else(|| error!(Invalid, "there is no rank to receive from"))?;
        let work = match peer.filter(|_| state.unassigned.iter().all(|earlier| earlier.tag != tag)) {
            Some(peer) => Work::new(ring, completion, self.post(&mut state, peer, receive)?),
            None => {
                // Whom it waits for is open, so no cycle through it is certain.
                let pending = PendingWait { what: String::new(), waiting_for: Box::new(RankSet::default) };
                let (mailbox, own) = (Arc::clone(self), Arc::clone(&completion));
                let pending = self.monitor().register_wait(pending);
                let callback = host_callback(move || {
                    if let Err(cause) = mailbox.assign_until(&own) {
                        mailbox.fail(&own, cause);
                    }
                    drop(pending);
                });
                let marker = self.monitor().submit(&self.matcher, callback)?;
                state.unassigned.push(receive);
                Work::new(self.clone(), completion, Some(marker))
            }
        };
        Ok((work, sender))
    }

    /// As [`Ring::set_timeout`].
    pub fn set_timeout(&self, timeout: Duration) {
        let mut state = lock(&self.state);
        state.options.timeout = timeout;
        state.rings.values().for_each(|ring| ring.set_timeout(timeout));
    }

    /// Blocks until the sends have ended. A receive that nobody has waited for may never be met.
    pub fn synchronize(&self) -> Result<()> {
        let rings = lock(&self.state).rings.clone();
        rings.iter().filter(|((_, sends, _), _)| *sends).try_for_each(|(_, ring)| ring.synchronize())
    }

    /// Ends it, and any send or receive that is left.
    pub fn close(&self) {
        let rings = {
            let mut state = lock(&self.state);
            state.is_closed = true;
            std::mem::take(&mut state.rings)
        };
        rings.values().for_each(|ring| ring.close());
        let _ended_anyway = self.monitor().synchronize(&self.matcher);
        lock(&self.state).unexpected.clear();
    }

    fn ring(&self, state: &mut State, peer: usize, sends: bool, tag: i64) -> Result<Arc<LazyRing>> {
        let LazyRingOptions { name, key, members, .. } = &state.options;
        ensure!(!state.is_closed, "{name} has been destroyed");
        if let Some(ring) = state.rings.get(&(peer, sends, tag != 0)) {
            return Ok(Arc::clone(ring));
        }
        ensure!(
            peer < members.len() && peer != self.position,
            "the peer is {peer}, which is no other rank of {name}"
        );
        let [from, to] =
            if sends { [self.position, peer] } else { [peer, self.position] }.map(|at| members[at]);
        let options = LazyRingOptions {
            name: format!(
                "{name} from rank {from} to rank {to}{}",
                if tag == 0 { "" } else { " (with tags)" }
            ),
            key: format!("{key}/{from}>{to}/{}", tag != 0),
            members: vec![from, to],
            ..state.options.clone()
        };
        let ring = LazyRing::new(&self.runtime, options)?;
        Ok(Arc::clone(state.rings.entry((peer, sends, tag != 0)).or_insert(ring)))
    }

    /// The peers that could meet a receive.
    fn senders(&self, state: &State, receive: &Receive) -> Vec<usize> {
        let others = (0..state.options.members.len()).filter(|&peer| peer != self.position);
        receive.peer.get().map_or_else(|| others.collect(), |&peer| vec![peer])
    }

    /// Starts a receive whose sender is known, unless its message is already here.
    fn post(
        self: &Arc<Self>,
        state: &mut State,
        peer: usize,
        mut receive: Receive,
    ) -> Result<Option<Marker>> {
        let (ring, completion) =
            (self.ring(state, peer, false, receive.tag)?, Arc::clone(&receive.completion));
        if receive.tag == 0 {
            let call = ring.prepare(self.labels[RECEIVER], move |ring| {
                carrying(ring, receive.payload.opaque_dtype()).recv(receive.payload.view()?, SENDER)
            })?;
            return self
                .monitor()
                .submit(ring.queue(), host_callback(move || completion.complete(call())))
                .map(Some);
        }
        let (mailbox, own) = (Arc::clone(self), Arc::clone(&completion));
        let calls = ring.prepare(self.labels[RECEIVER], move |ring| {
            while !own.is_complete() {
                mailbox.receive_tagged(ring, peer)?;
            }
            Ok(())
        })?;
        state.posted.push(receive);
        self.deliver_unexpected(state);
        if completion.is_complete() {
            return Ok(None);
        }
        let mailbox = Arc::clone(self);
        let callback =
            host_callback(move || calls().unwrap_or_else(|cause| mailbox.fail(&completion, cause)));
        self.monitor().submit(ring.queue(), callback).map(Some)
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
            let ring = carrying(ring, payload.opaque_dtype());
            let outcome = payload.view().and_then(|buffer| ring.recv(buffer, SENDER));
            drop(payload);
            completion.complete(outcome.clone());
            return outcome;
        }
        let shape = Shape::from_signed(&lengths[..lengths.len().min(axes as usize)])?;
        let spec = TensorSpec::new(DType::ALL[dtype as usize % DType::ALL.len()], shape);
        let (mut data, opaque_dtype) =
            (Tensor::allocate(&Allocator::HOST, spec)?, opaque_dtype.try_into().ok());
        carrying(ring, opaque_dtype).recv(&mut data, SENDER)?;
        let mut state = lock(&self.state);
        state.unexpected.push_back(Message { peer, tag, data, opaque_dtype });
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
        let Some((index, Message { peer, tag, data, opaque_dtype })) = pair else { return };
        let Receive { mut payload, completion, .. } = state.posted.remove(index);
        let is_same_type = payload.opaque_dtype() == opaque_dtype;
        let outcome = payload.view().and_then(|buffer| {
            let (sent, wanted) = (data.view(), *buffer.view().spec());
            let fields = [
                ("dtype", is_same_type && sent.dtype() == wanted.dtype),
                ("count", sent.numel() == buffer.view().numel()),
                ("shape", ShapeCode::of(sent.dims()).agrees_with(ShapeCode::of(wanted.shape.dims()))),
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

    /// Finds senders for the unassigned receives, until the one with `completion` has one.
    fn assign_until(self: &Arc<Self>, completion: &Arc<Completion>) -> Result<()> {
        let is_own = |receive: &Receive| Arc::ptr_eq(&receive.completion, completion);
        let state = lock(&self.state);
        let Some(own) = state.unassigned.iter().find(|receive| is_own(receive)) else { return Ok(()) };
        let members: RankSet =
            self.senders(&state, own).into_iter().map(|peer| state.options.members[peer]).collect();
        let (what, timeout) = (self.describe_wait(&state), state.options.timeout);
        drop(state);
        let wait = MemberWait {
            what: &|| what.clone(),
            waiting_for: &|| members,
            members,
            all_needed: false,
            timeout,
        };
        self.monitor().wait_polling(WaitKind::Members(&wait), || {
            let mut state = lock(&self.state);
            while self.assign_one(&mut state)? {}
            Ok(!state.unassigned.iter().any(is_own))
        })
    }

    /// Posts the earliest unassigned receive that some rank has a message for, and says whether any has.
    fn assign_one(self: &Arc<Self>, state: &mut State) -> Result<bool> {
        let mut unmatched = BTreeMap::new();
        for index in 0..state.unassigned.len() {
            let tag = state.unassigned[index].tag;
            for peer in self.senders(state, &state.unassigned[index]) {
                let ring = self.ring(state, peer, false, tag)?;
                // Each ring is asked once, or a later receive could see a send that an earlier one missed.
                let has_send = unmatched.entry((peer, tag != 0)).or_insert_with(|| ring.has_unmatched_send());
                let is_here =
                    state.unexpected.iter().any(|message| (message.peer, message.tag) == (peer, tag));
                if is_here || (tag == 0 && has_send.clone()?) {
                    let receive = state.unassigned.remove(index);
                    let completion = Arc::clone(&receive.completion);
                    receive.peer.get_or_init(|| peer);
                    match self.post(state, peer, receive) {
                        Ok(marker) => marker.iter().for_each(Marker::mark_awaited),
                        Err(cause) => completion.complete(Err(cause)),
                    }
                    return Ok(true);
                } else if std::mem::replace(has_send, Ok(false))? {
                    // Only its header tells a message's tag.
                    let mailbox = Arc::clone(self);
                    ring.start(self.labels[RECEIVER], move |ring| mailbox.receive_tagged(ring, peer))?
                        .start_deadline();
                }
            }
        }
        Ok(false)
    }

    fn describe_wait(&self, state: &State) -> String {
        format!("in {} from any rank on {}", self.labels[RECEIVER], state.options.name)
    }

    /// Ends a receive that has no message, and lets go of its buffer.
    fn fail(&self, completion: &Arc<Completion>, mut cause: Error) {
        let mut state = lock(&self.state);
        state.posted.retain(|receive| !Arc::ptr_eq(&receive.completion, completion));
        state.unassigned.retain(|receive| !Arc::ptr_eq(&receive.completion, completion));
        let kept =
            state.unexpected.iter().take(8).map(|message| {
                format!("tag {} from rank {}", message.tag, state.options.members[message.peer])
            });
        if !state.unexpected.is_empty() {
            cause = Error::new(cause.kind(), format!("{cause}\n  no receive has taken {}", list(kept)));
        }
        completion.complete(Err(cause));
    }
}

impl Receive {
    fn takes(&self, peer: usize, tag: i64) -> bool {
        (self.peer.get(), self.tag) == (Some(&peer), tag)
    }
}

impl WorkSource for Mailbox {
    fn monitor(&self) -> &Monitor {
        &self.runtime.monitor
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn overdue(&self, timeout: Duration) -> Error {
        error!(Timeout, "timed out after {timeout:?} {}", self.describe_wait(&lock(&self.state)))
    }
}

fn carrying<'a>(ring: &Ring<'a>, opaque_dtype: Option<u16>) -> Ring<'a> {
    opaque_dtype.map_or_else(|| ring.clone(), |tag| ring.with_opaque_dtype(tag))
}
