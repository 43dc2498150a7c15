//! Bounded messages on a TCP or Unix stream, and the deadline that ends every wait for one.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::Endpoint;
use crate::bootstrap::unix::socket_address;
use crate::monitor::CloseOnFork;

/// How long one attempt to connect, authenticate or send may take.
pub(super) const ATTEMPT: Duration = Duration::from_secs(3);
const HEADER: usize = size_of::<u32>();

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    pub(super) timeout: Duration,
}

impl Deadline {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub(super) fn remaining(&self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }

    pub(super) fn has_passed(&self) -> bool {
        self.remaining().is_zero()
    }

    /// What is left, for calls that take zero to mean forever. It is enough for one more attempt on
    /// a healthy network, so the last attempt fails for the same reason as those before it.
    pub(super) fn socket_timeout(&self) -> Duration {
        self.remaining().max(Duration::from_millis(200))
    }

    /// Sleeps between attempts, for longer the longer they have failed.
    pub(super) fn back_off(&self) {
        let pause = (self.start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100));
        std::thread::sleep(pause.min(self.remaining()));
    }
}

/// A message, which is refused unread if it claims to be longer than its limit.
pub(super) trait Message: Serialize + DeserializeOwned {
    const LIMIT: usize = 64 << 10;
}

/// Waits until any of `sockets` has something to read or has closed, and says which.
pub(in crate::bootstrap) fn readable<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    limit: Duration,
) -> Vec<bool> {
    let mut wanted: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
    let _ = poll(&mut wanted, Timespec::try_from(limit).ok().as_ref());
    wanted.iter().map(|socket| !socket.revents().is_empty()).collect()
}

/// Connects to the first of the host's addresses that accepts.
pub(super) fn connect_tcp(endpoint: &Endpoint, timeout: Duration) -> io::Result<TcpStream> {
    let attempt = |address: SocketAddr| {
        let stream = TcpStream::connect_timeout(&address, timeout)?;
        // With no listener, the kernel may pick the wanted port for this end and connect it to itself.
        if stream.local_addr()? == address {
            sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(stream)
    };
    let none = Err(ErrorKind::NotFound.into());
    endpoint.resolve()?.into_iter().fold(none, |found, address| found.or_else(|_| attempt(address)))
}

pub(super) fn connect_unix(name: &str) -> io::Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(ATTEMPT))?;
    net::connect(&socket, &socket_address(name)?)?;
    Ok(socket)
}

/// It never reads past the end of a message, so the stream can be handed on.
pub(super) struct Connection {
    socket: CloseOnFork,
    /// This end's address, or `None` on a Unix socket.
    pub(super) local_address: Option<IpAddr>,
    received: Vec<u8>,
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Connection {
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        let socket = CloseOnFork::from(socket);
        let address = SocketAddr::try_from(net::getsockname(&socket)?).ok();
        if address.is_some() {
            sockopt::set_tcp_nodelay(&socket, true)?;
        }
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(ATTEMPT))?;
        Ok(Self { socket, local_address: address.map(|own| own.ip().to_canonical()), received: Vec::new() })
    }

    /// Nagle's algorithm stays off, and a send that blocks still gives up after [`ATTEMPT`].
    pub(super) fn into_socket(self) -> CloseOnFork {
        self.socket
    }

    /// A failure shows at the next read, after whatever the peer sent before it closed.
    pub(super) fn send(&self, message: &impl Message) {
        let body = postcard::to_stdvec(message).unwrap_or_default();
        let mut unsent = &[&(body.len() as u32).to_le_bytes(), &body[..]].concat()[..];
        while !unsent.is_empty()
            && let Ok(len) = retry_on_intr(|| net::send(&self.socket, unsent, SendFlags::NOSIGNAL))
        {
            unsent = &unsent[len..];
        }
    }

    /// Returns a message if the whole of it has come.
    pub(super) fn try_receive<T: Message>(&mut self) -> io::Result<Option<T>> {
        loop {
            let claimed = self.received.first_chunk().map(|&header| u32::from_le_bytes(header) as usize);
            if claimed > Some(T::LIMIT) {
                return Err(ErrorKind::InvalidData.into());
            }
            let missing = HEADER + claimed.unwrap_or(0) - self.received.len();
            if missing == 0 {
                let message = postcard::from_bytes(&std::mem::take(&mut self.received)[HEADER..]);
                return message.map(Some).map_err(|_| ErrorKind::InvalidData.into());
            }
            let mut bytes = vec![0; missing];
            match net::recv(&self.socket, &mut bytes[..], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok((len, _)) => self.received.extend(&bytes[..len]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(cause) => return Err(cause.into()),
            }
        }
    }

    pub(super) fn receive<T: Message>(&mut self, timeout: Duration) -> io::Result<T> {
        let deadline = Deadline::new(timeout);
        loop {
            match self.try_receive()? {
                Some(message) => return Ok(message),
                None if deadline.has_passed() => return Err(ErrorKind::TimedOut.into()),
                None => drop(readable([self.as_fd()], deadline.remaining())),
            }
        }
    }
}
