//! What `--output` and `--trace` may replace: an earlier file of their own kind, and nothing else.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::cli::programs::for_rank;
use crate::error::{Error, Result, ensure, error};
use crate::graph::trace::Trace;
use crate::tensor::file::{probe_output, read_header, write_target};

/// An option that names a file to write.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Target {
    Output,
    Trace,
}

impl Target {
    fn option(self) -> &'static str {
        match self {
            Self::Output => "--output",
            Self::Trace => "--trace",
        }
    }

    /// Checks that the file can be written, and that what it would replace may go.
    pub(super) fn check(self, path: &Path) -> Result<()> {
        let target = write_target(path).map_err(|cause| cause.within(path.display()))?;
        let existing = target.metadata().ok();
        if let Some(existing) = &existing {
            let refusal = format!("{} would overwrite {}, which is", self.option(), path.display());
            // An empty file, as `mktemp` makes one, has nothing to lose.
            match self {
                _ if existing.len() == 0 => {}
                Self::Output => ensure!(read_header(&target).is_ok(), "{refusal} not a safetensors file"),
                Self::Trace => ensure!(Trace::is_in(&target), "{refusal} not a trace"),
            }
            // Neither a rename nor root is stopped by the file's mode.
            let is_writable = !existing.permissions().readonly() && access(&target, Access::WRITE_OK).is_ok();
            ensure!(is_writable, "{refusal} read-only");
        }
        match (self, target.parent()) {
            (Self::Output, _) => probe_output(path),
            (Self::Trace, Some(folder)) if existing.is_none() => access(folder, Access::WRITE_OK)
                .map_err(|cause| Error::io("write it", cause).within(path.display())),
            (Self::Trace, _) => Ok(()),
        }
    }
}

/// Checks the files of `ranks`, and that in a job of `size` ranks no output shares its file.
pub(super) fn check_all(targets: &[(Target, &Path)], ranks: Range<usize>, size: usize) -> Result<()> {
    let mut claimed = HashMap::new();
    for &(target, pattern) in targets {
        ranks.clone().try_for_each(|rank| target.check(&for_rank(pattern, rank)))?;
        for rank in 0..size {
            let path = for_rank(pattern, rank);
            // Another host's folders need not exist here.
            let Ok(file) = write_target(&path) else { continue };
            if let Some((Target::Output, owner)) = claimed.insert(file, (target, rank)) {
                let (option, path) = (target.option(), path.display());
                return Err(error!(
                    Invalid,
                    "{option} would overwrite {path}, which is rank {owner}'s --output"
                ));
            }
        }
    }
    Ok(())
}

/// Checks that `output`, if it is one of `inputs`, gets all its tensors back from `fetch`.
pub(super) fn check_keeps_tensors(
    output: &Path,
    mut inputs: impl Iterator<Item = PathBuf>,
    fetch: &[String],
) -> Result<()> {
    let (Ok(file), Ok(header)) = (output.canonicalize(), read_header(output)) else { return Ok(()) };
    let fetched: HashSet<_> = fetch.iter().collect();
    let lost: Vec<_> = header.names.iter().filter(|name| !fetched.contains(name)).collect();
    let Some((first, rest)) = lost.split_first() else { return Ok(()) };
    ensure!(
        !inputs.any(|input| input.canonicalize().is_ok_and(|input| input == file)),
        "--output would overwrite the input {} and lose its tensor `{first}`{}; write to another file, \
         or --fetch all that it holds",
        output.display(),
        if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) }
    );
    Ok(())
}
