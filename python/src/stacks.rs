//! The stacks of this process's Python threads, for reports.
//!
//! `faulthandler` writes them. It is asked under the GIL if that can be had. If not, its holder is stuck
//! in native code and no frame changes, so a signal to the reporter's own thread asks it without the GIL.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;
use std::{mem, ptr, thread};

use pyo3::prelude::*;
use ringops::internal::{Frame, Interpreter, Stack};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::caller::{self, Owner};
use crate::fork::Unforked;

pub const INTERPRETER: Interpreter = Interpreter { prepare, stacks };

/// Python hands the GIL over within 5 ms, unless native code holds it.
const GIL_PATIENCE: Duration = Duration::from_millis(120);

/// Absent until the process has joined a job.
static DUMPER: Mutex<Option<Unforked<Dumper>>> = Mutex::new(None);
/// Whether a thread of ours waits for the GIL.
static IS_ASKING: AtomicBool = AtomicBool::new(false);

struct Dumper {
    main_thread: u64,
    /// A real-time signal that the program did not use, with `faulthandler`'s handler and its output.
    by_signal: Option<(i32, usize, File)>,
}

fn handler_of(signal: i32) -> usize {
    // SAFETY: zeros are a valid action, and this only reads the signal's.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action);
        action.sa_sigaction
    }
}

fn new_file() -> Option<File> {
    memfd_create("python-stacks", MemfdFlags::CLOEXEC).ok().map(File::from)
}

/// Empties the file.
fn take_text(mut file: &File) -> Option<String> {
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).ok()?;
    file.set_len(0).and_then(|()| file.rewind()).ok().map(|()| text)
}

fn prepare() {
    let is_ready =
        |dumper: &Option<Unforked<Dumper>>| dumper.as_ref().is_some_and(|dumper| dumper.get().is_ok());
    let lock = || DUMPER.lock().unwrap_or_else(PoisonError::into_inner);
    if !is_ready(&lock()) {
        IS_ASKING.store(false, SeqCst);
        let made = Python::try_attach(|py| Dumper::new(py).ok()).flatten();
        let mut dumper = lock();
        // Another thread may have been quicker. `faulthandler` keeps the descriptors of both.
        if is_ready(&dumper) { mem::forget(made) } else { *dumper = made.map(Unforked::new) }
    }
}

impl Dumper {
    fn new(py: Python<'_>) -> PyResult<Self> {
        caller::find_folders(py);
        let (faulthandler, threading) = (py.import("faulthandler")?, py.import("threading")?);
        let free =
            (libc::SIGRTMIN()..libc::SIGRTMAX() - 2).rfind(|&signal| handler_of(signal) == libc::SIG_DFL);
        let by_signal = free.zip(new_file()).and_then(|(signal, file)| {
            // SAFETY: it sets no handler. `faulthandler` goes back to this at exit, when one may be on its way.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
            faulthandler.call_method1("register", (signal, file.as_raw_fd())).ok()?;
            Some((signal, handler_of(signal), file))
        });
        Ok(Self {
            main_thread: threading.call_method0("main_thread")?.getattr("ident")?.extract()?,
            by_signal,
        })
    }

    fn dump_without_gil(&self) -> Option<String> {
        let (signal, _, file) =
            self.by_signal.as_ref().filter(|(signal, handler, _)| handler_of(*signal) == *handler)?;
        // SAFETY: it takes no pointer, and the handler returns.
        unsafe { libc::raise(*signal) };
        take_text(file)
    }
}

fn dump_under_gil() -> Option<String> {
    if IS_ASKING.swap(true, SeqCst) {
        return None;
    }
    let (sender, answer) = mpsc::channel();
    let ask = move || {
        let text = new_file().and_then(|file| {
            let dump = |py: Python<'_>| {
                py.import("faulthandler")?.call_method1("dump_traceback", (file.as_raw_fd(),)).map(drop)
            };
            Python::try_attach(|py| dump(py).ok())??;
            take_text(&file)
        });
        IS_ASKING.store(false, SeqCst);
        // Without an interpreter there is nothing to ask by signal either.
        let _ = sender.send(text.unwrap_or_default());
    };
    if thread::Builder::new().name("ringops-stacks".into()).spawn(ask).is_err() {
        IS_ASKING.store(false, SeqCst);
        return Some(String::new());
    }
    answer.recv_timeout(GIL_PATIENCE).ok()
}

fn stacks() -> Vec<Stack> {
    let dumper = DUMPER.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(Ok(dumper)) = dumper.as_ref().map(Unforked::get) else { return Vec::new() };
    let text = dump_under_gil().or_else(|| dumper.dump_without_gil()).unwrap_or_default();
    let mut stacks = Vec::<Stack>::new();
    for line in text.lines() {
        if let Some(frame) = parse_frame(line) {
            stacks.last_mut().into_iter().for_each(|stack| stack.frames.push(frame.clone()));
        } else if let Some((_, rest)) = line.split_once("hread 0x") {
            let thread = u64::from_str_radix(rest.split(' ').next().unwrap_or_default(), 16);
            stacks.push(Stack { is_main: thread == Ok(dumper.main_thread), frames: Vec::new() });
        }
    }
    stacks.retain(|stack| !stack.frames.is_empty());
    stacks.sort_by_key(|stack| (!stack.is_main, stack.frames.iter().all(|frame| frame.is_library)));
    stacks
}

fn parse_frame(line: &str) -> Option<Frame> {
    let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
    let (number, function) = rest.split_once(" in ")?;
    let (file, function) = (unescape(file), unescape(function));
    Some(Frame {
        is_library: Owner::of(&file) != Owner::User,
        line: number.parse().unwrap_or_default(),
        file,
        function,
    })
}

/// `faulthandler` writes all but printable ASCII as `\xe9`, `\u4e2d` or `\U0001f600`.
fn unescape(text: &str) -> String {
    let decode = |part: &str| {
        let digits = [('x', 2), ('u', 4), ('U', 8)].into_iter().find(|(kind, _)| part.starts_with(*kind))?.1;
        let letter = char::from_u32(u32::from_str_radix(part.get(1..=digits)?, 16).ok()?)?;
        Some(format!("{letter}{}", &part[1 + digits..]))
    };
    let mut parts = text.split('\\');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + &decode(part).unwrap_or_else(|| format!("\\{part}")))
}
