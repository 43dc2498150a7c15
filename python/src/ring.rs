//! A ring and its calls.

use std::sync::Arc;

use pyo3::prelude::*;
use ringops::{InOut, Reduction, Result, Runtime};

use crate::dlpack::{Array, ArrayMut, Operand, Usage};
use crate::error::{Outcome, invalid};
use crate::member::Member;

type Object<'py> = Bound<'py, PyAny>;

/// Where a ring is looked up, at every call, since the flag may have changed.
pub enum Address {
    Id(u32),
    /// In the context manager.
    Key(String),
}

/// An ordered group of ranks, and the calls that they make together.
///
/// All members make the same collectives in the same order. A call works on the tensors' own
/// memory, after the work queued on their CUDA stream, and has finished when it returns. `root` and
/// `peer` are positions in the ring. `op` is "sum", "max", "min", "prod" or "avg", or for
/// integers and bools "band", "bor" or "bxor".
///
/// After an `InvalidError` the ring stays usable. After an error that involves other ranks, every
/// call raises that error.
#[pyclass(frozen, module = "ringops")]
pub struct Ring {
    member: Arc<Member>,
    address: Address,
}

fn reduction(name: &str) -> Result<Reduction> {
    Ok(match name {
        "sum" => Reduction::Sum,
        "max" => Reduction::Max,
        "min" => Reduction::Min,
        "prod" => Reduction::Prod,
        "avg" => Reduction::Avg,
        "band" => Reduction::BitAnd,
        "bor" => Reduction::BitOr,
        "bxor" => Reduction::BitXor,
        _ => return Err(invalid(format!("op is sum, max, min, prod, avg, band, bor or bxor, not `{name}`"))),
    })
}

impl Ring {
    pub fn find(py: Python<'_>, member: &Arc<Member>, address: Address) -> Outcome<Self> {
        let ring = Self { member: Arc::clone(member), address };
        ring.size(py).map(|_| ring)
    }

    #[inline]
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Runtime, &ringops::Ring<'_>) -> Result<T> + Send,
    ) -> Outcome<T> {
        self.member.rank.run(py, |runtime| match &self.address {
            Address::Id(ring_id) => work(runtime, &runtime.ring(*ring_id)?),
            Address::Key(key) => work(runtime, &runtime.context_manager().get(key)?.ring()),
        })
    }

    /// A call that writes `out`, or else `tensor`. In place, the rank at `source` only reads it.
    #[inline]
    fn update(
        &self,
        tensor: &Object<'_>,
        out: Option<&Object<'_>>,
        (usage, source): (Usage, Option<usize>),
        call: impl FnOnce(&ringops::Ring<'_>, InOut<'_>) -> Result<()> + Send,
    ) -> Outcome<()> {
        if let Some(out) = out {
            return self
                .transform(tensor, out, usage, |ring, input, output| call(ring, output.output_for(input)?));
        }
        let (mut data, mut is_written) = (Operand::output(tensor, "tensor", usage)?, true);
        let outcome = self.run(tensor.py(), |runtime, ring| {
            is_written = source != Some(ring.rank());
            data.array.hand_to(runtime)?;
            call(ring, data.array.view_mut().into())
        });
        if is_written {
            data.finish(tensor, &outcome)?;
        }
        outcome
    }

    fn transform(
        &self,
        tensor: &Object<'_>,
        out: &Object<'_>,
        usage: Usage,
        call: impl FnOnce(&ringops::Ring<'_>, &Array, &mut ArrayMut) -> Result<()> + Send,
    ) -> Outcome<()> {
        let (input, mut output) =
            (Operand::input(tensor, "tensor", usage)?, Operand::output(out, "out", usage)?);
        input.expect_dtype_of(&output)?;
        let outcome = self.run(tensor.py(), |runtime, ring| {
            input.array.hand_to(runtime).and_then(|()| output.array.hand_to(runtime))?;
            call(ring, &input.array, &mut output.array)
        });
        output.finish(out, &outcome)?;
        outcome
    }
}

#[pymethods]
impl Ring {
    /// This rank's position in the ring.
    #[getter]
    fn rank(&self, py: Python<'_>) -> Outcome<usize> {
        self.run(py, |_, ring| Ok(ring.rank()))
    }

    /// The number of members.
    #[getter]
    fn size(&self, py: Python<'_>) -> Outcome<usize> {
        self.run(py, |_, ring| Ok(ring.size()))
    }

    /// The members' ranks in the job, in ring order.
    #[getter]
    fn members(&self, py: Python<'_>) -> Outcome<Vec<usize>> {
        self.run(py, |_, ring| Ok(ring.members()))
    }

    /// Gives every rank the elementwise reduction of all tensors, in `out` or else in place.
    #[pyo3(signature = (tensor, op = "sum", *, out = None))]
    fn all_reduce(&self, tensor: &Object<'_>, op: &str, out: Option<&Object<'_>>) -> Outcome<()> {
        self.update(tensor, out, (Usage::Reduces, None), |ring, data| ring.all_reduce(data, reduction(op)?))
    }

