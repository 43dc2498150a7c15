//! Collectives on candle's tensors. ringops reads and writes candle's own storage, with no copy.

use std::ops::Range;

use candle_core::{CpuStorage, CustomOp1, Error, InplaceOp1, Layout, Result, Shape, Tensor, bail};
use ringops::{Reduction, Ring};

/// Sums `partial` over the ring, in its own storage.
pub fn all_reduce(ring: &Ring<'_>, partial: Tensor) -> Result<Tensor> {
    partial.inplace_op1(&AllReduce(ring)).map(|()| partial)
}

/// Joins the ranks' tensors into one vector.
pub fn all_gather(ring: &Ring<'_>, part: &Tensor) -> Result<Tensor> {
    part.apply_op1_no_bwd(&AllGather(ring))
}

struct AllReduce<'a>(&'a Ring<'a>);

impl InplaceOp1 for AllReduce<'_> {
    fn name(&self) -> &'static str {
        "all_reduce"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let CpuStorage::F32(values) = storage else { bail!("all_reduce takes float32") };
        self.0.all_reduce(&mut values[span(layout)?], Reduction::Sum).map_err(Error::wrap)
    }
}

struct AllGather<'a>(&'a Ring<'a>);

impl CustomOp1 for AllGather<'_> {
    fn name(&self) -> &'static str {
        "all_gather"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let part = &storage.as_slice::<f32>()?[span(layout)?];
        let mut whole = vec![0_f32; part.len() * self.0.size()];
        self.0.all_gather((part, &mut whole)).map_err(Error::wrap)?;
        let shape = whole.len().into();
        Ok((CpuStorage::F32(whole), shape))
    }
}

fn span(layout: &Layout) -> Result<Range<usize>> {
    let Some((start, end)) = layout.contiguous_offsets() else {
        bail!("a collective takes a contiguous tensor")
    };
    Ok(start..end)
}
