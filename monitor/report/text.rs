//! A job's status in words: a verdict, and then the ranks, with like ones folded.

use std::time::Duration;

use super::notes::{Mark, Notes, abridge};
use super::status::{JobStatus, State};
use super::stragglers::Straggler;
use crate::monitor::site::quoted;
use crate::monitor::{Frame, RankSet, SiteId};

/// The most sets of like ranks that are described, and the most stragglers.
const MAX_FOLDS: usize = 6;
const MAX_STRAGGLERS: usize = 3;

/// Ranks that are in the same state at the same lines. The first speaks for all.
struct Fold<'a> {
    first: usize,
    ranks: RankSet,
    likeness: Likeness<'a>,
}

#[derive(PartialEq)]
struct Likeness<'a> {
    state: State,
    is_holding_up: bool,
    /// Each wait's site, and its words without the numbers, which name peers and groups.
    waits: Vec<(SiteId, String)>,
    stacks: Vec<Vec<&'a Frame>>,
}

pub(super) fn in_words(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{} ms", time.as_millis()),
        1..10 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ 10..180 => format!("{seconds} s"),
        seconds => format!("{} min", seconds / 60),
    }
}

impl State {
    /// For one rank, and for several.
    fn verbs(self) -> [&'static str; 2] {
        match self {
            Self::Running => ["is busy", "are busy"],
            Self::Waiting => ["waits", "wait"],
            Self::Stopped => ["is stopped", "are stopped"],
            Self::Silent => ["does not answer", "do not answer"],
            Self::NotStarted => ["has not started", "have not started"],
            Self::Failed => ["has failed", "have failed"],
            Self::Left => ["has left the job", "have left the job"],
            Self::Died => ["has died", "have died"],
        }
    }
}

