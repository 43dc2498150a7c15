//! Compiled kernels on disk. Whatever is wrong with the cache only costs a compilation.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use atomic_write_file::AtomicWriteFile;
use prost::Message;
use sha2::{Digest, Sha256};

use super::Source;
use super::nvrtc::{self, Compiled};
use crate::error::Result;

/// How long to wait for another process's compilation, which may have been stopped.
const LOCK_LIMIT: Duration = Duration::from_secs(20);

/// This project's share of the user's cache.
pub(crate) fn cache_folder() -> Option<PathBuf> {
    let stated = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(stated.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("ringops"))
}

/// Compiles for a compute capability such as 90, unless the user's cache has the result.
pub(super) fn compile_cached(source: &Source, capability: u32) -> Result<Compiled> {
    match cache_folder() {
        Some(folder) => compile_through(&folder, source, capability),
        None => nvrtc::compile(source, capability),
    }
}

fn compile_through(folder: &Path, source: &Source, capability: u32) -> Result<Compiled> {
    let key = format!("{}-{:016x}-{}-sm{capability}", source.name, source.digest, nvrtc::version()?);
    if let Some(compiled) = load(folder, &key) {
        return Ok(compiled);
    }
    let _lock = lock_entry(folder, &key);
    if let Some(compiled) = load(folder, &key) {
        return Ok(compiled);
    }
    let compiled = nvrtc::compile(source, capability)?;
    if let Err(cause) = store(folder, &key, &compiled) {
        tracing::debug!("cannot cache the kernels of {}: {cause}", source.name);
    }
    Ok(compiled)
}

/// Lets one rank compile an entry while the others wait for it. Closing the file unlocks it.
fn lock_entry(folder: &Path, key: &str) -> io::Result<File> {
    let locks = folder.join("locks");
    fs::create_dir_all(&locks)?;
    let (file, start) = (File::create(locks.join(key))?, Instant::now());
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < LOCK_LIMIT {
        thread::sleep(Duration::from_millis(20));
    }
    Ok(file)
}

/// An entry starts with this, since the driver would run damaged machine code.
fn checksum(key: &str, contents: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(key).chain_update(contents).finalize().into()
}

fn load(folder: &Path, key: &str) -> Option<Compiled> {
    let entry = fs::read(folder.join(key)).ok()?;
    let (_, contents) = entry.split_first_chunk().filter(|(sum, rest)| **sum == checksum(key, rest))?;
    Compiled::decode(contents).ok()
}

/// The file appears whole, so ranks may race to write it.
fn store(folder: &Path, key: &str, compiled: &Compiled) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let (mut file, contents) = (AtomicWriteFile::open(folder.join(key))?, compiled.encode_to_vec());
    file.write_all(&checksum(key, &contents))?;
    file.write_all(&contents)?;
    file.commit()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;

    use tempfile::tempdir;

    use super::*;

    const ONE: Source = Source {
        name: "tiny",
        text: c"extern \"C\" __global__ void one(int *out) { *out = 1; }",
        headers: &[],
        digest: 1,
    };
    /// It does not compile, so only the entry of [`ONE`] can serve it.
    const CACHED_ONLY: Source = Source { text: c"?", ..ONE };

    fn entries(folder: &Path) -> Vec<PathBuf> {
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_file())
            .collect()
    }

    #[track_caller]
    fn assert_serves(folder: &Path, source: &Source, expected: &Compiled) {
        let compiled = compile_through(folder, source, 90).unwrap();
        assert!(compiled.kernels == ["one"] && compiled.cubin == expected.cubin);
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_output_is_kept_by_source_version_and_architecture() {
        let home = tempdir().unwrap();
        let (folder, version) = (home.path(), nvrtc::version().unwrap());
        assert_serves(folder, &CACHED_ONLY, &compile_through(folder, &ONE, 90).unwrap());
        assert_eq!(entries(folder), [folder.join(format!("tiny-0000000000000001-{version}-sm90"))]);
        assert!(compile_through(folder, &Source { digest: 2, ..CACHED_ONLY }, 90).is_err());
        assert!(compile_through(folder, &CACHED_ONLY, 80).is_err());

        let entry = entries(folder).remove(0);
        fs::rename(&entry, entry.to_string_lossy().replace("sm90", "sm80")).unwrap();
        assert!(compile_through(folder, &CACHED_ONLY, 80).is_err());
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_replaces_a_damaged_entry() {
        let home = tempdir().unwrap();
        let expected = compile_through(home.path(), &ONE, 90).unwrap();
        let entry = entries(home.path()).remove(0);
        let whole = fs::read(&entry).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        for damaged in [&[][..], &whole[..32], &whole[..whole.len() - 1], &flipped, &vec![0; whole.len()]] {
            fs::write(&entry, damaged).unwrap();
            assert_serves(home.path(), &ONE, &expected);
            assert_eq!(fs::read(&entry).unwrap(), whole);
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_serves_ranks_that_race_for_an_entry() {
        const RANKS: usize = 6;
        let (home, expected) = (tempdir().unwrap(), nvrtc::compile(&ONE, 90).unwrap());
        let (folder, together) = (home.path().join("not/yet/made"), Barrier::new(RANKS));
        let rank = || {
            together.wait();
            assert_serves(&folder, &ONE, &expected);
            // The others keep writing the entry while this rank reads it.
            let key = entries(&folder).iter().find_map(|path| {
                path.file_name()?.to_str().filter(|name| name.starts_with("tiny")).map(str::to_owned)
            });
            for _ in 0..10 {
                store(&folder, key.as_ref().unwrap(), &expected).unwrap();
                assert_serves(&folder, &CACHED_ONLY, &expected);
            }
        };
        thread::scope(|scope| (0..RANKS).for_each(|_| drop(scope.spawn(rank))));
        assert_eq!(entries(&folder).len(), 1);
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_waits_for_the_rank_that_is_compiling() {
        let (home, key) = (tempdir().unwrap(), format!("tiny-{:016x}-{}-sm90", 1, nvrtc::version().unwrap()));
        let held = lock_entry(home.path(), &key).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| compile_through(home.path(), &CACHED_ONLY, 90));
            store(home.path(), &key, &nvrtc::compile(&ONE, 90).unwrap()).unwrap();
            drop(held);
            assert_eq!(waiter.join().unwrap().unwrap().kernels, ["one"]);
        });
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_works_in_a_read_only_home() {
        let (home, expected) = (tempdir().unwrap(), nvrtc::compile(&ONE, 90).unwrap());
        let file = home.path().join("file");
        fs::write(&file, "").unwrap();
        fs::set_permissions(&home, fs::Permissions::from_mode(0o555)).unwrap();
        assert_serves(&home.path().join(".cache"), &ONE, &expected);
        // Permissions do not stop root, but nobody can make a folder in a file.
        assert_serves(&file.join(".cache"), &ONE, &expected);
        fs::set_permissions(&home, fs::Permissions::from_mode(0o755)).unwrap();
    }
}
