//! Start-up within a host: its first rank, the *leader*, checks each of the others on a Unix socket
//! and hands it the host's memory.
//!
//! The socket is abstract, so it leaves no file, and it is closed as soon as all have come. If the
//! job spans hosts, the leader then passes each rank the connections to the other hosts.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};

use super::id_checksum::IdChecksum;
use super::rendezvous::{GRACE, Topology, disagreement, readable, rendezvous};
use super::unix::{is_same_user, socket_address};
use super::{JobStore, RankConfig};
use crate::device::lock;
use crate::error::{Error, Result, error};
use crate::monitor::threads::register_rank;
use crate::monitor::{
    CloseOnFork, JobBarrier, LAYOUT, Monitor, ProcessId, RankSet, RankTable, Relay, RelaySockets,
    StartNotice, WaitKind, interrupt, read_packet,
};
use crate::shmem::SharedFile;

const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const RETRY: Duration = Duration::from_millis(2);

/// Names and values of what all ranks must agree on.
type Settings = Vec<(String, String)>;

/// Its fields and [`Response`] never change, so that any two releases can tell that they differ.
#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    size: usize,
    settings: Settings,
    identity: ProcessId,
}

/// The offset of the store, beside the file's descriptor, or why the job cannot start.
type Response = Result<u64, String>;

/// Returns once all ranks of the job are there and agree on `settings`.
pub(crate) fn join(
    config: &RankConfig,
    settings: Settings,
    timeout: Duration,
) -> Result<(Arc<Monitor>, JobStore, IdChecksum)> {
    config.validate()?;
    // The barrier ORs the ranks' values, so all ranks get rank 0's.
    let IdChecksum(vote) = if config.rank == 0 { IdChecksum::random()? } else { IdChecksum(0) };
    let mut all = vec![
        ("the ringops release".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
        ("the build of ringops, whose shared layout differs".to_owned(), LAYOUT.to_owned()),
        ("the rank count".to_owned(), config.size.to_string()),
    ];
    all.extend(settings);
    let Topology { job, hosts, links } =
        rendezvous(config, &all, config.rendezvous_timeout.unwrap_or(timeout))?;
    let hello = Hello { rank: config.rank, size: config.size, settings: all, identity: ProcessId::own() };
    let (leader, spans_hosts) = (hosts.leader_of(config.rank), hosts.count() > 1);
    // The leader's ends of the ranks' connections.
    let mut connections = Vec::new();
    let (file, store_offset, socket) = if config.rank == leader {
        let file = SharedFile::create()?;
        file.reserve(RankTable::bytes(config.size))?;
        let store_offset = file.reserve(JobStore::BYTES)?;
        if spans_hosts {
            file.partition(hosts.of(leader), hosts.count())?;
        }
        (file, store_offset, None)
    } else {
        let (file, store_offset, socket) = join_leader(&job, leader, &hello, timeout)?;
        (file, store_offset, Some(socket))
    };
    let monitor = Monitor::new(RankTable::open(file, config.rank, hosts)?, timeout);
    let table = &monitor.table;
    table.admit(config.rank, hello.identity);
    let joined = JobStore::open(table, store_offset, timeout).and_then(|store| {
        monitor.start_reporter()?;
        let mut admitted = Ok(());
        if config.rank == leader && !LocalServer::waiting_for(table).is_empty() {
            admitted = LocalServer::open(&job, &monitor, hello.settings, store_offset, &mut connections)
                .and_then(LocalServer::admit_all);
        }
        // The relay starts even after a refusal, to report it to the other hosts.
        if spans_hosts {
            let replica = Box::new(JobStore::open(table, store_offset, timeout)?);
            let hosts = links.into_iter().map(|(_, stream)| stream).collect();
            let connected = RelaySockets::Connected { hosts, ranks: connections };
            let sockets = socket.map_or(connected, RelaySockets::FromFirstRank);
            *lock(&monitor.relay) = Some(Relay::start(table, replica, sockets, timeout)?);
        }
        admitted
            .and_then(|()| monitor.job_barrier(JobBarrier::Start, vote))
            .map(|votes| (store, IdChecksum(votes)))
    });
    let (store, checksum) = joined.inspect_err(|cause| monitor.abort(cause))?;
    register_rank(&monitor, checksum.0);
    Ok((monitor, store, checksum))
}

fn address(job: &str) -> Result<SocketAddrUnix> {
    socket_address(job).map_err(|cause| Error::io("name the job's socket", cause))
}

fn socket() -> Result<CloseOnFork> {
    CloseOnFork::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None))
        .map_err(|cause| Error::io("make the job's socket", cause))
}

