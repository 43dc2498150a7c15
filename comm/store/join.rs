//! Start-up on one host: rank 0 checks each rank on a Unix socket and hands it the job's memory.
//!
//! The socket is abstract, so it leaves no file, and it is closed as soon as all have come.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::rendezvous::meet;
use super::{LocalStore, Seat};
use crate::comm::control::{Board, Identity, JobFile, Monitor, Purpose, RankSet, Subject};
use crate::error::{Error, Result, error};

/// Changes with any layout in shared memory. The fields of [`Hello`] and [`Answer`] never change.
const PROTOCOL: u32 = 1;
/// How long rank 0 stays to tell latecomers why the job was refused.
const GRACE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(2);

/// Names and values of what all ranks must agree on.
type Settings = Vec<(String, String)>;

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    size: usize,
    settings: Settings,
    identity: Identity,
}

/// The offset of the store, beside the file's descriptor, or why the job cannot start.
type Answer = Result<u64, String>;

/// Returns once all ranks of the job are there and agree on `settings`.
pub(crate) fn join(seat: &Seat, settings: Settings, timeout: Duration) -> Result<(Arc<Monitor>, LocalStore)> {
    seat.validate()?;
    let mut all = vec![
        ("the ringops protocol version".to_owned(), PROTOCOL.to_string()),
        ("the rank count".to_owned(), seat.size.to_string()),
    ];
    all.extend(settings);
    let arrival = meet(seat, &all, timeout)?;
    if arrival.hosts.count() > 1 {
        return Err(error!(Unavailable, "a job cannot span hosts"));
    }
    let seat = &Seat::local(arrival.job, seat.rank, seat.size);
    let hello = Hello { rank: seat.rank, size: seat.size, settings: all, identity: Identity::own() };
    let (file, store_offset) = if seat.rank == 0 {
        let file = JobFile::create()?;
        file.reserve(Board::bytes(seat.size))?;
        let store_offset = file.reserve(LocalStore::BYTES)?;
        (file, store_offset)
    } else {
        ask_to_join(seat, &hello, timeout)?
    };
    let monitor = Monitor::new(Board::open(file, seat.rank, seat.size)?, timeout);
    monitor.board.admit(seat.rank, hello.identity);
    let met = LocalStore::open(&monitor.board, store_offset).and_then(|store| {
        if seat.rank == 0 && seat.size > 1 {
            Door::open(seat, &monitor, hello.settings, store_offset)?.admit_all()?;
        }
        monitor.meet(Purpose::Start, 0).map(|_| store)
    });
    let store = met.inspect_err(|cause| monitor.abort(cause))?;
    Ok((monitor, store))
}

fn address(seat: &Seat) -> Result<SocketAddrUnix> {
    let mut hasher = DefaultHasher::new();
    seat.job.hash(&mut hasher);
    // Short names stay as they are, so that builds with different hashers still meet.
    let job = if seat.job.len() <= 80 { seat.job.clone() } else { format!("{:x}", hasher.finish()) };
    let name = format!("ringops/{}/{job}", geteuid().as_raw());
    SocketAddrUnix::new_abstract_name(name.as_bytes())
        .map_err(|cause| Error::io("name the job's socket", cause))
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
    .map_err(|cause| Error::io("make the job's socket", cause))
}

fn is_own_user(socket: &OwnedFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

fn wait_readable<'a>(sockets: impl Iterator<Item = &'a OwnedFd>, limit: Duration) {
    let mut wanted: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    let _ = poll(&mut wanted, Timespec::try_from(limit).ok().as_ref());
}

/// A failed send shows at the other end, as a rank that never came or a closed socket.
fn send(socket: &OwnedFd, message: &impl Serialize, file: Option<BorrowedFd<'_>>) {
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

fn receive<T: for<'de> Deserialize<'de>>(socket: &OwnedFd) -> Received<T> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; 4096];
    let len =
        match net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
        {
            Ok(received) => received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => return Received::NothingYet,
            Err(_) => return Received::Broken,
        };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    serde_json::from_slice(&bytes[..len]).map_or(Received::Broken, |message| Received::Message(message, file))
}

