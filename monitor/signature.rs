//! What ranks must agree on for a call, and the name of whoever made it.

use std::fmt;

use super::Site;
use crate::kernels::Reduction;
use crate::tensor::{DType, ShapeCode};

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
    /// [`Ring::gather`](crate::Ring::gather)
    Gather,
}

impl CallKind {
    /// In the order of the variants.
    pub(crate) const ALL: [(Self, &'static str); 11] = [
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
        (Self::Gather, "gather"),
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

/// What the caller takes a buffer for, beyond its dtype and count. No engine depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TypeInfo {
    pub(crate) shape: ShapeCode,
    /// For bytes that stand for elements of a type that has no [`DType`], 15 bits that tell that
    /// type from others. Otherwise 0.
    pub(crate) opaque_dtype: u16,
}

/// One call, or one block of a ragged call, as its ranks compare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) kind: CallKind,
    /// Whether each pair of ranks has a block of its own size, and so a signature of its own.
    pub(crate) is_ragged: bool,
    pub(crate) dtype: DType,
    /// The elements of the input.
    pub(crate) count: usize,
    pub(crate) info: TypeInfo,
    pub(crate) reduction: Option<Reduction>,
    /// A position in the ring.
    pub(crate) root: Option<usize>,
}

impl Signature {
    #[inline]
    pub(crate) fn new(kind: CallKind, dtype: DType, count: usize) -> Self {
        Self { kind, is_ragged: false, dtype, count, info: TypeInfo::default(), reduction: None, root: None }
    }

    /// Everything but the count and the shape, in 40 bits.
    #[inline]
    pub(super) fn pack(&self) -> u64 {
        let reduction = self.reduction.map_or(0, |reduction| reduction as u64 + 1);
        let root = self.root.map_or(0, |root| root as u64 + 1);
        self.kind as u64
            | u64::from(self.is_ragged) << 4
            | (self.dtype as u64) << 5
            | reduction << 10
            | root << 14
            | u64::from(self.info.opaque_dtype) << 25
    }

    pub(super) fn unpack(packed: u64, count: u64, shape: ShapeCode) -> Self {
        let field = |shift: u32, bits: u32| (packed >> shift & ((1 << bits) - 1)) as usize;
        Self {
            kind: CallKind::ALL[field(0, 4) % CallKind::ALL.len()].0,
            is_ragged: field(4, 1) == 1,
            dtype: DType::ALL[field(5, 5) % DType::ALL.len()],
            count: count as usize,
            info: TypeInfo { shape, opaque_dtype: field(25, 15) as u16 },
            reduction: field(10, 4).checked_sub(1).and_then(|index| Reduction::ALL.get(index).copied()),
            root: field(14, 11).checked_sub(1),
        }
    }

    /// A hash that is far from any other signature's, so that it can be added to a sequence number.
    /// It leaves the shape out, since shapes that differ can agree.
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
            ("operator", self.kind.counterpart() == theirs.kind && self.is_ragged == theirs.is_ragged),
            ("dtype", self.dtype == theirs.dtype && self.info.opaque_dtype == theirs.info.opaque_dtype),
            ("count", self.count == theirs.count),
            ("reduction", self.reduction == theirs.reduction),
            ("root", self.root == theirs.root),
            ("shape", self.info.shape.agrees_with(theirs.info.shape)),
        ];
        fields.into_iter().find(|(_, same)| !same).map(|(field, _)| field)
    }

    /// The call in words. `transfer` is "to rank 1" or "from rank 1" for what two ranks exchange.
    pub(super) fn describe(&self, transfer: Option<&str>) -> String {
        let Self { kind, dtype, count, info, .. } = self;
        let data = match (transfer, self.is_ragged, info.opaque_dtype) {
            _ if *kind == CallKind::Barrier => String::new(),
            (None, true, _) => " of a block for each rank".to_owned(),
            (_, _, 0) => format!(" of {count} {dtype}"),
            (_, _, tag) => format!(" of {count} bytes of another dtype (#{tag:x})"),
        };
        let shape = info.shape.shape(*count);
        let parts = [
            self.reduction.map(|reduction| format!("({reduction})")),
            Some(data),
            shape.map(|shape| format!(" in shape {shape}")),
            transfer.map(|transfer| format!(" {transfer}")),
            self.root.map(|root| format!(" with root {root}")),
        ];
        parts.into_iter().flatten().fold(kind.to_string(), |text, part| text + &part)
    }
}

/// The operator that makes a call, in a form that is cheap to post. Empty for a direct call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub(super) name: [u64; 4],
    /// Its index in the program plus one, in 24 bits; 0 outside a program.
    pub(super) position: u32,
    /// Where the call was issued, if another function or thread makes it. A lane has only its id.
    pub(super) site: Site,
}

impl Label {
    /// All that a lane's entry has room for, in one cache line.
    const NAME_BYTES: usize = 32;
    /// Every built-in operator's name fits once this part of it takes one byte.
    const ABBREVIATION: (&str, &str) = ("_cross_entropy", "\x01");

    pub(crate) fn new(name: &str, index: Option<usize>) -> Self {
        if name.len() > Self::NAME_BYTES {
            return Self::new(&Self::shorten(name), index);
        }
        let mut label = Self { position: index.map_or(0, |index| index as u32 + 1), ..Self::default() };
        bytemuck::cast_slice_mut(&mut label.name)[..name.len()].copy_from_slice(name.as_bytes());
        label
    }

    #[cold]
    fn shorten(name: &str) -> String {
        let name = name.replace(Self::ABBREVIATION.0, Self::ABBREVIATION.1);
        if name.len() <= Self::NAME_BYTES {
            return name;
        }
        format!("{}...", &name[..name.floor_char_boundary(Self::NAME_BYTES - 3)])
    }

    pub(crate) fn at(self, site: Site) -> Self {
        Self { site, ..self }
    }

    /// Where a call under this label comes from. A direct call comes from the caller's line.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn site(&self) -> Site {
        if self.is_empty() && matches!(self.site, Site::Unknown) { Site::here() } else { self.site }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.name[0] == 0
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = String::from_utf8_lossy(bytemuck::cast_slice(&self.name));
        let name = name.trim_end_matches('\0').replace(Self::ABBREVIATION.1, Self::ABBREVIATION.0);
        match self.position.checked_sub(1) {
            Some(index) => write!(f, "op {index} ({name})"),
            None if self.is_empty() => f.write_str("a direct call"),
            None => f.write_str(&name),
        }
    }
}
