//! Runs a test's body on several ranks: processes on a GPU, and threads elsewhere.

#![allow(dead_code, reason = "each test binary uses its own part of this module")]

pub mod footprint;
pub mod hosts;
pub mod processes;
pub mod sketch;
pub mod vendor;

use std::thread;
use std::time::Duration;

use ringops::{
    DType, Flag, Flags, OpDesc, Place, Reduction, Registry, Result, Runtime, RuntimeOptions, Tensor, bf16,
    f16,
};

pub const UNIFIED: Flag = Flag::DynamicStaticUnifiedComm;
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];
pub const NUMBERS: [DType; 8] =
    [DType::I8, DType::U8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64];

/// With the ends of their operators' names, in the order of `reduce_type`.
pub const REDUCTIONS: [(&str, Reduction); 5] = [
    ("sum", Reduction::Sum),
    ("max", Reduction::Max),
    ("min", Reduction::Min),
    ("prod", Reduction::Prod),
    ("avg", Reduction::Avg),
];

/// Turns `fn name(place) { .. }` into the tests `name::cpu` and, ignored, `name::gpu`.
/// `#[vendor]` before it adds `name::vendor`, on the simulated device.
#[macro_export]
macro_rules! on_each_device {
    ($($(#[$vendor:ident])? fn $name:ident($place:ident) $body:block)+) => {$(
        fn $name($place: ringops::Place) $body

        mod $name {
            #[test]
            fn cpu() {
                super::$name(ringops::Place::Cpu);
            }

            $(#[test]
            fn $vendor() {
                super::$name($crate::support::vendor::PLACE);
            })?

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$name(ringops::Place::Cuda(0));
            }
        }
    )+};
}

pub fn is_gpu(place: Place) -> bool {
    matches!(place, Place::Cuda(_))
}

/// On a GPU, the engine that `RINGOPS_TEST_ENGINE` names. Without it the ranks, which share the
/// GPU, get the peer engine.
fn gpu_engine(place: Place) -> Option<String> {
    std::env::var("RINGOPS_TEST_ENGINE").ok().filter(|_| is_gpu(place))
}

pub fn with_place(options: RuntimeOptions, place: Place) -> RuntimeOptions {
    if let Place::Cuda(index) = place {
        // The driver makes one context at a time, which is most of a test's time. So it is never released.
        cudarc::driver::result::init().unwrap();
        let device = cudarc::driver::result::device::get(index as i32).unwrap();
        // SAFETY: the device came from the driver.
        unsafe { cudarc::driver::result::primary_ctx::retain(device) }.unwrap();
    }
    gpu_engine(place).into_iter().fold(options.place(place), RuntimeOptions::engine)
}

/// What [`with_place`] does, on the command line.
pub fn place_arguments(place: Place) -> String {
    let engine = gpu_engine(place).map(|name| format!(" --engine {name}")).unwrap_or_default();
    format!("--device {}{engine}", if is_gpu(place) { "cuda" } else { "cpu" })
}

pub fn with_flag(options: RuntimeOptions, unified: bool) -> RuntimeOptions {
    options.flags(Flags::default().with(UNIFIED, unified)).timeout(TIMEOUT).single_threaded()
}

