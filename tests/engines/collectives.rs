//! Checks of a ring's results against those of a ring on shm.

use ringops::{DType, Flag, Flags, Reduction, Ring, Runtime, RuntimeOptions, Tensor};

use crate::support::{NUMBERS, assert_same, noise, tensor};

pub const REDUCTIONS: [Reduction; 5] =
    [Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Prod, Reduction::Avg];

/// The dtypes that only rings take.
pub const RARE: [DType; 10] = {
    use DType::*;
    [I16, U16, U32, U64, Complex64, Complex128, F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ]
};

/// The value at an index of a rank's input.
pub type Values = fn(usize, usize) -> f64;

/// Of mixed signs and sizes, so that a sum in another order has other bits.
pub fn random(rank: usize, index: usize) -> f64 {
    (noise(rank, index) - 0.4) * [1.0, 30.0, 300.0][(rank + index) % 3]
}

/// What needs care in a kernel: NaN, infinities, both zeros and each dtype's subnormals.
pub fn special(rank: usize, index: usize) -> f64 {
    let values = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.5, 6e4, 3e-7, -2e-39, 1e-310];
    values[(noise(rank, index) * values.len() as f64) as usize]
}

pub fn deterministic(options: RuntimeOptions) -> RuntimeOptions {
    options.flags(Flags::default().with(Flag::DeterministicReduce, true))
}

/// The same ranks in two jobs.
pub struct Comparison {
    pub tested: Runtime,
    pub shm: Runtime,
}

impl Comparison {
    /// `job` is a name for the second job.
    pub fn start(tested: RuntimeOptions, job: &str) -> Self {
        let shm = RuntimeOptions::new(job, tested.rank(), tested.size());
        Self { tested: tested.start().unwrap(), shm: shm.start().unwrap() }
    }

    /// Compares the outputs, of `count` elements, that `call` writes on the two rings.
    pub fn check(&self, what: &str, dtype: DType, count: usize, call: &dyn Fn(&Ring<'_>, &mut Tensor)) {
        let [got, expected] = [&self.tested, &self.shm].map(|runtime| {
            let mut output = Tensor::zeros(dtype, &[count]).unwrap();
            call(&runtime.world().unwrap(), &mut output);
            output
        });
        if got.view().as_bytes().unwrap() != expected.view().as_bytes().unwrap() {
            eprintln!("rank {}: {what} of {dtype} differs from shm's", self.shm.rank());
        }
        assert_same(&got, &expected);
    }

    /// All-reduce in and out of place, and reduce, of about `count` elements, and reduce-scatter of
    /// as many.
    pub fn check_reductions(&self, dtype: DType, count: usize, reduction: Reduction, values: Values) {
        let (rank, size) = (self.shm.rank(), self.shm.size());
        let whole = tensor(dtype, &[count.next_multiple_of(size)], |index| values(rank, index));
        self.check_reductions_of(&whole, count, reduction);
    }

    fn check_reductions_of(&self, whole: &Tensor, count: usize, reduction: Reduction) {
        let (rank, size, dtype) = (self.shm.rank(), self.shm.size(), whole.dtype());
        let input = whole.view().partial(0, count).unwrap();
        self.check(&format!("all_reduce({reduction})"), dtype, count, &|ring, output| {
            ring.all_reduce((input, output), reduction).unwrap();
        });
        self.check(&format!("all_reduce({reduction}) in place"), dtype, count, &|ring, output| {
            *output = Tensor::from_bytes(dtype, &[count], input.as_bytes().unwrap()).unwrap();
            ring.all_reduce(output, reduction).unwrap();
        });
        let root = (count + reduction as usize) % size;
        self.check(&format!("reduce({reduction}) to {root}"), dtype, count, &|ring, output| {
            let mut unspecified = Tensor::zeros(dtype, &[count]).unwrap();
            ring.reduce((input, if rank == root { output } else { &mut unspecified }), reduction, root)
                .unwrap();
        });
        self.check(&format!("reduce_scatter({reduction})"), dtype, count.div_ceil(size), &|ring, output| {
            ring.reduce_scatter(whole, output, reduction).unwrap();
        });
    }

    /// Every reduction that each dtype but bool has, of random bits.
    pub fn check_any_bits(&self, count: usize) {
        let length = count.next_multiple_of(self.shm.size());
        for dtype in NUMBERS.into_iter().chain(RARE) {
            let byte = |index| (256.0 * noise(self.shm.rank(), index)) as u8;
            let bytes = Vec::from_iter((0..length * dtype.size()).map(byte));
            let whole = Tensor::from_bytes(dtype, &[length], &bytes).unwrap();
            let reductions = match dtype.name() {
                name if name.contains("int") => {
                    [&REDUCTIONS[..], &[Reduction::BitAnd, Reduction::BitOr, Reduction::BitXor]].concat()
                }
                name if name.contains("complex") => vec![Reduction::Sum, Reduction::Prod, Reduction::Avg],
                _ => REDUCTIONS.to_vec(),
            };
            reductions.into_iter().for_each(|reduction| self.check_reductions_of(&whole, count, reduction));
        }
    }

    pub fn check_every_reduction(&self, count: usize, values: Values) {
        for reduction in REDUCTIONS {
            NUMBERS.into_iter().for_each(|dtype| self.check_reductions(dtype, count, reduction, values));
            if reduction != Reduction::Avg {
                self.check_reductions(DType::Bool, count, reduction, |rank, index| {
                    noise(rank, index).round()
                });
            }
        }
    }
}
