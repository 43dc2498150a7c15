//! Connections to a ring's other members, and the one grouped exchange that runs on them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::addresses;
use super::bridge::{Context, Device, Request};
use crate::engine::spanning::RingSetup;
use crate::engine::{Call, Transfer};
use crate::error::{Error, ErrorKind, Result, error};

use crate::tensor::{DType, ShapeCode};

/// The least that counts as progress. Gloo's own messages about a transfer are smaller.
const PROGRESS_BYTES: u64 = 1024;

/// Data up to this size is copied behind its header, since a message costs more than the copy.
const PACKED_BYTES: usize = 32 << 10;
/// A header holds the shapes of [`Call::shapes`], and the transfer's own.
const HEADER_WORDS: usize = 2;

pub(super) struct Mesh {
    context: Context,
    /// For each member that is connected, the transfers so far from it and to it.
    counts: Vec<Option<[u64; 2]>>,
    /// The current exchange.
    requests: Vec<Request>,
    /// Its headers, each followed by its data if that is packed.
    messages: Vec<u64>,
}

impl Mesh {
    /// Connects to the members that `is_peer` picks, which must pick this one too.
    pub(super) fn connect(
        device: Arc<Device>,
        setup: &RingSetup<'_>,
        is_peer: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let &RingSetup { call, position, size, .. } = setup;
        let refused = |cause| error!(Io, "Gloo cannot open a port for each peer: {cause}");
        let mut context = Context::open(device, position, size).map_err(refused)?;
        // SAFETY: the positions are below the size.
        let listen = |peer| if is_peer(peer) { unsafe { context.listen(peer) } } else { Ok(Vec::new()) };
        let own: Vec<_> = (0..size).map(listen).collect::<Result<_, _>>().map_err(refused)?;
        setup.post("gloo", &addresses::pack(&own), (0..size).filter(|&peer| is_peer(peer)))?;

        let mut theirs = Vec::new();
        for peer in (0..size).filter(|&peer| is_peer(peer)) {
            let address = addresses::unpack(&setup.read("gloo", peer)?, position);
            theirs.push((
                peer,
                address.ok_or_else(|| error!(Invalid, "the store holds no address of Gloo's"))?,
            ));
        }
        connect_all(&context, call, &theirs)?;

        let counts = (0..size).map(|peer| is_peer(peer).then_some([0; 2])).collect();
        let mut mesh = Self { context, counts, requests: Vec::new(), messages: Vec::new() };
        // Gloo fails to connect to a peer that has hung up, so none leaves before all are through.
        let greeting =
            |peer, sends| Transfer::new(sends, peer, std::ptr::dangling::<u8>() as u64, DType::U8, 0);
        let greetings = theirs.iter().flat_map(|&(peer, _)| [greeting(peer, false), greeting(peer, true)]);
        mesh.exchange(call, &Vec::from_iter(greetings), || Ok(()))?;
        Ok(mesh)
    }

    /// Runs those of the transfers whose peers are connected, and `meanwhile` as they progress.
    pub(super) fn exchange(
        &mut self,
        call: &Call<'_>,
        transfers: &[Transfer],
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let outcome = self.start(call, transfers).and_then(|()| meanwhile()).and_then(|()| self.wait(call));
        outcome.and_then(|()| self.unpack(call, transfers)).inspect_err(|_| self.close())
    }

    fn start(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.requests.clear();
        self.messages.resize(self.messages.len().max(transfers.iter().map(message_words).sum()), 0);
        let mut rest = &mut self.messages[..];
        for transfer in posting_order(transfers) {
            let Some(counts) = &mut self.counts[transfer.peer] else { continue };
            let (sends, peer, bytes) = (transfer.sends, transfer.peer as _, transfer.bytes());
            let message;
            (message, rest) = rest.split_at_mut(message_words(transfer));
            if sends {
                message[..HEADER_WORDS].copy_from_slice(&[call.shapes.get().0, transfer.info.shape.0]);
                if is_packed(transfer) {
                    // SAFETY: the ring layer has checked the data, and the message has room for it.
                    unsafe {
                        message[HEADER_WORDS..]
                            .as_mut_ptr()
                            .cast::<u8>()
                            .copy_from(transfer.address as _, bytes)
                    }
                }
            }
            let header = (message.as_mut_ptr() as usize, size_of_val(message));
            for (address, bytes) in
                [Some(header), (!is_packed(transfer)).then_some((transfer.address as _, bytes))]
                    .into_iter()
                    .flatten()
            {
                counts[usize::from(sends)] += 1;
                // Messages meet only if they agree in size, in order, and in the call that they belong to.
                let slot = transfer.digest(call).wrapping_add(counts[usize::from(sends)]);
                self.requests.push(Request { address, bytes, slot, peer, sends });
            }
        }
        if self.requests.is_empty() {
            return Ok(());
        }
        // SAFETY: the data outlives `exchange`, which waits for all of it or closes the context.
        unsafe { self.context.start(&self.requests) }.map_err(|cause| error!(Io, "Gloo failed: {cause}"))
    }

