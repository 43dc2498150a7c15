//! The indented lines below a message's first: where ranks are, where they parted, and the code there.

use super::Stack;
use super::source::Excerpt;
use crate::error::Error;
use crate::monitor::ring_control::Parting;
use crate::monitor::site::quoted;
use crate::monitor::{Frame, RankSet, RankTable, SiteId};

/// The most lines of one stack, and the most sides of one call.
const MAX_FRAMES: usize = 5;
const MAX_SIDES: usize = 4;

/// What ranks did at a line of code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::monitor) enum Mark {
    Parted,
    LastCall,
    Now,
}

pub(in crate::monitor) struct Notes<'a> {
    table: &'a RankTable,
    text: String,
    excerpt: Excerpt,
}

impl<'a> Notes<'a> {
    pub(in crate::monitor) fn new(table: &'a RankTable) -> Self {
        Self { table, text: String::new(), excerpt: Excerpt::default() }
    }

    /// Adds a line, whose text may come from any rank.
    pub(in crate::monitor) fn line(&mut self, line: impl AsRef<str>) {
        self.text += "\n  ";
        self.text += &quoted(line.as_ref());
    }

    /// Has the code of a site shown, with these ranks beside it.
    pub(in crate::monitor) fn mark(&mut self, ranks: RankSet, site: SiteId, mark: Mark) {
        let frames = ranks.iter().next().map(|rank| self.table.site(rank, site)).unwrap_or_default();
        frames.iter().for_each(|frame| self.excerpt.mark(frame, ranks, mark));
    }

    /// Adds a line for each site that ranks make one call from.
    pub(in crate::monitor) fn sides(&mut self, sides: &[(SiteId, RankSet)], mark: Mark) {
        let (indent, verbs) = if mark == Mark::Now { ("", ["is", "are"]) } else { ("  ", ["was", "were"]) };
        let mut sides: Vec<_> =
            sides.iter().filter_map(|&(site, ranks)| Some((ranks.iter().next()?, site, ranks))).collect();
        sides.sort_by_key(|&(first, ..)| first);
        for (first, site, ranks) in sides.into_iter().take(MAX_SIDES) {
            let at = self.table.at_site(first, site);
            if !at.is_empty() {
                self.line(format!("{indent}{}{at}", ranks.with_verb(verbs)));
                self.mark(ranks, site, mark);
            }
        }
    }

    pub(in crate::monitor) fn parting(&mut self, parting: &Parting) {
        let (number, ring) = (parting.number + 1, &parting.ring);
        if parting.has_own_branches {
            self.line(format!(
                "in call {number} on {ring}, ranks came from branches of their own, which may be intended:"
            ));
        } else {
            self.line(format!("the ranks parted earlier, in call {number} on {ring}, which matched though it came from different lines:"));
        }
        self.sides(&parting.sides, Mark::Parted);
    }

    /// Adds the stacks that these ranks have in common.
    pub(super) fn stacks(&mut self, ranks: RankSet, stacks: &[Vec<&Frame>]) {
        for (index, frames) in stacks.iter().enumerate() {
            if index > 0 {
                self.line("  and on another thread");
            }
            for frame in frames {
                self.line(format!("    {frame}"));
                self.excerpt.mark(frame, ranks, Mark::Now);
            }
        }
    }

    /// The lines, each after a line break.
    pub(in crate::monitor) fn finish(mut self) -> String {
        for line in std::mem::take(&mut self.excerpt).lines(self.table.started()) {
            self.line(line);
        }
        self.text
    }

    pub(in crate::monitor) fn below(self, cause: &Error) -> Error {
        Error::new(cause.kind(), format!("{cause}{}", self.finish()))
    }
}

/// What a message shows of a rank's first threads: the user's frames, after the innermost if so asked.
pub(super) fn abridge(stacks: &[Stack], with_innermost: bool) -> Vec<Vec<&Frame>> {
    let is_users = |stack: &&Stack| stack.is_main || stack.frames.iter().any(|frame| !frame.is_library);
    let abridged = stacks.iter().filter(is_users).map(|stack| {
        let keeps_all = stack.frames.iter().all(|frame| frame.is_library);
        let is_kept = |&(depth, frame): &(usize, &Frame)| {
            keeps_all || !frame.is_library || (with_innermost && depth == 0)
        };
        Vec::from_iter(
            stack.frames.iter().enumerate().filter(is_kept).map(|(_, frame)| frame).take(MAX_FRAMES),
        )
    });
    abridged.filter(|frames| !frames.is_empty()).take(2).collect()
}
