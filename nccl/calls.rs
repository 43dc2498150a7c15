//! NCCL's collectives, sends and receives, as the signatures that ranks compare.

use std::ffi::c_int;

use super::functions::{Buffer, Comm, Opaque, Status, Stream};
use super::group::{self, Request};
use super::{communicators, intercept};
use crate::kernels::Reduction;
use crate::monitor::CallKind::{self, *};
use crate::monitor::{Lane, Signature};
use crate::tensor::DType::{self, *};

/// In the order of `ncclDataType_t`.
const DTYPES: [DType; 12] = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3FN, F8E5M2];
/// In the order of `ncclRedOp_t`. Later values are a rank's own handles for sums of scaled inputs.
const REDUCTIONS: [Reduction; 5] =
    [Reduction::Sum, Reduction::Prod, Reduction::Max, Reduction::Min, Reduction::Avg];

intercept! {
    ncclAllReduce(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(AllReduce, count, dtype).reducing(op), real);
    ncclAllReduceConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Stream, config: Opaque)
        |real| issue(comm, stream, Call::new(AllReduce, count, dtype).reducing(op), real);
    ncclReduce(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, root: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(Reduce, count, dtype).reducing(op).with(root), real);
    ncclReduceConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, root: c_int, comm: Comm, stream: Stream, config: Opaque)
        |real| issue(comm, stream, Call::new(Reduce, count, dtype).reducing(op).with(root), real);
    ncclReduceScatter(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(ReduceScatter, count, dtype).reducing(op), real);
    ncclReduceScatterConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Stream, config: Opaque)
        |real| issue(comm, stream, Call::new(ReduceScatter, count, dtype).reducing(op), real);
    ncclAllGather(input: Buffer, output: Buffer, count: usize, dtype: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(AllGather, count, dtype), real);
    ncclAllGatherConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, comm: Comm, stream: Stream, config: Opaque)
        |real| issue(comm, stream, Call::new(AllGather, count, dtype), real);
    ncclAlltoAll(input: Buffer, output: Buffer, count: usize, dtype: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(AllToAll, count, dtype), real);
    ncclAlltoAllConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, comm: Comm, stream: Stream, config: Opaque)
        |real| issue(comm, stream, Call::new(AllToAll, count, dtype), real);
    ncclBroadcast(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(Broadcast, count, dtype).with(root), real);
    ncclBroadcastConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream, config: Opaque)
        |real| issue(comm, stream, Call::new(Broadcast, count, dtype).with(root), real);
    ncclGather(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(Gather, count, dtype).with(root), real);
    ncclGatherConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream, config: Opaque)
        |real| issue(comm, stream, Call::new(Gather, count, dtype).with(root), real);
    ncclScatter(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(Scatter, count, dtype).with(root), real);
    ncclScatterConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream, config: Opaque)
        |real| issue(comm, stream, Call::new(Scatter, count, dtype).with(root), real);
    ncclBcast(data: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(Broadcast, count, dtype).with(root), real);
    ncclSend(data: Buffer, count: usize, dtype: c_int, peer: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(Send, count, dtype).with(peer), real);
    ncclRecv(data: Buffer, count: usize, dtype: c_int, peer: c_int, comm: Comm, stream: Stream)
        |real| issue(comm, stream, Call::new(Recv, count, dtype).with(peer), real);
}

struct Call {
    signature: Signature,
    /// The root, or the peer of a send or a receive.
    rank: Option<c_int>,
}

impl Call {
    fn new(kind: CallKind, count: usize, dtype: c_int) -> Self {
        let known = DTYPES.get(dtype as usize).copied();
        let mut signature = Signature::new(kind, known.unwrap_or(U8), count);
        signature.info.opaque_dtype = if known.is_some() { 0 } else { dtype as u16 & 0x7fff };
        Self { signature, rank: None }
    }

    fn reducing(mut self, op: c_int) -> Self {
        self.signature.reduction = Some(REDUCTIONS.get(op as usize).copied().unwrap_or(Reduction::Sum));
        self
    }

    fn with(self, rank: c_int) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// What member `position` of `size` posts for it, unless the call involves no other rank.
    fn entry(self, position: usize, size: usize) -> Option<(Lane, Signature)> {
        let (mut signature, rank) = (self.signature, self.rank.map(|rank| rank as usize));
        // NCCL refuses such a rank itself.
        if rank.is_some_and(|rank| rank >= size) {
            return None;
        }
        match signature.kind {
            Send | Recv if rank == Some(position) => return None,
            Send => return Some((Lane::To(rank?), signature)),
            Recv => return Some((Lane::From(rank?), signature)),
            // NCCL drops an empty collective, so other ranks need not make it.
            _ if signature.count == 0 => return None,
            // NCCL counts one rank's block, and a signature the whole input.
            ReduceScatter | AllToAll => signature.count = signature.count.saturating_mul(size),
            _ => signature.root = rank,
        }
        Some((Lane::Collective, signature))
    }
}

fn issue(comm: Comm, stream: Stream, call: Call, real: impl FnOnce() -> Status) -> Status {
    let request = communicators::ring_of(comm).and_then(|ring| {
        let entry = call.entry(ring.position, ring.members.len())?;
        Some(Request { comm, ring, stream, entry })
    });
    match request {
        Some(request) => group::issue(request, real),
        None => real(),
    }
}