fn ask_to_join(seat: &Seat, hello: &Hello, timeout: Duration) -> Result<(Arc<JobFile>, u64)> {
    let (start, rank) = (Instant::now(), seat.rank);
    let late = |state| {
        error!(
            Timeout,
            "timed out after {timeout:?}: rank {rank} waits for rank 0 to start the job, which {state}"
        )
    };
    let (socket, address) = (socket()?, address(seat)?);
    while let Err(cause) = net::connect(&socket, &address) {
        if !matches!(cause, Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) {
            return Err(Error::io("reach rank 0", cause));
        } else if start.elapsed() > timeout {
            return Err(late("has not started on this host, or has gone on without this rank"));
        }
        std::thread::sleep(RETRY);
    }
    if !is_own_user(&socket) {
        return Err(error!(Invalid, "another user's process holds the name of job `{}`", seat.job));
    }
    send(&socket, hello, None);
    loop {
        match receive::<Answer>(&socket) {
            Received::Message(Ok(store_offset), Some(file)) => {
                return Ok((JobFile::adopt(file)?, store_offset));
            }
            Received::Message(Err(refusal), _) => return Err(error!(Mismatch, "{refusal}")),
            Received::NothingYet => {
                let rest = timeout.checked_sub(start.elapsed()).ok_or_else(|| late("is stopped"))?;
                wait_readable([&socket].into_iter(), rest);
            }
            _ => {
                return Err(error!(
                    PeerLost,
                    "rank 0 died or gave up while rank {rank} waits for it to start the job"
                ));
            }
        }
    }
}

/// Rank 0's side.
struct Door<'a> {
    monitor: &'a Monitor,
    listener: OwnedFd,
    callers: Vec<OwnedFd>,
    settings: Settings,
    store_offset: u64,
    /// How many ranks have been answered, and the most that any of them expects.
    answered: usize,
    expected: usize,
    refusal: Option<Error>,
}

impl<'a> Door<'a> {
    fn open(seat: &Seat, monitor: &'a Monitor, settings: Settings, store_offset: u64) -> Result<Self> {
        let listener = socket()?;
        net::bind(&listener, &address(seat)?).and_then(|()| net::listen(&listener, 1024)).map_err(
            |cause| match cause {
                Errno::ADDRINUSE => error!(Mismatch, "two processes are rank 0 of job `{}`", seat.job),
                _ => Error::io("listen for the job's ranks", cause),
            },
        )?;
        Ok(Self {
            monitor,
            listener,
            callers: Vec::new(),
            settings,
            store_offset,
            answered: 1,
            expected: seat.size,
            refusal: None,
        })
    }

    fn admit_all(mut self) -> Result<()> {
        let monitor = self.monitor;
        let lacks =
            || (0..monitor.board.size).filter(|&rank| !monitor.board.has_joined(rank)).collect::<RankSet>();
        let subject =
            Subject::Ranks { what: &|| "to start the job".to_owned(), lacks: &lacks, all_needed: true };
        monitor.wait(subject, &mut |nap| {
            self.serve(nap)?;
            Ok(self.refusal.is_some() || lacks().is_empty())
        })?;
        let Some(refusal) = self.refusal.clone() else { return Ok(()) };
        monitor.abort(&refusal);
        let start = Instant::now();
        while self.answered < self.expected && start.elapsed() < GRACE.min(monitor.timeout) {
            self.serve(RETRY)?;
        }
        Err(refusal)
    }

    fn serve(&mut self, patience: Duration) -> Result<()> {
        wait_readable(self.callers.iter().chain([&self.listener]), patience);
        loop {
            match net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(caller) => self.callers.extend(Some(caller).filter(is_own_user)),
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                Err(cause) => return Err(Error::io("accept a rank", cause)),
            }
        }
        for caller in std::mem::take(&mut self.callers) {
            match receive(&caller) {
                Received::NothingYet => self.callers.push(caller),
                Received::Broken => {}
                Received::Message(hello, _) => self.answer(&caller, &hello),
            }
        }
        Ok(())
    }

    fn answer(&mut self, caller: &OwnedFd, hello: &Hello) {
        self.answered += 1;
        self.expected = self.expected.max(hello.size);
        self.refusal = self.refusal.take().or_else(|| self.objection(hello));
        let board = &self.monitor.board;
        match &self.refusal {
            Some(refusal) => send(caller, &Answer::Err(refusal.to_string()), None),
            None => {
                board.admit(hello.rank, hello.identity);
                send(caller, &Answer::Ok(self.store_offset), Some(board.file.descriptor()));
            }
        }
    }

    fn objection(&self, hello: &Hello) -> Option<Error> {
        let (rank, board) = (hello.rank, &self.monitor.board);
        if let Some(((name, ours), (_, theirs))) =
            self.settings.iter().zip(&hello.settings).find(|(ours, theirs)| ours != theirs)
        {
            return Some(error!(
                Mismatch,
                "ranks disagree on {name}: rank 0 has {ours}, but rank {rank} has {theirs}"
            ));
        }
        (rank >= board.size || board.has_joined(rank))
            .then(|| error!(Mismatch, "two processes are rank {rank} of the job"))
    }
}
