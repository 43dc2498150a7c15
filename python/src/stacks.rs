//! The stacks of this process's Python threads, for reports.
//!
//! `faulthandler` writes them. It is asked under the GIL if that can be had. If not, its holder is most
//! likely stuck in native code, and `faulthandler`'s signal handler reads the frames without the GIL. That
//! can crash if they do change, so it runs in a child that shares this process's memory and ends alone.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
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

const CHILD_STACK_BYTES: usize = 128 << 10;

/// Absent until the process has joined a job. The outer lock is held only briefly, since a fork copies it.
static DUMPER: Mutex<Option<&'static Unforked<Mutex<Dumper>>>> = Mutex::new(None);
/// Whether a thread of ours waits for the GIL.
static IS_ASKING: AtomicBool = AtomicBool::new(false);

struct Dumper {
    main_thread: u64,
    /// A real-time signal that the program did not use, with `faulthandler`'s handler and its output.
    registered: Option<(Handler, File)>,
}

/// A signal, and the address of its handler.
#[derive(Clone, Copy)]
struct Handler(c_int, usize);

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
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).ok()?;
    file.set_len(0).and_then(|()| file.rewind()).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn own_dumper() -> Option<&'static Mutex<Dumper>> {
    (*lock(&DUMPER))?.get().ok()
}

fn prepare() {
    if own_dumper().is_none()
        && let Some(Ok(dumper)) = Python::try_attach(Dumper::new)
    {
        IS_ASKING.store(false, SeqCst);
        *lock(&DUMPER) = Some(Box::leak(Box::new(Unforked::new(Mutex::new(dumper)))));
    }
}

impl Dumper {
    fn new(py: Python<'_>) -> PyResult<Self> {
        caller::find_folders(py);
        let (faulthandler, threading) = (py.import("faulthandler")?, py.import("threading")?);
        let free =
            (libc::SIGRTMIN()..libc::SIGRTMAX() - 2).rfind(|&signal| handler_of(signal) == libc::SIG_DFL);
        let registered = free.zip(new_file()).and_then(|(signal, file)| {
            faulthandler.call_method1("register", (signal, file.as_raw_fd())).ok()?;
            Some((Handler(signal, handler_of(signal)), file))
        });
        Ok(Self {
            main_thread: threading.call_method0("main_thread")?.getattr("ident")?.extract()?,
            registered,
        })
    }

    fn dump_without_gil(&self) -> Option<String> {
        let (mut handler, file) = self.registered.as_ref().map(|(handler, file)| (*handler, file))?;
        let mut stack = vec![0_u128; CHILD_STACK_BYTES / size_of::<u128>()];
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES;
        // SAFETY: this thread sleeps until the child has ended, so its stack and argument stay valid.
        // With no exit signal, the program's own waits and handlers do not see the child.
        unsafe {
            let child = libc::clone(
                run_handler,
                stack.as_mut_ptr_range().end.cast(),
                flags,
                (&raw mut handler).cast(),
            );
            (child > 0).then(|| libc::waitpid(child, ptr::null_mut(), libc::__WCLONE))?;
        }
        take_text(file)
    }
}

/// The child's whole life. It has its own table of signal handlers.
extern "C" fn run_handler(handler: *mut c_void) -> c_int {
    extern "C" fn give_up(_: c_int) {
        // SAFETY: it ends only the child.
        unsafe { libc::_exit(1) }
    }
    // SAFETY: the argument is a `Handler`, whose function takes a signal, is async-signal-safe, and only
    // reads the interpreter's memory.
    unsafe {
        let (Handler(signal, function), mut blocked) = (*handler.cast::<Handler>(), mem::zeroed());
        libc::sigfillset(&raw mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT] {
            libc::signal(fault, give_up as extern "C" fn(c_int) as usize);
            libc::sigdelset(&raw mut blocked, fault);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &raw const blocked, ptr::null_mut());
        mem::transmute::<usize, extern "C" fn(c_int)>(function)(signal);
    }
    0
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
        // Without an interpreter there is nothing to read without the GIL either.
        let _ = sender.send(text.unwrap_or_default());
    };
    if thread::Builder::new().name("ringops-stacks".into()).spawn(ask).is_err() {
        IS_ASKING.store(false, SeqCst);
        return Some(String::new());
    }
    answer.recv_timeout(GIL_PATIENCE).ok()
}

fn stacks() -> Vec<Stack> {
    let Some(dumper) = own_dumper().map(lock) else { return Vec::new() };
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