    /// Gives `root` the reduction, in `out` or else in place. What the others get is unspecified.
    #[pyo3(signature = (tensor, root, op = "sum", *, out = None))]
    fn reduce(&self, tensor: &Object<'_>, root: usize, op: &str, out: Option<&Object<'_>>) -> Outcome<()> {
        self.update(tensor, out, (Usage::Reduces, None), |ring, data| ring.reduce(data, reduction(op)?, root))
    }

    /// Gives every rank the tensor of `root`, in `out` or else in place.
    #[pyo3(signature = (tensor, root, *, out = None))]
    fn broadcast(&self, tensor: &Object<'_>, root: usize, out: Option<&Object<'_>>) -> Outcome<()> {
        self.update(tensor, out, (Usage::Moves, Some(root)), |ring, data| ring.broadcast(data, root))
    }

    /// Joins all tensors in `out`, in ring order. `tensor` may be this rank's own block of `out`.
    fn all_gather(&self, tensor: &Object<'_>, out: &Object<'_>) -> Outcome<()> {
        self.transform(tensor, out, Usage::Moves, |ring, input, output| {
            let (block, whole) = (input.view(), output.view());
            let is_own_block = input.overlaps(output)
                && (block.dtype(), block.numel() * ring.size()) == (whole.dtype(), whole.numel())
                && block.address() == whole.address() + (ring.rank() * block.byte_len()) as u64;
            if is_own_block {
                ring.all_gather(output.view_mut())
            } else {
                ring.all_gather(output.apart_from(input)?)
            }
        })
    }

    /// Cuts the reduction of all tensors into equal blocks, and gives each rank its own in `out`.
    #[pyo3(signature = (tensor, out, op = "sum"))]
    fn reduce_scatter(&self, tensor: &Object<'_>, out: &Object<'_>, op: &str) -> Outcome<()> {
        self.transform(tensor, out, Usage::Reduces, |ring, input, output| {
            output
                .apart_from(input)
                .and_then(|(input, output)| ring.reduce_scatter(input, output, reduction(op)?))
        })
    }

    /// Cuts the tensor of `root` into equal blocks, and gives each rank its own in `out`. Every rank
    /// passes a tensor of that size.
    fn scatter(&self, tensor: &Object<'_>, out: &Object<'_>, root: usize) -> Outcome<()> {
        self.transform(tensor, out, Usage::Moves, |ring, input, output| {
            output.apart_from(input).and_then(|(input, output)| ring.scatter(input, output, root))
        })
    }

    /// Cuts each tensor into equal blocks. Block `j` of `out` is rank `j`'s block for this rank.
    fn all_to_all(&self, tensor: &Object<'_>, out: &Object<'_>) -> Outcome<()> {
        self.transform(tensor, out, Usage::Moves, |ring, input, output| {
            output.apart_from(input).and_then(|(input, output)| ring.all_to_all(input, output))
        })
    }

    /// Sends to `peer`. It may block until that has received.
    fn send(&self, tensor: &Object<'_>, peer: usize) -> Outcome<()> {
        self.exchange(tensor.py(), vec![(tensor.clone(), peer)], Vec::new())
    }

    /// Receives what `peer` sends next, which must have the same dtype and a shape that agrees.
    fn recv(&self, tensor: &Object<'_>, peer: usize) -> Outcome<()> {
        self.exchange(tensor.py(), Vec::new(), vec![(tensor.clone(), peer)])
    }

    /// Makes sends and receives that progress together, so that two ranks can both send first.
    /// Each is a pair of a tensor and a peer. Those with one peer pair up in order.
    fn exchange(
        &self,
        py: Python<'_>,
        sends: Vec<(Object<'_>, usize)>,
        recvs: Vec<(Object<'_>, usize)>,
    ) -> Outcome<()> {
        let inputs = sends.iter().map(|(tensor, _)| Operand::input(tensor, "a tensor to send", Usage::Moves));
        let outputs =
            recvs.iter().map(|(tensor, _)| Operand::output(tensor, "a tensor to receive", Usage::Moves));
        let (inputs, mut outputs) =
            (inputs.collect::<Outcome<Vec<_>>>()?, outputs.collect::<Outcome<Vec<_>>>()?);
        let [targets, sources] =
            [&sends, &recvs].map(|side| Vec::from_iter(side.iter().map(|&(_, peer)| peer)));
        let outcome = self.run(py, |runtime, ring| {
            let (read, written) =
                (inputs.iter().map(|input| &input.array), outputs.iter().map(|output| &output.array));
            Array::hand_all_to(runtime, read, written)?;
            let mut exchange = ring.exchange();
            for (input, peer) in inputs.iter().zip(targets) {
                exchange.send(input.array.view(), peer)?;
            }
            for (output, peer) in outputs.iter_mut().zip(sources) {
                exchange.recv(output.array.view_mut(), peer)?;
            }
            exchange.run()
        });
        outputs.iter().zip(&recvs).try_for_each(|(output, (tensor, _))| output.finish(tensor, &outcome))?;
        outcome
    }

    /// Returns once every member has called it.
    fn barrier(&self, py: Python<'_>) -> Outcome<()> {
        self.run(py, |_, ring| ring.barrier())
    }
}
