//! Replicates the monitor's shared memory and the store between hosts.
//!
//! Every host has its own shared file, with the same layout. One thread on each host, the *relay*,
//! copies what that host's ranks publish into the other hosts' files, over one TCP connection to each.
//! So a waiter reads a remote rank as it reads a local one, only later.
//!
//! The relay belongs to no rank. Every rank holds the host's sockets and has a thread that stands by,
//! and one of those takes over when the relay's rank leaves, dies or is stopped. That works because:
//!
//! - All that is to be sent lies in shared memory, so a new relay sends the present state again.
//! - Frames are delimited, numbered and checksummed. A receiver that misses one, since a relay died
//!   halfway through it, asks for the state again.
//! - Applying an update twice or late changes no call, vote or status, though it can put back an old
//!   detail of a wait. A stopped relay that resumes may apply or send one more frame before it sees that
//!   it has been replaced.

mod active;
mod connection;
mod memory;
mod peer;
mod ranks;
mod reports;
mod rings;
mod sockets;
mod store_log;

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use active::ActiveRelay;
use memory::Term;
pub(super) use memory::{RelayMemory, clock_millis};
use sockets::Sockets;
pub(crate) use store_log::{Replica, StoreEntry};

use super::{CloseOnFork, RankTable};
use crate::error::{Error, Result};

/// How often a standby thread checks on the relay's process. Each further [`STANDBY_GROUP`] ranks of a
/// host wait this much longer, so that a large host does little more checking than a small one.
const STANDBY_INTERVAL: Duration = Duration::from_millis(50);
const STANDBY_GROUP: usize = 8;
/// A relay that does not run for this long is replaced, even if its process seems healthy.
const LEASE: Duration = Duration::from_secs(5);
/// How long a rank that leaves waits for the other hosts to acknowledge that.
const LINGER: Duration = Duration::from_secs(2);

/// Where a rank gets its host's connections from.
pub(crate) enum RelaySockets {
    /// The host's first rank has a stream to each other host, in their order. It passes them on
    /// through a Unix socket to each other rank of its host.
    Connected { hosts: Vec<CloseOnFork>, ranks: Vec<CloseOnFork> },
    /// The other end of such a Unix socket.
    FromFirstRank(CloseOnFork),
}

/// A rank's thread that is the relay or stands by. Dropping it leaves the job, and waits until the
/// other hosts have all that the rank has published.
pub(crate) struct Relay {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    table: Arc<RankTable>,
    timeout: Duration,
    left_at: OnceLock<Instant>,
}

impl Relay {
    pub(crate) fn start(
        table: &Arc<RankTable>,
        store: Box<dyn Replica>,
        sockets: RelaySockets,
        timeout: Duration,
    ) -> Result<Self> {
        let shared = Arc::new(Shared { table: Arc::clone(table), timeout, left_at: OnceLock::new() });
        let own = Arc::clone(&shared);
        let builder = thread::Builder::new().name("ringops-relay".into());
        let thread = match sockets {
            RelaySockets::Connected { hosts, ranks } => {
                table.create_store_log()?;
                let term = table.relay().take_over(Term::default(), table.rank);
                let sockets = Sockets::new(table, hosts)?;
                ranks.iter().try_for_each(|rank| sockets.send(table, rank, timeout))?;
                builder.spawn(move || own.run(&*store, &sockets, term))
            }
            RelaySockets::FromFirstRank(socket) => builder.spawn(move || {
                match Sockets::receive(&own.table, socket, || own.left_at.get().is_some()) {
                    Ok(Some(sockets)) => own.run(&*store, &sockets, None),
                    Ok(None) => {}
                    Err(cause) => own.table.post_failure(&cause),
                }
            }),
        };
        let thread = thread.map_err(|cause| Error::io("start the relay to the other hosts", cause))?;
        Ok(Self { shared, thread: Some(thread) })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.left_at.get_or_init(Instant::now);
        self.shared.table.leave();
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn run(&self, store: &dyn Replica, sockets: &Sockets, mut term: Option<Term>) {
        while let Some(term) = term.take().or_else(|| self.stand_by()) {
            ActiveRelay::new(&self.table, store, sockets, term, self.timeout).run(|| self.may_exit());
            self.table.relay().resign(term);
            // If this relay was replaced, it may have taken a wake-up that was meant for the new one.
            self.table.signal_relay();
        }
    }

    /// Waits until this rank has become the relay, or may exit.
    fn stand_by(&self) -> Option<Term> {
        let (table, relay) = (&self.table, self.table.relay());
        let index = (0..table.rank).filter(|&rank| table.is_local(rank)).count();
        let interval = STANDBY_INTERVAL * (1 + index / STANDBY_GROUP) as u32;
        // Pauses are added up instead of timed, so that a suspended job keeps its relay.
        let (mut iterations, mut standstill) = (0, Duration::ZERO);
        while !self.may_exit() {
            let (term, before) = (relay.term(), iterations);
            iterations = relay.iterations.load(Relaxed);
            if iterations != before {
                standstill = Duration::ZERO;
            }
            let is_out = |rank| table.has_ended(rank) || table.is_stopped(rank) || standstill > LEASE;
            if term.rank().is_none_or(is_out)
                && let Some(term) = relay.take_over(term, table.rank)
            {
                return Some(term);
            }
            let pause = self.left_at.get().map_or(interval, |left_at| interval.min(left_at.elapsed() / 2));
            thread::park_timeout(pause);
            standstill += pause;
        }
        None
    }

    fn may_exit(&self) -> bool {
        let is_acknowledged = || self.table.record(self.table.rank).exit_acknowledged.load(Acquire) != 0;
        self.left_at.get().is_some_and(|left_at| is_acknowledged() || left_at.elapsed() > LINGER)
    }
}
