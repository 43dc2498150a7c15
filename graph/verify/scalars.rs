//! The arithmetic on single numbers that step counters and loop bounds are made of.

use crate::ops::{Attr, OpDesc};
use crate::tensor::DType;

/// An operator with one result of one element.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Function {
    rule: Rule,
    pub(super) dtype: DType,
}

/// Numbers are held as the bits of a float64, so that rules can be hashed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Rule {
    Constant(u64),
    Copy,
    Affine {
        factor: u64,
        offset: u64,
    },
    Add,
    Subtract,
    Multiply,
    FloorDivide,
    Remainder,
    Maximum,
    Minimum,
    /// The results for a first operand that is less than the second, equal and greater.
    Compare([bool; 3]),
    Not,
    And,
    Or,
    Xor,
    /// The first operand says which of the others.
    Select,
}

/// An operator's name, without the marks of an untranslated or in-place PIR form.
pub(super) fn bare_name(op: &OpDesc) -> &str {
    op.name.strip_prefix("pd_op.").unwrap_or(&op.name).trim_end_matches('_')
}

impl Function {
    /// What `op` computes, if its operands are single numbers of these dtypes, in the order of its slots' names.
    pub(super) fn of(op: &OpDesc, operands: &[DType]) -> Option<Self> {
        let attr = |name: &str, default: f64| op.attrs.get(name).map_or(Some(default), number);
        let affine = |factor: f64, offset: f64| {
            let is_exact = operands[0].is_float() || (factor.fract(), offset.fract()) == (0.0, 0.0);
            is_exact.then_some(Rule::Affine { factor: factor.to_bits(), offset: offset.to_bits() })
        };
        let rule = match (bare_name(op), operands.len()) {
            ("fill_constant" | "assign_value", 0) => {
                let dtype = op.attrs.get("dtype").map_or(Some(DType::F32), dtype)?;
                return Some(Self { rule: Rule::Constant(constant(op)?.to_bits()), dtype });
            }
            ("cast", 1) => return Some(Self { rule: Rule::Copy, dtype: dtype(op.attrs.get("out_dtype")?)? }),
            ("assign" | "memcpy" | "memcpy_d2h" | "memcpy_h2d" | "share_data", 1) => Rule::Copy,
            ("c_sync_calc_stream" | "c_sync_comm_stream", 1) => Rule::Copy,
            ("increment", 1) => affine(1.0, attr("step", attr("value", 1.0)?)?)?,
            ("scale", 1) => {
                let (factor, bias) = (attr("scale", 1.0)?, attr("bias", 0.0)?);
                affine(factor, if attr("bias_after_scale", 1.0)? == 0.0 { bias * factor } else { bias })?
            }
            ("elementwise_add", 2) => Rule::Add,
            ("elementwise_sub", 2) => Rule::Subtract,
            ("elementwise_mul", 2) => Rule::Multiply,
            ("elementwise_floordiv" | "floor_divide", 2) => Rule::FloorDivide,
            ("elementwise_mod" | "remainder", 2) => Rule::Remainder,
            ("elementwise_max", 2) => Rule::Maximum,
            ("elementwise_min", 2) => Rule::Minimum,
            ("less_than", 2) => Rule::Compare([true, false, false]),
            ("less_equal", 2) => Rule::Compare([true, true, false]),
            ("equal", 2) => Rule::Compare([false, true, false]),
            ("not_equal", 2) => Rule::Compare([true, false, true]),
            ("greater_equal", 2) => Rule::Compare([false, true, true]),
            ("greater_than", 2) => Rule::Compare([false, false, true]),
            ("logical_not", 1) => Rule::Not,
            ("logical_and", 2) => Rule::And,
            ("logical_or", 2) => Rule::Or,
            ("logical_xor", 2) => Rule::Xor,
            ("select_input", 2..) => Rule::Select,
            _ => return None,
        };
        let is_test = matches!(rule, Rule::Compare(_) | Rule::Not | Rule::And | Rule::Or | Rule::Xor);
        let data = operands[usize::from(rule == Rule::Select)];
        data.is_basic().then_some(Self { rule, dtype: if is_test { DType::Bool } else { data } })
    }

    /// Whether it negates its operand's truth, if it does that or keeps it.
    pub(super) fn negates(self) -> Option<bool> {
        matches!(self.rule, Rule::Copy | Rule::Not).then_some(self.rule == Rule::Not)
    }

    /// `operand` gives nothing past the last.
    pub(super) fn apply(self, operand: impl Fn(usize) -> Option<f64>) -> f64 {
        let [x, y] = [0, 1].map(|index| operand(index).unwrap_or(0.0));
        let value = match self.rule {
            Rule::Constant(bits) => f64::from_bits(bits),
            Rule::Copy => x,
            Rule::Affine { factor, offset } => x * f64::from_bits(factor) + f64::from_bits(offset),
            Rule::Add => x + y,
            Rule::Subtract => x - y,
            Rule::Multiply => x * y,
            Rule::FloorDivide => (x / y).floor(),
            Rule::Remainder => x - y * (x / y).floor(),
            Rule::Maximum => x.max(y),
            Rule::Minimum => x.min(y),
            Rule::Compare(results) => results[usize::from(x >= y) + usize::from(x > y)].into(),
            Rule::Not => (x == 0.0).into(),
            Rule::And => (x != 0.0 && y != 0.0).into(),
            Rule::Or => (x != 0.0 || y != 0.0).into(),
            Rule::Xor => ((x != 0.0) != (y != 0.0)).into(),
            Rule::Select => operand((x as usize).saturating_add(1)).unwrap_or(0.0),
        };
        self.dtype.round(value).unwrap_or(value)
    }
}

fn number(attr: &Attr) -> Option<f64> {
    match *attr {
        Attr::Bool(value) => Some(value.into()),
        Attr::Int(value) => Some(value as f64),
        Attr::Float(value) => Some(value),
        _ => None,
    }
}

fn dtype(attr: &Attr) -> Option<DType> {
    match attr {
        Attr::Int(code) => DType::from_paddle(*code).ok(),
        Attr::Str(name) => name.parse().ok(),
        _ => None,
    }
}

/// The one element of a `fill_constant` or an `assign_value`.
fn constant(op: &OpDesc) -> Option<f64> {
    let is_single =
        |shape: &Attr| matches!(shape, Attr::List(dims) if dims.iter().all(|dim| *dim == Attr::Int(1)));
    op.attrs.get("shape").is_none_or(is_single).then_some(())?;
    if bare_name(op) == "assign_value" {
        return op.attrs.iter().find_map(|(name, list)| match list {
            Attr::List(values) if name.ends_with("values") => number(values.first()?),
            _ => None,
        });
    }
    match op.attrs.get("str_value") {
        Some(Attr::Str(text)) if !text.is_empty() => text.parse().ok(),
        _ => op.attrs.get("value").map_or(Some(0.0), number),
    }
}