/// Runs `body` on a thread for each rank of a new job, and returns the results in rank order.
pub fn on_threads<T: Send>(size: usize, body: impl Fn(RuntimeOptions) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let job = RuntimeOptions::local_job(size).unwrap().into_iter();
        let ranks: Vec<_> = job.map(|options| scope.spawn(|| body(options))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Runs `body` on `size` ranks that have no rings, once under each value of the flag.
///
/// On a GPU, each rank is a new process that runs the calling test up to this call, skipping
/// earlier ones. That takes seconds, so loop over cases inside `body`, and assert there.
pub fn on_bare_ranks(place: Place, size: usize, body: impl Fn(&Runtime) + Sync) {
    let fabric = vendor::Fabric::default();
    let rank = |options: RuntimeOptions, unified: bool| {
        let options = with_flag(vendor::register(options, &fabric), unified);
        body(&with_place(options, place).start().unwrap());
    };
    if is_gpu(place) && size != 1 {
        processes::run(size, true, |options| {
            for unified in [true, false] {
                rank(options.clone(), unified);
            }
        });
    } else if !processes::is_child() {
        // Each is a new job, since a process that another test is starting may still hold the last one's socket.
        for unified in [true, false] {
            on_threads(size, |options| rank(options, unified));
        }
    }
}

/// As [`on_bare_ranks`], with ring 0 made of all ranks.
pub fn on_ranks(place: Place, size: usize, body: impl Fn(&Runtime) + Sync) {
    on_bare_ranks(place, size, |runtime| {
        runtime.world().unwrap();
        body(runtime);
    });
}

/// Runs one operator on the runtime's place. Inputs and outputs are tensors on the CPU.
pub fn run_op<const N: usize>(
    runtime: &Runtime,
    desc: &OpDesc,
    inputs: &[(&str, &Tensor)],
    outputs: [&str; N],
) -> Result<[Tensor; N]> {
    let op = Registry::builtin().create(desc)?;
    let inputs: Vec<_> =
        inputs.iter().map(|&(slot, tensor)| (slot, runtime.upload(tensor).unwrap())).collect();
    let mut results = outputs.map(|_| runtime.upload(&[0_u8; 0][..]).unwrap());
    let call = inputs.iter().fold(op.call(runtime), |call, (slot, tensor)| call.input(slot, tensor));
    outputs.iter().zip(&mut results).fold(call, |call, (slot, tensor)| call.output(slot, tensor)).run()?;
    Ok(results.map(|tensor| runtime.download(&tensor).unwrap()))
}

/// Runs one operator in place on a copy of `data`, with any other `inputs`.
pub fn run_in_place(
    runtime: &Runtime,
    desc: &OpDesc,
    data: &Tensor,
    inputs: &[(&str, &Tensor)],
) -> Result<Tensor> {
    let op = Registry::builtin().create(desc)?;
    let inputs: Vec<_> =
        inputs.iter().map(|&(slot, tensor)| (slot, runtime.upload(tensor).unwrap())).collect();
    let mut data = runtime.upload(data)?;
    inputs
        .iter()
        .fold(op.call(runtime), |call, (slot, tensor)| call.input(slot, tensor))
        .in_place(&mut data)
        .run()?;
    runtime.download(&data)
}

/// A tensor on the CPU whose elements are `value(index)`, converted as by `as`.
pub fn tensor(dtype: DType, dims: &[usize], value: impl Fn(usize) -> f64) -> Tensor {
    let bytes = (0..dims.iter().product()).map(value).flat_map(|value| match dtype {
        DType::Bool => vec![u8::from(value != 0.0)],
        DType::I8 => vec![value as i8 as u8],
        DType::U8 => vec![value as u8],
        DType::I32 => (value as i32).to_le_bytes().to_vec(),
        DType::I64 => (value as i64).to_le_bytes().to_vec(),
        DType::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        DType::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        DType::F32 => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    });
    Tensor::from_bytes(dtype, dims, &bytes.collect::<Vec<_>>()).unwrap()
}

/// The elements of a tensor on the CPU.
pub fn values(tensor: &Tensor) -> Vec<f64> {
    fn widen<T: ringops::Element + Into<f64>>(tensor: &Tensor) -> Vec<f64> {
        tensor.as_slice::<T>().unwrap().iter().map(|&value| value.into()).collect()
    }
    match tensor.dtype() {
        DType::Bool | DType::U8 => widen::<u8>(tensor),
        DType::I8 => widen::<i8>(tensor),
        DType::I32 => widen::<i32>(tensor),
        DType::I64 => tensor.as_slice::<i64>().unwrap().iter().map(|&value| value as f64).collect(),
        DType::F16 => widen::<f16>(tensor),
        DType::BF16 => widen::<bf16>(tensor),
        DType::F32 => widen::<f32>(tensor),
        _ => widen::<f64>(tensor),
    }
}

/// A reduction in f64.
pub fn reduce_exactly(values: impl ExactSizeIterator<Item = f64>, reduction: Reduction) -> f64 {
    let count = values.len() as f64;
    match reduction {
        Reduction::Max => values.reduce(|a, b| if b > a || b.is_nan() { b } else { a }).unwrap(),
        Reduction::Min => values.reduce(|a, b| if b < a || b.is_nan() { b } else { a }).unwrap(),
        Reduction::Prod => values.product(),
        Reduction::Avg => values.sum::<f64>() / count,
        _ => values.sum(),
    }
}

/// A well-mixed number from 0 up to 1 for each `stream` (a rank, a round) and `index`.
pub fn noise(stream: usize, index: usize) -> f64 {
    let mut bits = (stream as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        ^ (index as u64).wrapping_mul(0xd1b5_4a32_d192_ed03);
    for _ in 0..2 {
        bits = (bits ^ bits >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    }
    (bits >> 11) as f64 / (1_u64 << 53) as f64
}

/// A whole number from 1 to 3, so that sums and products over four ranks are exact in every dtype.
pub fn small(stream: usize, index: usize) -> f64 {
    (1.0 + 3.0 * noise(stream, index)).floor()
}

#[track_caller]
pub fn assert_same(got: &Tensor, expected: &Tensor) {
    assert_eq!(got.spec(), expected.spec());
    if got.view().as_bytes().unwrap() != expected.view().as_bytes().unwrap() {
        let mut pairs = values(got).into_iter().zip(values(expected)).enumerate();
        panic!(
            "{got:?} differs at (index, (got, expected)) {:?}",
            pairs.find(|(_, (a, b))| a.to_bits() != b.to_bits())
        );
    }
}

/// Asserts that `text` holds every one of `parts`.
#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
