//! Real processes that are killed, exit early or are stopped, at each rank and in each phase.
//!
//! With `--nocapture`, each test prints the longest time that a survivor took to name the victim.

use std::time::{Duration, SystemTime};
use std::{hint, process, thread};

use ringops::{DType, Error, ErrorKind, Place, Reduction, Result, Runtime, RuntimeOptions};
use rustix::process::Signal;

use crate::assert_fails;
use crate::puppets::{Puppets, await_cue, has_joined, say, send_signal, wait_until};
use crate::support::{TIMEOUT, noise, tensor, with_flag, with_place};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The victim has joined the job, and the last rank has yet to.
    SetUp,
    RingCreation,
    SmallCollective,
    LargeCollective,
    /// All-reduces on the comm stream.
    Tasks,
    SendRecv,
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Killed,
    Exits,
    Stopped,
}

#[derive(Clone, Copy, Debug)]
struct Story {
    phase: Phase,
    fate: Fate,
    victim: usize,
    unified: bool,
    place: Place,
    /// Memory that the kernel has to free before the victim ends.
    ballast: usize,
}

/// The ranks that are there when the victim goes.
const PRESENT: usize = 3;

impl Story {
    fn new(phase: Phase, fate: Fate, victim: usize, unified: bool) -> Self {
        Self { phase, fate, victim, unified, place: Place::Cpu, ballast: 0 }
    }

    fn timeout(self) -> Duration {
        match (self.fate, self.place) {
            (Fate::Stopped, Place::Cpu) => Duration::from_secs(3),
            (Fate::Stopped, _) => Duration::from_secs(15),
            _ => TIMEOUT,
        }
    }

    /// A rank's life. A survivor says its error, and then when it has dropped its runtime.
    fn act(self, options: RuntimeOptions) {
        if options.rank() == self.victim {
            thread::spawn(move || self.meet_fate());
        }
        let runtime =
            with_place(with_flag(options, self.unified), self.place).timeout(self.timeout()).start();
        let outcome = runtime.as_ref().map_err(Clone::clone).and_then(|runtime| self.work(runtime));
        say((outcome.unwrap_err(), SystemTime::now()));
        drop(runtime);
        say(SystemTime::now());
    }

    fn meet_fate(self) {
        if self.ballast > 0 {
            // Huge pages would be freed at once.
            rustix::thread::disable_transparent_huge_pages(true).unwrap();
        }
        let _ballast = hint::black_box(vec![1_u8; self.ballast]);
        await_cue();
        say(SystemTime::now());
        match self.fate {
            Fate::Killed => send_signal(process::id(), Signal::KILL),
            Fate::Exits => process::exit(0),
            Fate::Stopped => send_signal(process::id(), Signal::STOP),
        }
    }

    /// Says when it has reached the phase, and stays in it until something fails.
    fn work(self, runtime: &Runtime) -> Result<()> {
        let rank = runtime.rank();
        let hang_back = || {
            if self.phase != Phase::SetUp {
                say(());
            }
            if rank == self.victim {
                thread::sleep(Duration::MAX);
            }
        };
        if let Phase::SetUp | Phase::RingCreation = self.phase {
            hang_back();
            return runtime.world().map(drop);
        }
        let ring = runtime.world()?;
        if self.phase == Phase::Finish {
            hang_back();
            return runtime.finish();
        }
        let count = if self.phase == Phase::LargeCollective { 1 << 19 } else { 5 };
        let mut data = runtime.upload(&tensor(DType::F32, &[count], |index| noise(rank, index)))?;
        let group = (self.phase == Phase::Tasks).then(|| runtime.new_group(&ring.members())).transpose()?;
        for round in 0_u64.. {
            if let Some(group) = &group {
                data = group.all_reduce(data, Reduction::Max)?.wait()?;
            } else if self.phase == Phase::SendRecv {
                // A token goes round, so one survivor depends on the victim only through the other.
                for from in 0..PRESENT {
                    let to = (from + 1) % PRESENT;
                    if rank == from {
                        ring.send(&data, to)?;
                    } else if rank == to {
                        ring.recv(&mut data, from)?;
                    }
                }
            } else {
                ring.all_reduce(&mut data, Reduction::Max)?;
            }
            if round == 1 {
                say(());
            }
        }
        Ok(())
    }

