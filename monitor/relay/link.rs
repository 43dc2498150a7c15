//! The connection between two hosts' relays: frames of a length and one [`Update`], never blocking.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg, sockopt};

use super::{SILENCE, Update};
use crate::error::{Error, Result};
use crate::monitor::rank_table::RankStatus;

/// The most bytes in a frame or queued for a host: twice what the store holds.
const MAX_BYTES: usize = 128 << 20;
/// A cut link is noticed after this, or half of the job's timeout if that is less.
const LONGEST_CUT: Duration = Duration::from_secs(20);
/// The bytes that a silent host gets for each heartbeat. Its relay may be stopped, and the kernel
/// takes a window that stays full for a cut link.
const TRICKLE: usize = 16;
const FRAMES_PER_WRITE: usize = 256;
/// So that one busy link does not hold the others up.
const BYTES_PER_READ: u64 = 1 << 20;

/// Encoded once, however many hosts it goes to.
#[derive(Clone)]
pub(super) struct Frame(Arc<[u8]>);

impl From<&Update> for Frame {
    fn from(update: &Update) -> Self {
        let body = postcard::to_stdvec(update).unwrap_or_default();
        Self([&(body.len() as u32).to_le_bytes()[..], &body].concat().into())
    }
}

pub(super) struct Link {
    stream: TcpStream,
    inbox: Vec<u8>,
    outbox: VecDeque<Frame>,
    /// How much of the first frame has been written, and how much is left of all.
    written: usize,
    queued: usize,
    heard: Instant,
    /// Why a write failed. What the other host sent before is still to be read.
    broken: Option<RankStatus>,
}

impl Link {
    pub(super) fn new(stream: TcpStream, timeout: Duration) -> Result<Self> {
        let patience = (timeout / 2).min(LONGEST_CUT).as_millis().max(1) as u32;
        stream
            .set_nonblocking(true)
            .and_then(|()| stream.set_nodelay(true))
            .and_then(|()| Ok(sockopt::set_tcp_user_timeout(&stream, patience)?))
            .map_err(|cause| Error::io("set the link to another host up", cause))?;
        let (inbox, outbox) = Default::default();
        Ok(Self { stream, inbox, outbox, written: 0, queued: 0, heard: Instant::now(), broken: None })
    }

    pub(super) fn push(&mut self, frame: &Frame) {
        if self.queued > MAX_BYTES {
            self.give_up(RankStatus::Cut);
        } else if self.broken.is_none() {
            self.queued += frame.0.len();
            self.outbox.push_back(frame.clone());
        }
    }

    /// Makes the next read end the link.
    fn give_up(&mut self, status: RankStatus) {
        self.broken.get_or_insert(status);
        (self.written, self.queued) = (0, 0);
        self.outbox.clear();
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    fn is_silent(&self) -> bool {
        self.heard.elapsed() > SILENCE
    }

    pub(super) fn interest(&self) -> PollFd<'_> {
        let writes = self.queued > 0 && !self.is_silent();
        PollFd::new(&self.stream, if writes { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
    }

    /// Writes what the socket takes. At a `heartbeat` that is never nothing, since only bytes that
    /// go unacknowledged show a cut link.
    pub(super) fn flush(&mut self, heartbeat: bool) {
        if heartbeat && self.queued == 0 {
            self.push(&Frame::from(&Update::Heartbeat));
        }
        if !self.is_silent() {
            self.write(usize::MAX);
        } else if heartbeat {
            self.write(TRICKLE);
        }
    }

    /// Writes the last frames, and after them the end of the stream.
    pub(super) fn finish(&mut self) {
        self.write(usize::MAX);
        if self.queued == 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    fn write(&mut self, mut allowance: usize) {
        while self.queued > 0 && allowance > 0 {
            let (mut skipped, mut room) = (self.written, allowance);
            let slices = self.outbox.iter().take(FRAMES_PER_WRITE).map(|frame| {
                let rest = &frame.0[std::mem::take(&mut skipped)..];
                let part = &rest[..rest.len().min(room)];
                room -= part.len();
                IoSlice::new(part)
            });
            let slices: Vec<_> = slices.collect();
            match sendmsg(&self.stream, &slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
                Ok(bytes) => {
                    allowance -= bytes;
                    self.queued -= bytes;
                    self.written += bytes;
                    while let Some(frame) = self.outbox.front().filter(|frame| frame.0.len() <= self.written)
                    {
                        self.written -= frame.0.len();
                        self.outbox.pop_front();
                    }
                }
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(cause) => return self.give_up(status_after(cause.kind())),
            }
        }
    }

    /// The updates that have arrived and, if the link has ended, what that makes of its ranks.
    pub(super) fn receive(&mut self) -> (Vec<Update>, Option<RankStatus>) {
        let before = self.inbox.len();
        let ended = match (&self.stream).take(BYTES_PER_READ).read_to_end(&mut self.inbox) {
            Ok(bytes) => ((bytes as u64) < BYTES_PER_READ).then_some(RankStatus::Closed),
            Err(cause) => (cause.kind() != ErrorKind::WouldBlock).then(|| status_after(cause.kind())),
        };
        if self.inbox.len() > before {
            self.heard = Instant::now();
        }
        let (mut updates, mut rest) = (Vec::new(), &self.inbox[..]);
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            match after.split_at_checked(length).map(|(body, after)| (postcard::from_bytes(body), after)) {
                Some((Ok(update), after)) => {
                    updates.push(update);
                    rest = after;
                }
                None if length <= MAX_BYTES => break,
                _ => return (updates, Some(RankStatus::Garbled)),
            }
        }
        let parsed = self.inbox.len() - rest.len();
        if parsed > 0 {
            self.inbox.drain(..parsed);
            self.inbox.shrink_to(BYTES_PER_READ as usize);
        }
        (updates, ended.map(|status| self.broken.unwrap_or(status)))
    }
}

fn status_after(failure: ErrorKind) -> RankStatus {
    match failure {
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => RankStatus::Closed,
        _ => RankStatus::Cut,
    }
}

/// The link to each host that still has one.
pub(super) struct Links(pub(super) Vec<Option<Link>>);

impl Links {
    pub(super) fn open(&mut self) -> impl Iterator<Item = &mut Link> {
        self.0.iter_mut().flatten()
    }

    pub(super) fn send(&mut self, hosts: &[usize], update: &Update) {
        let frame = Frame::from(update);
        hosts.iter().for_each(|&host| self.0[host].iter_mut().for_each(|link| link.push(&frame)));
    }

    pub(super) fn broadcast(&mut self, update: &Update) {
        let frame = Frame::from(update);
        self.open().for_each(|link| link.push(&frame));
    }
}
