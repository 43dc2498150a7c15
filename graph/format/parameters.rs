//! Paddle's parameter files. They hold tensors without names: all in one file, or one in each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use prost::Message;

use super::proto::{TensorDesc, damaged};
use crate::error::{Result, ensure};
use crate::graph::Program;
use crate::tensor::TensorSpec;
use crate::tensor::file::{Content, Source, read_file};

/// In the name of a parameter that keeps no value, such as a recurrent layer's dropout state.
const SCRATCH: &str = "__non_persistable";

/// Whether the file starts as Paddle's do. A safetensors file starts with a length that is not 0.
pub(super) fn is_parameter_file(path: &Path) -> Result<bool> {
    read_file(path, |source| Ok(source.array().is_ok_and(|version| version == [0; 4])))
}

impl Program {
    /// Reads a file of the persistable variables, one after the other and sorted by name.
    pub(super) fn load_parameters<T: Content>(&self, path: &Path) -> Result<BTreeMap<String, T>> {
        let mut parameters: Vec<_> =
            self.variables.iter().filter(|(_, variable)| variable.persistable).collect();
        // `save_inference_model` writes the scratch parameters, and `jit.save` leaves them out.
        let has_scratch = parameters.iter().any(|(name, _)| name.contains(SCRATCH));
        if has_scratch && read_file(path, count_tensors)? < parameters.len() {
            parameters.retain(|(name, _)| !name.contains(SCRATCH));
        }
        read_file(path, |source| {
            let (count, mut tensors) = (parameters.len(), BTreeMap::new());
            for (index, (name, variable)) in parameters.into_iter().enumerate() {
                ensure!(
                    source.left() > 0,
                    "it ends before `{name}`, after {index} of the program's {count} persistable variables"
                );
                let is_scratch = name.contains(SCRATCH);
                let tensor = read_parameter(source, variable.spec.filter(|_| !is_scratch))
                    .map_err(|error| error.within(format_args!("tensor {index}, for `{name}`")))?;
                tensors.extend((!is_scratch).then(|| (name.clone(), tensor)));
            }
            ensure!(source.left() == 0, "it holds more than the program's {count} persistable variables");
            Ok(tensors)
        })
    }

    /// Reads a file that holds the variable `name` alone.
    pub(super) fn load_parameter<T: Content>(&self, name: &str, path: &Path) -> Result<T> {
        let is_paddles = is_parameter_file(path)?;
        read_file(path, |source| {
            ensure!(
                is_paddles,
                "`{name}` needs a .npy file or one of Paddle's parameter files, and this is neither"
            );
            let tensor = read_parameter(source, self.variables.get(name).and_then(|variable| variable.spec))?;
            ensure!(
                source.left() == 0,
                "it holds more than one tensor; a file of all parameters is named .pdiparams"
            );
            Ok(tensor)
        })
    }

    /// The variables that can have a file in a folder of parameters: those that `read` names, and
    /// the persistable ones.
    pub(super) fn parameter_names<'a>(
        &'a self,
        read: impl IntoIterator<Item = &'a str>,
    ) -> BTreeSet<&'a str> {
        let persistable = self.variables.iter().filter(|(_, variable)| variable.persistable);
        // A slash in a name makes a folder, but no name may lead out of the one that was given.
        let stays_inside =
            |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let names = persistable.map(|(name, _)| name.as_str()).chain(read);
        names.filter(|name| stays_inside(name) && !name.contains(SCRATCH)).collect()
    }
}

fn count_tensors(source: &mut Source) -> Result<usize> {
    let mut count = 0;
    while source.left() > 0 {
        read_parameter::<TensorSpec>(source, None)
            .map_err(|error| error.within(format_args!("tensor {count}")))?;
        count += 1;
    }
    Ok(count)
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
