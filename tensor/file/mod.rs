//! Tensor files: safetensors in and out, and numpy's formats in.

#![forbid(unsafe_code)]

mod numpy;
mod safetensors;
mod source;

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

pub(crate) use self::safetensors::{Annotations, Header};
use atomic_write_file::AtomicWriteFile;
pub(crate) use source::{Content, Source, Wanted, extension, read_file};

use super::{Tensor, TensorView};
use crate::error::{Error, Result, ensure, error};

/// Reads every tensor of a safetensors file, or of a numpy archive if the name ends in `.npz`.
pub fn load_tensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    load_wanted(path.as_ref(), &|_| true)
}

pub(crate) fn load_wanted<T: Content>(path: &Path, wanted: Wanted<'_>) -> Result<BTreeMap<String, T>> {
    read_file(path, |source| match extension(path).as_str() {
        "npz" => numpy::read_archive(source, wanted),
        "npy" | "pdiparams" => {
            Err(error!(Invalid, "this format has no names; `Program::load_inputs` supplies them"))
        }
        "pdparams" | "pdopt" | "pt" | "pth" | "pkl" => {
            Err(error!(Invalid, "Python pickles are not read; save the tensors as .safetensors or .npz"))
        }
        _ => safetensors::read(source, wanted),
    })
}

/// Reads a safetensors file as far as its data.
pub(crate) fn read_header(path: &Path) -> Result<Header> {
    read_file(path, safetensors::read_header)
}

/// Reads the one array of a `.npy` file.
pub(crate) fn load_npy<T: Content>(path: &Path) -> Result<T> {
    read_file(path, numpy::read_array)
}

/// Writes tensors that are on the CPU as a safetensors file, which appears whole or not at all.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("weights.safetensors");
/// let bias = ringops::Tensor::from_slice(&[0.5_f32, 1.5], &[1, 2])?;
/// ringops::save_tensors(&path, [("bias", bias.view())])?;
/// assert_eq!(ringops::load_tensors(&path)?["bias"].dims(), [1, 2]);
/// # Ok::<(), ringops::Error>(())
/// ```
pub fn save_tensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (&'a str, TensorView<'a>)>,
) -> Result<()> {
    stage_tensors(path.as_ref(), tensors, None)?.commit()
}

/// Does all that [`save_tensors`] does, except giving the file its name.
pub(crate) fn stage_tensors<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (&'a str, TensorView<'a>)>,
    annotations: Option<Annotations>,
) -> Result<StagedFile> {
    let file = stage(path, tensors.into_iter().collect(), annotations)
        .map_err(|error| error.within(path.display()))?;
    Ok(StagedFile { file, path: path.to_owned() })
}

/// Fails where [`save_tensors`] would for this path, but leaves no file.
pub(crate) fn probe_output(path: &Path) -> Result<()> {
    stage_tensors(path, [], None).map(drop)
}

fn stage(
    path: &Path,
    tensors: Vec<(&str, TensorView<'_>)>,
    annotations: Option<Annotations>,
) -> Result<AtomicWriteFile> {
    ensure!(
        !matches!(extension(path).as_str(), "npz" | "npy" | "pdiparams"),
        "tensors are written as safetensors only; name the file .safetensors"
    );
    let (target, parts) = (write_target(path)?, safetensors::lay_out(tensors, annotations)?);
    let write = || {
        let mut file = AtomicWriteFile::open(&target)?;
        let mut writer = BufWriter::new(&mut file);
        parts.iter().try_for_each(|part| writer.write_all(part))?;
        writer.flush()?;
        drop(writer);
        // Now, so that a full disk shows before any rank commits, and a commit is quick.
        file.as_file().sync_data()?;
        std::io::Result::Ok(file)
    };
    write().map_err(|cause| Error::io("write it", cause))
}

/// The regular file, new or not, that writing to `path` should reach: a link's target, not the link.
pub(crate) fn write_target(path: &Path) -> Result<PathBuf> {
    ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "it names a directory, not a file");
    let Ok(existing) = path.metadata() else {
        ensure!(!path.is_symlink(), "it is a link to a file that does not exist");
        let absolute = std::path::absolute(path).map_err(|cause| Error::io("write it", cause))?;
        let folder = absolute.parent().and_then(|folder| folder.canonicalize().ok());
        return Ok(folder
            .zip(absolute.file_name())
            .map_or(absolute.clone(), |(folder, name)| folder.join(name)));
    };
    source::expect_regular(&existing)?;
    path.canonicalize().map_err(|cause| Error::io("write it", cause))
}

/// A complete file that has no name yet, and vanishes with this value or its process.
#[derive(Debug)]
pub(crate) struct StagedFile {
    file: AtomicWriteFile,
    path: PathBuf,
}

impl StagedFile {
    /// Puts the file in the place of whatever had its name.
    pub(crate) fn commit(self) -> Result<()> {
        self.file.commit().map_err(|cause| Error::io("write it", cause).within(self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_staged_file_is_invisible_until_it_is_committed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.safetensors");
        let entries = || folder.path().read_dir().unwrap().count();
        let stage = |values: &[i32]| stage_tensors(&path, [("x", values.into())], None).unwrap();
        let saved = || load_tensors(&path).unwrap()["x"].as_slice::<i32>().unwrap().to_vec();

        let (dropped, kept) = (stage(&[1]), stage(&[2, 3]));
        assert_eq!(entries(), 0);
        drop(dropped);
        kept.commit().unwrap();
        let replacement = stage(&[4]);
        assert_eq!((entries(), saved()), (1, vec![2, 3]));
        replacement.commit().unwrap();
        assert_eq!((entries(), saved()), (1, vec![4]));
    }
}
