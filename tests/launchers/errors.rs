//! Every way in which start-up can fail is named, on every rank that has come.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::thread;

use ringops::internal::Launched;

use crate::rig::{BRIEF, Rank, allow_many_files, assert_linked, connect, free_port, variables, with_port};
use crate::support::{TIMEOUT, assert_mentions, with_flag};

fn assert_all_fail(ranks: impl IntoIterator<Item = Rank>, parts: &[&str]) {
    ranks.into_iter().for_each(|rank| assert_mentions(rank.failure(), parts));
}

#[test]
fn a_duplicate_rank_is_named_with_both_processes() {
    for duplicate in [0, 1] {
        let port = free_port();
        let first = Rank::start(&with_port(0, 3, port));
        connect(port);
        let others = [1, duplicate].map(|rank| Rank::start(&with_port(rank, 3, port)));
        let expected =
            format!("two processes are rank {duplicate} of the job: pid {} on", std::process::id());
        assert_all_fail(others.into_iter().chain([first]), &[&expected]);
    }
}

#[test]
fn ranks_that_never_come_are_named_by_the_earliest_deadline() {
    let port = free_port();
    let first = Rank::start(&with_port(0, 4, port));
    connect(port);
    let impatient = Rank::within(2 * BRIEF, &with_port(2, 4, port));
    assert_all_fail([first, impatient], &["timed out after 2s", "waits for ranks 1, 3 to start the job"]);
}

#[test]
fn a_rank_0_that_never_comes_is_named_with_its_address() {
    let port = free_port();
    let expected = format!("rank 1 waits for rank 0 at 127.0.0.1:{port}, which cannot be reached");
    assert_all_fail(
        [Rank::within(BRIEF, &with_port(1, 2, port))],
        &["timed out after 1s", &expected, "refused"],
    );
}

#[test]
fn ranks_that_disagree_on_the_size_are_named() {
    let port = free_port();
    let ranks = [(0, 3), (1, 3), (2, 4)].map(|(rank, size)| Rank::start(&with_port(rank, size, port)));
    assert_all_fail(ranks, &["ranks disagree on the rank count: rank 0 has 3, but rank 2 has 4"]);
}

#[test]
fn hosts_that_disagree_on_a_flag_are_named() {
    let port = free_port();
    let ranks = [0, 1].map(|rank| {
        let environment = format!("{} RINGOPS_HOST={rank}", with_port(rank, 2, port));
        let options = Launched::new(&variables(&environment)).unwrap().options();
        thread::spawn(move || with_flag(options, rank == 0).start().err().unwrap())
    });
    for rank in ranks {
        assert_mentions(rank.join().unwrap(), &["unified_comm: rank 0 has true, but rank 1 has false"]);
    }
}

#[test]
fn a_port_that_another_program_holds_is_named() {
    let banners = [&b""[..], b"SSH-2.0-OpenSSH_9.2\r\n", b"\x01\0\0\0x"];
    let cases = banners.map(|banner| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .inspect(|client| drop({ client }.write_all(banner)))
                .collect::<Vec<_>>()
        });
        (port, [0, 1].map(|rank| Rank::within(BRIEF, &with_port(rank, 2, port))))
    });
    for (port, ranks) in cases {
        assert_all_fail(ranks, &[&format!("at 127.0.0.1:{port}, which is held by another program")]);
    }
}

#[test]
fn a_port_that_another_job_holds_is_named_and_that_job_goes_on() {
    let port = free_port();
    let of = |job, rank| format!("{} RINGOPS_JOB={job}", with_port(rank, 2, port));
    let first = Rank::start(&of("first", 0));
    connect(port);
    let second = [0, 1].map(|rank| Rank::within(BRIEF, &of("second", rank)));
    assert_all_fail(second, &[&format!("at 127.0.0.1:{port}, which is held by another job")]);
    assert_linked(&[first, Rank::start(&of("first", 1))].map(Rank::met), &[0, 0]);
}

#[test]
fn a_rank_that_is_lost_during_start_up_is_named_on_both_sides() {
    let (port, cable) = (free_port(), TcpListener::bind("127.0.0.1:0").unwrap());
    let first = Rank::start(&with_port(0, 3, port));
    let second = Rank::start(&with_port(1, 3, cable.local_addr().unwrap().port()));
    let ends = [connect(port), cable.accept().unwrap().0];
    // The three messages of the handshake and the rank's hello get through.
    for turn in 0..4 {
        let (mut from, mut to, mut header) = (&ends[turn % 2], &ends[1 - turn % 2], [0; 4]);
        from.read_exact(&mut header).unwrap();
        io::copy(&mut header.chain(from.take(u32::from_le_bytes(header).into())), &mut to).unwrap();
    }
    drop(ends);
    assert_mentions(first.failure(), &["rank 1 died or gave up while the job starts"]);
    assert_mentions(second.failure(), &["rank 0 died, gave up or went on without rank 1"]);
}

#[test]
fn hosts_with_different_releases_are_named() {
    let port = free_port();
    let launched =
        |rank| Launched::new(&variables(&format!("{} RINGOPS_HOST={rank}", with_port(rank, 2, port))));
    let first = launched(0).unwrap().options().timeout(TIMEOUT);
    let first = thread::spawn(|| first.start().err().unwrap());
    let settings = [("the ringops release".to_owned(), "0.0.1".to_owned())];
    let expected =
        format!("the ringops release: rank 0 has {}, but rank 1 has 0.0.1", env!("CARGO_PKG_VERSION"));
    assert_mentions(launched(1).unwrap().meet(&settings, TIMEOUT).unwrap_err(), &[&expected]);
    assert_mentions(first.join().unwrap(), &[&expected]);
}

#[test]
fn ranks_that_two_commands_have_started_for_one_node_do_not_mix() {
    for node in [0, 2] {
        let port = free_port();
        let ranks = (0..4).map(|rank| {
            let launcher = if rank == node + 1 { 7 } else { 100 + rank / 2 };
            let counts = format!("RANK={rank} WORLD_SIZE=4 LOCAL_RANK={} LOCAL_WORLD_SIZE=2", rank % 2);
            Rank::start(&format!("{counts} RINGOPS_LAUNCHER={launcher} RINGOPS_MASTER=127.0.0.1:{port}"))
        });
        assert_all_fail(
            Vec::from_iter(ranks),
            &[&format!("two commands have started rank {node}"), "pid 7 on"],
        );
    }
}

#[test]
fn a_host_takes_at_most_256_ranks() {
    allow_many_files();
    let expected = ["a host has at most 256 ranks"];
    let launched = Launched::new(&variables("RANK=0 WORLD_SIZE=257 RINGOPS_JOB=large")).unwrap();
    assert_mentions(launched.options().timeout(TIMEOUT).start().err().unwrap(), &expected);
    let port = free_port();
    assert_all_fail(
        (0..257).map(|rank| Rank::start(&with_port(rank, 257, port))).collect::<Vec<_>>(),
        &expected,
    );
}
