//! A host's connections to the other hosts, which all its ranks hold and no other process may.
//!
//! A connection closes when its last holder ends, and that is how a host's death is noticed.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::active::find_ready;
use crate::error::{Error, Result};
use crate::monitor::{CloseOnFork, RankTable, read_packet};

/// The most descriptors that Linux passes in one message.
const PER_MESSAGE: usize = 253;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(PER_MESSAGE));

/// How often a rank that waits for the sockets checks whether it has left.
const EXIT_CHECK: Duration = Duration::from_millis(500);

/// One for each other host, in their order.
pub(super) struct Sockets(Vec<CloseOnFork>);

impl Sockets {
    /// For the host's first rank, which also makes the eventfd that wakes the relay.
    pub(super) fn new(table: &RankTable, sockets: Vec<CloseOnFork>) -> Result<Self> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::io("set the connections to the other hosts up", cause))?;
        Ok(Self::adopt(table, wakeup, sockets))
    }

    fn adopt(table: &RankTable, wakeup: OwnedFd, sockets: Vec<CloseOnFork>) -> Self {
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
    pub(super) fn send(&self, table: &RankTable, rank: &CloseOnFork, timeout: Duration) -> Result<()> {
        let wakeup = table.relay_eventfd.get().map(AsFd::as_fd);
        let all = Vec::from_iter(wakeup.into_iter().chain(self.0.iter().map(AsFd::as_fd)));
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
        socket: CloseOnFork,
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
        Ok(Some(Self::adopt(table, wakeup, all.into_iter().map(CloseOnFork::from).collect())))
    }
}
