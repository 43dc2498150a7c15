//! The files that a job's processes load. The command carries them, and writes them out when needed.
//!
//! They go to the user's cache, which a cluster's hosts usually share, and stay there for processes
//! that outlive the command.

#![forbid(unsafe_code)]

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, path};

use atomic_write_file::AtomicWriteFile;
use rustix::fs::{StatVfsMountFlags, statvfs};
use sha2::{Digest, Sha256};

use super::weaken::weaken_python_symbols;
use crate::bootstrap::RankConfig;
use crate::device::cuda::cache_folder;
use crate::error::{Error, Result};

const PYTHON_FOLDER: &str = "python";
/// Beside the package's folder, where the extension looks for the libraries that a wheel carries.
const WHEEL_LIBRARIES: &str = "ringops.libs";
const AUDITOR: (&str, &[u8]) =
    ("ringops-auditor.so", include_bytes!(concat!(env!("OUT_DIR"), "/auditor.so")));
const GPU_AUDITOR: (&str, &[u8]) =
    ("ringops-share-gpu.so", include_bytes!(concat!(env!("OUT_DIR"), "/share_gpu.so")));
const CONTENTS: [(&str, &[u8]); 3] =
    [AUDITOR, GPU_AUDITOR, ("python/sitecustomize.py", include_bytes!("sitecustomize.py"))];

pub(crate) struct Files {
    folder: PathBuf,
    /// Whether the folder is removed afterwards, since the cache could not be used.
    is_temporary: bool,
}

/// An empty file, to which a process that makes a ring adds a byte. Dropping it removes the file.
pub(crate) struct Marker(PathBuf);

impl Files {
    pub(crate) fn install() -> Result<Self> {
        let name = short_digest(CONTENTS.map(|(_, bytes)| bytes));
        let cached = cache_folder().map(|cache| Self::write(&cache.join(format!("exec-{name}")), false));
        if let Some(Ok(files)) = cached {
            return Ok(files);
        }
        let folder = env::temp_dir().join(format!("ringops-exec-{}", RankConfig::new_job()?));
        DirBuilder::new().mode(0o700).create(&folder).and_then(|()| Self::write(&folder, true)).map_err(
            |cause| {
                let action = format!("use the cache (XDG_CACHE_HOME) or {} (TMPDIR)", folder.display());
                Error::io(action, cause)
            },
        )
    }

    fn write(folder: &Path, is_temporary: bool) -> io::Result<Self> {
        let files = Self { folder: path::absolute(folder)?, is_temporary };
        if files.folder.as_os_str().as_bytes().contains(&b':') {
            return Err(io::Error::other("a search path cannot hold a folder with a colon"));
        }
        fs::create_dir_all(files.python_folder())?;
        if statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
            return Err(io::Error::other("no library can be loaded from its file system"));
        }
        // An earlier run may have filled a folder that is read-only now.
        files.new_marker().map_err(io::Error::other)?;
        CONTENTS.iter().try_for_each(|(name, bytes)| keep(&folder.join(name), bytes)).map(|()| files)
    }

    /// Holds the start-up hook for Python, and nothing else.
    pub(crate) fn python_folder(&self) -> PathBuf {
        self.folder.join(PYTHON_FOLDER)
    }

    /// The library for `LD_AUDIT`, if this platform takes one.
    pub(crate) fn auditor(&self) -> Option<PathBuf> {
        self.path_of(AUDITOR)
    }

    /// The same for the one that shows a GPU as several.
    pub(crate) fn gpu_auditor(&self) -> Option<PathBuf> {
        self.path_of(GPU_AUDITOR)
    }

    fn path_of(&self, (name, bytes): (&str, &[u8])) -> Option<PathBuf> {
        (!bytes.is_empty()).then(|| self.folder.join(name))
    }

    /// A copy of the Python package's extension that loads in a process without Python.
    pub(crate) fn copy_without_python(&self, extension: &Path) -> Result<PathBuf> {
        let site = self.folder.join(format!("checks-{}", short_digest([extension.as_os_str().as_bytes()])));
        let copy = site.join("ringops/checks.so");
        let refresh = || {
            let stamp = |path| fs::metadata(path).and_then(|facts| Ok((facts.len(), facts.modified()?)));
            let original = stamp(extension)?;
            if stamp(&copy).is_ok_and(|present| present == original) {
                return Ok(());
            }
            fs::create_dir_all(site.join("ringops"))?;
            // Another rank may have made it.
            let _ = symlink(extension.with_file_name("..").join(WHEEL_LIBRARIES), site.join(WHEEL_LIBRARIES));
            let (mut bytes, mut file) = (fs::read(extension)?, AtomicWriteFile::open(&copy)?);
            weaken_python_symbols(&mut bytes).ok_or_else(|| io::Error::other("it is no 64-bit library"))?;
            file.write_all(&bytes).and_then(|()| file.set_modified(original.1)).and_then(|()| file.commit())
        };
        refresh()
            .map_err(|cause| Error::io(format_args!("copy {}", extension.display()), cause))
            .map(|()| copy)
    }

    pub(crate) fn new_marker(&self) -> Result<Marker> {
        let path = self.folder.join(format!("run-{}", RankConfig::new_job()?));
        File::create_new(&path)
            .map_err(|cause| Error::io(format_args!("create {}", path.display()), cause))?;
        Ok(Marker(path))
    }
}

fn short_digest<const N: usize>(parts: [&[u8]; N]) -> String {
    let digest = parts.iter().fold(Sha256::new(), |digest, part| digest.chain_update(part)).finalize();
    digest[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Gives a file these contents. It appears whole, so ranks may race to write it.
fn keep(path: &Path, contents: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    let mut file = AtomicWriteFile::open(path)?;
    file.write_all(contents).and_then(|()| file.commit())
}

impl Drop for Files {
    fn drop(&mut self) {
        if self.is_temporary {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

impl Marker {
    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// On a network's file system, only opening a file shows what other hosts have written.
    pub(crate) fn is_set(&self) -> bool {
        fs::read(&self.0).is_ok_and(|bytes| !bytes.is_empty())
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
