//! What identifies this host, and its network addresses.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::MetadataExt;

use if_addrs::Interface;
use sha2::{Digest, Sha256};

pub(super) type HostId = [u8; 16];

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Equal for processes that can share memory and watch each other. The memory is passed over a socket
/// that belongs to a network namespace, to the same user, and ranks watch each other by pid.
pub(super) fn host_id(label: &str) -> HostId {
    // Older releases of gVisor have no boot id.
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host_name().into());
    let mut digest = Sha256::new().chain_update(boot);
    for kind in ["net", "pid", "user"] {
        let inode = || fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(0, |link| link.ino());
        // For a kind of namespace that it only imitates, gVisor makes up a new number each time.
        digest.update(Some(inode()).filter(|&first| first == inode()).unwrap_or(0).to_le_bytes());
    }
    let digest = digest.chain_update(rustix::process::geteuid().as_raw().to_le_bytes()).chain_update(label);
    let digest = digest.finalize();
    std::array::from_fn(|index| digest[index])
}

/// [`host_id`] with the label that the environment gives.
pub(crate) fn own_host_id() -> HostId {
    host_id(&std::env::var(super::launchers::HOST_VARIABLE).unwrap_or_default())
}

/// One entry for each address at which another host might reach this one.
fn interfaces() -> Vec<Interface> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    all.filter(|interface| !interface.is_loopback() && !interface.is_link_local()).collect()
}

/// The addresses that share an interface with `address`, and are of the other IP version.
pub(super) fn other_version(address: IpAddr) -> Vec<IpAddr> {
    let all = interfaces();
    let name = all.iter().find(|interface| interface.ip() == address).map(|interface| &interface.name);
    let same_interface = all.iter().filter(|interface| Some(&interface.name) == name).map(Interface::ip);
    same_interface.filter(|other| other.is_ipv4() != address.is_ipv4()).collect()
}

/// The address to offer when nothing names a network: that of the first interface that is up, with
/// IPv4 before IPv6 and the bridges of containers last.
pub(super) fn default_address() -> IpAddr {
    let is_bridge =
        |name: &str| ["docker", "virbr", "br-", "cni"].iter().any(|start| name.starts_with(start));
    let up = interfaces().into_iter().filter(Interface::is_oper_up);
    let best = up.min_by_key(|interface| (is_bridge(&interface.name), interface.ip().is_ipv6()));
    best.map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.ip())
}

pub(super) fn is_own_address(address: IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified() || interfaces().iter().any(|own| own.ip() == address)
}

/// The address from which this host would reach `remote`. Nothing is sent.
pub(super) fn source_address(remote: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(SocketAddr::new(remote, 9)).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
}
