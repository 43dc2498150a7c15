//! Engines move a ring's data. Everything above them is the same for all.

pub(crate) mod fallback;
#[cfg(feature = "gloo")]
mod gloo;
pub(crate) mod nccl;
mod pairwise;
pub(crate) mod peer;
mod select;
pub(crate) mod shm;
pub(crate) mod spanning;

use std::cell::Cell;

pub(crate) use select::{BUILT_IN_ENGINES, Engines};

use crate::device::Stream;
use crate::error::Result;
use crate::kernels::Reduction;
use crate::monitor::{CallKind, Lane, Monitor, RingControl, Signature, TypeInfo, WaitKind};
use crate::shmem::EventCount;
use crate::tensor::{DType, ShapeCode};

/// Makes the engines of one kind. Register it with
/// [`RuntimeOptions::register_engine`](crate::RuntimeOptions::register_engine).
///
/// # Safety
/// An engine that it returns is for a ring of that size, and for addresses on the place of
/// [`Call::stream`]. It refuses a place that it cannot serve.
pub unsafe trait Backend: Send + Sync {
    /// Makes the id of a new ring of `size` ranks. Its first member calls this.
    fn unique_id(&self, size: usize) -> Result<Vec<u8>>;

    /// Joins the ring with that id as member `rank`. `call` gives the device's calc stream.
    fn connect(&self, call: &Call<'_>, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Engine>>;

    /// Whether all its rings stay in one host's memory, where a call costs under a microsecond.
    #[doc(hidden)]
    fn is_shared_memory(&self) -> bool {
        false
    }
}

/// One rank's end of a ring.
///
/// Arguments have been checked, addresses lie on the ring's place, and ranks are positions in the
/// ring. On a device, a method queues its work on [`Call::stream`]; on the CPU it does the work.
/// Ranks that disagree are found by the caller, which then calls [`Engine::abort`]. Counts may be 0.
///
/// # Safety
/// The addresses are those of the caller's memory. An engine touches only the elements that the
/// method describes, writes only outputs and receives, and stops when that call's work has ended,
/// whether it failed or not. Whatever it passes to another engine is as valid as what it was given.
pub unsafe trait Engine: Send {
    /// Reduces `count` elements, to `root` or else to every rank. Input and output may be the same.
    /// Bools come with `Max` or `Min`. Only what [`Engine::supports`] accepts comes here.
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()>;

    /// Reduces `count` elements for each rank, and gives each its block.
    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()>;

    /// Joins every rank's `count` elements. The input may be this rank's block of the output.
    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()>;

    /// Copies the root's input to every output. Input and output may be the same.
    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()>;

    /// Runs sends and receives together; those with one peer pair up in order. None is to itself.
    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()>;

    /// Runs an all-to-all of `count` elements a block, and says so, if the engine has a faster way
    /// than the exchange that the caller makes of it otherwise.
    #[doc(hidden)]
    fn all_to_all(&mut self, _call: &Call<'_>, _buffers: &Buffers) -> Result<bool> {
        Ok(false)
    }

    /// The caller holds every call until all ranks have entered it, so nothing is left to do.
    fn barrier(&mut self, _call: &Call<'_>) -> Result<()> {
        Ok(())
    }

    /// Returns an error that the engine has met in the background. Does not block.
    fn poll(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes queued work end without its peers. No other method is called afterwards.
    fn abort(&mut self);

    /// What makes queued work end while a thread is inside the engine, if it can be stuck there.
    #[doc(hidden)]
    fn interrupter(&self) -> Option<Interrupter> {
        None
    }

    /// Whether its own reduction of this dtype gives what [`Reduction`] describes. The others are
    /// done through [`Engine::exchange`] and this crate's kernels. All ranks must give one answer.
    ///
    /// By default that is the sum, max, min and product of bool, int8, uint8, int32, int64, float16,
    /// bfloat16, float32 and float64, and the average of those floats. Calls that only move data
    /// get any other dtype as uint8.
    fn supports(&self, dtype: DType, reduction: Reduction) -> bool {
        match reduction {
            Reduction::Sum | Reduction::Max | Reduction::Min | Reduction::Prod => dtype.is_basic(),
            Reduction::Avg => dtype.is_float(),
            Reduction::BitAnd | Reduction::BitOr | Reduction::BitXor => false,
        }
    }

    /// Whether its reductions take the ranks' inputs in order and round once. If not,
    /// `FLAGS_deterministic_reduce` has them done through [`Engine::exchange`] instead.
    fn reduces_in_rank_order(&self) -> bool {
        false
    }

    /// Whether its calls can be captured in a CUDA graph and replayed.
    #[doc(hidden)]
    fn is_capturable(&self) -> bool {
        false
    }

    /// Whether a call that returns has compared its digest with every rank that it heard from.
    #[doc(hidden)]
    fn compares_digests(&self) -> bool {
        false
    }
}

pub(crate) type Interrupter = Box<dyn Fn() + Send + Sync>;

/// The data of a collective.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Buffers {
    /// The input's address.
    pub input: u64,
    /// The output's address.
    pub output: u64,
    /// The type of the elements.
    pub dtype: DType,
    /// The elements in the smaller of the two.
    pub count: usize,
}

impl Buffers {
    /// The size of `count` elements.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }
}

/// One send or receive of an exchange.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// True for a send.
    pub sends: bool,
    /// The other side.
    pub peer: usize,
    /// The data's address.
    pub address: u64,
    /// The type of the elements.
    pub dtype: DType,
    /// The number of elements.
    pub count: usize,
    pub(crate) info: TypeInfo,
}

