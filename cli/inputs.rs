//! `--input`: each rank's tensors, and the faults that only show when all ranks are compared.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::programs::for_rank;
use super::sets::{Stamp, check_unmixed};
use crate::error::{ensure, error, suggestion};
use crate::tensor::file::Content;
use crate::{Program, Result};

/// How many of the tensors that a file supplies are named to the other ranks.
const NAMES_SHARED: usize = 16;

/// What one rank made of its `--input` arguments.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct InputUse {
    files: Vec<FileUse>,
    /// The variables that the rank reads and was not given, if one of its files supplied nothing.
    #[serde(skip)]
    missing: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct FileUse {
    /// The argument as it was typed, and with the rank in it.
    pattern: String,
    path: String,
    /// The first few of its tensors that the rank reads.
    supplied: Vec<String>,
    /// If there are none, a sentence on what it holds instead, unless that is nothing.
    instead: Option<String>,
    stamp: Option<Stamp>,
}

/// The tensors that a rank's programs name. Those in `fetch` count as read unless they are computed.
pub(super) fn load<T: Content>(
    patterns: &[PathBuf],
    (program, startup): (&Program, Option<&Program>),
    fetch: &[String],
    rank: usize,
) -> Result<(BTreeMap<String, T>, InputUse)> {
    let (mut tensors, mut usage) = (BTreeMap::new(), InputUse::default());
    if patterns.is_empty() {
        return Ok((tensors, usage));
    }
    let known: HashSet<_> = startup.into_iter().chain([program]).flat_map(Program::variable_names).collect();
    let mut read = program.input_names(fetch);
    read.extend(startup.into_iter().flat_map(|startup| startup.input_names(&[])));
    for pattern in patterns {
        let (path, passed_over) = (for_rank(pattern, rank), RefCell::new(None));
        let wanted = |name: &str| {
            let is_known = known.contains(name);
            if !is_known {
                passed_over.borrow_mut().get_or_insert_with(|| name.to_owned());
            }
            is_known
        };
        let found = program.load_wanted_inputs::<T>(&path, &wanted)?;
        let supplied: Vec<_> =
            found.keys().filter(|name| read.contains(name.as_str())).take(NAMES_SHARED).cloned().collect();
        let instead = match (found.keys().next(), passed_over.into_inner()) {
            _ if !supplied.is_empty() => None,
            (Some(name), _) => Some(format!("it has `{name}`, whose given value the program never reads")),
            (None, Some(name)) => Some(format!(
                "it has `{name}`, which the program does not have{}",
                suggestion(&name, read.iter().copied())
            )),
            (None, None) => None,
        };
        for (name, tensor) in found {
            ensure!(!tensors.contains_key(&name), "{}: an earlier --input also has `{name}`", path.display());
            tensors.insert(name, tensor);
        }
        let (pattern, stamp) = (pattern.display().to_string(), Stamp::of(&path));
        usage.files.push(FileUse { pattern, path: path.display().to_string(), supplied, instead, stamp });
    }
    if usage.files.iter().any(|file| file.instead.is_some()) {
        usage.missing =
            read.into_iter().filter(|name| !tensors.contains_key(*name)).map(str::to_owned).collect();
    }
    Ok((tensors, usage))
}

/// Checks that every `--input` is used, and that none is a mixed set.
pub(super) fn compare(uses: &[InputUse]) -> Result<()> {
    check_use(uses)?;
    let positions = uses.iter().map(|usage| usage.files.len()).max().unwrap_or(0);
    // By position, since a launcher's script may have put the rank in the paths already.
    (0..positions).try_for_each(|position| {
        let files = uses.iter().filter_map(|usage| usage.files.get(position));
        let stamped = files.filter_map(|file| Some((file.path.as_str(), file.stamp.as_ref()?)));
        check_unmixed(&stamped.collect::<Vec<_>>())
    })
}

/// A pipeline's stages need different inputs, so one rank that uses an argument is enough.
fn check_use(uses: &[InputUse]) -> Result<()> {
    let mut supplies = HashMap::<&str, HashMap<&str, &str>>::new();
    for FileUse { pattern, path, supplied, .. } in uses.iter().flat_map(|usage| &usage.files) {
        supplies.entry(pattern).or_default().extend(supplied.iter().map(|name| (&**name, &**path)));
    }
    for InputUse { files, missing } in uses {
        for FileUse { pattern, path, instead, .. } in files {
            let supply = &supplies[&**pattern];
            ensure!(
                !supply.is_empty(),
                "no rank uses --input {pattern}: {}",
                instead.as_deref().unwrap_or("it has no tensor that the program reads")
            );
            let missed = missing.iter().find_map(|name| supply.get_key_value(name.as_str()));
            if let Some((instead, (name, other))) = instead.as_ref().zip(missed) {
                return Err(error!(
                    Invalid,
                    "no rank uses --input {path}, which lacks the `{name}` of {other}: {instead}"
                ));
            }
        }
    }
    Ok(())
}
