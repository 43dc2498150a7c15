//! Arguments, signals and exit statuses pass through the command.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{NOTHING_SEEN, RINGOPS, exec, stderr, stdout};

/// Returns once the script has printed its first line.
fn start(script: &str) -> (Child, BufReader<ChildStdout>) {
    let mut command = exec();
    command.args(["bash", "-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    output.read_line(&mut String::new()).unwrap();
    (child, output)
}

#[test]
fn arguments_arrive_unchanged() {
    let arguments = ["printf", "[%s]", "--keep-gloo", "--", "-h", "", "a b", "$HOME"];
    let output = exec().args(arguments).arg(OsStr::from_bytes(b"\xff")).output().unwrap();
    assert_eq!(output.stdout, b"[--keep-gloo][--][-h][][a b][$HOME][\xff]");
    assert_eq!((stderr(&output).as_str(), output.status.code()), (NOTHING_SEEN, Some(0)));
}

#[test]
fn the_status_is_the_commands() {
    let status = |script| exec().args(["sh", "-c", script]).output().unwrap().status;
    assert_eq!(status("exit 42").code(), Some(42));
    assert_eq!(status("kill -TERM $$").signal(), Some(libc::SIGTERM));
    assert_eq!(status("kill -KILL $$").signal(), Some(libc::SIGKILL));
}

#[test]
#[ignore = "needs root, for namespaces"]
fn root_it_runs_in_a_container_that_hides_its_session_and_parent() {
    let orphan_goes = "orphan=$(sleep 0.1 >/dev/null & echo $!); \
                       for try in $(seq 3000); do [ -e /proc/$orphan ] || exit 7; sleep 0.01; done";
    for (script, status) in [("exit 42", 42), ("kill -TERM $$", 128 + libc::SIGTERM), (orphan_goes, 7)] {
        let mut container = Command::new("unshare");
        container.args(["--pid", "--fork", "--mount-proc", RINGOPS, "exec", "sh", "-c", script]);
        let output = container.envs(exec().get_envs().map(|(k, v)| (k, v.unwrap()))).output().unwrap();
        assert_eq!((stderr(&output).as_str(), output.status.code()), (NOTHING_SEEN, Some(status)));
    }
}

#[test]
fn a_command_that_cannot_run_has_a_shells_status() {
    for (program, status) in [("no-such-program", 127), ("/", 126)] {
        let output = exec().arg(program).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert!(stderr(&output).starts_with(&format!("error: cannot run `{program}`")));
    }
    assert_eq!(exec().output().unwrap().status.code(), Some(2));
    assert_eq!(exec().args(["--keep-glue", "true"]).output().unwrap().status.code(), Some(2));
}

#[test]
fn signals_reach_the_command() {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::USR1, "USR1"), (Signal::ALARM, "ALRM")] {
        let (mut child, _output) =
            start(&format!("trap 'exit 7' {name}; echo; while :; do sleep 0.01; done"));
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(7));
    }
}

#[test]
fn killing_it_kills_the_command() {
    let (mut child, mut output) = start("echo; read -t 60; echo survived");
    let (_input, mut rest) = (child.stdin.take(), String::new());
    child.kill().and_then(|()| child.wait()).and_then(|_| output.read_to_string(&mut rest)).unwrap();
    assert_eq!(rest, "");
}

#[test]
fn the_command_inherits_ignored_signals_and_descriptors() {
    let run = |wrapper: &[&str]| {
        let script = "trap '' HUP CHLD; exec 7</dev/null; exec \"$@\" grep -hsE '^Sig(Blk|Ign)|^pos' \
                      /proc/self/status /proc/self/fdinfo/7";
        let mut shell = Command::new("bash");
        shell
            .args(["-c", script, "bash"])
            .args(wrapper)
            .envs(exec().get_envs().map(|(k, v)| (k, v.unwrap())));
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        stdout(&output)
    };
    assert_eq!(run(&[RINGOPS, "exec"]), run(&[]));
}

#[test]
fn it_says_once_that_no_call_was_seen_unless_a_ring_was_made() {
    assert_eq!(stderr(&exec().args([RINGOPS, "exec", "true"]).output().unwrap()), NOTHING_SEEN);
    let job = [RINGOPS, "exec", RINGOPS, "run", "examples/five_families.toml", "--nproc", "2"];
    let output = exec().args(job).output().unwrap();
    assert_eq!((stderr(&output).as_str(), output.status.code()), ("", Some(0)));
}

#[test]
fn without_a_usable_cache_it_leaves_no_file() {
    let temporary = tempfile::tempdir().unwrap();
    for cache in ["/dev/null".into(), temporary.path().join("a:b")] {
        let mut command = exec();
        command.env("XDG_CACHE_HOME", cache).env("TMPDIR", temporary.path()).env_remove("PYTHONPATH");
        let output = command.args(["sh", "-c", "ls \"$PYTHONPATH\""]).output().unwrap();
        assert_eq!(stdout(&output), "sitecustomize.py\n");
        assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
    }
}
