//! Sends and receives on the CPU that match by tag and source, as MPI's and Gloo's do.
//!
//! A ring's calls run in order, and a send ends when it is received. So each direction between two
//! ranks has rings of its own: one for tag 0, and one for all other tags.
//!
//! Receives with tags, and those from any rank, end in any order. So none has a callback of its own:
//! one callback serves all that are pending, and queues the next when a message has come. Its
//! deadline runs only while someone waits for one of them.

#![forbid(unsafe_code)]

mod any_source;
mod tags;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tags::Message;

use super::{Gate, LazyRing, LazyRingOptions, Runtime};
use crate::comm::{Completion, Ring, Work, WorkSource, host_callback};
use crate::device::{Stream, lock};
use crate::error::{Error, Result, ensure, error, list};
use crate::monitor::{Marker, Monitor, Site};
use crate::tensor::{TensorSpec, TensorViewMut};

/// Positions in the ring of one direction.
const SENDER: usize = 0;
const RECEIVER: usize = 1;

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
    /// By peer, the callback that takes its next tagged message.
    readers: BTreeMap<usize, Arc<Marker>>,
    /// The callback that looks for a sender for the `unassigned` receives.
    search: Option<Arc<Marker>>,
    is_closed: bool,
}

struct Receive {
    /// Unset until a receive from any rank has found its sender.
    peer: Arc<OnceLock<usize>>,
    tag: i64,
    site: Site,
    payload: Box<dyn Payload>,
    completion: Arc<Completion>,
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
        let (rings, posted, unassigned, unexpected, readers, search, is_closed) = Default::default();
        let state =
            Mutex::new(State { options, rings, posted, unassigned, unexpected, readers, search, is_closed });
        Ok(Arc::new(Self {
            runtime: Arc::clone(runtime),
            position,
            labels,
            state,
            matcher: Stream::cpu().sibling(),
        }))
    }

    /// Starts a send.
    pub fn send(
        &self,
        peer: usize,
        tag: i64,
        gate: Option<Gate>,
        mut payload: Box<dyn Payload>,
    ) -> Result<Work> {
        let ring = self.ring(&mut lock(&self.state), peer, true, tag)?;
        ring.note_data(|| spec_of(&mut *payload));
        ring.start(self.labels[SENDER], gate, move |ring| {
            let opaque_dtype = payload.opaque_dtype();
            let (ring, data) = (with_opaque_dtype(ring, opaque_dtype), payload.view()?.into_view());
            let header = tags::header(tag, &data, opaque_dtype);
            let mut exchange = ring.exchange();
            if tag != 0 {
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
        let receive = Receive {
            peer: Arc::clone(&sender),
            tag,
            site: Site::current(),
            payload,
            completion: Arc::clone(&completion),
        };
        let mut state = lock(&self.state);
        let rings =
            self.senders(&state, &receive).into_iter().map(|peer| self.ring(&mut state, peer, false, tag));
        let ring = rings.collect::<Result<Vec<_>>>()?.pop();
        let ring = ring.ok_or_else(|| error!(Invalid, "there is no rank to receive from"))?;
        let source: Arc<dyn WorkSource> =
            match peer.filter(|_| state.unassigned.iter().all(|earlier| earlier.tag != tag)) {
                Some(peer) => self.post(&mut state, peer, receive).map(|()| ring)?,
                None => {
                    completion.serve_by(&self.search(&mut state)?);
                    state.unassigned.push(receive);
                    self.clone()
                }
            };
        Ok((Work::new(source, completion, None), sender))
    }

    /// As [`Ring::set_timeout`].
    pub fn set_timeout(&self, timeout: Duration) {
        let mut state = lock(&self.state);
        state.options.timeout = timeout;
        state.rings.values().for_each(|ring| ring.set_timeout(timeout));
    }

    /// As [`LazyRing::drain`], for the sends. A receive that nobody has waited for may never be met.
    pub fn drain(&self) -> Result<()> {
        let rings = lock(&self.state).rings.clone();
        rings.iter().filter(|((_, sends, _), _)| *sends).try_for_each(|(_, ring)| ring.drain())
    }

    /// Fails if a buffered message has no receive, unless an error has named it. Its sender cannot know.
    pub fn check_all_received(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        if state.unexpected.iter().all(|message| message.is_named) {
            return Ok(());
        }
        let left = state.name_unexpected();
        Err(error!(Mismatch, "rank {} leaves {}, but {left}", self.runtime.rank(), state.options.name))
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
    fn post(self: &Arc<Self>, state: &mut State, peer: usize, mut receive: Receive) -> Result<()> {
        let _site = receive.site.enter();
        if receive.tag != 0 {
            return self.post_tagged(state, peer, receive);
        }
        let (ring, completion) = (self.ring(state, peer, false, 0)?, Arc::clone(&receive.completion));
        ring.note_data(|| spec_of(&mut *receive.payload));
        let call = ring.prepare(self.labels[RECEIVER], move |ring| {
            with_opaque_dtype(ring, receive.payload.opaque_dtype()).recv(receive.payload.view()?, SENDER)
        })?;
        let own = Arc::clone(&completion);
        let callback = self.monitor().submit(ring.queue(), host_callback(move || own.complete(call())))?;
        completion.serve_by(&Arc::new(callback));
        Ok(())
    }
}

impl State {
    fn name_unexpected(&mut self) -> String {
        self.unexpected.iter_mut().for_each(|message| message.is_named = true);
        let kept = self.unexpected.iter().take(8);
        let kept = kept
            .map(|message| format!("tag {} from rank {}", message.tag, self.options.members[message.peer]));
        format!("no receive has taken {}", list(kept))
    }

    /// Ends receives that have no message, after letting go of their buffers.
    fn fail(&mut self, receives: Vec<Receive>, mut cause: Error) {
        if !self.unexpected.is_empty() && receives.iter().any(|receive| receive.completion.is_awaited()) {
            cause = Error::new(cause.kind(), format!("{cause}\n  {}", self.name_unexpected()));
        }
        for Receive { payload, completion, .. } in receives {
            drop(payload);
            completion.complete(Err(cause.clone()));
        }
    }
}

impl Receive {
    fn is_from(&self, peer: usize) -> bool {
        self.peer.get() == Some(&peer)
    }

    fn takes(&self, peer: usize, tag: i64) -> bool {
        self.is_from(peer) && self.tag == tag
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

fn spec_of(payload: &mut dyn Payload) -> Option<TensorSpec> {
    payload.opaque_dtype().is_none().then(|| Some(*payload.view().ok()?.view().spec())).flatten()
}

fn with_opaque_dtype<'a>(ring: &Ring<'a>, opaque_dtype: Option<u16>) -> Ring<'a> {
    opaque_dtype.map_or_else(|| ring.clone(), |tag| ring.with_opaque_dtype(tag))
}