    fn wait(&mut self, call: &Call<'_>) -> Result<()> {
        let mut reported = None;
        self.requests.iter().enumerate().try_for_each(|(index, request)| {
            call.wait(|| {
                let is_done =
                    self.context.wait(index).map_err(|cause| lost(call, request.peer as usize, &cause))?;
                if !is_done {
                    let moved = self.context.bytes_moved();
                    if moved >= *reported.get_or_insert(moved) + PROGRESS_BYTES {
                        reported = Some(moved);
                        call.ring().inspect(|ring| ring.report_data_progress());
                    }
                }
                Ok(is_done)
            })
        })
    }

    /// Takes in the shapes of what has been received, and copies packed data to its place.
    fn unpack(&self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        let mut rest = &self.messages[..];
        let received = |transfer: &&Transfer| !transfer.sends && self.counts[transfer.peer].is_some();
        for transfer in transfers.iter().filter(received) {
            let message;
            (message, rest) = rest.split_at(message_words(transfer));
            call.add_shape(ShapeCode(message[0]));
            if !transfer.info.shape.agrees_with(ShapeCode(message[1])) {
                return Err(shapes_differ(call, transfer, ShapeCode(message[1])));
            } else if is_packed(transfer) {
                let data = message[HEADER_WORDS..].as_ptr().cast();
                // SAFETY: the ring layer has checked the buffer, and the message holds that many bytes.
                unsafe { (transfer.address as *mut u8).copy_from(data, transfer.bytes()) }
            }
        }
        Ok(())
    }

    pub(super) fn close(&self) {
        self.context.close();
    }
}

/// Receives go first, since a peer holds its data back until ours are posted.
fn posting_order(transfers: &[Transfer]) -> impl Iterator<Item = &Transfer> {
    [false, true]
        .into_iter()
        .flat_map(move |sends| transfers.iter().filter(move |transfer| transfer.sends == sends))
}

fn is_packed(transfer: &Transfer) -> bool {
    transfer.bytes() <= PACKED_BYTES
}

fn message_words(transfer: &Transfer) -> usize {
    HEADER_WORDS + if is_packed(transfer) { transfer.bytes().div_ceil(size_of::<u64>()) } else { 0 }
}

#[cold]
fn shapes_differ(call: &Call<'_>, transfer: &Transfer, sent: ShapeCode) -> Error {
    let [sent, wanted] = [sent, transfer.info.shape]
        .map(|code| code.shape(transfer.count).map_or("another shape".to_owned(), |shape| shape.to_string()));
    let (sender, own) = (call.rank_at(transfer.peer), call.monitor.table.rank);
    let ring = call.ring().map_or("", |ring| &ring.name);
    error!(
        Mismatch,
        "ranks disagree on the shape on {ring}: rank {sender} sends {sent}, but rank {own} receives {wanted}"
    )
}

/// Gloo connects only by blocking, so a thread does that while this one watches the ring.
fn connect_all(context: &Context, call: &Call<'_>, addresses: &[(usize, Vec<u8>)]) -> Result<()> {
    let current = AtomicUsize::new(0);
    let connect = || {
        addresses.iter().try_for_each(|(peer, address)| {
            current.store(*peer, Relaxed);
            // SAFETY: the context listens for every peer that has an address.
            unsafe { context.connect(*peer, address) }
        })
    };
    let unconnected = || {
        let (own, peer) = (call.monitor.table.rank, call.rank_at(current.load(Relaxed)));
        format!("Gloo cannot connect rank {own} to rank {peer}")
    };
    thread::scope(|scope| {
        let connector = thread::Builder::new().name("ringops-connect".into()).spawn_scoped(scope, connect);
        let connector = connector.map_err(|cause| Error::io("start a thread for Gloo", cause))?;
        if let Err(cause) = call.wait(|| Ok(connector.is_finished())) {
            let cause = if cause.kind() == ErrorKind::Timeout { cause.within(unconnected()) } else { cause };
            context.close();
            return Err(cause);
        }
        let outcome = connector.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        outcome.map_err(|cause| error!(PeerLost, "{}: {cause}", unconnected()))
    })
}

/// A connection usually breaks because a rank has died or failed, which the control channel names.
#[cold]
fn lost(call: &Call<'_>, peer: usize, cause: &str) -> Error {
    let (own, peer) = (call.monitor.table.rank, call.rank_at(peer));
    let cause = error!(PeerLost, "rank {own} lost its Gloo connection to rank {peer}: {cause}");
    match call.ring() {
        Some(ring) => call.monitor.fail_with_root_cause(ring, cause),
        None => cause,
    }
}
