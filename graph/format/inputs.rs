//! A program's inputs, from formats that name their tensors and from those that do not.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use prost::Message;

use super::proto::{TensorDesc, damaged};
use crate::error::{Result, ensure, error};
use crate::graph::Program;
use crate::tensor::file::{Content, Source, Wanted, extension, load_npy, load_wanted, read_file};
use crate::tensor::{Tensor, TensorSpec};

impl Program {
    /// Reads what one `--input` argument names: a `.safetensors` or `.npz` file, `NAME=FILE.npy`,
    /// or Paddle's `.pdiparams`, which holds this program's persistable variables.
    pub fn load_inputs(&self, argument: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
        self.load_wanted_inputs(argument.as_ref(), &|_| true)
    }

    pub(crate) fn load_wanted_inputs<T: Content>(
        &self,
        argument: &Path,
        wanted: Wanted<'_>,
    ) -> Result<BTreeMap<String, T>> {
        let extension = extension(argument);
        if extension == "npy" {
            let (name, path) = split_name(argument).ok_or_else(|| {
                error!(Invalid, "{0}: a .npy file holds no name; write NAME={0}", argument.display())
            })?;
            return wanted(name).then(|| Ok((name.to_owned(), load_npy(path)?))).into_iter().collect();
        }
        match split_at_equals(argument).filter(|(_, file)| file.exists() && !argument.exists()) {
            Some((name, file)) => {
                Err(error!(Invalid, "`{name}=` is only for a .npy file; pass {} alone", file.display()))
            }
            None if extension == "pdiparams" => read_file(argument, |source| self.read_parameters(source)),
            None => load_wanted(argument, wanted),
        }
    }

    /// Paddle writes the persistable variables one after the other, sorted by name.
    fn read_parameters<T: Content>(&self, source: &mut Source) -> Result<BTreeMap<String, T>> {
        let parameters: Vec<_> = self.variables.iter().filter(|(_, variable)| variable.persistable).collect();
        let count = parameters.len();
        let mut tensors = BTreeMap::new();
        for (index, (name, variable)) in parameters.into_iter().enumerate() {
            ensure!(
                source.left() > 0,
                "it ends before `{name}`, after {index} of the program's {count} persistable variables"
            );
            let tensor = read_parameter(source, variable.spec)
                .map_err(|error| error.within(format_args!("tensor {index}, for `{name}`")))?;
            tensors.insert(name.clone(), tensor);
        }
        ensure!(source.left() == 0, "it holds more than the program's {count} persistable variables");
        Ok(tensors)
    }
}

/// The parts of a `NAME=FILE.npy`.
pub(crate) fn split_name(argument: &Path) -> Option<(&str, &Path)> {
    split_at_equals(argument).filter(|_| extension(argument) == "npy")
}

fn split_at_equals(argument: &Path) -> Option<(&str, &Path)> {
    let mut parts = argument.as_os_str().as_bytes().splitn(2, |&byte| byte == b'=');
    let name = str::from_utf8(parts.next()?).ok().filter(|name| !name.is_empty())?;
    Some((name, Path::new(OsStr::from_bytes(parts.next()?))))
}

/// A version, sequence offsets, another version, a `TensorDesc` after its length, and the data.
fn read_parameter<T: Content>(source: &mut Source, declared: Option<TensorSpec>) -> Result<T> {
    const MAX_DESC_BYTES: u32 = 1024;
    let expect_version = |source: &mut Source| match u32::from_le_bytes(source.array()?) {
        0 => Ok(()),
        version => Err(damaged(format!("tensor version {version} is not 0"))),
    };
    expect_version(source)?;
    let levels = u64::from_le_bytes(source.array()?);
    ensure!(levels == 0, "it has {levels} levels of sequence offsets (LoD), which are not supported");
    expect_version(source)?;
    let desc_len = u32::from_le_bytes(source.array()?);
    if desc_len > MAX_DESC_BYTES {
        return Err(damaged(format!("a tensor description of {desc_len} bytes")));
    }
    let spec = TensorDesc::decode(&source.bytes(desc_len.into())?[..]).map_err(damaged)?.spec()?;
    if let Some(declared) = declared {
        let agrees = declared.dtype == spec.dtype && declared.shape.agrees_with(&spec.shape);
        ensure!(agrees, "the file holds {spec}, but the program declares {declared}");
    }
    source.tensor(spec.dtype, spec.shape.dims())
}