/// A failed send shows at the other end, as a rank that never came or a closed socket.
fn send(socket: &CloseOnFork, message: &impl Serialize, file: Option<BorrowedFd<'_>>) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let bytes = serde_json::to_vec(message).unwrap_or_default();
    let _ = net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL);
}

enum Received<T> {
    NothingYet,
    /// The peer has gone, or is not ringops.
    Broken,
    Message(T, Option<OwnedFd>),
}

fn receive<T: for<'de> Deserialize<'de>>(socket: &CloseOnFork) -> Received<T> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; 4096];
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    let read = || Ok(net::recvmsg(socket, &mut buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes);
    let len = match read_packet(read) {
        Ok(len) => len,
        Err(Errno::AGAIN | Errno::INTR) => return Received::NothingYet,
        Err(_) => return Received::Broken,
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    serde_json::from_slice(&bytes[..len]).map_or(Received::Broken, |message| Received::Message(message, file))
}

/// Returns the host's file, the offset of the store, and the connection to the leader.
fn join_leader(
    job: &str,
    leader: usize,
    hello: &Hello,
    timeout: Duration,
) -> Result<(Arc<SharedFile>, u64, CloseOnFork)> {
    let (start, rank) = (Instant::now(), hello.rank);
    let late = |state| {
        error!(
            Timeout,
            "timed out after {timeout:?}: rank {rank} waits for rank {leader} to start the job, which {state}"
        )
    };
    let (socket, address) = (socket()?, address(job)?);
    let mut notice = StartNotice::new(rank);
    while let Err(cause) = net::connect(&socket, &address) {
        if !matches!(cause, Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) {
            return Err(Error::io(format_args!("reach rank {leader}"), cause));
        } else if start.elapsed() > timeout {
            return Err(late("has not started on this host, or has gone on without this rank"));
        } else if rank == leader + 1 {
            notice.check(|| format!("rank {leader} to start the job"));
        }
        interrupt::check(rank)?;
        std::thread::sleep((start.elapsed() / 8).clamp(RETRY, 25 * RETRY));
    }
    if !is_same_user(&socket) {
        return Err(error!(Invalid, "another user's process holds the name of job `{job}`"));
    }
    send(&socket, hello, None);
    loop {
        match receive::<Response>(&socket) {
            Received::Message(Ok(store_offset), Some(file)) => {
                return Ok((SharedFile::adopt(file)?, store_offset, socket));
            }
            Received::Message(Err(refusal), _) => return Err(error!(Mismatch, "{refusal}")),
            Received::NothingYet => {
                let rest = timeout.checked_sub(start.elapsed()).ok_or_else(|| late("is stopped"))?;
                readable([socket.as_fd()], rest.min(interrupt::CHECK_EVERY));
                interrupt::check(rank)?;
            }
            _ => {
                return Err(error!(
                    PeerLost,
                    "rank {leader} died or gave up while rank {rank} waits for it to start the job"
                ));
            }
        }
    }
}

/// The leader's side of the host's socket.
struct LocalServer<'a> {
    monitor: &'a Monitor,
    listener: CloseOnFork,
    /// Connections that have not sent their [`Hello`] yet.
    pending: Vec<CloseOnFork>,
    /// Takes the admitted ranks' connections, if the job spans hosts.
    connections: &'a mut Vec<CloseOnFork>,
    settings: Settings,
    store_offset: u64,
    /// How many ranks have been answered, and the most that any of them expects.
    answered: usize,
    expected: usize,
    refusal: Option<Error>,
}

