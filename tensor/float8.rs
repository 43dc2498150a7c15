//! Conversions between the 8-bit floats and `f32`. `Float8` in `kernels/cuda/blocks.cu` has the same.

use super::DType;

const SIGN: u8 = 0x80;

/// The layout of one 8-bit float.
#[derive(Clone, Copy)]
pub(crate) struct Float8Format {
    fraction_bits: u32,
    bias: u32,
    /// The bits of the largest finite value.
    largest: u8,
    /// The bits of a positive value that is too large: the largest one, infinity or NaN, as in torch.
    overflow: u8,
    /// The NaN to write. Where that is the sign bit alone, there is no -0.
    nan: u8,
}

impl Float8Format {
    /// Panics unless `dtype` is an 8-bit float.
    pub(crate) const fn of(dtype: DType) -> Self {
        let (fraction_bits, bias, largest, overflow, nan) = match dtype {
            DType::F8E4M3FN => (3, 7, 0x7e, 0x7e, 0x7f),
            DType::F8E4M3FNUZ => (3, 8, 0x7f, SIGN, SIGN),
            DType::F8E5M2 => (2, 15, 0x7b, 0x7c, 0x7f),
            DType::F8E5M2FNUZ => (2, 16, 0x7f, SIGN, SIGN),
            _ => panic!("not an 8-bit float"),
        };
        Self { fraction_bits, bias, largest, overflow, nan }
    }

    /// The bits of an `f32` that this format drops from the fraction.
    #[inline(always)]
    const fn dropped_bits(self) -> u32 {
        23 - self.fraction_bits
    }

    /// The difference between the exponent biases, in the exponent field of an `f32`.
    #[inline(always)]
    const fn rebias(self) -> u32 {
        (127 - self.bias) << 23
    }

    /// The power of two next to which `f32`s are spaced as this format's subnormals are.
    #[inline(always)]
    const fn subnormal_base(self) -> f32 {
        f32::from_bits(self.rebias() + ((1 + self.dropped_bits()) << 23))
    }

    #[inline(always)]
    pub(crate) fn widen(self, bits: u8) -> f32 {
        let (magnitude, base) = (bits & !SIGN, self.subnormal_base());
        let value = if bits == self.nan || magnitude > self.largest {
            if magnitude == self.overflow { f32::INFINITY } else { f32::NAN }
        } else if magnitude >> self.fraction_bits == 0 {
            f32::from_bits(base.to_bits() + u32::from(magnitude)) - base
        } else {
            f32::from_bits((u32::from(magnitude) << self.dropped_bits()) + self.rebias())
        };
        if bits & SIGN == 0 { value } else { -value }
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    pub(crate) fn narrow(self, value: f32) -> u8 {
        let (bits, base, dropped) = (value.abs().to_bits(), self.subnormal_base(), self.dropped_bits());
        let rounded = if bits < self.rebias() + (1 << 23) {
            (value.abs() + base).to_bits() - base.to_bits()
        } else {
            (bits - self.rebias() + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
        };
        let magnitude = if rounded > u32::from(self.largest) { self.overflow } else { rounded as u8 };
        let is_negative = value.is_sign_negative() && (magnitude != 0 || self.nan != SIGN);
        if value.is_nan() { self.nan } else { magnitude | if is_negative { SIGN } else { 0 } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_returns_and_every_tie_rounds_to_even() {
        let ranges = [
            (DType::F8E4M3FN, -9, 448.0, 448.0),
            (DType::F8E4M3FNUZ, -10, 240.0, f32::NAN),
            (DType::F8E5M2, -16, 57344.0, f32::INFINITY),
            (DType::F8E5M2FNUZ, -17, 57344.0, f32::NAN),
        ];
        for (dtype, least_exponent, largest, overflow) in ranges {
            let format = Float8Format::of(dtype);
            assert_eq!(
                [1, format.largest].map(|bits| format.widen(bits)),
                [2_f32.powi(least_exponent), largest]
            );
            assert_eq!(format.widen(format.narrow(1e9)).to_string(), overflow.to_string());
            for bits in 0..=u8::MAX {
                let value = format.widen(bits);
                assert_eq!(format.narrow(value), if value.is_nan() { format.nan } else { bits }, "{dtype}");
            }
            for low in 0..format.largest {
                let tie = (format.widen(low) + format.widen(low + 1)) / 2.0;
                let rounded = [tie.next_down(), tie, tie.next_up()].map(|value| format.narrow(value));
                assert_eq!(rounded, [low, low + low % 2, low + 1], "{dtype}");
            }
        }
    }
}
