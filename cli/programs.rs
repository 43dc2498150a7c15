//! The files that describe a job, for each rank.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;

use super::inputs;
use crate::graph::format::rings::RingsFile;
use crate::{Program, Registry, Result, TensorSpec, Verifier, VerifierReport};

const PLACEHOLDER: &[u8] = b"{rank}";

/// The path with every `{rank}` replaced.
pub(super) fn for_rank(path: &Path, rank: usize) -> PathBuf {
    let (mut rest, mut filled) = (path.as_os_str().as_bytes(), Vec::new());
    while let Some(at) = rest.windows(PLACEHOLDER.len()).position(|window| window == PLACEHOLDER) {
        filled.extend([&rest[..at], rank.to_string().as_bytes()].concat());
        rest = &rest[at + PLACEHOLDER.len()..];
    }
    OsString::from_vec([&filled, rest].concat()).into()
}

pub(super) fn depends_on_rank(path: &Path) -> bool {
    for_rank(path, 0) != path
}

#[derive(Args)]
pub(super) struct Programs {
    /// A .toml, .pdmodel or .json file; {rank} in any path becomes the rank
    pub(super) program: PathBuf,
    /// A program that runs once before it, to make rings and parameters
    #[arg(long, value_name = "PROGRAM")]
    startup: Option<PathBuf>,
    /// A .toml file with only a [rings] table, for rings that neither program makes
    #[arg(long, value_name = "FILE")]
    rings: Option<PathBuf>,
    /// Inputs by name: .safetensors, .npz, .pdiparams, a folder of Paddle's parameter files, or
    /// NAME=FILE for one of those or a .npy; may be repeated
    #[arg(long = "input", value_name = "FILE")]
    pub(super) inputs: Vec<PathBuf>,
}

/// What a job is verified for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    /// Only the inputs' headers are read, and operators that we cannot run are allowed.
    Check,
    /// Inputs are left to the ranks, so that nothing large is read twice.
    Run,
}

impl Programs {
    /// The main program and the startup program.
    pub(super) fn load(&self, rank: usize, size: usize) -> Result<(Program, Option<Program>)> {
        let load = |path: &PathBuf| Program::load(for_rank(path, rank));
        let (mut program, mut startup) = (load(&self.program)?, self.startup.as_ref().map(load).transpose()?);
        if let Some(rings) = self.load_rings(&program, startup.as_ref(), rank, size)? {
            rings.add_to(startup.as_mut().unwrap_or(&mut program));
        }
        Ok((startup.as_ref().and_then(|startup| program.with_views_of(startup)).unwrap_or(program), startup))
    }

    /// The rings of `--rings`. The program that runs first makes them, so that both have them.
    fn load_rings(
        &self,
        program: &Program,
        startup: Option<&Program>,
        rank: usize,
        size: usize,
    ) -> Result<Option<RingsFile>> {
        let Some(pattern) = &self.rings else { return Ok(None) };
        let rings = RingsFile::load(&for_rank(pattern, rank), size)?;
        for (program, pattern) in
            startup.zip(self.startup.as_ref()).into_iter().chain([(program, &self.program)])
        {
            rings.check_against(program, &for_rank(pattern, rank))?;
        }
        Ok(Some(rings))
    }

    fn differ_by_rank(&self) -> bool {
        self.startup.iter().chain([&self.program]).any(|path| depends_on_rank(path))
    }

    pub(super) fn verify(&self, size: usize, aim: Aim) -> Result<VerifierReport> {
        let mut verifier = Verifier::new(size)?;
        let load = |path: &Path, rank, last: Option<Arc<Program>>| match last {
            Some(shared) if !depends_on_rank(path) => Ok(shared),
            _ => {
                let path = for_rank(path, rank);
                let program = Program::load(&path)?;
                let checked = match aim {
                    Aim::Check => program.check_fetch(program.default_fetch()),
                    Aim::Run => program.check_supported(Registry::builtin()),
                };
                checked.map_err(|cause| cause.within(path.display()))?;
                Ok::<_, crate::Error>(Arc::new(program))
            }
        };
        let (mut last, mut startup, mut specs) = (None, None, BTreeMap::new());
        let mut uses = Vec::new();
        let inputs_differ = self.inputs.iter().any(|path| depends_on_rank(path));
        let (rings_differ, mut with_rings) =
            (self.rings.as_deref().is_some_and(depends_on_rank), (Arc::default(), None));
        for rank in 0..size {
            let program = load(&self.program, rank, last)?;
            startup = self.startup.as_ref().map(|path| load(path, rank, startup)).transpose()?;
            if aim == Aim::Check && (rank == 0 || inputs_differ || self.differ_by_rank()) {
                let programs = (&*program, startup.as_deref());
                let (found, usage) =
                    inputs::load::<TensorSpec>(&self.inputs, programs, program.default_fetch(), rank)?;
                specs = found;
                uses.push(usage);
            }
            if rank == 0 || rings_differ || self.differ_by_rank() {
                with_rings = (Arc::clone(&program), startup.clone());
                if let Some(rings) = self.load_rings(&program, startup.as_deref(), rank, size)? {
                    rings.add_to(Arc::make_mut(with_rings.1.as_mut().unwrap_or(&mut with_rings.0)));
                }
            }
            verifier.add_rank(
                &with_rings.0,
                with_rings.1.as_ref(),
                specs.iter().map(|(name, spec)| (name.as_str(), *spec)),
            )?;
            last = Some(program);
        }
        inputs::compare(&uses)?;
        verifier.finish()
    }
}
