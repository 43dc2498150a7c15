//! Ranks that must not get into a job together.

use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{env, fs, io, thread};

use ringops::{ErrorKind, Result, RuntimeOptions, internal};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use rustix::process::{Uid, geteuid};
use rustix::thread::set_thread_uid;
use serde_json::json;

use crate::assert_fails;
use crate::puppets::{Puppets, say, wait_until};
use crate::support::{TIMEOUT, UNIFIED, assert_mentions, on_threads, with_flag};

fn start(options: RuntimeOptions) -> Result<()> {
    options.timeout(TIMEOUT).start().map(drop)
}

/// Starts three ranks with what `options` makes of their job and rank. All must be refused.
fn assert_refused(options: impl Fn(&str, usize) -> RuntimeOptions + Sync, parts: &[&str]) {
    let job = internal::new_job().unwrap();
    for outcome in on_threads(3, |seat| start(options(&job, seat.rank()))) {
        assert_fails(outcome, ErrorKind::Mismatch, parts);
    }
}

#[test]
fn ranks_disagree_on_the_flag() {
    for (odd, value) in (0..3).flat_map(|odd| [(odd, true), (odd, false)]) {
        let options = |job: &str, rank| with_flag(RuntimeOptions::new(job, rank, 3), (rank == odd) == value);
        assert_refused(
            options,
            &[UNIFIED.name(), &format!("rank {odd} has {value}"), &format!("has {}", !value)],
        );
    }
}

#[test]
fn ranks_disagree_on_the_rank_count() {
    let options = |job: &str, rank| RuntimeOptions::new(job, rank, if rank == 1 { 2 } else { 3 });
    assert_refused(options, &["the rank count: rank 0 has 3, but rank 1 has 2"]);
}

#[test]
fn ranks_disagree_on_the_engine() {
    let options = |job: &str, rank| RuntimeOptions::new(job, rank, 3).engine(["shm", "shm", "nccl"][rank]);
    assert_refused(options, &["the engine: rank 0 has shm, but rank 2 has nccl"]);
}

#[test]
fn two_processes_are_one_rank() {
    assert_refused(|job, rank| RuntimeOptions::new(job, rank.min(1), 3), &["two processes are rank 1"]);
}

fn job_socket(job: &str, user: Uid) -> (OwnedFd, SocketAddrUnix) {
    let address = SocketAddrUnix::new_abstract_name(format!("ringops/{}/{job}", user.as_raw()).as_bytes());
    (net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap(), address.unwrap())
}

/// Asks to be rank 1 as another build of ringops would, and returns rank 0's answer, if any.
fn ask_to_join(job: &str, owner: Uid, release: &str) -> String {
    let (socket, address) = job_socket(job, owner);
    wait_until(|| net::connect(&socket, &address).is_ok());
    let settings = [["the ringops release", release], ["the build of ringops", "0"]];
    let hello = json!({"rank": 1, "size": 2, "settings": settings, "identity": {"pid": 0, "namespace": 0}});
    let mut answer = [0; 4096];
    let len = net::send(&socket, hello.to_string().as_bytes(), SendFlags::NOSIGNAL)
        .and_then(|_| net::recv(&socket, &mut answer[..], RecvFlags::empty()));
    String::from_utf8_lossy(&answer[..len.map_or(0, |(len, _)| len)]).into_owned()
}

#[test]
fn ranks_disagree_on_the_release_or_the_shared_layout() {
    let cases = [
        ("0.0.1", ["the ringops release: rank 0 has ", "but rank 1 has 0.0.1"]),
        (env!("CARGO_PKG_VERSION"), ["whose shared layout differs: rank 0 has ", "but rank 1 has 0"]),
    ];
    for (release, parts) in cases {
        let job = internal::new_job().unwrap();
        let options = RuntimeOptions::new(&job, 0, 2);
        let first = thread::spawn(|| start(options));
        assert_mentions(ask_to_join(&job, geteuid(), release), &parts);
        assert_fails(first.join().unwrap(), ErrorKind::Mismatch, &parts);
    }
}

/// Runs `work` on a thread that belongs to the user `nobody`.
fn as_another_user<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let work = || set_thread_uid(Uid::from_raw(65534)).map(|()| work()).unwrap();
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
#[ignore = "needs root"]
fn root_another_user_cannot_attach() {
    let rank = |options| {
        say(env::var("RINGOPS_JOB").unwrap());
        say(start(options));
    };
    let Some(mut ranks) = Puppets::spawn(2, false, rank) else { return };
    ranks.cue([0]);
    let (job, owner) = (ranks.hear::<String>(0), geteuid());
    assert_eq!(as_another_user(|| ask_to_join(&job, owner, "")), "");

    let open_files =
        fs::read_dir(format!("/proc/{}/fd", ranks.pid(0))).unwrap().map(|entry| entry.unwrap().path());
    let is_memory =
        |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("memfd:ringops"));
    let memory = open_files.into_iter().find(is_memory).unwrap();
    assert_eq!(
        as_another_user(|| fs::File::open(memory)).unwrap_err().kind(),
        io::ErrorKind::PermissionDenied
    );

    // The job is none the worse for it.
    ranks.cue([1]);
    ranks.hear::<String>(1);
    (0..2).for_each(|rank| ranks.hear::<Result<()>>(rank).unwrap());
}

#[test]
#[ignore = "needs root"]
fn root_a_rank_does_not_join_another_users_process() {
    let (job, owner) = (internal::new_job().unwrap(), geteuid());
    let _listener = as_another_user(|| {
        let (socket, address) = job_socket(&job, owner);
        net::bind(&socket, &address).and_then(|()| net::listen(&socket, 1)).map(|()| socket).unwrap()
    });
    let outcome = RuntimeOptions::new(&job, 1, 2).timeout(Duration::from_secs(5)).start();
    assert_fails(outcome, ErrorKind::Invalid, &["another user's process holds the name"]);
}
