//! Jobs on several hosts: pretended ones on loopback, or network namespaces, which need root.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;
use std::thread;

use ringops::{RuntimeOptions, internal};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};

use super::TIMEOUT;

/// The addresses of the two namespaces, which reach only each other.
const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

/// Where one rank runs. It can be sent to a child process.
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    job: String,
    rank: usize,
    size: usize,
    host: usize,
    namespace: Option<String>,
    /// Where it looks for rank 0.
    pub master: SocketAddr,
}

impl Site {
    /// Moves the calling thread to the rank's host.
    pub fn enter(&self) -> RuntimeOptions {
        let mut variables = vec![
            ("RINGOPS_JOB", self.job.clone()),
            ("RINGOPS_TOKEN", format!("secret of {}", self.job)),
            ("RANK", self.rank.to_string()),
            ("WORLD_SIZE", self.size.to_string()),
            ("MASTER_ADDR", self.master.ip().to_string()),
            ("MASTER_PORT", self.master.port().to_string()),
        ];
        match &self.namespace {
            Some(path) => enter(&File::open(path).unwrap()),
            None => variables.push(("RINGOPS_HOST", self.host.to_string())),
        }
        internal::Launched::new(&variables).unwrap().options().timeout(TIMEOUT).single_threaded()
    }
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

/// The namespaces have no names, so they end with this process and leave nothing behind.
pub struct Cluster {
    pub sites: Vec<Site>,
    namespaces: Vec<File>,
    /// Keeps the kernel from giving rank 0's port to another test.
    _reservation: Option<OwnedFd>,
}

impl Cluster {
    /// `layout` has each rank's host.
    pub fn pretend(layout: &[usize]) -> Self {
        let socket =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let master = net::getsockname(&socket).unwrap().try_into().unwrap();
        Self { sites: sites(layout, master, &[]), namespaces: Vec::new(), _reservation: Some(socket) }
    }

    /// Hosts 0 and 1 as network namespaces, joined by a veth pair.
    pub fn build(layout: &[usize]) -> Self {
        let make = || {
            // SAFETY: only unsharing the table of descriptors can break other threads.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("a network namespace needs root");
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let namespaces = Vec::from(ADDRESSES.map(|_| thread::spawn(make).join().unwrap()));
        let sites = sites(layout, (ADDRESSES[0], 29500).into(), &namespaces);
        let cluster = Self { sites, namespaces, _reservation: None };
        let far_end = path_of(&cluster.namespaces[1]);
        cluster.command(0, &format!("ip link add name wire type veth peer name wire netns {far_end}"));
        for (host, address) in ADDRESSES.iter().enumerate() {
            cluster.command(host, &format!("ip address add {address}/24 dev wire"));
            cluster.command(host, "ip link set dev wire up");
            cluster.command(host, "ip link set dev lo up");
        }
        cluster
    }

    /// Has both hosts drop all that comes from the other, without a word.
    pub fn cut(&self) {
        self.drop_packets("iifname wire");
    }

    /// The same, but only for new connections, as a firewall does.
    pub fn close_ports(&self) {
        self.drop_packets("iifname wire tcp flags == syn");
    }

    /// Undoes either.
    pub fn mend(&self) {
        self.on_all_at_once("nft delete table inet cut");
    }

    /// Slows the link down to 4 Mbit/s in each direction.
    pub fn throttle(&self) {
        for host in 0..self.namespaces.len() {
            self.command(host, "tc qdisc add dev wire root tbf rate 4mbit burst 20k limit 100k");
        }
    }

    fn drop_packets(&self, matching: &str) {
        let chain = "add chain inet cut input { type filter hook input priority 0 ; }";
        let rule = format!("add rule inet cut input {matching} drop");
        self.on_all_at_once(&format!("nft add table inet cut ; {chain} ; {rule}"));
    }

    /// Commands in turn would lengthen an outage, on a busy machine by a second or more.
    fn on_all_at_once(&self, line: &str) {
        thread::scope(|scope| {
            for host in 0..self.namespaces.len() {
                scope.spawn(move || self.command(host, line));
            }
        });
    }

    fn command(&self, host: usize, line: &str) {
        let words: Vec<_> = line.split(' ').collect();
        let run = || {
            enter(&self.namespaces[host]);
            Command::new(words[0]).args(&words[1..]).status()
        };
        let status = thread::scope(|scope| scope.spawn(run).join().unwrap());
        assert!(status.as_ref().is_ok_and(|status| status.success()), "{line}: {status:?}");
    }

    /// Runs `body` on a thread for each rank, and returns the results in rank order.
    pub fn run<T: Send>(&self, body: impl Fn(RuntimeOptions) -> T + Sync) -> Vec<T> {
        thread::scope(|scope| {
            let ranks: Vec<_> = self.sites.iter().map(|site| scope.spawn(|| body(site.enter()))).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }
}

fn path_of(namespace: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
}

fn sites(layout: &[usize], master: SocketAddr, namespaces: &[File]) -> Vec<Site> {
    let (job, size) = (internal::new_job().unwrap(), layout.len());
    let site = |(rank, &host): (usize, &usize)| {
        let namespace = (!namespaces.is_empty()).then(|| path_of(&namespaces[host]));
        Site { job: job.clone(), rank, size, host, namespace, master }
    };
    layout.iter().enumerate().map(site).collect()
}
