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

const SIGNALS: [c_int; 2] = [libc::SIGTERM, libc::SIGINT];
/// A handler that the program sets over ours may call ours, which must then call the earlier one and not
/// the new one. So each of the program's handlers gets an entry point of its own, for good.
static ENTRY_POINTS: [Handler; 4] = [on_signal::<0>, on_signal::<1>, on_signal::<2>, on_signal::<3>];
const UNUSED: usize = libc::SIG_ERR;

/// What one entry point reads and writes for one signal.
struct Slot {
    signal: c_int,
    entry_point: usize,
    is_caught: AtomicBool,
    timer: AtomicPtr<c_void>,
    /// The program's handler and its flags.
    handler: AtomicUsize,
    flags: AtomicI32,
}

static SLOTS: [[Slot; 2]; 4] = [Slot::pair(0), Slot::pair(1), Slot::pair(2), Slot::pair(3)];
/// The pid of the process while it holds signals, and else 0. A forked child holds none.
static HOLDER: AtomicU32 = AtomicU32::new(0);
static STATE: Mutex<State> = Mutex::new(State { process: 0, holders: 0, replaced: [None; 2] });

struct State {
    process: u32,
    /// Each rank of the process counts.
    holders: usize,
    /// For each signal, the slot in use and the program's action that it has replaced.
    replaced: [Option<(&'static Slot, libc::sigaction)>; 2],
}

fn slots() -> impl Iterator<Item = &'static Slot> + Clone {
    SLOTS.iter().flatten()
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

impl Slot {
    const fn new(signal: c_int, entry_point: usize) -> Self {
        let (is_caught, timer) = (AtomicBool::new(false), AtomicPtr::new(ptr::null_mut()));
        let (handler, flags) = (AtomicUsize::new(UNUSED), AtomicI32::new(0));
        Self { signal, entry_point, is_caught, timer, handler, flags }
    }

    const fn pair(entry_point: usize) -> [Self; 2] {
        [Self::new(SIGNALS[0], entry_point), Self::new(SIGNALS[1], entry_point)]
    }

    fn ours(&self) -> usize {
        ENTRY_POINTS[self.entry_point] as usize
    }

    /// The slot for the signal's present handler, with that handler's action.
    fn find(signal: c_int) -> Option<(&'static Self, libc::sigaction)> {
        let (found, mut slots) = (exchange(signal, None), slots().filter(|slot| slot.signal == signal));
        if let Some(slot) = slots.clone().find(|slot| slot.ours() == found.sa_sigaction) {
            return Some((slot, slot.saved_action()));
        }
        let slot = slots.find(|slot| [found.sa_sigaction, UNUSED].contains(&slot.handler.load(SeqCst)));
        slot.map(|slot| (slot, found))
    }

    /// Puts this slot's entry point in the place of `theirs`, and says whether it has.
    fn install(&self, theirs: libc::sigaction) -> bool {
        let mut timer = ptr::null_mut();
        // SAFETY: zeros are a valid event, and both pointers are to locals.
        let has_timer = theirs.sa_sigaction != libc::SIG_IGN
            && unsafe {
                let mut event: libc::sigevent = mem::zeroed();
                (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, self.signal);
                libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer) == 0
            };
        if !has_timer {
            return false;
        }
        self.timer.store(timer, SeqCst);
        self.handler.store(theirs.sa_sigaction, SeqCst);
        self.flags.store(theirs.sa_flags, SeqCst);
        let mut action = theirs;
        (action.sa_sigaction, action.sa_flags) =
            (self.ours(), libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK);
        let replaced = exchange(self.signal, Some(&action));
        // The program may have changed it meanwhile.
        if ![theirs.sa_sigaction, self.ours()].contains(&replaced.sa_sigaction) {
            exchange(self.signal, Some(&replaced));
        }
        true
    }

    /// Leaves a handler that the program has set since [`Self::install`].
    fn remove(&self, theirs: &libc::sigaction) {
        // SAFETY: `install` made the timer.
        unsafe { libc::timer_delete(self.timer.load(SeqCst)) };
        if self.is_in_place() {
            let found = exchange(self.signal, Some(theirs));
            if found.sa_sigaction != self.ours() {
                exchange(self.signal, Some(&found));
            }
        }
    }

    fn is_in_place(&self) -> bool {
        exchange(self.signal, None).sa_sigaction == self.ours()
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

/// Whether the signal is the timer's, or one that this process has sent and expects to act at once.
fn is_from_within(info: &libc::siginfo_t) -> bool {
    // SAFETY: a signal with these codes has its sender's pid.
    let is_own = || unsafe { info.si_pid() } as u32 == process::id();
    info.si_code == libc::SI_TIMER || [libc::SI_USER, libc::SI_TKILL].contains(&info.si_code) && is_own()
}

extern "C" fn on_signal<const ENTRY_POINT: usize>(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    let Some(slot) = SLOTS[ENTRY_POINT].iter().find(|slot| slot.signal == signal) else { return };
    let (current, theirs) = (exchange(signal, None).sa_sigaction, slot.saved_action());
    if current == slot.ours() {
        // SAFETY: the kernel passes it, as `SA_SIGINFO` asks.
        let is_due = unsafe { info.as_ref() }.is_some_and(is_from_within);
        if is_due || HOLDER.load(SeqCst) != process::id() || !slot.put_off() {
            slot.is_caught.store(false, SeqCst);
            exchange(signal, Some(&theirs));
            // SAFETY: it takes no pointer. This thread gets the signal as soon as it returns from here.
            unsafe { libc::raise(signal) };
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
    /// Also goes in front of a handler that the program has set since the last call.
    fn hold(&mut self) {
        HOLDER.store(self.process, SeqCst);
        for (signal, replaced) in SIGNALS.into_iter().zip(&mut self.replaced) {
            if let Some((slot, theirs)) = replaced.take_if(|(slot, _)| !slot.is_in_place()) {
                slot.remove(&theirs);
            }
            *replaced =
                replaced.or_else(|| Slot::find(signal).filter(|(slot, theirs)| slot.install(*theirs)));
        }
    }

    fn release(&mut self) {
        self.replaced.iter_mut().filter_map(Option::take).for_each(|(slot, theirs)| slot.remove(&theirs));
        HOLDER.store(0, SeqCst);
        slots().filter(|slot| slot.is_caught.swap(false, SeqCst)).for_each(Slot::send_again);
    }
}

fn is_any_caught() -> bool {
    slots().any(|slot| slot.is_caught.load(SeqCst)) && HOLDER.load(SeqCst) == process::id()
}

/// While any lives, SIGTERM and SIGINT are only noted. Dropping the last one delivers them.
pub(super) struct HeldSignals(());

impl HeldSignals {
    /// Absent while a signal is on its way.
    pub(super) fn new() -> Option<Self> {
        let mut state = lock(&STATE);
        if mem::replace(&mut state.process, process::id()) != state.process {
            (state.holders, state.replaced) = (0, [None; 2]);
            slots().for_each(|slot| slot.is_caught.store(false, SeqCst));
        }
        if is_any_caught() {
            return None;
        } else if state.holders == 0 {
            state.hold();
        }
        state.holders += 1;
        Some(Self(()))
    }

    /// Holds them also if the program has set a handler meanwhile.
    pub(super) fn renew(&self) {
        lock(&STATE).hold();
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
