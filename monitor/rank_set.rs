use std::fmt;

use crate::error::list;

/// The most ranks that a job can have.
pub(crate) const MAX_RANKS: usize = 1024;
/// The most of them on one host.
pub(crate) const MAX_HOST_RANKS: usize = 256;

/// This many ranks in a row print as a range, and this many ranks or ranges print at all.
const SHORTEST_RANGE: usize = 5;
const MOST_SHOWN: usize = 16;

/// A set of a job's ranks. It prints as "rank 1", "ranks 1, 2" or "ranks 0, 2-7".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct RankSet(pub(super) [u64; MAX_RANKS / 64]);

impl RankSet {
    pub(crate) fn insert(&mut self, rank: usize) {
        self.0[rank / 64] |= 1 << (rank % 64);
    }

    pub(crate) fn contains(&self, rank: usize) -> bool {
        self.0[rank / 64] >> (rank % 64) & 1 == 1
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// With the first verb for one rank, and the second for several.
    pub(crate) fn with_verb(&self, verbs: [&str; 2]) -> String {
        format!("{self} {}", verbs[usize::from(self.len() != 1)])
    }

    /// The name of a ring with these members, and then the members unless the name has them.
    pub(crate) fn of(&self, name: &str) -> String {
        if name.contains(" rank") { name.to_owned() } else { format!("{name} of {self}") }
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        let words = self.0.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1);
        (0..64 * words).filter(move |&rank| self.contains(rank))
    }
}

impl Extend<usize> for RankSet {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, ranks: I) {
        ranks.into_iter().for_each(|rank| self.insert(rank));
    }
}

impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut set = Self::default();
        set.extend(ranks);
        set
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = Vec::from_iter(self.iter());
        let runs = ranks.chunk_by(|rank, next| rank + 1 == *next);
        let mut parts =
            runs.flat_map(|run| run.chunks(if run.len() < SHORTEST_RANGE { 1 } else { run.len() }));
        let shown = list(parts.by_ref().take(MOST_SHOWN).map(|part| match part {
            [first, .., last] => format!("{first}-{last}"),
            _ => list(part),
        }));
        write!(f, "rank{} {shown}", if ranks.len() == 1 { "" } else { "s" })?;
        match parts.map(<[_]>::len).sum::<usize>() {
            0 => Ok(()),
            rest => write!(f, " and {rest} more"),
        }
    }
}
