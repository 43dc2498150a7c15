//! Hosts that are network namespaces, and containers that are pid namespaces.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::process::Command;
use std::thread;

use ringops::internal::{Launched, new_job};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::rig::{BRIEF, Job, RINGOPS, Rank, assert_linked, spawn, variables, with_port};
use crate::support::{TIMEOUT, assert_mentions};

/// A network of its own, with every port free.
pub struct Network(String);

fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
}

impl Network {
    pub fn new() -> Self {
        let network = Self(format!("ringops-{}", new_job().unwrap()));
        ip(&format!("netns add {}", network.0));
        network.ip("link set lo up");
        // Slurm and Open MPI do not start with loopback alone.
        network.ip("link add spare up type bridge");
        network.ip("address add 10.9.9.9/24 dev spare");
        network
    }

    pub fn ip(&self, arguments: &str) {
        ip(&format!("-n {} {arguments}", self.0));
    }

    /// The threads and processes that `body` starts are in this network.
    pub fn run<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        let handle = File::open(format!("/run/netns/{}", self.0)).unwrap();
        let inside = || {
            move_into_link_name_space(handle.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            body()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        ip(&format!("netns delete {}", self.0));
    }
}

/// Host `i` has the addresses 10.0.0.`i+1` and fd00::`i+1`, on a bridge in host 0.
pub fn three_hosts() -> [Network; 3] {
    let hosts = [(); 3].map(|()| Network::new());
    hosts[0].ip("link add lan type bridge");
    for (number, host) in (1..).zip(&hosts) {
        if number > 1 {
            hosts[0]
                .ip(&format!("link add to{number} up master lan type veth peer name lan netns {}", host.0));
        }
        host.ip(&format!("address add 10.0.0.{number}/24 dev lan"));
        host.ip(&format!("address add fd00::{number}/64 dev lan nodad"));
        host.ip("link set lan up");
    }
    hosts
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn root_hosts_find_their_addresses_though_the_master_is_loopback_to_its_own_host() {
    let networks = three_hosts();
    for prefix in ["10.0.0.", "fd00::"] {
        // The last rank is like a container on host 0's network.
        let ranks = [(0, ""), (1, ""), (0, ""), (2, ""), (1, ""), (0, "container")];
        let start = |(rank, (network, label)): (usize, (usize, &str))| {
            // Like a host's own name on Debian, `127.1` is a name that resolves to loopback.
            let master = if network == 0 { "127.1".to_owned() } else { format!("{prefix}1") };
            let place =
                format!("MASTER_ADDR={master} MASTER_PORT=29500 RINGOPS_HOST={label} RINGOPS_TOKEN=x");
            networks[network].run(|| Rank::start(&format!("RANK={rank} WORLD_SIZE=6 {place}")))
        };
        let started: Vec<_> = ranks.into_iter().enumerate().map(start).collect();
        let met: Vec<_> = started.into_iter().map(Rank::met).collect();
        assert_linked(&met, &[0, 1, 0, 2, 1, 3]);
        for (met, (network, _)) in met.iter().zip(ranks) {
            assert_eq!(met.address, format!("{prefix}{}", network + 1).parse::<IpAddr>().unwrap());
        }
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn root_hosts_that_reach_rank_0_but_not_each_other_are_named() {
    let networks = three_hosts();
    networks[2].ip("route add prohibit 10.0.0.2");
    let ranks = [0, 1, 2].map(|rank| {
        let environment = format!("RANK={rank} WORLD_SIZE=3 RINGOPS_MASTER=10.0.0.1:29500 RINGOPS_TOKEN=x");
        networks[rank].run(|| Rank::within(6 * BRIEF, &environment))
    });
    for rank in ranks {
        assert_mentions(rank.failure(), &["rank 2: cannot link to the host of rank 1 at 10.0.0.2:"]);
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn root_hosts_that_come_over_ipv4_and_ipv6_agree_on_one_or_are_named() {
    let networks = three_hosts();
    let start = || {
        [(0, "127.1"), (1, "10.0.0.1"), (2, "fd00::1")].map(|(rank, master)| {
            let place = format!("MASTER_ADDR={master} MASTER_PORT=29500 RINGOPS_TOKEN=x");
            networks[rank].run(|| Rank::start(&format!("RANK={rank} WORLD_SIZE=3 {place}")))
        })
    };
    let assert_addresses = |prefix: &str| {
        let met = start().map(Rank::met);
        assert_linked(&met, &[0, 1, 2]);
        assert_eq!(met.map(|met| met.address.to_string()), [1, 2, 3].map(|host| format!("{prefix}{host}")));
    };
    assert_addresses("10.0.0.");
    networks[2].ip("address delete 10.0.0.3/24 dev lan");
    assert_addresses("fd00::");
    networks[1].ip("address delete fd00::2/64 dev lan");
    for rank in start() {
        assert_mentions(rank.failure(), &["rank 2 has only IPv6, and that of rank 1 only IPv4"]);
    }
}

#[test]
#[ignore = "needs root, for namespaces"]
fn root_ranks_of_one_host_may_each_have_a_pid_namespace() {
    let (job, name) = (Job::new(2), new_job().unwrap());
    job.assert_done([0, 1].map(|rank| {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--mount-proc", RINGOPS]).args(job.arguments());
        spawn(command.envs(variables(&format!("RANK={rank} WORLD_SIZE=2 RINGOPS_JOB={name}"))))
    }));
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn root_a_program_runs_with_an_ipv6_master() {
    let job = Job::new(4);
    let node = |rank| job.start("", &format!("--nproc 2 --nnodes 2 --node-rank {rank} --master [::1]:29500"));
    Network::new().run(|| job.assert_done([0, 1].map(node)));
}

#[test]
#[ignore = "needs root, for namespaces"]
fn root_a_rank_that_cannot_share_memory_is_on_another_host() {
    if std::env::var_os("RANK").is_some() {
        let launched = Launched::new(&variables(&with_port(1, 2, 29500))).unwrap();
        return assert_eq!(launched.meet(&[], TIMEOUT).unwrap().hosts[0], 0);
    }
    let (test, network) = (thread::current().name().unwrap().to_owned(), Network::new());
    for (isolation, host) in [("--uts", 0), ("--pid", 1), ("--user", 1)] {
        let mut second = Command::new("unshare");
        second.args([isolation, "--fork"]).arg(std::env::current_exe().unwrap());
        second.args([&test, "--exact", "--ignored"]).env("RANK", "1");
        let (first, second) = network.run(|| (Rank::start(&with_port(0, 2, 29500)), spawn(&mut second)));
        assert_eq!(first.met().hosts, [0, host], "{isolation}");
        assert!(second.wait_with_output().unwrap().status.success());
    }
}
