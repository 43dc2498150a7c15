//! A listening port that lets in only the job's own ranks, and the knock that gets one in.
//!
//! The listener greets with a nonce. The caller answers with a nonce of its own and an HMAC of both
//! under the token, and only then does the listener prove itself in the same way. So the token
//! never crosses the wire, a recorded proof is useless, and a stranger who calls learns nothing
//! that depends on the token.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::connection::{ATTEMPT, Deadline, Message, Wire, connect, readable};
use crate::bootstrap::rank_config::TOKEN_VARIABLE;
use crate::bootstrap::{Endpoint, RankConfig};
use crate::error::{Error, Result};

/// The last byte is the version of the rendezvous protocol. [`Greeting`]'s fields never change.
const MAGIC: [u8; 8] = *b"ringops1";
/// How many connections may wait besides one for each missing rank. A further one ends the oldest.
const SPARE_PLACES: usize = 64;

type Tag = [u8; 32];

#[derive(Serialize, Deserialize)]
struct Greeting {
    magic: [u8; 8],
    nonce: String,
    /// Lets a caller tell another job from a wrong token.
    job: Tag,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    nonce: String,
    proof: Tag,
}

/// The listener's own proof, if it accepts the caller's.
#[derive(Serialize, Deserialize)]
struct Verdict(Option<Tag>);

impl Message for Greeting {
    const LIMIT: usize = 128;
}

impl Message for Answer {
    const LIMIT: usize = 128;
}

impl Message for Verdict {
    const LIMIT: usize = 128;
}

/// What both ends must know.
#[derive(Clone)]
pub(super) struct Key {
    job: String,
    token: String,
}

impl Key {
    /// `occasion` tells this meeting from the job's other ones.
    pub(super) fn new(seat: &RankConfig, occasion: &str) -> Self {
        Self { job: format!("{}\0{occasion}", seat.job), token: seat.token.clone() }
    }

    fn mac(&self, secret: &str, parts: &[&str]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
        [self.job.as_str()]
            .iter()
            .chain(parts)
            .fold(mac, |mac, part| mac.chain_update((part.len() as u64).to_le_bytes()).chain_update(part))
    }

    fn job_tag(&self, nonce: &str) -> Tag {
        tag(self.mac("", &["job", nonce]))
    }

    /// The caller's proof and the listener's.
    fn proofs(&self, listeners_nonce: &str, callers_nonce: &str) -> [Hmac<Sha256>; 2] {
        ["caller", "listener"].map(|role| self.mac(&self.token, &[role, listeners_nonce, callers_nonce]))
    }
}

fn tag(mac: Hmac<Sha256>) -> Tag {
    mac.finalize().into_bytes().into()
}

/// Why a knock failed. Each completes "... at HOST:PORT, ...".
#[derive(Debug, thiserror::Error)]
pub(super) enum Rebuff {
    #[error("which cannot be reached: {0}")]
    Unreachable(io::Error),
    #[error("which is held by another program, or by a rank that is stopped")]
    Silent,
    #[error("which is held by another program")]
    OtherProgram,
    #[error("which is held by another version of ringops")]
    OtherVersion,
    #[error("which is held by another job")]
    OtherJob,
    #[error("where {TOKEN_VARIABLE} differs from this rank's")]
    OtherToken,
}

/// Makes one attempt to get through the gate at `endpoint`.
pub(super) fn knock(endpoint: &Endpoint, key: &Key, deadline: Deadline) -> Result<Wire, Rebuff> {
    let patience = deadline.patience().min(ATTEMPT);
    let mut wire = connect(endpoint, patience).and_then(Wire::new).map_err(Rebuff::Unreachable)?;
    let explain = |cause: io::Error| match cause.kind() {
        ErrorKind::TimedOut => Rebuff::Silent,
        _ => Rebuff::OtherProgram,
    };
    let greeting: Greeting = wire.receive(patience).map_err(explain)?;
    if greeting.magic != MAGIC {
        return Err(if greeting.magic[..7] == MAGIC[..7] {
            Rebuff::OtherVersion
        } else {
            Rebuff::OtherProgram
        });
    } else if greeting.job != key.job_tag(&greeting.nonce) {
        return Err(Rebuff::OtherJob);
    }
    let nonce = RankConfig::new_job().map_err(|cause| Rebuff::Unreachable(io::Error::other(cause)))?;
    let [ours, theirs] = key.proofs(&greeting.nonce, &nonce);
    wire.send(&Answer { nonce, proof: tag(ours) });
    match wire.receive(patience).map_err(explain)? {
        Verdict(Some(proof)) if theirs.verify_slice(&proof).is_ok() => Ok(wire),
        _ => Err(Rebuff::OtherToken),
    }
}

