//! The rules of the agreement, apart from how its messages travel.
//!
//! In each round, every member posts its *view* of who is left, and reads that of each rank in the view
//! unless the rank is lost. If all have posted the same view, that is the decision. Otherwise the next
//! round starts from the ranks that are in every view and are not lost, so views only get smaller.
//!
//! A host that dies may have reached only some of the others, so one member can decide while another
//! goes on. The first therefore posts its decision as its message of the next round. The second has it
//! in its view, waits for that message, and adopts the decision.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::monitor::RankSet;

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::runtime) struct View {
    pub(in crate::runtime) survivors: RankSet,
    /// Lost ranks that may be alive, behind a network that has failed.
    pub(super) cut_off: RankSet,
    /// An error that a member has brought to the agreement. That of the lowest rank wins.
    pub(in crate::runtime) failure: Option<(usize, Error)>,
}

/// What a member posts in one round.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Message {
    pub(super) view: View,
    pub(super) is_decided: bool,
}

impl View {
    fn summary(&self) -> (RankSet, RankSet, Option<usize>) {
        (self.survivors, self.cut_off, self.failure.as_ref().map(|(rank, _)| *rank))
    }

    fn merge(&mut self, other: View) {
        self.survivors = self.survivors.iter().filter(|&rank| other.survivors.contains(rank)).collect();
        self.cut_off.extend(other.cut_off.iter());
        self.failure = self.failure.take().into_iter().chain(other.failure).min_by_key(|(rank, _)| *rank);
    }

    fn remove(&mut self, rank: usize, is_cut_off: bool) {
        self.survivors = self.survivors.iter().filter(|&other| other != rank).collect();
        self.cut_off.extend(is_cut_off.then_some(rank));
    }

    /// Of the two sides of a failed network, this holds for at most one.
    pub(super) fn outnumbers_cut_off(&self) -> bool {
        let weight = |ranks: RankSet| (ranks.iter().count(), Reverse(ranks.iter().next()));
        weight(self.survivors) > weight(self.cut_off)
    }
}

impl Message {
    /// Takes in the losses that are known before it is posted. A decision stands.
    pub(super) fn drop_lost(&mut self, is_lost: impl Fn(usize) -> bool, is_cut_off: impl Fn(usize) -> bool) {
        for rank in self.view.survivors.iter().filter(|&rank| !self.is_decided && is_lost(rank)) {
            self.view.remove(rank, is_cut_off(rank));
        }
    }

    /// The member's message for the next round. `read` gives a rank's for this one, unless it is lost.
    pub(super) fn next(
        &self,
        mut read: impl FnMut(usize) -> Result<Option<Message>>,
        is_cut_off: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let (mut view, mut is_decided) = (self.view.clone(), true);
        for rank in self.view.survivors.iter() {
            match read(rank)? {
                Some(decision) if decision.is_decided => return Ok(decision),
                Some(theirs) => {
                    is_decided &= theirs.view.summary() == self.view.summary();
                    view.merge(theirs.view);
                }
                None => {
                    is_decided = false;
                    view.remove(rank, is_cut_off(rank));
                }
            }
        }
        Ok(Self { view, is_decided })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: usize = 6;
    /// A rank that would die in this round or a later one lives.
    const NEVER: usize = 5;

    /// The round in which a rank dies; whom its message of that round reaches; and who knows of its
    /// death before posting in that round, and in the next.
    type Death = (usize, u8, [u8; 2]);

    /// The decision of each rank that lives.
    fn simulate(deaths: &[Death]) -> Vec<RankSet> {
        let last_round = |rank: usize| if deaths[rank].0 < NEVER { deaths[rank].0 } else { usize::MAX };
        let view = View { survivors: (0..SIZE).collect(), cut_off: RankSet::default(), failure: None };
        let (mut posts, mut decisions) = (vec![Some(Message { view, is_decided: false }); SIZE], Vec::new());
        for round in 0..3 * SIZE {
            for (rank, post) in posts.iter_mut().enumerate() {
                let is_lost = |other| {
                    let age = round.checked_sub(last_round(other)).filter(|_| other != rank);
                    age.is_some_and(|age| deaths[other].2[age.min(1)] >> rank & 1 == 1)
                };
                post.iter_mut().for_each(|post| post.drop_lost(is_lost, |_| false));
            }
            let mut step = |rank: usize| {
                let own = posts[rank].as_ref().filter(|_| round < last_round(rank))?;
                if own.is_decided {
                    decisions.extend((last_round(rank) == usize::MAX).then_some(own.view.survivors));
                    return None;
                }
                let read = |other: usize| {
                    assert!(
                        posts[other].is_some() || last_round(other) != usize::MAX,
                        "it would wait forever"
                    );
                    let arrives = round < last_round(other) || deaths[other].1 >> rank & 1 == 1;
                    Ok(posts[other].clone().filter(|_| arrives))
                };
                own.next(read, |_| false).ok()
            };
            posts = Vec::from_iter((0..SIZE).map(&mut step));
        }
        decisions
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 10_000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn survivors_agree_though_last_messages_reach_only_some(
            deaths in prop::collection::vec((0..2 * NEVER, any::<u8>(), any::<[u8; 4]>()), SIZE)
        ) {
            let rarely = |[a, b, c, d]: [u8; 4]| [a & b & c, d];
            let deaths = Vec::from_iter(deaths.into_iter().map(|(round, to, known)| (round, to, rarely(known))));
            let living = Vec::from_iter((0..SIZE).filter(|&rank| deaths[rank].0 >= NEVER));
            let decisions = simulate(&deaths);
            prop_assert_eq!(decisions.len(), living.len());
            for decision in &decisions {
                prop_assert_eq!(decision, &decisions[0]);
                prop_assert!(living.iter().all(|&rank| decision.contains(rank)));
            }
        }
    }
}
