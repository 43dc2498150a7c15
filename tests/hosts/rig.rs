//! Ranks on pretended hosts, whose calls are compared but move no data.

use std::sync::Arc;

use ringops::{
    Backend, Buffers, Call, Engine, Error, ErrorKind, Reduction, Result, Runtime, RuntimeOptions, Transfer,
};

use crate::support::assert_mentions;

pub const EVEN: &[usize] = &[0, 0, 1, 1];
pub const UNEVEN: &[usize] = &[0, 0, 0, 1];
pub const INTERLEAVED: &[usize] = &[0, 1, 2, 1, 0, 2];

struct Mute;

impl Backend for Mute {
    fn unique_id(&self, _: usize) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn connect(&self, _: &Call<'_>, _: &[u8], _: usize, _: usize) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Self))
    }
}

impl Engine for Mute {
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

pub fn sum(runtime: &Runtime, ring_id: u32, count: usize) -> Result<()> {
    runtime.ring(ring_id)?.all_reduce(&mut vec![1.0_f32; count][..], Reduction::Sum)
}

#[track_caller]
pub fn assert_failure(failure: &Error, kind: ErrorKind, parts: &[&str]) {
    assert_mentions(failure, parts);
    assert_eq!(failure.kind(), kind, "{failure}");
}
