//! What an operator implements.

use std::any::Any;

use super::{Args, Attr, Inference, OpContext};
use crate::error::Result;
use crate::kernels::Reduction;
use crate::monitor::CallKind;
use crate::tensor::{DType, Shape, ShapeCode, TensorSpec};

/// An operator with its attributes read and checked.
///
/// Slots are numbered in the order that its [`OpDef`](super::OpDef) lists them.
pub trait Operator: Any + Send + Sync {
    /// Checks the inputs' dtypes and shapes, and states the outputs'.
    ///
    /// It runs before [`Operator::run`] whenever an input's dtype or shape has changed. While a
    /// program is checked, dimensions may be unknown.
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()>;

    /// Computes the outputs. On a device, it queues its work on [`OpContext::stream`].
    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()>;

    /// The ring that it uses, if any, and how.
    fn ring(&self) -> Option<RingUse> {
        None
    }

    /// The calls that it makes on that ring, in order, for the verifier.
    fn traffic(&self, _cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        Ok(Vec::new())
    }

    /// What else all ranks must agree on for the result to be right, by name, for the verifier.
    fn settings(&self, _cx: &Inference<'_>) -> Vec<(&'static str, Attr)> {
        Vec::new()
    }
}

/// How an operator uses the ring with this id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RingUse {
    /// It communicates on the calc stream, or waits for the ring's comm stream.
    Calc(u32),
    /// It runs on the ring's comm stream.
    Comm(u32),
    /// It needs the ring to exist, but none of the ring's calls to be done.
    Local(u32),
}

impl RingUse {
    /// The ring's id.
    pub fn id(self) -> u32 {
        let (Self::Calc(id) | Self::Comm(id) | Self::Local(id)) = self;
        id
    }
}

/// One call that an operator makes on its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Traffic {
    pub(crate) kind: CallKind,
    pub(crate) dtype: Option<DType>,
    /// The elements of the call's input, unless only running can tell.
    pub(crate) count: Option<usize>,
    pub(crate) shape: ShapeCode,
    pub(crate) reduction: Option<Reduction>,
    /// The root of a collective, or the peer of a send or receive.
    pub(crate) member: Option<usize>,
    pub(crate) setting: Option<(&'static str, i64)>,
}

impl Traffic {
    /// A call on data of this dtype and shape.
    pub fn new(kind: CallKind, data: TensorSpec) -> Self {
        Self {
            kind,
            dtype: Some(data.dtype),
            count: data.shape.numel(),
            shape: data.shape.code(),
            reduction: None,
            member: None,
            setting: None,
        }
    }

    /// A barrier.
    pub fn barrier() -> Self {
        Self::new(CallKind::Barrier, TensorSpec::new(DType::U8, Shape::SCALAR))
    }

    /// Adds its reduction.
    #[must_use]
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction: Some(reduction), ..self }
    }

    /// Adds its root, or the peer of a send or receive.
    #[must_use]
    pub fn member(self, position: usize) -> Self {
        Self { member: Some(position), ..self }
    }

    /// Names the one attribute, if any, that ranks must also agree on.
    #[must_use]
    pub fn setting(self, name: &'static str, value: i64) -> Self {
        Self { setting: Some((name, value)), ..self }
    }
}