/// Listens on every address, since a name that is loopback here may be a real address elsewhere.
/// Only a host that is written as a loopback address is taken at its word.
pub(super) fn listen(Endpoint { host, port }: &Endpoint) -> io::Result<TcpListener> {
    let open = |address: IpAddr| {
        let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        let socket =
            net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &SocketAddr::new(address, *port))?;
        net::listen(&socket, 4096).map(|()| socket.into())
    };
    let loopback = host.parse().ok().filter(IpAddr::is_loopback);
    Ok(match open(loopback.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
        Err(Errno::AFNOSUPPORT) if loopback.is_none() => open(Ipv4Addr::UNSPECIFIED.into()),
        opened => opened,
    }?)
}

/// Listens as [`listen`] does, on a port that the kernel picks.
pub(super) fn listen_anywhere(host: &str) -> Result<(TcpListener, u16)> {
    let with_port = |listener: TcpListener| listener.local_addr().map(|address| (listener, address.port()));
    listen(&Endpoint::new(host, 0))
        .and_then(with_port)
        .map_err(|cause| Error::io("listen for the job's ranks", cause))
}

struct Caller {
    wire: Wire,
    /// The nonce that it has yet to answer.
    challenge: Option<String>,
}

pub(super) struct Gate {
    listener: TcpListener,
    key: Key,
    waiting: VecDeque<Caller>,
    /// How many more callers are due.
    due: usize,
    /// How many knew the job but not the token.
    pub(super) wrong_tokens: usize,
}

impl Gate {
    pub(super) fn new(listener: TcpListener, key: Key, due: usize) -> Self {
        // The usual soft limit, 1,024 files, is too few for the largest jobs.
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let wanted = (due as u64 + 512).min(maximum.unwrap_or(u64::MAX));
        if current.is_some_and(|current| current < wanted) {
            let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
        }
        Self { listener, key, waiting: VecDeque::new(), due, wrong_tokens: 0 }
    }

    /// Waits a moment, and returns the callers that have now proved themselves and sent a message.
    pub(super) fn admit<T: Message>(&mut self) -> Result<Vec<(T, Wire)>> {
        let sockets = self.waiting.iter().map(|caller| caller.wire.stream.as_fd());
        let ready = readable(sockets.chain([self.listener.as_fd()]), Duration::from_millis(20));
        let mut admitted = Vec::new();
        for (mut caller, is_ready) in std::mem::take(&mut self.waiting).into_iter().zip(ready) {
            match if is_ready { self.hear(&mut caller) } else { Ok(None) } {
                Ok(Some(message)) => admitted.push((message, caller.wire)),
                Ok(None) => self.waiting.push_back(caller),
                Err(_) => {}
            }
        }
        self.due = self.due.saturating_sub(admitted.len());
        // Few enough at a time that a rank is heard before strangers can push it out.
        for _ in 0..SPARE_PLACES / 4 {
            match self.listener.accept().and_then(|(stream, _)| Wire::new(stream)) {
                Ok(wire) => self.greet(wire)?,
                Err(cause) if matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::NFILE)) => {
                    self.evict().ok_or_else(|| Error::io("accept a rank", cause))?;
                }
                Err(_) => break,
            }
        }
        Ok(admitted)
    }

    /// Takes out the oldest caller, sparing those that have proved themselves if it can.
    fn evict(&mut self) -> Option<Caller> {
        self.waiting.remove(self.waiting.iter().position(|caller| caller.challenge.is_some()).unwrap_or(0))
    }

    fn greet(&mut self, wire: Wire) -> Result<()> {
        if self.waiting.len() >= self.due + SPARE_PLACES {
            self.evict();
        }
        let nonce = RankConfig::new_job()?;
        wire.send(&Greeting { magic: MAGIC, job: self.key.job_tag(&nonce), nonce: nonce.clone() });
        self.waiting.push_back(Caller { wire, challenge: Some(nonce) });
        Ok(())
    }

    fn hear<T: Message>(&mut self, caller: &mut Caller) -> io::Result<Option<T>> {
        let Some(challenge) = &caller.challenge else { return caller.wire.try_receive() };
        let Some(Answer { nonce, proof }) = caller.wire.try_receive()? else { return Ok(None) };
        let [theirs, ours] = self.key.proofs(challenge, &nonce);
        let is_proved = theirs.verify_slice(&proof).is_ok();
        caller.wire.send(&Verdict(is_proved.then(|| tag(ours))));
        if !is_proved {
            self.wrong_tokens += 1;
            return Err(ErrorKind::PermissionDenied.into());
        }
        caller.challenge = None;
        Ok(None)
    }
}
