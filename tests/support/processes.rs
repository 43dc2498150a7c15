//! Ranks as real processes. Each is this test binary again, running only the calling test.

use std::cell::Cell;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use ringops::{RuntimeOptions, internal};

/// Tells a child which of the test's calls to [`spawn`] it is a rank of.
const CALL_VARIABLE: &str = "RINGOPS_TEST_CALL";

/// What a child prints after its body. A test binary also succeeds if it runs no test, or if the
/// test takes another way than it did in the parent.
const FINISHED: &str = "ringops test rank finished\n";

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

pub fn is_child() -> bool {
    env::var_os(CALL_VARIABLE).is_some()
}

/// For a child, before it starts its runtime.
pub fn set_helper_threads(count: &str) {
    assert!(is_child());
    // SAFETY: a child runs one test, which has started no thread yet.
    unsafe { env::set_var("RINGOPS_HELPER_THREADS", count) };
}

/// Starts `size` processes that run `body`, with piped input and output.
///
/// In those processes, the matching call runs `body` and exits, and earlier ones return `None`.
pub fn spawn(size: usize, share_gpu: bool, body: impl FnOnce(RuntimeOptions)) -> Option<Vec<Child>> {
    let call = CALLS.replace(CALLS.get() + 1).to_string();
    if let Ok(wanted) = env::var(CALL_VARIABLE) {
        if wanted == call {
            body(RuntimeOptions::from_env().unwrap());
            print!("{FINISHED}");
            std::process::exit(0);
        }
        return None;
    }
    let (job, test) = (internal::new_job().unwrap(), thread::current().name().unwrap().to_owned());
    let start = |rank| {
        Command::new(env::current_exe().unwrap())
            .args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet", "--test-threads=1"])
            .env(CALL_VARIABLE, &call)
            .envs(internal::rank_environment(&job, rank, size, share_gpu))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    Some((0..size).map(start).collect())
}

/// Runs `body` in `size` processes, and asserts that it returns in all.
pub fn run(size: usize, share_gpu: bool, body: impl FnOnce(RuntimeOptions)) {
    let finish = |child: Child| thread::spawn(|| child.wait_with_output().unwrap());
    let waiters: Vec<_> = spawn(size, share_gpu, body).into_iter().flatten().map(finish).collect();
    let mut failures = String::new();
    for (rank, output) in waiters.into_iter().map(|waiter| waiter.join().unwrap()).enumerate() {
        let [printed, complaint] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        print!("{}", printed.replace(FINISHED, ""));
        if !(output.status.success() && printed.contains(FINISHED)) {
            failures += &format!("\nrank {rank} did not finish, {}: {complaint}", output.status);
        }
    }
    assert!(failures.is_empty(), "{failures}");
}
