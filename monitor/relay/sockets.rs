//! A host's connections to the other hosts, which all its ranks hold and no other process may.
//!
//! A connection closes when its last holder ends, and that is how a host's death is noticed.

use std::cell::Cell;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::active::find_ready;
use crate::device::lock;
use crate::error::{Error, Result};
use crate::monitor::{RankTable, read_packet};

/// The most descriptors that Linux passes in one message.
const PER_MESSAGE: usize = 253;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(PER_MESSAGE));

/// How often a rank that waits for the sockets checks whether it has left.
const EXIT_CHECK: Duration = Duration::from_millis(500);

/// One for each other host, in their order. A forked child does not inherit them.
pub(super) struct Sockets(Vec<OwnedFd>);

impl Sockets {
    /// For the host's first rank, which also makes the eventfd that wakes the relay.
    pub(super) fn new(table: &RankTable, streams: Vec<TcpStream>) -> Result<Self> {
        let failed = |cause| Error::io("set the connections to the other hosts up", cause);
        streams.iter().try_for_each(|stream| stream.set_nodelay(true)).map_err(failed)?;
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let wakeup = wakeup.map_err(|cause| failed(cause.into()))?;
        Ok(Self::adopt(table, wakeup, streams.into_iter().map(OwnedFd::from).collect()))
    }

    fn adopt(table: &RankTable, wakeup: OwnedFd, sockets: Vec<OwnedFd>) -> Self {
        static REGISTER: Once = Once::new();
        // SAFETY: the handlers only take a lock and close descriptors.
        REGISTER.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child));
        });
        lock(&CLOSE_ON_FORK).extend(sockets.iter().map(AsRawFd::as_raw_fd));
        let _ = table.relay_eventfd.set(wakeup);
        // This rank may have published something while it could not wake the relay.
        table.signal_relay();
        Self(sockets)
    }

    /// Each with the number of its host.
    pub(super) fn by_host(&self, table: &RankTable) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        let own = table.hosts.of(table.rank);
        (0..).filter(move |&host| host != own).zip(self.0.iter().map(AsFd::as_fd))
    }

    /// Passes the eventfd and the sockets to another rank of this host, unless it has gone.
    pub(super) fn send(&self, table: &RankTable, rank: &OwnedFd, timeout: Duration) -> Result<()> {
        let all = Vec::from_iter(table.relay_eventfd.get().into_iter().chain(&self.0).map(AsFd::as_fd));
        let start = Instant::now();
        all.chunks(PER_MESSAGE).try_for_each(|descriptors| {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(descriptors));
            loop {
                match sendmsg(rank, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL) {
                    Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => return Ok(()),
                    // A user may have only as many descriptors in transit as a process may have open.
                    Err(Errno::TOOMANYREFS | Errno::AGAIN | Errno::INTR) if start.elapsed() < timeout => {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                    Err(cause) => return Err(Error::io("share the connections to the other hosts", cause)),
                }
            }
        })
    }

    /// Waits for what the host's first rank [sends](Self::send), until that has gone or this rank `has_left`.
    pub(super) fn receive(
        table: &RankTable,
        socket: OwnedFd,
        has_left: impl Fn() -> bool,
    ) -> Result<Option<Self>> {
        let failed = |cause| Error::io("receive the connections to the other hosts", cause);
        let (mut all, count) = (Vec::new(), table.hosts.count());
        while all.len() < count {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
            let read = || {
                let message = recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
                if message.flags.contains(ReturnFlags::CTRUNC) {
                    Err(Errno::MFILE)
                } else {
                    Ok(message.bytes)
                }
            };
            match read_packet(read) {
                Ok(1..) => {}
                Err(Errno::AGAIN | Errno::INTR) if !has_left() => {
                    find_ready([Some(PollFd::new(&socket, PollFlags::IN))].into_iter(), EXIT_CHECK);
                }
                Ok(0) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => return Ok(None),
                Err(cause) => return Err(failed(cause)),
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    all.extend(descriptors);
                }
            }
        }
        let wakeup = all.remove(0);
        Ok(Some(Self::adopt(table, wakeup, all)))
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        let mut listed = lock(&CLOSE_ON_FORK);
        listed.retain(|&descriptor| self.0.iter().all(|socket| socket.as_raw_fd() != descriptor));
        self.0.clear();
    }
}

/// The descriptors of all [`Sockets`] in this process.
static CLOSE_ON_FORK: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static FORK_GUARD: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    let _ = FORK_GUARD.try_with(|guard| guard.set(Some(lock(&CLOSE_ON_FORK))));
}

extern "C" fn after_fork_in_parent() {
    let _ = FORK_GUARD.try_with(Cell::take);
}

extern "C" fn after_fork_in_child() {
    if let Ok(Some(mut listed)) = FORK_GUARD.try_with(Cell::take) {
        // SAFETY: their owners are on the stacks of relay threads, which the child does not have.
        listed.drain(..).for_each(|descriptor| unsafe { rustix::io::close(descriptor) });
    }
}