    /// Starts the ranks and has the victim meet its fate. Returns them, and when that was.
    fn stage(self) -> Option<(Puppets, SystemTime)> {
        let size = PRESENT + usize::from(self.phase == Phase::SetUp);
        let mut ranks = Puppets::spawn(size, self.place != Place::Cpu, |options| self.act(options))?;
        ranks.cue(0..PRESENT);
        for rank in 0..PRESENT {
            match self.phase {
                Phase::SetUp => wait_until(|| has_joined(ranks.pid(rank))),
                _ => ranks.hear(rank),
            }
        }
        ranks.cue([self.victim]);
        let time = ranks.hear(self.victim);
        if self.fate == Fate::Stopped {
            ranks.cue(PRESENT..size);
        }
        Some((ranks, time))
    }

    /// Checks the survivors, and returns the longest time that one took to name the victim.
    fn verdict(self, mut ranks: Puppets, blow: SystemTime) -> Duration {
        let victim = self.victim;
        let delay = |rank| {
            let (error, noticed): (Error, SystemTime) = ranks.hear(rank);
            let dropping = ranks.hear::<SystemTime>(rank).duration_since(noticed).unwrap_or_default();
            let delay = noticed.duration_since(blow).unwrap_or_default();
            println!("{self:?}, rank {rank}, after {delay:.1?}, dropped in {dropping:.1?}: {error}");
            if self.fate == Fate::Stopped {
                assert_eq!(error.to_string().matches("is busy or stopped").count(), 1);
                assert_fails::<()>(
                    Err(error),
                    ErrorKind::Timeout,
                    &[&format!("rank {victim} is busy or stopped")],
                );
            } else {
                assert_fails::<()>(Err(error), ErrorKind::PeerLost, &[&format!("rank {victim} died")]);
            }
            delay
        };
        (0..PRESENT).filter(|&rank| rank != victim).map(delay).max().unwrap()
    }

    fn play(self) -> Option<Duration> {
        self.stage().map(|(ranks, blow)| self.verdict(ranks, blow))
    }
}

const PHASES: [Phase; 7] = [
    Phase::SetUp,
    Phase::RingCreation,
    Phase::SmallCollective,
    Phase::LargeCollective,
    Phase::Tasks,
    Phase::SendRecv,
    Phase::Finish,
];

fn every_story(fate: Fate) -> impl Iterator<Item = Story> {
    let victims =
        move |(phase, unified)| (0..PRESENT).map(move |rank| Story::new(phase, fate, rank, unified));
    PHASES.into_iter().flat_map(|phase| [(phase, true), (phase, false)]).flat_map(victims)
}

fn play_in_turn(stories: impl IntoIterator<Item = Story>) {
    let mut delays: Vec<_> = stories.into_iter().filter_map(Story::play).collect();
    delays.sort();
    let (jobs, median, longest) = (delays.len(), delays[delays.len() / 2], delays[delays.len() - 1]);
    println!(
        "in {jobs} jobs, all survivors named the victim after {median:.1?} (median), {longest:.1?} (longest)"
    );
}

#[test]
fn a_killed_rank_is_named() {
    play_in_turn(every_story(Fate::Killed));
}

#[test]
fn a_rank_that_exits_early_is_named() {
    play_in_turn(every_story(Fate::Exits));
}

#[test]
fn a_stopped_rank_is_named_at_the_deadline() {
    // The jobs wait for their deadlines side by side.
    let staged: Vec<_> =
        every_story(Fate::Stopped).filter_map(|story| Some((story, story.stage()?))).collect();
    for (story, (ranks, blow)) in staged {
        story.verdict(ranks, blow);
    }
}

#[test]
#[ignore = "takes 8 GiB"]
fn slow_a_killed_rank_is_named_before_its_memory_is_freed() {
    let story = Story { ballast: 8 << 30, ..Story::new(Phase::SmallCollective, Fate::Killed, 1, true) };
    let Some((mut ranks, _)) = story.stage() else { return };
    for survivor in [0, 2] {
        let (error, _): (Error, SystemTime) = ranks.hear(survivor);
        assert_fails::<()>(Err(error), ErrorKind::PeerLost, &["rank 1 died"]);
    }
    assert!(!ranks.has_ended(story.victim));
}

fn on_gpu(phase: Phase, fate: Fate, victim: usize, unified: bool) -> Story {
    Story { place: Place::Cuda(0), ..Story::new(phase, fate, victim, unified) }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_killed_rank_is_named() {
    play_in_turn([
        on_gpu(Phase::SmallCollective, Fate::Killed, 0, true),
        on_gpu(Phase::LargeCollective, Fate::Killed, 1, false),
        on_gpu(Phase::Tasks, Fate::Killed, 2, true),
        on_gpu(Phase::SendRecv, Fate::Killed, 1, false),
        on_gpu(Phase::RingCreation, Fate::Killed, 2, true),
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_stopped_rank_is_named_at_the_deadline() {
    play_in_turn([on_gpu(Phase::SmallCollective, Fate::Stopped, 1, true)]);
}
