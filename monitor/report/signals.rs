//! Puts SIGTERM and SIGINT off for a moment, so that a job that waits can say why before it ends.
//!
//! The handler is there only during a long wait, in front of whatever the program has set. It takes
//! note of a signal. Once the report is out, the program's handler is put back and the signal is sent
//! again. A timer does that after [`LONGEST_DELAY`] at the latest, whatever becomes of the reporter.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicUsize};
use std::time::Duration;
use std::{mem, process, ptr, thread};

use crate::device::lock;

const LONGEST_DELAY: libc::timespec = libc::timespec { tv_sec: 2, tv_nsec: 0 };

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// What the handler reads and writes for one signal.
struct Slot {
    signal: c_int,
    is_caught: AtomicBool,
    timer: AtomicPtr<c_void>,
    /// The program's handler and its flags.
    handler: AtomicUsize,
    flags: AtomicI32,
}

static SLOTS: [Slot; 2] = [Slot::new(libc::SIGTERM), Slot::new(libc::SIGINT)];
/// The pid of the process while it holds signals, and else 0. A forked child holds none.
static HOLDER: AtomicU32 = AtomicU32::new(0);
static STATE: Mutex<State> =
    Mutex::new(State { process: 0, holders: 0, replaced: [None; 2], is_taken: [false; 2] });

struct State {
    process: u32,
    /// Each rank of the process counts.
    holders: usize,
    /// For each slot, the program's action while ours is in its place.
    replaced: [Option<libc::sigaction>; 2],
    /// The program has set a handler over ours. It may call ours, so ours must never call it.
    is_taken: [bool; 2],
}

/// Returns the signal's action, and replaces it if `new` is given.
fn exchange(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: zeros are a valid action. A new one holds `on_signal`, or a handler that the program had set.
    unsafe {
        let mut old = mem::zeroed();
        libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &raw mut old);
        old
    }
}

fn ours() -> usize {
    on_signal as Handler as usize
}

impl Slot {
    const fn new(signal: c_int) -> Self {
        let (is_caught, timer) = (AtomicBool::new(false), AtomicPtr::new(ptr::null_mut()));
        Self { signal, is_caught, timer, handler: AtomicUsize::new(libc::SIG_DFL), flags: AtomicI32::new(0) }
    }

    /// Returns the action that it has replaced.
    fn install(&self) -> Option<libc::sigaction> {
        let mut theirs = exchange(self.signal, None);
        if theirs.sa_sigaction == ours() {
            theirs = self.saved_action();
        }
        let mut timer = ptr::null_mut();
        // SAFETY: zeros are a valid event, and both pointers are to locals.
        let has_timer = theirs.sa_sigaction != libc::SIG_IGN
            && unsafe {
                let mut event: libc::sigevent = mem::zeroed();
                (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, self.signal);
                libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer) == 0
            };
        if !has_timer {
            return None;
        }
        self.timer.store(timer, SeqCst);
        self.handler.store(theirs.sa_sigaction, SeqCst);
        self.flags.store(theirs.sa_flags, SeqCst);
        let mut action = theirs;
        (action.sa_sigaction, action.sa_flags) =
            (ours(), libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK);
        let replaced = exchange(self.signal, Some(&action));
        // The program may have changed it meanwhile.
        if ![theirs.sa_sigaction, ours()].contains(&replaced.sa_sigaction) {
            exchange(self.signal, Some(&replaced));
        }
        Some(theirs)
    }

    /// Returns whether the program has set another handler since [`Self::install`].
    fn remove(&self, theirs: &libc::sigaction) -> bool {
        // SAFETY: `install` made the timer.
        unsafe { libc::timer_delete(self.timer.load(SeqCst)) };
        let mut found = exchange(self.signal, None);
        if found.sa_sigaction == ours() {
            found = exchange(self.signal, Some(theirs));
            if found.sa_sigaction != ours() {
                exchange(self.signal, Some(&found));
            }
        }
        ![theirs.sa_sigaction, ours()].contains(&found.sa_sigaction)
    }

    fn saved_action(&self) -> libc::sigaction {
        let mut action = exchange(self.signal, None);
        (action.sa_sigaction, action.sa_flags) = (self.handler.load(SeqCst), self.flags.load(SeqCst));
        action
    }

    fn send_again(&self) {
        // SAFETY: it takes no pointer.
        unsafe { libc::kill(process::id() as libc::pid_t, self.signal) };
    }

    /// Notes the signal, and says whether someone will send it again.
    fn put_off(&self) -> bool {
        if !self.is_caught.swap(true, SeqCst) {
            let it_interval = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            let delay = libc::itimerspec { it_interval, it_value: LONGEST_DELAY };
            // SAFETY: the kernel reads a local, and refuses a timer that has just been deleted.
            unsafe { libc::timer_settime(self.timer.load(SeqCst), 0, &raw const delay, ptr::null_mut()) };
        }
        HOLDER.load(SeqCst) == process::id() || !self.is_caught.swap(false, SeqCst)
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some(slot) = SLOTS.iter().find(|slot| slot.signal == signal) else { return };
    let (current, theirs) = (exchange(signal, None).sa_sigaction, slot.saved_action());
    if current == ours() {
        // SAFETY: the kernel passes it, as `SA_SIGINFO` asks.
        let is_overdue = unsafe { info.as_ref() }.is_some_and(|info| info.si_code == libc::SI_TIMER);
        if is_overdue || HOLDER.load(SeqCst) != process::id() || !slot.put_off() {
            slot.is_caught.store(false, SeqCst);
            exchange(signal, Some(&theirs));
            slot.send_again();
        }
    } else if theirs.sa_sigaction == libc::SIG_DFL {
        // Either ours has just been removed, or a later handler has dealt with the signal and calls ours.
        if current == libc::SIG_DFL {
            slot.send_again();
        }
    } else if theirs.sa_flags & libc::SA_SIGINFO != 0 {
        // SAFETY: the program set this handler, and its flags tell its type.
        unsafe { mem::transmute::<usize, Handler>(theirs.sa_sigaction)(signal, info, context) }
    } else {
        // SAFETY: as above.
        unsafe { mem::transmute::<usize, extern "C" fn(c_int)>(theirs.sa_sigaction)(signal) }
    }
}

