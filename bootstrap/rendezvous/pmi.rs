//! The rendezvous through PMI-1, the line protocol of MPICH's launcher. It carries rank 0's address
//! and a fresh secret.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::RawFd;
use std::sync::Mutex;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::authentication::Key;
use super::connection::connect_tcp;
use super::listener::Listener;
use super::{Attempt, Rendezvous, Topology};
use crate::bootstrap::Endpoint;
use crate::bootstrap::rank_config::random_hex;
use crate::bootstrap::unix::{copy_inherited, peer_credentials};
use crate::device::lock;
use crate::error::{Error, Result, error};

const LONGEST_LINE: u64 = 4096;
/// For a request that the launcher answers without waiting for other ranks.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

// The launcher expects one session of a process, so later runtimes use what the first has learnt.
static JOB_SIZE: Mutex<Option<usize>> = Mutex::new(None);
static SERVER: Mutex<Option<(Endpoint, String)>> = Mutex::new(None);

/// Where MPICH's launcher answers.
#[derive(Clone)]
pub(in crate::bootstrap) enum PmiAddress {
    /// On the socket `PMI_FD`.
    Inherited(RawFd),
    /// At `PMI_PORT`, to the process `PMI_ID`, which is its rank.
    Port(Endpoint, usize),
}

struct Session {
    stream: BufReader<File>,
    /// Stated only at `PMI_PORT`.
    size: String,
}

impl Session {
    fn open(address: &PmiAddress, timeout: Duration) -> io::Result<Self> {
        let socket = match address {
            PmiAddress::Inherited(socket) => copy_inherited(*socket)?,
            PmiAddress::Port(endpoint, _) => connect_tcp(endpoint, timeout)?.into(),
        };
        set_socket_timeout(&socket, Timeout::Recv, Some(timeout))?;
        let mut session = Self { stream: BufReader::new(socket.into()), size: String::new() };
        if let PmiAddress::Port(_, id) = address {
            session.request(&format!("initack pmiid={id}"), "cmd")?;
            [session.size, _, _] = [session.reply("size")?, session.reply("rank")?, session.reply("debug")?];
        }
        session.request("init pmi_version=1 pmi_subversion=1", "rc").map(|_| session)
    }

    fn request(&mut self, command: &str, field: &str) -> io::Result<String> {
        self.stream.get_ref().write_all(format!("cmd={command}\n").as_bytes())?;
        self.reply(field)
    }

    /// One field of the next line.
    fn reply(&mut self, field: &str) -> io::Result<String> {
        let mut line = String::new();
        (&mut self.stream).take(LONGEST_LINE).read_line(&mut line)?;
        let value =
            |name: &str| line.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let found = value(field).filter(|_| value("rc").is_none_or(|code| code == "0"));
        found.map(str::to_owned).ok_or_else(|| io::Error::other(format!("it replied {line:?}")))
    }

    /// Returns the value that one rank passes as `own`.
    fn broadcast(mut self, own: Option<String>) -> io::Result<String> {
        let job = self.request("get_my_kvsname", "kvsname")?;
        if let Some(own) = own {
            self.request(&format!("put kvsname={job} key=ringops value={own}"), "rc")?;
        }
        self.request("barrier_in", "cmd")?;
        let value = self.request(&format!("get kvsname={job} key=ringops"), "value")?;
        self.request("finalize", "cmd").map(|_| value)
    }
}

impl PmiAddress {
    fn failure(&self, cause: io::Error) -> Error {
        match (cause.kind(), self) {
            (ErrorKind::WouldBlock, _) => {
                error!(
                    Timeout,
                    "timed out: some rank has not come to start the job, and MPICH does not say which"
                )
            }
            (_, Self::Inherited(_)) => Error::io("talk to MPICH's launcher on PMI_FD", cause),
            (_, Self::Port(endpoint, _)) => {
                Error::io(format_args!("talk to MPICH's launcher at {endpoint}"), cause)
            }
        }
    }

    /// Names the launcher's process on this host, without a request: MPI itself may want the socket.
    pub(in crate::bootstrap) fn launcher_name(&self) -> Result<String> {
        match self {
            Self::Inherited(socket) => {
                let peer = copy_inherited(*socket)
                    .and_then(peer_credentials)
                    .map_err(|cause| self.failure(cause))?;
                let advice = "MPICH's launcher is in another pid namespace; set RINGOPS_JOB on every rank";
                if peer.pid == 0 {
                    Err(error!(Invalid, "{advice}"))
                } else {
                    Ok(format!("mpiexec {}", peer.pid))
                }
            }
            Self::Port(endpoint, _) => Ok(format!("mpiexec {endpoint}")),
        }
    }

    /// Asks at `PMI_PORT`. The session ends at once, or the launcher would take an exit for a crash.
    pub(in crate::bootstrap) fn job_size(&self) -> Result<usize> {
        let mut known = lock(&JOB_SIZE);
        let ask = || {
            let mut session = Session::open(self, REPLY_TIMEOUT)?;
            session.request("finalize", "cmd")?;
            session.size.parse().map_err(io::Error::other)
        };
        let size = known.map_or_else(ask, Ok).map_err(|cause| self.failure(cause))?;
        Ok(*known.insert(size))
    }
}

impl Rendezvous<'_> {
    /// `host` is the launcher's name for this host.
    pub(super) fn via_pmi(&self, pmi: &PmiAddress, host: &str) -> Result<Topology> {
        let (mut known, mut listener) = (lock(&SERVER), Listener::default());
        let mut own = None;
        if self.config.rank == 0 {
            let (endpoint, secret) = known.clone().unwrap_or((Endpoint::new(host, 0), random_hex()?));
            let endpoint = listener.open_port(&endpoint, &Key::of_fresh(self.config, &secret))?;
            own = Some(format!("{endpoint}/{secret}"));
        }
        let (endpoint, secret) = match known.clone() {
            Some(server) => server,
            None => {
                let session = Session::open(pmi, self.deadline.socket_timeout());
                let value =
                    session.and_then(|session| session.broadcast(own)).map_err(|cause| pmi.failure(cause))?;
                let (endpoint, secret) = value.rsplit_once('/').unwrap_or_default();
                known.insert((endpoint.parse()?, secret.to_owned())).clone()
            }
        };
        drop(known);
        if self.config.rank == 0 {
            return self.run_server(listener, &mut |_| Ok(()));
        }
        let key = Key::of_fresh(self.config, &secret);
        self.find_server(|| {
            Ok(Attempt::new(format_args!("at {endpoint}"), key.connect(&endpoint, self.deadline)))
        })
    }
}
