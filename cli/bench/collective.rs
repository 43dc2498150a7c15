//! Times a collective: a sum, out of place, except that broadcast is in place and its root rotates.

use std::hint::black_box;
use std::time::Instant;

use serde_json::json;

use super::{Bench, Buffers, Mode, Row, Subject, median_times, microseconds_since, time_calls};
use crate::error::ensure;
use crate::kernels::cpu::vectorised;
use crate::tensor::{Convert, with_element};
use crate::{Allocator, DType, Element, Flag, Place, Reduction, Result, Ring, Runtime, Tensor, bf16, f16};

const CACHE_LINE: usize = 64;
/// The difference between the exponents' biases, in the bits of an `f32`.
const F16_REBIAS: u32 = (127 - 15) << 23;
const PATH_FLAG: Flag = Flag::DynamicStaticUnifiedComm;

struct Cell<'a> {
    subject: Subject,
    ring: Ring<'a>,
    /// The elements for one rank, where a buffer is split.
    block: usize,
    input: Tensor,
    output: Tensor,
    /// Varies the data and the root.
    calls: u32,
}

/// A whole number from 1 to 32.
#[inline]
fn value(owner: usize, index: usize, call: u32) -> i32 {
    let stream = (owner as u32).wrapping_add(call.wrapping_mul(5)).wrapping_mul(668_265_263);
    1 + ((index as u32).wrapping_mul(2_654_435_761).wrapping_add(stream) >> 27) as i32
}

impl<'a> Cell<'a> {
    fn new(runtime: &'a Runtime, bench: &Bench, bytes: usize) -> Result<Self> {
        let Bench { subject, dtype, buffers, .. } = *bench;
        let splits = matches!(subject, Subject::AllGather | Subject::AllToAll | Subject::ReduceScatter);
        let parts = if splits { runtime.size() } else { 1 };
        let block = (bytes / dtype.size() / parts).max(usize::from(subject != Subject::Barrier));
        let (inputs, outputs) = match subject {
            Subject::AllGather => (1, parts),
            Subject::ReduceScatter => (parts, 1),
            Subject::Broadcast => (1, 0),
            _ => (parts, parts),
        };
        let allocator = match (buffers, runtime.place()) {
            (Buffers::Planned, Place::Cpu) => runtime.shared_allocator(),
            _ => Allocator::HOST,
        };
        let zeros = |blocks| Tensor::zeros_in(&allocator, dtype, &[blocks * block]);
        let (input, output) = (zeros(inputs)?, zeros(outputs)?);
        Ok(Self { subject, ring: runtime.world()?, block, input, output, calls: 0 })
    }

    fn root(&self) -> usize {
        self.calls as usize % self.ring.size()
    }

    fn result(&self) -> &Tensor {
        if self.subject == Subject::Broadcast { &self.input } else { &self.output }
    }

    /// A rank waits in the call for the slowest producer, so floats are made at the speed of memory.
    fn produce(&mut self) -> Result<()> {
        self.calls += 1;
        let single = |whole: i32| (whole as f32).to_bits();
        match self.input.dtype() {
            DType::F32 => self.fill(|whole| whole as f32),
            DType::BF16 => self.fill(|whole| bf16::from_bits((single(whole) >> 16) as u16)),
            DType::F16 => self.fill(|whole| f16::from_bits(((single(whole) - F16_REBIAS) >> 13) as u16)),
            dtype => with_element!(dtype, T => self.fill::<T>(|whole| Convert::from_f64(whole.into()))),
        }
    }

    fn fill<T: Element>(&mut self, convert: impl Fn(i32) -> T) -> Result<()> {
        let (rank, call, elements) = (self.ring.rank(), self.calls, self.input.view_mut().into_slice::<T>()?);
        vectorised(
            elements.len(),
            #[inline(always)]
            move || {
                for (index, element) in elements.iter_mut().enumerate() {
                    *element = convert(value(rank, index, call));
                }
            },
        );
        Ok(())
    }

    fn consume(&self) -> Result<()> {
        black_box(
            self.result().view().as_bytes()?.iter().step_by(CACHE_LINE).fold(0, |seen, byte| seen ^ byte),
        );
        Ok(())
    }

    #[inline]
    fn call(&mut self) -> Result<()> {
        let Self { ring, input, output, .. } = self;
        match self.subject {
            Subject::AllReduce => ring.all_reduce((&*input, output), Reduction::Sum),
            Subject::AllGather => ring.all_gather((&*input, output)),
            Subject::AllToAll => ring.all_to_all(&*input, output),
            Subject::ReduceScatter => ring.reduce_scatter(&*input, output, Reduction::Sum),
            Subject::Broadcast => ring.broadcast(input, self.calls as usize % ring.size()),
            _ => ring.barrier(),
        }
    }

