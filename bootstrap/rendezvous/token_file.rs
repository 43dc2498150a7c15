//! The user's token file: the secret of a job that has no token and no channel for a fresh one.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::bootstrap::rank_config::random_hex;
use crate::error::{Error, Result, error};

const LONGEST_SECRET: u64 = 4096;

/// Returns the file's path and its secret.
pub(super) fn read_or_create(home: Option<&Path>) -> Result<(PathBuf, String)> {
    let home = home.map(Path::to_owned).or_else(std::env::home_dir).filter(|home| home.is_absolute());
    let folder = home.ok_or_else(|| error!(Invalid, "this user has no home folder"))?.join(".ringops");
    let path = folder.join("token");
    let secret = match read(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            create(&folder, &path).and_then(|()| read(&path))
        }
        secret => secret,
    };
    let secret = secret.map_err(|cause| Error::io(format_args!("use {}", path.display()), cause))?;
    Ok((path, secret))
}

fn read(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other("it must be this user's, with mode 0600"));
    }
    let secret = io::read_to_string(file.take(LONGEST_SECRET))?.trim().to_owned();
    if secret.is_empty() { Err(io::Error::other("it is empty")) } else { Ok(secret) }
}

/// Ranks race to make it, also over NFS. A hard link appears whole, and only the first one does.
fn create(folder: &Path, path: &Path) -> io::Result<()> {
    let unless_exists =
        |cause: io::Error| if cause.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) };
    let random = || random_hex().map_err(io::Error::other);
    DirBuilder::new().mode(0o700).create(folder).or_else(unless_exists)?;
    let draft = path.with_extension(random()?);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = writeln!(file, "{}", random()?)
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path).or_else(unless_exists));
    fs::remove_file(draft).and(linked)
}
