//! Enough of PMI-1, the line protocol of MPICH's launcher, to pass on where rank 0 listens.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use rustix::net::sockopt::socket_peercred;

use super::authentication::listen_anywhere;
use super::connection::Deadline;
use crate::bootstrap::Endpoint;
use crate::bootstrap::inherited::copy_inherited;
use crate::device::lock;
use crate::error::{Error, Result, error};

const LONGEST_LINE: u64 = 4096;

/// The launcher hears a process only once, so its later runtimes meet where the first did.
static FOUND: Mutex<Option<(Endpoint, String)>> = Mutex::new(None);

fn failure(cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::WouldBlock => {
            error!(
                Timeout,
                "timed out: some rank has not come to start the job, and MPICH does not say which"
            )
        }
        _ => Error::io("talk to MPICH's launcher on PMI_FD", cause),
    }
}

/// Names the launcher's process on this host, without a word to it: MPI itself may want the socket.
pub(in crate::bootstrap) fn launcher_name(socket: RawFd) -> Result<String> {
    let peer = copy_inherited(socket).and_then(|socket| Ok(socket_peercred(socket)?)).map_err(failure)?;
    Ok(format!("mpiexec {}", peer.pid.as_raw_pid()))
}

/// Returns where rank 0 listens, MPICH's name for the job, and the listener if it was opened here.
pub(super) fn locate(
    socket: RawFd,
    host: &str,
    rank: usize,
    deadline: Deadline,
) -> Result<(Endpoint, String, Option<TcpListener>)> {
    let mut found = lock(&FOUND);
    if let Some((endpoint, job)) = found.clone() {
        return Ok((endpoint, job, None));
    }
    let (listener, port) = (rank == 0).then(|| listen_anywhere(host)).transpose()?.unzip();
    let (address, job) =
        share(socket, port.map(|port| Endpoint::new(host, port)), deadline).map_err(failure)?;
    let (endpoint, job) = found.insert((address.parse()?, job)).clone();
    Ok((endpoint, job, listener))
}

fn share(socket: RawFd, own: Option<Endpoint>, deadline: Deadline) -> io::Result<(String, String)> {
    let stream = UnixStream::from(copy_inherited(socket)?);
    stream.set_read_timeout(Some(deadline.patience()))?;
    // Returns one field of the reply.
    let ask = |command: &str, field: &str| {
        (&stream).write_all(format!("cmd={command}\n").as_bytes())?;
        let mut line = String::new();
        BufReader::new((&stream).take(LONGEST_LINE)).read_line(&mut line)?;
        let value =
            |name: &str| line.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let found = value(field).filter(|_| value("rc").is_none_or(|code| code == "0"));
        found.map(str::to_owned).ok_or_else(|| io::Error::other(format!("`{command}` got {line:?}")))
    };
    ask("init pmi_version=1 pmi_subversion=1", "rc")?;
    let job = ask("get_my_kvsname", "kvsname")?;
    if let Some(own) = own {
        ask(&format!("put kvsname={job} key=ringops value={own}"), "rc")?;
    }
    ask("barrier_in", "cmd")?;
    let address = ask(&format!("get kvsname={job} key=ringops"), "value")?;
    ask("finalize", "cmd").map(|_| (address, job))
}
