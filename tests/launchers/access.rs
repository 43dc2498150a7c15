//! Where a job listens, and whom it lets in, with no token.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread;

use rustix::process::Uid;
use rustix::thread::set_thread_uid;

use crate::namespaces::{Network, three_hosts};
use crate::rig::{BRIEF, Rank, assert_linked, by_hand, free_port, open_ports, wait_for_server, wait_until};
use crate::stores::start_store;
use crate::support::assert_mentions;

fn at(master: &str, rank: usize, home: &Path) -> String {
    format!("RANK={rank} WORLD_SIZE=2 MASTER_ADDR={master} MASTER_PORT=29500 HOME={}", home.display())
}

#[test]
fn a_job_on_loopback_needs_no_home_and_shares_its_port_with_a_job_of_another_name() {
    let (port, home) = (free_port(), tempfile::tempdir().unwrap());
    let start = |(job, rank)| {
        Rank::start(&format!("{} RINGOPS_JOB={job} HOME={}", by_hand(rank, 2, port), home.path().display()))
    };
    let met = [("a", 0), ("b", 0), ("b", 1), ("a", 1)].map(start).map(Rank::met);
    assert!(met[0].job == met[3].job && met[1].job == met[2].job && met[0].job != met[1].job);
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn root_rank_0_listens_only_at_the_address_that_the_job_names() {
    let home = tempfile::tempdir().unwrap();
    let cases = [
        ("127.0.0.1", "", &[][..]),
        ("localhost", "", &[]),
        ("127.0.0.1", "RINGOPS_TOKEN=x", &["127.0.0.1:29500"]),
        ("10.9.9.9", "", &["10.9.9.9:29500"]),
        // A name that resolves to loopback, and an address that is not this host's.
        ("127.1", "", &["*:29500"]),
        ("10.8.8.8", "", &["*:29500"]),
    ];
    for (master, token, expected) in cases {
        Network::new().run(|| {
            let start = |rank| Rank::start(&format!("{} {token}", at(master, rank, home.path())));
            let first = start(0);
            wait_for_server("29500");
            wait_until(|| open_ports().len() >= expected.len());
            assert_eq!(open_ports(), expected, "{master}");
            assert_linked(&[first, start(1)].map(Rank::met), &[0, 0]);
            wait_until(|| open_ports().is_empty());
        });
    }
}

#[test]
#[ignore = "needs root"]
fn root_another_user_does_not_get_in() {
    let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::set_permissions(&homes[1], Permissions::from_mode(0o777)).unwrap();
    for (master, expected) in [("localhost", "this user has no rank 0"), ("10.9.9.9", "the secret differs")] {
        Network::new().run(|| {
            let first = Rank::start(&at(master, 0, homes[0].path()));
            wait_for_server("29500");
            let as_nobody = || {
                set_thread_uid(Uid::from_raw(65534)).unwrap();
                Rank::within(2 * BRIEF, &at(master, 1, homes[1].path())).failure()
            };
            let refusal = thread::scope(|scope| scope.spawn(as_nobody).join().unwrap());
            assert_mentions(refusal, &[expected, "RINGOPS_TOKEN"]);
            assert_linked(&[first, Rank::start(&at(master, 1, homes[0].path()))].map(Rank::met), &[0, 0]);
        });
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn root_another_host_needs_the_users_token_file() {
    let (networks, [shared, other]) = (three_hosts(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let start = |rank: usize, home: &Path| networks[rank].run(|| Rank::start(&at("10.0.0.1", rank, home)));
    assert_linked(&[0, 1].map(|rank| start(rank, shared.path())).map(Rank::met), &[0, 1]);
    let files = Vec::from_iter(fs::read_dir(shared.path().join(".ringops")).unwrap().map(Result::unwrap));
    assert_eq!(Vec::from_iter(files.iter().map(|file| file.file_name())), ["token"]);
    assert_eq!(files[0].metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let (first, copy) = (start(0, shared.path()), other.path().join(".ringops/token"));
    let refused = |home: &Path, why| assert_mentions(start(1, home).failure(), &[why, "set RINGOPS_TOKEN"]);
    refused(other.path(), "the secret differs");
    refused(&other.path().join("absent"), "a secret is needed");
    fs::copy(files[0].path(), &copy).unwrap();
    fs::set_permissions(&copy, Permissions::from_mode(0o644)).unwrap();
    refused(other.path(), "with mode 0600");
    fs::set_permissions(&copy, Permissions::from_mode(0o600)).unwrap();
    assert_linked(&[first, start(1, other.path())].map(Rank::met), &[0, 1]);

    // Ranks on one host do without it.
    let homeless =
        |rank| networks[0].run(|| Rank::start(&at("10.0.0.1", rank, &other.path().join("absent"))));
    assert_linked(&[0, 1].map(homeless).map(Rank::met), &[0, 0]);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn root_a_store_carries_a_fresh_secret_and_a_port_opens_only_for_another_host() {
    let networks = three_hosts();
    let (port, _reads) = networks[0].run(|| start_store("10.0.0.1:0"));
    let start = |rank: usize, network: usize| {
        let torchrun = "TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True HOME=/nonexistent";
        let environment =
            format!("RANK={rank} WORLD_SIZE=3 MASTER_ADDR=10.0.0.1 MASTER_PORT={port} {torchrun}");
        networks[network].run(|| Rank::start(&environment))
    };
    let opened = || {
        let ports = networks[0].run(open_ports).into_iter();
        Vec::from_iter(ports.filter(|open| *open != format!("10.0.0.1:{port}")))
    };
    // Later rounds find the earlier ones' keys. In the last, rank 0 is not on the store's host.
    for (placement, hosts) in [([0, 0, 1], [0, 0, 1]), ([0, 1, 2], [0, 1, 2]), ([2, 0, 1], [0, 1, 2])] {
        let (first, second) = (start(0, placement[0]), start(1, placement[1]));
        networks[placement[0]].run(|| wait_for_server(""));
        if placement[..2] == [0, 1] {
            wait_until(|| !opened().is_empty());
            assert!(matches!(&opened()[..], [open] if open.starts_with("10.0.0.1:")));
        } else {
            thread::sleep(BRIEF / 4);
            assert_eq!(opened(), [""; 0]);
        }
        assert_linked(&[first, second, start(2, placement[2])].map(Rank::met), &hosts);
    }
}
