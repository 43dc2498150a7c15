//! An operator's entry in the registry: its slots, its attributes, and how to build it.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Attr, Attrs, Operator};
use crate::device::Place;
use crate::error::Result;

/// The most input slots that an operator can have, and the most output slots.
pub(crate) const MAX_SLOTS: usize = 8;

/// Something for each tensor on one side of an operator. Only a long list takes the heap.
pub(crate) type PerTensor<T> = SmallVec<[T; MAX_SLOTS]>;

type Build = dyn Fn(&Attrs<'_>) -> Result<Arc<dyn Operator>> + Send + Sync;

/// The definition of an operator type.
#[derive(Clone)]
pub struct OpDef {
    pub(crate) name: &'static str,
    pub(crate) summary: &'static str,
    pub(crate) inputs: Vec<Slot>,
    pub(crate) outputs: Vec<Slot>,
    pub(crate) attrs: Vec<AttrDef>,
    /// Input slots that Paddle fills, and whose variables are not read.
    pub(super) unread: &'static [&'static str],
    /// The inputs and outputs that may be one tensor. The first pair is the operator's main one.
    pub(crate) in_place: Vec<(usize, usize)>,
    /// Whether Paddle's operator of this name also takes slots or attributes that this one lacks.
    pub(crate) has_other_forms: bool,
    coverage: Coverage,
    pub(crate) role: Role,
    kernels: Kernels,
    pub(super) build: Arc<Build>,
}

#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) name: &'static str,
    pub(crate) optional: bool,
    /// It takes any number of tensors, which are numbered on from it. Only a side's last slot does.
    pub(crate) is_list: bool,
}

impl Slot {
    /// The slot that the tensor of this number belongs to.
    pub(crate) fn of(slots: &[Self], number: usize) -> Option<&Self> {
        slots.get(number).or(slots.last().filter(|last| last.is_list))
    }
}

/// Whether a run writes all of the first output.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coverage {
    Whole,
    Part,
    /// It may write nothing if this input is given.
    WholeUnless(usize),
}

#[derive(Clone)]
pub(crate) struct AttrDef {
    pub(crate) name: &'static str,
    pub(super) default: Option<Attr>,
    /// Outside Paddle's files, leaving it out means the ring's value.
    pub(super) from_ring: bool,
}

/// How a plan treats an operator's variables.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Ordinary,
    /// Its slots hold lists. Each output gets the value of the input that goes with it.
    Pairwise,
    /// Its slots hold lists, and the outputs after the first become views of the first.
    Views,
    /// It only marks a variable, and does not run.
    Marker,
}

#[derive(Clone, Copy, PartialEq)]
enum Kernels {
    Cpu,
    CpuAndCuda,
    Anywhere,
}

