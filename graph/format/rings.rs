//! Rings that are made outside any program, as Paddle's auto_parallel makes them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::error::{Result, ensure, error, list};
use crate::graph::Program;

/// A program file that holds a `[rings]` table and nothing else.
pub(crate) struct RingsFile {
    path: PathBuf,
    contents: Program,
}

impl RingsFile {
    /// Reads the file, for a job of `size` ranks.
    pub(crate) fn load(path: &Path, size: usize) -> Result<Self> {
        let contents = Program::load(path)?;
        let check = || {
            let others = [
                ("operators", contents.ops.is_empty()),
                ("variables", contents.variables.is_empty()),
                ("results to fetch", contents.fetch.is_empty()),
            ];
            for (what, is_absent) in others {
                ensure!(is_absent, "a rings file holds only `version` and [rings], but this one has {what}");
            }
            contents.check_rings(size)
        };
        check().map_err(|cause| cause.within(path.display()))?;
        Ok(Self { path: path.to_owned(), contents })
    }

    /// Checks that `program`, which was read from `path`, puts no rank in another group of these rings.
    pub(crate) fn check_against(&self, program: &Program, path: &Path) -> Result<()> {
        for (id, declared) in &program.rings {
            let Some(groups) = self.contents.rings.get(id) else { continue };
            let by_member: HashMap<_, _> =
                groups.iter().flat_map(|group| group.iter().map(move |member| (member, group))).collect();
            for group in declared {
                let mut others = group.iter().filter_map(|member| by_member.get(member));
                if let Some(other) = others.find(|&&other| !other.iter().eq(group)) {
                    return Err(error!(
                        Invalid,
                        "ring {id} is [{}] in {}, but [{}] in {}",
                        list(*other),
                        self.path.display(),
                        list(group),
                        path.display()
                    ));
                }
            }
        }
        Ok(())
    }

    /// Declares the rings in a program that has passed [`Self::check_against`].
    pub(crate) fn add_to(&self, program: &mut Program) {
        for (&id, groups) in &self.contents.rings {
            let declared = program.rings.entry(id).or_default();
            declared.extend(groups.iter().cloned());
            declared.sort();
            declared.dedup();
        }
    }
}