impl State {
    fn hold(&mut self) {
        HOLDER.store(self.process, SeqCst);
        for (index, slot) in SLOTS.iter().enumerate().filter(|&(index, _)| !self.is_taken[index]) {
            self.replaced[index] = slot.install();
        }
    }

    fn release(&mut self) {
        for (index, slot) in SLOTS.iter().enumerate() {
            self.is_taken[index] |= self.replaced[index].take().is_some_and(|theirs| slot.remove(&theirs));
        }
        HOLDER.store(0, SeqCst);
        SLOTS.iter().filter(|slot| slot.is_caught.swap(false, SeqCst)).for_each(Slot::send_again);
    }
}

fn is_any_caught() -> bool {
    SLOTS.iter().any(|slot| slot.is_caught.load(SeqCst)) && HOLDER.load(SeqCst) == process::id()
}

/// While any lives, SIGTERM and SIGINT are only noted. Dropping the last one delivers them.
pub(super) struct HeldSignals(());

impl HeldSignals {
    /// Absent while a signal is on its way.
    pub(super) fn new() -> Option<Self> {
        let mut state = lock(&STATE);
        if mem::replace(&mut state.process, process::id()) != state.process {
            (state.holders, state.replaced) = (0, [None; 2]);
            SLOTS.iter().for_each(|slot| slot.is_caught.store(false, SeqCst));
        }
        if is_any_caught() {
            return None;
        } else if state.holders == 0 {
            state.hold();
        }
        state.holders += 1;
        Some(Self(()))
    }

    pub(super) fn has_caught(&self) -> bool {
        is_any_caught()
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        let mut state = lock(&STATE);
        state.holders -= 1;
        if state.holders == 0 {
            state.release();
        }
    }
}

/// Runs `change`, which reads or sets signals' handlers, with only the program's own in place.
#[cfg(feature = "cli")]
pub(crate) fn with_programs_handlers<T>(change: impl FnOnce() -> T) -> T {
    let mut state = lock(&STATE);
    let is_held = state.holders > 0 && state.process == process::id();
    is_held.then(|| state.release());
    let result = change();
    is_held.then(|| state.hold());
    result
}

/// Returns once no signal is put off. Its effect on this rank then comes before any on its peers is seen.
pub(in crate::monitor) fn await_delivery() {
    while is_any_caught() {
        thread::sleep(Duration::from_millis(1));
    }
}
