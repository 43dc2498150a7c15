//! Unix sockets between one user's processes, and descriptors that a launcher leaves open.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::net::SocketAddrUnix;
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

/// A digest in hex, for a name that is too long or must stay secret.
pub(super) fn digest_of(name: &str) -> String {
    Sha256::digest(name)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// This user's abstract socket of that name. It leaves no file, but any user can see its name and
/// connect to it, so both ends must ask [`is_same_user`].
pub(super) fn socket_address(name: &str) -> io::Result<SocketAddrUnix> {
    let name = if name.len() <= 80 { name.to_owned() } else { digest_of(name) };
    Ok(SocketAddrUnix::new_abstract_name(format!("ringops/{}/{name}", geteuid().as_raw()).as_bytes())?)
}

/// The pid is 0 for a peer in another pid namespace, which rustix's type cannot hold.
pub(super) fn peer_credentials(socket: impl AsFd) -> io::Result<libc::ucred> {
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as _);
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes to `peer`.
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

pub(super) fn is_same_user(socket: impl AsFd) -> bool {
    peer_credentials(socket).is_ok_and(|peer| peer.uid == geteuid().as_raw())
}

/// Copies the descriptor that an environment variable gives the number of.
pub(super) fn copy_inherited(number: RawFd) -> io::Result<OwnedFd> {
    std::fs::symlink_metadata(format!("/proc/self/fd/{number}"))?;
    // SAFETY: it is open, the launcher gave it to the whole process for life, and it is only copied.
    unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()
}
