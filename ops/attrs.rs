//! Typed access to an operator's attributes.

use super::{Attr, Inference, OpDef, OpDesc, RingUse};
use crate::error::{Error, Result, count_of_ranks, ensure, error};
use crate::tensor::DType;

/// The attributes of one operator, with its definition's defaults.
pub struct Attrs<'a> {
    pub(super) def: &'a OpDef,
    pub(super) desc: &'a OpDesc,
}

impl Attrs<'_> {
    fn find(&self, name: &str) -> Option<&Attr> {
        let def = self.def.attrs.iter().find(|def| def.name == name)?;
        self.desc.attrs.get(name).or(def.default.as_ref().filter(|_| !def.from_ring || self.desc.from_paddle))
    }

    fn read<'s, T>(&'s self, name: &str, wanted: &str, convert: impl Fn(&'s Attr) -> Option<T>) -> Result<T> {
        let value = self.find(name).ok_or_else(|| missing(name))?;
        convert(value).ok_or_else(|| {
            error!(Invalid, "attribute `{name}` must be {wanted}, not {:.200}", value.to_string())
        })
    }

    /// Whether the operator's definition has this attribute.
    pub(super) fn defines(&self, name: &str) -> bool {
        self.def.attrs.iter().any(|def| def.name == name)
    }

    /// A boolean.
    pub fn bool(&self, name: &str) -> Result<bool> {
        self.read(
            name,
            "true or false",
            |value| if let Attr::Bool(value) = value { Some(*value) } else { None },
        )
    }

    /// An integer.
    pub fn int(&self, name: &str) -> Result<i64> {
        self.read(name, "an integer", int)
    }

    /// An integer that is not negative.
    pub fn size(&self, name: &str) -> Result<usize> {
        self.read(name, "an integer from 0 up", |value| usize::try_from(int(value)?).ok())
    }

    /// A float, which may be written as an integer.
    pub fn float(&self, name: &str) -> Result<f64> {
        self.read(name, "a number", float)
    }

    /// A string.
    pub fn string(&self, name: &str) -> Result<&str> {
        self.read(name, "a string", string)
    }

    /// A list of integers.
    pub fn ints(&self, name: &str) -> Result<Vec<i64>> {
        self.read(name, "a list of integers", |value| items(value)?.iter().map(int).collect())
    }

    /// A list of anything.
    pub(super) fn list(&self, name: &str) -> Result<&[Attr]> {
        self.read(name, "a list", items)
    }

    /// A dtype, or Paddle's -1 for "as the input".
    pub(super) fn optional_dtype(&self, name: &str) -> Result<Option<DType>> {
        (self.find(name) != Some(&Attr::Int(-1))).then(|| self.dtype(name)).transpose()
    }

    /// Refuses any value of a switch but the one that is implemented.
    pub(super) fn require(&self, name: &str, supported: bool) -> Result<()> {
        let value = self.bool(name)?;
        ensure!(value == supported, "attribute `{name}` is {value}, which is not supported");
        Ok(())
    }

    /// A list of strings.
    pub fn strings(&self, name: &str) -> Result<Vec<&str>> {
        self.read(name, "a list of strings", |value| items(value)?.iter().map(string).collect())
    }

    /// A dtype, by name or by Paddle's number.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        let parse = |value| string(value).map(str::parse).or_else(|| int(value).map(DType::from_paddle));
        self.read(name, "a dtype", parse)?.map_err(|cause| cause.within(format_args!("attribute `{name}`")))
    }

    /// The attribute `ring_id`.
    pub fn ring_id(&self) -> Result<u32> {
        self.read("ring_id", "a ring's id, from 0 up", |value| u32::try_from(int(value)?).ok())
    }

    /// `ring_id`, on the stream that `use_calc_stream` names; without that attribute, the calc stream.
    pub fn ring_use(&self) -> Result<RingUse> {
        let on_calc = !self.defines("use_calc_stream") || self.bool("use_calc_stream")?;
        self.ring_id().map(if on_calc { RingUse::Calc } else { RingUse::Comm })
    }

    /// `rank` and `nranks`, as far as the operator has them and they do not come from the ring.
    pub(super) fn membership(&self) -> Result<Membership> {
        let stated = |name| match self.find(name) {
            None if self.desc.from_paddle && self.defines(name) => Err(missing(name)),
            found => found.map(|_| self.size(name)).transpose(),
        };
        Ok(Membership { rank: stated("rank")?, nranks: stated("nranks")? })
    }
}

impl OpDef {
    /// The attributes that a hand-written file needs to mean what Paddle's `desc` means: no
    /// bookkeeping, and Paddle's defaults where they would otherwise come from the ring.
    pub(crate) fn attrs_to_state<'a>(
        &'a self,
        desc: &'a OpDesc,
    ) -> impl Iterator<Item = (&'a str, &'a Attr)> {
        self.attrs.iter().filter_map(|def| {
            Some((def.name, desc.attrs.get(def.name).or(def.default.as_ref().filter(|_| def.from_ring))?))
        })
    }
}

fn missing(name: &str) -> Error {
    error!(Invalid, "attribute `{name}` is required")
}

fn int(value: &Attr) -> Option<i64> {
    if let Attr::Int(value) = value { Some(*value) } else { None }
}

fn float(value: &Attr) -> Option<f64> {
    if let Attr::Float(value) = value { Some(*value) } else { int(value).map(|value| value as f64) }
}

fn string(value: &Attr) -> Option<&str> {
    if let Attr::Str(value) = value { Some(value) } else { None }
}

fn items(value: &Attr) -> Option<&[Attr]> {
    if let Attr::List(items) = value { Some(items) } else { None }
}

/// What an operator's attributes say about its place in the ring.
#[derive(Clone, Copy)]
pub(super) struct Membership {
    pub(super) rank: Option<usize>,
    pub(super) nranks: Option<usize>,
}

impl Membership {
    /// Compares it with the ring; an operator that uses none is rank 0 of 1.
    pub(super) fn check(self, cx: &Inference<'_>) -> Result<()> {
        let (rank, size) = (cx.ring_rank(), cx.ring_size());
        let (stated_rank, stated_size) = (self.rank.unwrap_or(rank), self.nranks.unwrap_or(size));
        ensure!(
            stated_size == size,
            "attribute `nranks` is {stated_size}, but the ring has {}",
            count_of_ranks(size)
        );
        ensure!(
            stated_rank == rank,
            "attribute `rank` is {stated_rank}, but this is position {rank} of the ring"
        );
        Ok(())
    }
}