impl JobStatus<'_> {
    /// Those that hold others up come first, and those that just run last.
    fn folds(&self, ranks: impl Iterator<Item = usize>) -> Vec<Fold<'_>> {
        let (mut folds, holding_up) = (Vec::<Fold<'_>>::new(), self.holding_up());
        for rank in ranks {
            let (state, is_holding_up) = (self.states[rank], holding_up.contains(rank));
            let words = |what: &str| {
                what.replace(|letter: char| letter.is_ascii_digit() || ",- ".contains(letter), "")
            };
            let waits =
                self.waits_of(rank).iter().map(|wait| (wait.call.site, words(&wait.call.what))).collect();
            let stacks =
                self.reports[rank].as_ref().map(|report| abridge(&report.stacks, state != State::Waiting));
            let likeness = Likeness { state, is_holding_up, waits, stacks: stacks.unwrap_or_default() };
            match folds.iter_mut().find(|fold| fold.likeness == likeness) {
                Some(fold) => fold.ranks.insert(rank),
                None => folds.push(Fold { first: rank, ranks: RankSet::from_iter([rank]), likeness }),
            }
        }
        folds.sort_by_key(|fold| (!fold.likeness.is_holding_up, fold.likeness.state == State::Running));
        folds
    }

    /// One line.
    pub(crate) fn verdict(&self) -> String {
        let (folds, holding_up) = (self.folds(0..self.table.size), self.holding_up());
        let waited = || {
            format!("{} waited {}", self.waiters.with_verb(["has", "have"]), in_words(self.longest_wait()))
        };
        quoted(&match folds.first() {
            _ if self.waiters.is_empty() => {
                let amiss = folds.iter().filter(|fold| fold.likeness.state != State::Running).take(MAX_FOLDS);
                let amiss =
                    amiss.map(|fold| format!("; {}", fold.ranks.with_verb(fold.likeness.state.verbs())));
                format!("no rank is held up{}", amiss.collect::<String>())
            }
            Some(Fold { ranks, likeness, .. }) if likeness.is_holding_up => {
                let verb = likeness.state.verbs()[usize::from(ranks.len() > 1)];
                let frames = || likeness.stacks.iter().flatten();
                let frame = frames().find(|frame| !frame.is_library).or(frames().next());
                let who = if *ranks == holding_up { ", which".to_owned() } else { format!("; {ranks}") };
                let at = frame.map(|frame| format!(" at {frame}")).unwrap_or_default();
                format!("{} for {holding_up}{who} {verb}{at}", waited())
            }
            _ if self.waiting_for.is_empty() => format!("{} in calls that every member has made", waited()),
            _ => format!("{} for each other", waited()),
        })
    }

    /// The verdict, and indented lines with all else.
    pub(crate) fn to_text(&self) -> String {
        let (mut notes, folds) = (Notes::new(self.table), self.folds(0..self.table.size));
        folds.iter().take(MAX_FOLDS).for_each(|fold| self.describe(fold, &mut notes));
        let rest: RankSet = folds.iter().skip(MAX_FOLDS).flat_map(|fold| fold.ranks.iter()).collect();
        if !rest.is_empty() {
            notes.line(format!("{} elsewhere", rest.with_verb(["is", "are"])));
        }
        for ranks in self.table.silent_hosts((0..self.table.size).collect()).take(MAX_FOLDS) {
            notes.line(format!("the host of {ranks} is stopped or cut off"));
        }
        self.partings().into_iter().take(2).for_each(|parting| notes.parting(parting));
        // Beside a long wait, a small loss would only distract.
        let matters = |found: &Straggler| self.waiters.is_empty() || found.cost >= self.longest_wait();
        for found in self.stragglers().into_iter().filter(matters).take(MAX_STRAGGLERS) {
            notes.line(format!(
                "straggler: rank {} arrived last in {} of the last {} calls on {}, which cost {}, or {} each time",
                found.rank,
                found.times,
                found.calls,
                found.ring,
                in_words(found.cost),
                in_words(found.cost.div_f64(found.times as f64))
            ));
        }
        self.verdict() + &notes.finish()
    }

    fn describe(&self, Fold { first, ranks, likeness }: &Fold<'_>, notes: &mut Notes<'_>) {
        let who = ranks.with_verb(likeness.state.verbs());
        for (index, wait) in self.waits_of(*first).iter().enumerate().take(3) {
            let blamed = self.blamed(wait);
            let is_same = |rank| {
                self.waits_of(rank)
                    .get(index)
                    .is_some_and(|other| other.call.what == wait.call.what && self.blamed(other) == blamed)
            };
            let who =
                if ranks.iter().all(is_same) { &who } else { &format!("{who} alike; rank {first} waits") };
            let whom = if blamed.is_empty() { String::new() } else { format!(" for {blamed}") };
            notes.line(format!("{who}{whom} {}", wait.call.what));
            notes.mark(*ranks, wait.call.site, Mark::Now);
        }
        match (self.table.record(*first).failure.get(), self.last_call_of(*first)) {
            (Some(cause), _) => {
                notes.line(format!("{who}: {}", cause.to_string().lines().next().unwrap_or_default()))
            }
            _ if likeness.state == State::Waiting => {}
            (None, Some(last)) => {
                let it = if ranks.len() == 1 { "it".to_owned() } else { format!("rank {first}") };
                notes.line(format!("{who}; {it} {}", last.text));
                notes.mark(RankSet::from_iter([*first]), last.site, Mark::LastCall);
            }
            (None, None) => notes.line(who),
        }
        notes.stacks(*ranks, &likeness.stacks);
    }

    /// Adds the stacks of those of `ranks` that have any.
    pub(in crate::monitor) fn add_stacks(&self, ranks: RankSet, notes: &mut Notes<'_>) {
        let folds = self.folds(ranks.iter());
        for Fold { ranks, likeness, .. } in
            folds.iter().filter(|fold| !fold.likeness.stacks.is_empty()).take(3)
        {
            notes.line(format!("{} at", ranks.with_verb(["is", "are"])));
            notes.stacks(*ranks, &likeness.stacks);
        }
    }
}
