//! What ranks must agree on for a call, and the name of whoever made it.

use std::fmt;

use crate::kernels::Reduction;
use crate::tensor::DType;

/// The calls that a ring offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CallKind {
    /// [`Ring::all_reduce`](crate::Ring::all_reduce)
    AllReduce,
    /// [`Ring::reduce`](crate::Ring::reduce)
    Reduce,
    /// [`Ring::reduce_scatter`](crate::Ring::reduce_scatter)
    ReduceScatter,
    /// [`Ring::all_gather`](crate::Ring::all_gather)
    AllGather,
    /// [`Ring::broadcast`](crate::Ring::broadcast)
    Broadcast,
    /// [`Ring::scatter`](crate::Ring::scatter)
    Scatter,
    /// [`Ring::all_to_all`](crate::Ring::all_to_all)
    AllToAll,
    /// [`Ring::barrier`](crate::Ring::barrier)
    Barrier,
    /// [`Ring::send`](crate::Ring::send)
    Send,
    /// [`Ring::recv`](crate::Ring::recv)
    Recv,
}

impl CallKind {
    /// In the order of the variants.
    pub(crate) const ALL: [(Self, &'static str); 10] = [
        (Self::AllReduce, "all_reduce"),
        (Self::Reduce, "reduce"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::AllGather, "all_gather"),
        (Self::Broadcast, "broadcast"),
        (Self::Scatter, "scatter"),
        (Self::AllToAll, "all_to_all"),
        (Self::Barrier, "barrier"),
        (Self::Send, "send"),
        (Self::Recv, "recv"),
    ];

    pub(crate) fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    /// The call that a peer must make to meet this one.
    pub(crate) fn counterpart(self) -> Self {
        match self {
            Self::Send => Self::Recv,
            Self::Recv => Self::Send,
            collective => collective,
        }
    }
}

impl fmt::Display for CallKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::ALL[*self as usize].1)
    }
}

/// One call, as its ranks compare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) kind: CallKind,
    pub(crate) dtype: DType,
    /// The elements of the input.
    pub(crate) count: usize,
    pub(crate) reduction: Option<Reduction>,
    /// A position in the ring.
    pub(crate) root: Option<usize>,
}

impl Signature {
    #[inline]
    pub(crate) fn new(kind: CallKind, dtype: DType, count: usize) -> Self {
        Self { kind, dtype, count, reduction: None, root: None }
    }

    /// Everything but the count, in 40 bits.
    #[inline]
    pub(super) fn pack(&self) -> u64 {
        let reduction = self.reduction.map_or(0, |reduction| reduction as u64 + 1);
        let root = self.root.map_or(0, |root| root as u64 + 1);
        self.kind as u64 | (self.dtype as u64) << 8 | reduction << 16 | root << 24
    }

    pub(super) fn unpack(packed: u64, count: u64) -> Self {
        let byte = |index: u32| (packed >> (8 * index)) as u8 as usize;
        Self {
            kind: CallKind::ALL[byte(0) % CallKind::ALL.len()].0,
            dtype: DType::ALL[byte(1) % DType::ALL.len()],
            count: count as usize,
            reduction: byte(2).checked_sub(1).and_then(|index| Reduction::ALL.get(index).copied()),
            root: ((packed >> 24) as u16 as usize).checked_sub(1),
        }
    }

    /// A hash that is far from any other signature's, so that it can be added to a sequence number.
    #[inline]
    pub(crate) fn digest(&self) -> u64 {
        let mix = |value: u64| {
            let wide = u128::from(value ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
            wide as u64 ^ (wide >> 64) as u64
        };
        mix(mix(self.pack()) ^ self.count as u64)
    }

    /// The first field in which a peer's call fails to meet this one.
    pub(super) fn disagreement(&self, theirs: &Self) -> Option<&'static str> {
        let fields = [
            ("operator", self.kind.counterpart() == theirs.kind),
            ("dtype", self.dtype == theirs.dtype),
            ("count", self.count == theirs.count),
            ("reduction", self.reduction == theirs.reduction),
            ("root", self.root == theirs.root),
        ];
        fields.into_iter().find(|(_, same)| !same).map(|(field, _)| field)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(reduction) = self.reduction {
            write!(f, "({reduction})")?;
        }
        if self.kind != CallKind::Barrier {
            write!(f, " of {} {}", self.count, self.dtype)?;
        }
        self.root.map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}

/// The operator that makes a call, in a form that is cheap to post. Empty for a direct call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub(super) name: [u64; 5],
    /// Its index in the program plus one, in 24 bits; 0 outside a program.
    pub(super) position: u32,
}

impl Label {
    pub(crate) fn new(name: &str, index: Option<usize>) -> Self {
        let mut label = Self { name: [0; 5], position: index.map_or(0, |index| index as u32 + 1) };
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut label.name);
        bytes.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
        label
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.name[0] == 0
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = String::from_utf8_lossy(bytemuck::cast_slice(&self.name));
        let name = name.trim_end_matches('\0');
        match self.position.checked_sub(1) {
            Some(index) => write!(f, "op {index} ({name})"),
            None if self.is_empty() => f.write_str("a direct call"),
            None => f.write_str(name),
        }
    }
}
