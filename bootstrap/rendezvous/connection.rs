//! Bounded messages on a TCP connection, and the deadline that ends every wait for one.

use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::Endpoint;

/// How long one attempt to connect, be greeted or send may take.
pub(super) const ATTEMPT: Duration = Duration::from_secs(3);
const HEADER: usize = size_of::<u32>();

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    pub(super) length: Duration,
}

impl Deadline {
    pub(super) fn new(length: Duration) -> Self {
        Self { start: Instant::now(), length }
    }

    pub(super) fn rest(&self) -> Duration {
        self.length.saturating_sub(self.start.elapsed())
    }

    pub(super) fn has_passed(&self) -> bool {
        self.rest().is_zero()
    }

    /// What is left, for calls that take zero to mean forever. It is enough for one more attempt on
    /// a healthy network, so the last attempt fails for the same reason as those before it.
    pub(super) fn patience(&self) -> Duration {
        self.rest().max(Duration::from_millis(200))
    }

    /// Sleeps between attempts, for longer the longer they have failed.
    pub(super) fn pause(&self) {
        let nap = (self.start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100));
        std::thread::sleep(nap.min(self.rest()));
    }
}

/// A message, which is refused unread if it claims to be longer than its limit.
pub(super) trait Message: Serialize + DeserializeOwned {
    const LIMIT: usize = 64 << 10;
}

/// Waits until any of `sockets` has something to read or has closed, and says which.
pub(super) fn readable<'a>(sockets: impl IntoIterator<Item = BorrowedFd<'a>>, limit: Duration) -> Vec<bool> {
    let mut wanted: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
    let _ = poll(&mut wanted, Timespec::try_from(limit).ok().as_ref());
    wanted.iter().map(|socket| !socket.revents().is_empty()).collect()
}

/// Connects to the first of the host's addresses that accepts.
pub(super) fn connect(endpoint: &Endpoint, patience: Duration) -> io::Result<TcpStream> {
    let attempt = |address: SocketAddr| {
        let stream = TcpStream::connect_timeout(&address, patience)?;
        // With no listener, the kernel may pick the wanted port for this end and connect it to itself.
        if stream.local_addr()? == address {
            sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(stream)
    };
    let mut found = Err(ErrorKind::NotFound.into());
    for address in (endpoint.host.as_str(), endpoint.port).to_socket_addrs()? {
        found = found.or_else(|_| attempt(address));
    }
    found
}

/// It never reads past the end of a message, so the stream can be handed on.
pub(super) struct Wire {
    pub(super) stream: TcpStream,
    inbox: Vec<u8>,
}

impl Wire {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(ATTEMPT))?;
        Ok(Self { stream, inbox: Vec::new() })
    }

    /// A blocking stream with no time limits, and with Nagle's algorithm off.
    pub(super) fn into_stream(self) -> TcpStream {
        let _ = self.stream.set_write_timeout(None);
        self.stream
    }

    /// A failure shows at the next read, after whatever the peer said before it went.
    pub(super) fn send(&self, message: &impl Message) {
        let body = postcard::to_stdvec(message).unwrap_or_default();
        let _ = (&self.stream).write_all(&[&(body.len() as u32).to_le_bytes(), &body[..]].concat());
    }

    /// Returns a message if the whole of it has come.
    pub(super) fn try_receive<T: Message>(&mut self) -> io::Result<Option<T>> {
        loop {
            let claimed = self.inbox.first_chunk().map(|&header| u32::from_le_bytes(header) as usize);
            if claimed > Some(T::LIMIT) {
                return Err(ErrorKind::InvalidData.into());
            }
            let lacking = HEADER + claimed.unwrap_or(0) - self.inbox.len();
            if lacking == 0 {
                let message = postcard::from_bytes(&std::mem::take(&mut self.inbox)[HEADER..]);
                return message.map(Some).map_err(|_| ErrorKind::InvalidData.into());
            }
            let mut bytes = vec![0; lacking];
            match recv(&self.stream, &mut bytes[..], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok((len, _)) => self.inbox.extend(&bytes[..len]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(cause) => return Err(cause.into()),
            }
        }
    }

    pub(super) fn receive<T: Message>(&mut self, patience: Duration) -> io::Result<T> {
        let deadline = Deadline::new(patience);
        loop {
            match self.try_receive()? {
                Some(message) => return Ok(message),
                None if deadline.has_passed() => return Err(ErrorKind::TimedOut.into()),
                None => drop(readable([self.stream.as_fd()], deadline.rest())),
            }
        }
    }
}
