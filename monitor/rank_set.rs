use std::fmt;

use crate::error::list;

/// The most ranks that a job can have.
pub(crate) const MAX_RANKS: usize = 1024;
/// The most of them on one host.
pub(crate) const MAX_HOST_RANKS: usize = 256;

/// A set of a job's ranks. It prints as "rank 1" or "ranks 1, 2".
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
        let plural = if self.iter().count() == 1 { "" } else { "s" };
        write!(f, "rank{plural} {}", list(self.iter()))
    }
}
