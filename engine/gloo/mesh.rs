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
use crate::monitor::{CallKind, Signature};
use crate::tensor::DType;

/// The least that counts as progress. Gloo's own messages about a transfer are smaller.
const PROGRESS_BYTES: u64 = 1024;

pub(super) struct Mesh {
    context: Context,
    /// For each member that is connected, the transfers so far from it and to it.
    counts: Vec<Option<[u64; 2]>>,
    /// The current exchange.
    requests: Vec<Request>,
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
        let mut mesh = Self { context, counts, requests: Vec::new() };
        // Gloo fails to connect to a peer that has hung up, so none leaves before all are through.
        let greeting = |peer, sends| Transfer { sends, peer, address: 0, dtype: DType::U8, count: 0 };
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
        outcome.inspect_err(|_| self.close())
    }

    fn start(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.requests.clear();
        // Receives go first, since a peer holds its data back until ours are posted.
        for sends in [false, true] {
            for transfer in transfers.iter().filter(|transfer| transfer.sends == sends) {
                let Some(counts) = &mut self.counts[transfer.peer] else { continue };
                counts[usize::from(sends)] += 1;
                // Transfers meet only if they agree in size, in order, and in the call that they belong to.
                let slot = Signature::new(CallKind::Send, transfer.dtype, transfer.count).digest()
                    ^ call.digest.unwrap_or(0).rotate_left(1).wrapping_add(counts[usize::from(sends)]);
                let (address, bytes, peer) = (transfer.address as _, transfer.bytes(), transfer.peer as _);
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

    pub(super) fn close(&self) {
        self.context.close();
    }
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