impl OpDef {
    /// An operator with no slots or attributes yet. `build` reads and checks the attributes.
    ///
    /// It runs on the CPU. On other places its tensors are copied there and back.
    pub fn new<O: Operator>(
        name: &'static str,
        summary: &'static str,
        build: impl Fn(&Attrs<'_>) -> Result<O> + Send + Sync + 'static,
    ) -> Self {
        let (inputs, outputs, attrs, in_place) = Default::default();
        let build: Arc<Build> = Arc::new(move |attrs| Ok(Arc::new(build(attrs)?)));
        Self {
            name,
            summary,
            inputs,
            outputs,
            attrs,
            unread: &[],
            in_place,
            has_other_forms: false,
            coverage: Coverage::Whole,
            role: Role::Ordinary,
            kernels: Kernels::Cpu,
            build,
        }
    }

    /// Its type name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Adds input slots.
    #[must_use]
    pub fn inputs(mut self, names: &[&'static str]) -> Self {
        self.inputs.extend(names.iter().map(|&name| Slot { name, optional: false, is_list: false }));
        self
    }

    /// Adds output slots.
    #[must_use]
    pub fn outputs(mut self, names: &[&'static str]) -> Self {
        self.outputs.extend(names.iter().map(|&name| Slot { name, optional: false, is_list: false }));
        self
    }

    /// Adds an input slot that may be left out.
    #[must_use]
    pub fn optional_input(mut self, name: &'static str) -> Self {
        self.inputs.push(Slot { name, optional: true, is_list: false });
        self
    }

    /// Adds an output slot that may be left out.
    #[must_use]
    pub fn optional_output(mut self, name: &'static str) -> Self {
        self.outputs.push(Slot { name, optional: true, is_list: false });
        self
    }

    #[must_use]
    pub(super) fn unread_inputs(self, unread: &'static [&'static str]) -> Self {
        Self { unread, ..self }
    }

    /// Adds a last input slot, which takes a list.
    #[must_use]
    pub(super) fn input_list(mut self, name: &'static str) -> Self {
        self.inputs.push(Slot { name, optional: false, is_list: true });
        self
    }

    /// Adds a last output slot, which takes a list.
    #[must_use]
    pub(super) fn output_list(mut self, name: &'static str) -> Self {
        self.outputs.push(Slot { name, optional: false, is_list: true });
        self
    }

    /// Lets one input and one output, by number, be the same tensor; [`Args::in_out`](super::Args::in_out)
    /// gets them. Their dtype and shape must be equal. Any other output that names an input's
    /// variable gets a buffer of its own.
    #[must_use]
    pub fn in_place(mut self, input: usize, output: usize) -> Self {
        self.in_place = vec![(input, output)];
        self
    }

    /// As [`OpDef::in_place`], for one more pair, which [`Args::state`](super::Args::state) gets.
    #[must_use]
    pub(super) fn state(mut self, input: usize, output: usize) -> Self {
        self.in_place.push((input, output));
        self
    }

    #[must_use]
    pub(super) fn covering(self, coverage: Coverage) -> Self {
        Self { coverage, ..self }
    }

    /// Whether a run on the inputs that `is_given` may leave elements of the first output as they were.
    pub(crate) fn may_leave_output(&self, is_given: impl Fn(usize) -> bool) -> bool {
        match self.coverage {
            Coverage::Whole => false,
            Coverage::Part => true,
            Coverage::WholeUnless(input) => is_given(input),
        }
    }

    /// Says that it computes on the CPU and on a GPU, in some of the forms that Paddle has.
    #[must_use]
    pub(super) fn computes(self) -> Self {
        Self { has_other_forms: true, ..self.with_cuda_kernel() }
    }

    /// Adds an attribute with a default.
    #[must_use]
    pub fn attr(mut self, name: &'static str, default: impl Into<Attr>) -> Self {
        self.attrs.push(AttrDef { name, default: Some(default.into()), from_ring: false });
        self
    }

    /// Adds an attribute that must be given.
    #[must_use]
    pub fn required_attr(mut self, name: &'static str) -> Self {
        self.attrs.push(AttrDef { name, default: None, from_ring: false });
        self
    }

    /// Says that it also takes tensors on a GPU.
    #[must_use]
    pub(crate) fn with_cuda_kernel(mut self) -> Self {
        self.kernels = Kernels::CpuAndCuda;
        self
    }

    /// Says that it takes tensors on any place, as one that only copies and communicates does.
    #[must_use]
    pub fn on_any_place(mut self) -> Self {
        self.kernels = Kernels::Anywhere;
        self
    }

    /// Adds `rank` or `nranks`, for [`Attrs::membership`], with its default in Paddle's files.
    #[must_use]
    pub(super) fn ring_attr(mut self, name: &'static str, paddle_default: Option<i64>) -> Self {
        self.attrs.push(AttrDef { name, default: paddle_default.map(Attr::Int), from_ring: true });
        self
    }

    #[must_use]
    pub(super) fn role(mut self, role: Role) -> Self {
        self.role = role;
        self
    }

    pub(crate) fn runs_anywhere(&self) -> bool {
        self.kernels == Kernels::Anywhere
    }

    #[inline]
    pub(super) fn runs_on(&self, place: Place) -> bool {
        match place {
            Place::Cpu => true,
            Place::Cuda(_) => self.kernels != Kernels::Cpu,
            Place::Custom(..) => self.runs_anywhere(),
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let note = match self {
            Self { is_list: true, .. } => " (list)",
            Self { optional: true, .. } => " (optional)",
            _ => "",
        };
        write!(f, "{}{note}", self.name)
    }
}

impl fmt::Display for AttrDef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.default {
            _ if self.from_ring => write!(f, "{} (the ring's)", self.name),
            Some(default) => write!(f, "{} = {default}", self.name),
            None => write!(f, "{} (required)", self.name),
        }
    }
}
