//! Finds calls that two ranks make in different orders, though each pair that meets has one size.
//!
//! Ranks may name their variables as they like. But if one rank's `a` meets the other's `b`, and its
//! `b` meets the other's `a`, then both have the same names and one has them in the wrong order.

use indexmap::IndexMap;

use super::calls::{Call, Calls};
use crate::monitor::CallKind;
use crate::ops::Traffic;

/// Two ranks on a ring, for the calls that look alike. In a transfer the sender is first.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RankPair {
    pub(super) ring: usize,
    pub(super) ranks: [usize; 2],
    pub(super) traffic: Traffic,
}

/// Two calls that were matched, and the variable that each had at one place in its buffer.
#[derive(Clone, Copy)]
pub(super) struct Match<'a> {
    pub(super) calls: [Call; 2],
    pub(super) names: [&'a str; 2],
}

/// By the first rank's variable, its first match with one of another name. It has none if it meets
/// several, as a buffer does that is used again.
#[derive(Default)]
pub(super) struct Swaps<'a>(IndexMap<(RankPair, &'a str), Option<Match<'a>>>);

impl<'a> Swaps<'a> {
    pub(super) fn record(&mut self, pair: RankPair, calls: [Call; 2], table: &'a Calls) {
        let [ours, theirs] = calls.map(|call| &table.detail(call).members[..]);
        let variables = calls.map(|call| table.site(call).variable.as_slice());
        let [ours, theirs] =
            if ours.is_empty() || ours.len() != theirs.len() { variables } else { [ours, theirs] };
        for (ours, theirs) in ours.iter().zip(theirs).filter(|(ours, theirs)| ours != theirs) {
            // PIR numbers its values, and the two ends of a transfer number theirs apart.
            let is_numbered = pair.traffic.kind.is_point_to_point() && ours.starts_with('%');
            if !is_numbered && pair.traffic.kind != CallKind::Barrier {
                let first =
                    self.0.entry((pair, ours)).or_insert(Some(Match { calls, names: [ours, theirs] }));
                first.take_if(|first| first.names[1] != theirs);
            }
        }
    }

    /// Two matches of the first cycle of names.
    pub(super) fn find(&self) -> Option<(RankPair, [Match<'a>; 2])> {
        let next = |index: usize| {
            let ((pair, _), matched) = self.0.get_index(index)?;
            self.0.get_index_of(&(*pair, matched.as_ref()?.names[1]))
        };
        let mut reached_from = vec![None; self.0.len()];
        for start in 0..self.0.len() {
            let mut at = Some(start);
            while let Some(index) = at.filter(|&index| reached_from[index].is_none()) {
                reached_from[index] = Some(start);
                at = next(index);
            }
            if let Some(index) = at.filter(|&index| reached_from[index] == Some(start)) {
                let ((pair, _), matched) = self.0.get_index(index)?;
                return Some((*pair, [(*matched)?, self.0[next(index)?]?]));
            }
        }
        None
    }
}