    fn expected(&self, index: usize) -> i32 {
        let (block, own, call) = (self.block, self.ring.rank() * self.block, self.calls);
        let sum = |index| (0..self.ring.size()).map(|rank| value(rank, index, call)).sum();
        match self.subject {
            Subject::AllGather => value(index / block, index % block, call),
            Subject::AllToAll => value(index / block, own + index % block, call),
            Subject::ReduceScatter => sum(own + index),
            Subject::Broadcast => value(self.root(), index, call),
            _ => sum(index),
        }
    }

    fn check(&self, result: &Tensor) -> Result<()> {
        let dtype = result.dtype();
        // NCCL may round a 16-bit sum at each step.
        let tolerance = if dtype.size() == 2 && self.ring.size() > 8 { 0.05 } else { 0.0 };
        with_element!(dtype, T => {
            for (index, got) in result.as_slice::<T>()?.iter().enumerate() {
                let (got, whole) = (Convert::to_f64(*got), self.expected(index));
                let right = if dtype.size() == 1 { got as i32 as u8 == whole as u8 } else { (got / f64::from(whole) - 1.0).abs() <= tolerance };
                ensure!(right, "wrong result: element {index} is {got}, not {whole}");
            }
        });
        Ok(())
    }

    /// A call as an operator makes it: the ring is looked up each time, under the flag's `value`.
    fn call_on_path(&mut self, runtime: &'a Runtime, value: bool) -> Result<()> {
        runtime.set_flag(PATH_FLAG, value);
        self.ring = runtime.ring(0)?;
        self.call()
    }

    fn batch(&mut self, mode: Mode, calls: usize, call: impl Fn(&mut Self) -> Result<()>) -> Result<f64> {
        if self.input.place() != Place::Cpu {
            return time_calls(calls, || call(self));
        }
        let (start, mut inside) = (Instant::now(), std::time::Duration::ZERO);
        for _ in 0..calls {
            self.produce()?;
            let before = (mode == Mode::Fresh).then(Instant::now);
            call(self)?;
            inside += before.map(|before| before.elapsed()).unwrap_or_default();
            self.consume()?;
        }
        Ok(if mode == Mode::Fresh { inside.as_secs_f64() * 1e6 } else { microseconds_since(start) })
    }
}

pub(super) fn measure(runtime: &Runtime, bench: &Bench, bytes: usize) -> Result<Row> {
    let has_data = bench.subject != Subject::Barrier;
    ensure!(bench.dtype != DType::Bool || !has_data, "bools have no sum to check; use uint8");
    bench.dtype.expect_basic()?;
    let mut cell = Cell::new(runtime, bench, bytes)?;
    if runtime.place() == Place::Cpu {
        // A ring's first call on planned buffers is staged like any other.
        cell.batch(bench.mode, 2, Cell::call)?;
        cell.check(cell.result())?;
    } else {
        cell.produce()?;
        (cell.input, cell.output) = (runtime.upload(&cell.input)?, runtime.upload(&cell.output)?);
        cell.call()?;
        cell.check(&runtime.download(cell.result())?)?;
    }
    // Every block has a whole number of elements, and at least one.
    let timed_bytes = cell.input.view().byte_len().max(cell.output.view().byte_len());
    let mut title = format!("{timed_bytes} bytes of {}", bench.dtype);
    let mut fields = json!({"dtype": bench.dtype.name(), "bytes": bytes, "timed_bytes": timed_bytes});
    if !bench.both_paths {
        let [time_us] = median_times(runtime, |_, calls| cell.batch(bench.mode, calls, Cell::call))?;
        return Ok(Row { title, fields, time_us });
    }
    let values = [!runtime.flag(PATH_FLAG), runtime.flag(PATH_FLAG)];
    for value in values {
        runtime.set_flag(PATH_FLAG, value);
        runtime.create_ring(0, &cell.ring.members())?;
    }
    let [other_us, time_us] = median_times(runtime, |path, calls| {
        cell.batch(bench.mode, calls, |cell| cell.call_on_path(runtime, values[path]))
    })?;
    title += &format!(" ({other_us:.3} us on the other path)");
    fields["other_path_us"] = other_us.into();
    Ok(Row { title, fields, time_us })
}
