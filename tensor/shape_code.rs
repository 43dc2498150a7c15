//! A shape in one word, so that ranks can compare shapes on every call.

use arrayvec::ArrayVec;

use super::Shape;

/// The bits that give the width of an axis's length.
const WIDTH_BITS: u32 = 6;
const WIDTH_MASK: u64 = (1 << WIDTH_BITS) - 1;

type Axes = ArrayVec<usize, { Shape::MAX_DIMS }>;

/// The lengths of a shape's axes, less those of length 1 and the last, which follows from the
/// element count.
///
/// Each length is stored without its leading bit, above the number of bits that remain. If they do
/// not all fit, the low bits are 0, and above them lie the number of lengths and a hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ShapeCode(pub(crate) u64);

impl ShapeCode {
    /// A shape with at most one axis longer than 1. It agrees with every other.
    pub(crate) const FLAT: Self = Self(0);
    /// Stands for two or more different shapes.
    pub(crate) const MIXED: Self = Self(WIDTH_MASK);

    /// An empty shape, and one with an unknown length, count as flat.
    #[inline(always)]
    pub(super) fn of(dims: &[usize]) -> Self {
        if dims.len() < 2 { Self::FLAT } else { Self::encode(dims) }
    }

    fn encode(dims: &[usize]) -> Self {
        let (mut code, mut hash, mut bits, mut count, mut previous) = (0_u64, 0_u64, 0, 0, 1_u64);
        for &length in dims.iter().filter(|&&length| length != 1) {
            if length == 0 || length == Shape::UNKNOWN {
                return Self::FLAT;
            } else if previous > 1 {
                let width = previous.ilog2();
                code = (code << width | previous ^ 1 << width) << WIDTH_BITS | u64::from(width);
                hash = (hash.rotate_left(23) ^ previous).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                (bits, count) = (bits + width + WIDTH_BITS, count + 1);
            }
            previous = length as u64;
        }
        Self(if bits <= u64::BITS { code } else { (hash & !0xfff) | count << WIDTH_BITS })
    }

    /// The lengths that it holds, outermost first, unless they were hashed.
    fn lengths(self) -> Option<Axes> {
        let (mut lengths, mut rest) = (Axes::new(), self.0);
        while rest != 0 {
            let width = Some(rest & WIDTH_MASK).filter(|width| (1..=48).contains(width))?;
            rest >>= WIDTH_BITS;
            lengths.try_insert(0, (rest & ((1 << width) - 1) | 1 << width) as usize).ok()?;
            rest >>= width;
        }
        Some(lengths)
    }

    /// The axes longer than 1 of a tensor of `count` elements, unless it is flat or was hashed.
    pub(crate) fn shape(self, count: usize) -> Option<Shape> {
        let mut dims = self.lengths().filter(|lengths| !lengths.is_empty())?;
        let rows = dims.iter().try_fold(1_usize, |rows, &length| rows.checked_mul(length))?;
        dims.try_push(count / rows).ok()?;
        Shape::new(&dims).ok()
    }

    /// The shape of one of `parts` equal blocks along the first axis, or else a flat one.
    #[inline]
    pub(crate) fn block(self, count: usize, parts: usize) -> Self {
        if self == Self::FLAT {
            return self;
        }
        let block = self.shape(count).and_then(|shape| shape.divided(0, parts).ok());
        block.map_or(Self::FLAT, |block| block.code())
    }

    /// The shape of `parts` such blocks joined along the first axis, or else a flat one.
    #[inline]
    pub(crate) fn joined(self, count: usize, parts: usize) -> Self {
        if self == Self::FLAT {
            return self;
        }
        let whole = self.shape(count).and_then(|shape| shape.joined(0, parts).ok());
        whole.map_or(Self::FLAT, |whole| whole.code())
    }

    /// Whether one of two shapes with equally many elements merges adjacent axes of the other.
    ///
    /// If either was hashed, they disagree only if they have equally many axes.
    pub(crate) fn agrees_with(self, other: Self) -> bool {
        let number = |code: Self| {
            code.lengths().map_or((code.0 >> WIDTH_BITS & WIDTH_MASK) as usize, |lengths| lengths.len())
        };
        // An axis ends where the product of the lengths so far says; a merge drops some of the ends.
        let ends = |code: Self| {
            let product = |product: &mut usize, length| {
                *product = product.saturating_mul(length);
                Some(*product)
            };
            Some(code.lengths()?.into_iter().scan(1, product).collect::<Axes>())
        };
        let merges = |coarse: &Axes, fine: &Axes| coarse.iter().all(|end| fine.contains(end));
        self == other
            || match (ends(self), ends(other)) {
                (Some(ours), Some(theirs)) => merges(&ours, &theirs) || merges(&theirs, &ours),
                _ => number(self) != number(other),
            }
    }

    /// Sums up the shapes of two sets of ranks.
    #[inline(always)]
    pub(crate) fn union(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::FLAT, only) | (only, Self::FLAT) => only,
            _ => Self::MIXED,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_agree_if_one_merges_axes_of_the_other() {
        let agree = |first: &[usize], second: &[usize]| {
            let (first, second) = (ShapeCode::of(first), ShapeCode::of(second));
            assert_eq!(first.agrees_with(second), second.agrees_with(first));
            first.agrees_with(second)
        };
        assert!(agree(&[6], &[2, 3]) && agree(&[1, 6, 1], &[3, 2]) && agree(&[2, 1, 3], &[1, 2, 3]));
        assert!(agree(&[2, 3, 4], &[6, 4]) && agree(&[2, 3, 4], &[2, 12]) && agree(&[0, 3], &[2, 0]));
        assert!(!agree(&[2, 3], &[3, 2]) && !agree(&[3, 4], &[2, 6]) && !agree(&[6, 4], &[2, 12]));
        assert!(!agree(&[2, 3, 4], &[4, 6]) && !agree(&[1 << 45, 3], &[3, 1 << 45]));

        let hashed = [9, 8, 7, 6, 5, 16, 17, 18, 19];
        assert_eq!(ShapeCode::of(&hashed).shape(hashed.iter().product()), None);
        assert!(agree(&hashed, &[72, 7, 6, 5, 16, 17, 18, 19]));
        assert!(!agree(&hashed, &[8, 9, 7, 6, 5, 16, 17, 18, 19]));
    }

    #[test]
    fn a_code_gives_its_shape_back() {
        for dims in [&[2, 3][..], &[8, 16, 3, 224, 224], &[1 << 46, 3], &[2; 9]] {
            assert_eq!(ShapeCode::of(dims).shape(dims.iter().product()).unwrap().dims(), dims);
        }
        assert_eq!(ShapeCode::of(&[4, 1, 3]).block(12, 2), ShapeCode::of(&[2, 3]));
        assert_eq!(ShapeCode::of(&[3, 4]).block(12, 2), ShapeCode::FLAT);
    }
}