impl Transfer {
    /// A transfer that an engine makes as part of a collective.
    #[inline]
    pub(crate) fn new(sends: bool, peer: usize, address: u64, dtype: DType, count: usize) -> Self {
        Self { sends, peer, address, dtype, count, info: TypeInfo::default() }
    }

    /// The size of the data.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    pub(crate) fn lane(&self) -> Lane {
        if self.sends { Lane::To(self.peer) } else { Lane::From(self.peer) }
    }

    /// What is posted for it: as a block of the ragged `collective`, or else as a send or a receive.
    pub(crate) fn signature(&self, collective: Option<&Signature>) -> Signature {
        let kind = if self.sends { CallKind::Send } else { CallKind::Recv };
        let call = collective.copied().unwrap_or(Signature::new(kind, self.dtype, 0));
        Signature { dtype: self.dtype, count: self.count, info: self.info, ..call }
    }

    /// Equal on both sides if they agree on the data and on the call that it serves.
    #[inline]
    fn digest(&self, call: &Call<'_>) -> u64 {
        let data = Signature { info: self.info, ..Signature::new(CallKind::Send, self.dtype, self.count) };
        data.digest() ^ call.digest.unwrap_or(0).rotate_left(1)
    }
}

/// The circumstances of one call to an engine.
pub struct Call<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) monitor: &'a Monitor,
    pub(crate) kind: WaitKind<'a>,
    /// The digest of a collective's signature; absent for plain sends and receives.
    pub(crate) digest: Option<u64>,
    /// The union of the shapes of this rank and of those that it has heard from, directly or not.
    /// An engine that compares digests passes it on with each message of a collective. If it ends as
    /// [`ShapeCode::MIXED`], the caller compares the shapes in the ranks' lanes.
    pub(crate) shapes: Cell<ShapeCode>,
}

impl Call<'_> {
    /// The stream to queue the work on.
    pub fn stream(&self) -> &Stream {
        self.stream
    }

    /// Polls `ready` until it holds. Fails at the deadline, or when peers disagree or die, so an
    /// engine should block in no other way.
    pub fn wait(&self, ready: impl FnMut() -> Result<bool>) -> Result<()> {
        self.monitor.wait_polling(self.kind, ready)
    }

    fn ring(&self) -> Option<&RingControl> {
        match self.kind {
            WaitKind::Call(ring) | WaitKind::Launch(ring) | WaitKind::Connecting(ring) => Some(ring),
            _ => None,
        }
    }

    #[inline(always)]
    fn add_shape(&self, shape: ShapeCode) {
        self.shapes.set(self.shapes.get().union(shape));
    }

    /// The rank in the job of the member at `position`.
    fn rank_at(&self, position: usize) -> usize {
        self.ring().and_then(|ring| ring.rank_at(position)).unwrap_or(position)
    }

    #[inline(always)]
    fn wait_at(&self, wakeup: &EventCount, ready: impl FnMut() -> bool) -> Result<()> {
        self.monitor.wait_at(wakeup, self.kind, ready)
    }

    #[inline(always)]
    fn wait_for_all_at(&self, wakeup: &EventCount, have_all: impl FnMut() -> bool) -> Result<()> {
        self.monitor.wait_for_all_at(wakeup, self.kind, have_all)
    }
}

/// Gloo on this host's address, if the build has it.
pub(crate) fn gloo_network(_address: std::net::IpAddr) -> Result<Box<spanning::Network>> {
    #[cfg(feature = "gloo")]
    return Ok(gloo::network(_address));
    #[cfg(not(feature = "gloo"))]
    Err(crate::error::error!(
        Unavailable,
        "this build has no gloo engine. In ringops' source, after `apt-get install g++ libgloo-dev`, run \
         `cargo install --locked --features gloo --path .` for the command, or \
         `MATURIN_PEP517_ARGS='--features gloo' pip install .` for Python. A crate needs ringops' feature `gloo`."
    ))
}
