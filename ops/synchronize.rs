//! Operators that only wait: for the other ranks, or for a stream.

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator, RingUse, Role, Traffic};
use crate::error::Result;

pub(super) fn defs() -> Vec<OpDef> {
    let passing = |def: OpDef| {
        def.optional_input("X").optional_output("Out").in_place(0, 0).role(Role::Pairwise).on_any_place()
    };
    let on_ring = |name, summary, wait: fn(u32) -> Wait| {
        passing(OpDef::new(name, summary, move |attrs: &Attrs<'_>| attrs.ring_id().map(wait)))
            .attr("ring_id", 0)
    };
    vec![
        on_ring("barrier", "Blocks the host until every rank has done its earlier work", Wait::ForRanks),
        passing(OpDef::new("c_sync_calc_stream", "The host waits for the calc stream", |_| {
            Ok(Wait::HostForCalc)
        })),
        passing(OpDef::new("nop", "Nothing; in Paddle it keeps X alive", |_| Ok(Wait::Nobody))),
        passing(OpDef::new("depend", "A copy; in Paddle it orders X after Dep", |_| Ok(Wait::Nobody)))
            .optional_input("Dep"),
        on_ring("c_sync_comm_stream", "The host waits for the ring's comm stream", Wait::HostForComm),
        on_ring("c_wait_compute", "The ring's comm stream waits for the calc stream", Wait::CommForCalc),
        on_ring("c_wait_comm", "The calc stream waits for the ring's comm stream", Wait::CalcForComm),
    ]
}

/// Who waits for what, on the ring with this id. Out gets the value of X.
#[derive(Clone, Copy)]
enum Wait {
    /// A plan orders its steps by their variables, so these hints have no work to do.
    Nobody,
    ForRanks(u32),
    HostForCalc,
    HostForComm(u32),
    CommForCalc(u32),
    CalcForComm(u32),
}

impl Operator for Wait {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.optional_input(0).map_or(Ok(()), |x| cx.set_output(0, x))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        match *self {
            Self::Nobody => Ok(()),
            Self::ForRanks(ring_id) => cx.ring(ring_id)?.barrier(),
            Self::HostForCalc => cx.synchronize(),
            Self::HostForComm(ring_id) => cx.ring(ring_id)?.handle().synchronize_comm(),
            Self::CommForCalc(ring_id) => cx.ring(ring_id)?.handle().wait_compute(),
            Self::CalcForComm(ring_id) => cx.ring(ring_id)?.handle().wait_comm(),
        }?;
        if args.has_output(0) { cx.stream().pass_through(args.in_out()?).map(drop) } else { Ok(()) }
    }

    fn ring(&self) -> Option<RingUse> {
        match *self {
            Self::Nobody | Self::HostForCalc => None,
            Self::CommForCalc(ring_id) => Some(RingUse::Local(ring_id)),
            Self::ForRanks(ring_id) | Self::HostForComm(ring_id) | Self::CalcForComm(ring_id) => {
                Some(RingUse::Calc(ring_id))
            }
        }
    }

    fn traffic(&self, _: &Inference<'_>) -> Result<Vec<Traffic>> {
        Ok(Vec::from_iter(matches!(self, Self::ForRanks(_)).then(Traffic::barrier)))
    }
}
