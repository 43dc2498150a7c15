//! A program's inputs, from formats that name their tensors and from those that do not.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::parameters::is_parameter_file;
use crate::error::{Result, error};
use crate::graph::Program;
use crate::ops::OpDesc;
use crate::tensor::Tensor;
use crate::tensor::file::{Content, Wanted, extension, load_npy, load_wanted};

impl Program {
    /// Reads what one `--input` argument names: a `.safetensors` or `.npz` file; Paddle's
    /// `.pdiparams`, which holds this program's persistable variables; a folder in which Paddle has
    /// saved a file for each; or `NAME=FILE`, with such a file or a `.npy`.
    pub fn load_inputs(&self, argument: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
        self.load_wanted_inputs(argument.as_ref(), &|_| true)
    }

    pub(crate) fn load_wanted_inputs<T: Content>(
        &self,
        argument: &Path,
        wanted: Wanted<'_>,
    ) -> Result<BTreeMap<String, T>> {
        let extension = extension(argument);
        let one = |name: &str, path: &Path| {
            let load = || if extension == "npy" { load_npy(path) } else { self.load_parameter(name, path) };
            wanted(name).then(|| Ok((name.to_owned(), load()?))).into_iter().collect()
        };
        let holds_many = matches!(&*extension, "safetensors" | "npz" | "pdiparams");
        let named = split_at_equals(argument).filter(|_| extension == "npy" || !argument.exists());
        match named {
            Some((name, file)) if file.is_dir() || (holds_many && file.exists()) => Err(error!(
                Invalid,
                "`{name}=` is only for a file of one tensor; pass {} alone",
                file.display()
            )),
            Some((name, file)) if !holds_many => one(name, file),
            _ if argument.is_dir() => self.load_folder(argument, wanted),
            _ if extension == "npy" => {
                Err(error!(Invalid, "{0}: a .npy file holds no name; write NAME={0}", argument.display()))
            }
            _ if extension == "pdiparams" => self.load_parameters(argument),
            _ if !holds_many && is_parameter_file(argument)? => {
                one(&argument.file_name().unwrap_or_default().to_string_lossy(), argument)
            }
            _ => load_wanted(argument, wanted),
        }
    }

    fn load_folder<T: Content>(&self, folder: &Path, wanted: Wanted<'_>) -> Result<BTreeMap<String, T>> {
        let files =
            self.parameter_names(self.input_names(&[])).into_iter().map(|name| (name, folder.join(name)));
        // A link that leads nowhere is an error, not an absent parameter.
        let present =
            files.filter(|(name, file)| file.symlink_metadata().is_ok() && !file.is_dir() && wanted(name));
        present.map(|(name, file)| Ok((name.to_owned(), self.load_parameter(name, &file)?))).collect()
    }

    /// The variables whose given values matter: those that are read, or in `fetch`, before they are written.
    pub(crate) fn input_names<'a>(&'a self, fetch: &'a [String]) -> HashSet<&'a str> {
        let (mut read, mut written) = (HashSet::new(), HashSet::new());
        note_reads(&self.ops, &mut read, &mut written);
        read.extend(fetch.iter().filter(|name| !written.contains(name)));
        read.into_iter().map(String::as_str).collect()
    }
}

/// Adds to `read` what `ops` read before it is `written`, and returns what they add to that.
fn note_reads<'a>(
    ops: &'a [OpDesc],
    read: &mut HashSet<&'a String>,
    written: &mut HashSet<&'a String>,
) -> Vec<&'a String> {
    let mut added = Vec::new();
    for op in ops {
        read.extend(op.inputs.values().flatten().filter(|name| !written.contains(name)));
        for block in &op.blocks {
            // A block may not run, and then its variables keep the values that they had.
            for name in note_reads(block, read, written) {
                written.remove(name);
            }
        }
        // `feed` only marks an input.
        let outputs = op.outputs.values().flatten().filter(|_| op.name != "feed" && op.blocks.is_empty());
        added.extend(outputs.filter(|name| written.insert(name)));
    }
    added
}

fn split_at_equals(argument: &Path) -> Option<(&str, &Path)> {
    let mut parts = argument.as_os_str().as_bytes().splitn(2, |&byte| byte == b'=');
    let name = str::from_utf8(parts.next()?).ok().filter(|name| !name.is_empty())?;
    Some((name, Path::new(OsStr::from_bytes(parts.next()?))))
}