impl<'a> LocalServer<'a> {
    fn open(
        job: &str,
        monitor: &'a Monitor,
        settings: Settings,
        store_offset: u64,
        connections: &'a mut Vec<CloseOnFork>,
    ) -> Result<Self> {
        let (listener, table) = (socket()?, &monitor.table);
        net::bind(&listener, &address(job)?).and_then(|()| net::listen(&listener, 1024)).map_err(
            |cause| match cause {
                Errno::ADDRINUSE => error!(Mismatch, "two processes are rank {} of job `{job}`", table.rank),
                _ => Error::io("listen for the job's ranks", cause),
            },
        )?;
        Ok(Self {
            monitor,
            listener,
            pending: Vec::new(),
            connections,
            settings,
            store_offset,
            answered: 1,
            expected: table.hosts.ranks_on(table.hosts.of(table.rank)).count(),
            refusal: None,
        })
    }

    fn waiting_for(table: &RankTable) -> RankSet {
        (0..table.size).filter(|&rank| !table.has_joined(rank)).collect()
    }

    fn admit_all(mut self) -> Result<()> {
        let monitor = self.monitor;
        let waiting_for = || Self::waiting_for(&monitor.table);
        let kind = WaitKind::Ranks {
            what: &|| "to start the job".to_owned(),
            waiting_for: &waiting_for,
            all_needed: true,
        };
        monitor.wait(kind, &mut |nap| {
            self.serve(nap)?;
            Ok(self.refusal.is_some() || waiting_for().is_empty())
        })?;
        let Some(refusal) = self.refusal.clone() else { return Ok(()) };
        monitor.abort(&refusal);
        let start = Instant::now();
        while self.answered < self.expected && start.elapsed() < GRACE.min(monitor.timeout) {
            self.serve(RETRY)?;
        }
        Err(refusal)
    }

    fn serve(&mut self, timeout: Duration) -> Result<()> {
        readable(self.pending.iter().chain([&self.listener]).map(AsFd::as_fd), timeout);
        loop {
            match CloseOnFork::open(|| net::accept_with(&self.listener, SOCKET_FLAGS)) {
                Ok(client) => self.pending.extend(Some(client).filter(|client| is_same_user(client))),
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                Err(cause) => return Err(Error::io("accept a rank", cause)),
            }
        }
        for client in std::mem::take(&mut self.pending) {
            match receive(&client) {
                Received::NothingYet => self.pending.push(client),
                Received::Broken => {}
                Received::Message(hello, _) => self.answer(client, &hello),
            }
        }
        Ok(())
    }

    fn answer(&mut self, client: CloseOnFork, hello: &Hello) {
        let table = &self.monitor.table;
        self.answered += 1;
        if !table.spans_hosts() {
            self.expected = self.expected.max(hello.size);
        }
        self.refusal = self.refusal.take().or_else(|| self.check(hello));
        match &self.refusal {
            Some(refusal) => send(&client, &Response::Err(refusal.to_string()), None),
            None => {
                table.admit(hello.rank, hello.identity);
                send(&client, &Response::Ok(self.store_offset), Some(table.file.descriptor()));
                self.connections.extend(table.spans_hosts().then_some(client));
            }
        }
    }

    fn check(&self, hello: &Hello) -> Option<Error> {
        let (rank, table) = (hello.rank, &self.monitor.table);
        let is_taken = rank >= table.size || table.has_joined(rank);
        disagreement((table.rank, &self.settings), (rank, &hello.settings))
            .or_else(|| is_taken.then(|| error!(Mismatch, "two processes are rank {rank} of the job")))
    }
}
