//! Ranks on pretended hosts, whose calls are compared but move no data.

use std::sync::Arc;
use std::time::Duration;

use ringops::vendor::{Backend, Buffers, Call, Engine, Transfer};
use ringops::{Error, ErrorKind, Reduction, Result, Runtime, RuntimeOptions};

use crate::puppets::{Puppets, await_line, say};
use crate::support::assert_mentions;
use crate::support::hosts::{Cluster, Site};

pub const EVEN: &[usize] = &[0, 0, 1, 1];
pub const UNEVEN: &[usize] = &[0, 0, 0, 1];
pub const INTERLEAVED: &[usize] = &[0, 1, 2, 1, 0, 2];

/// Chooses the engine or the place.
pub type Setup = fn(RuntimeOptions) -> RuntimeOptions;

struct Mute;

// SAFETY: its engines touch no memory.
unsafe impl Backend for Mute {
    fn unique_id(&self, _: usize) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn connect(&self, _: &Call<'_>, _: &[u8], _: usize, _: usize) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Self))
    }
}

// SAFETY: it touches no memory.
unsafe impl Engine for Mute {
    fn reduce(&mut self, _: &Call<'_>, _: &Buffers, _: Reduction, _: Option<usize>) -> Result<()> {
        Ok(())
    }

    fn reduce_scatter(&mut self, _: &Call<'_>, _: &Buffers, _: Reduction) -> Result<()> {
        Ok(())
    }

    fn all_gather(&mut self, _: &Call<'_>, _: &Buffers) -> Result<()> {
        Ok(())
    }

    fn broadcast(&mut self, _: &Call<'_>, _: &Buffers, _: usize) -> Result<()> {
        Ok(())
    }

    fn exchange(&mut self, _: &Call<'_>, _: &[Transfer]) -> Result<()> {
        Ok(())
    }

    fn abort(&mut self) {}
}

pub fn mute(options: RuntimeOptions) -> RuntimeOptions {
    options.register_engine("mute", Arc::new(Mute)).engine("mute")
}

/// Starts the rank, with ring 0 made of all ranks.
pub fn start(options: RuntimeOptions) -> Runtime {
    let runtime = options.start().unwrap();
    runtime.world().unwrap();
    runtime
}

/// Returns once four ranks have made ring 0 and gone on to `body`.
pub fn launch(
    cluster: impl FnOnce() -> Cluster,
    engine: Setup,
    timeout: Duration,
    body: impl FnOnce(&Runtime),
) -> Option<(Cluster, Puppets)> {
    let mut puppets = Puppets::spawn(4, true, |_| {
        let site: Site = serde_json::from_str(&await_line()).unwrap();
        let runtime = start(engine(site.enter().timeout(timeout)));
        say(());
        body(&runtime);
    })?;
    let cluster = cluster();
    puppets.cue(0..4);
    for (rank, site) in cluster.sites.iter().enumerate() {
        puppets.tell(rank, &serde_json::to_string(site).unwrap());
    }
    (0..4).for_each(|rank| puppets.hear(rank));
    Some((cluster, puppets))
}

pub fn sum(runtime: &Runtime, ring_id: u32, count: usize) -> Result<()> {
    runtime.ring(ring_id)?.all_reduce(&mut vec![1.0_f32; count][..], Reduction::Sum)
}

#[track_caller]
pub fn assert_failure(failure: &Error, kind: ErrorKind, parts: &[&str]) {
    assert_mentions(failure, parts);
    assert_eq!(failure.kind(), kind, "{failure}");
}
