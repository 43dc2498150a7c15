//! Operators that make a tensor from their attributes: constants, or random numbers.

use super::{Args, Attr, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error};
use crate::kernels::elementwise;
use crate::kernels::random::{self, Distribution, Truncated};
use crate::tensor::{Convert, DType, Shape, Tensor, TensorSpec, with_element};

/// Paddle 3 has the first, and Paddle 2 one for each dtype.
const VALUE_LISTS: [&str; 6] =
    ["values", "fp32_values", "fp64_values", "int32_values", "int64_values", "bool_values"];

pub(super) fn defs() -> Vec<OpDef> {
    let def = |name, summary, dtype: DType, content: fn(&Attrs<'_>, DType) -> Result<Content>| {
        OpDef::new(name, summary, move |attrs| Fill::new(attrs, content))
            .with_cuda_kernel()
            .outputs(&["Out"])
            .attr("shape", Vec::<i64>::new())
            .attr("dtype", dtype.name())
    };
    let like =
        |name, summary| OpDef::new(name, summary, FillLike::new).computes().inputs(&["X"]).outputs(&["Out"]);
    vec![
        def(
            "fill_constant",
            "A tensor full of `value`, or of `str_value` unless that is empty",
            DType::F32,
            constant,
        )
        .attr("value", 0.0)
        .attr("str_value", ""),
        def(
            "uniform_random",
            "Random floats from `min` up to `max`; seed 0 draws anew at each run",
            DType::F32,
            uniform,
        )
        .attr("min", -1.0)
        .attr("max", 1.0)
        .attr("seed", 0)
        .attr("diag_num", 0),
        def(
            "gaussian_random",
            "Normally distributed floats; seed 0 draws anew at each run",
            DType::F32,
            gaussian,
        )
        .attr("mean", 0.0)
        .attr("std", 1.0)
        .attr("seed", 0),
        def(
            "truncated_gaussian_random",
            "As gaussian_random, from `a` to `b`; if both are left out, within twice `std` of `mean`",
            DType::F32,
            truncated,
        )
        .attr("mean", 0.0)
        .attr("std", 1.0)
        .attr("a", -2.0)
        .attr("b", 2.0)
        .attr("seed", 0),
        def(
            "randint",
            "Random integers from `low` up to `high`; seed 0 draws anew at each run",
            DType::I64,
            randint,
        )
        .attr("low", 0)
        .required_attr("high")
        .attr("seed", 0),
        VALUE_LISTS.into_iter().fold(
            def("assign_value", "The elements that one of the lists gives", DType::F32, listed),
            |def, name| def.attr(name, Vec::<f64>::new()),
        ),
        like("fill_any_like", "A tensor like X, full of `value`").attr("value", 0.0).attr("dtype", -1),
        like("fill_zeros_like", "A tensor like X, full of zeros"),
    ]
}

struct Fill {
    spec: TensorSpec,
    content: Content,
}

enum Content {
    /// The bits of one element.
    Constant(u64),
    Listed(Tensor),
    Random {
        distribution: Distribution,
        seed: u64,
    },
}

impl Fill {
    fn new(attrs: &Attrs<'_>, content: fn(&Attrs<'_>, DType) -> Result<Content>) -> Result<Self> {
        let shape =
            Shape::from_signed(&attrs.ints("shape")?).map_err(|cause| cause.within("attribute `shape`"))?;
        ensure!(shape.is_known(), "attribute `shape` is {shape}, but every size must be given");
        let dtype = attrs.dtype("dtype")?;
        Ok(Self { spec: TensorSpec::new(dtype, shape), content: content(attrs, dtype)? })
    }
}

impl Operator for Fill {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.spec)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        match self.content {
            Content::Listed(ref values) => cx.copy(values, args.output(0)?),
            Content::Constant(bits) => elementwise::fill(cx.stream(), bits, args.output(0)?),
            Content::Random { distribution, seed } => {
                random::fill(cx.stream(), distribution, (seed != 0).then_some(seed), args.output(0)?)
            }
        }
    }
}

struct FillLike {
    dtype: Option<DType>,
    whole: Option<i64>,
    real: f64,
}

impl FillLike {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        if !attrs.defines("value") {
            return Ok(Self { dtype: None, whole: None, real: 0.0 });
        }
        Ok(Self {
            dtype: attrs.optional_dtype("dtype")?,
            whole: attrs.int("value").ok(),
            real: attrs.float("value")?,
        })
    }
}

impl Operator for FillLike {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let x = cx.input(0)?;
        cx.set_output(0, TensorSpec::new(self.dtype.unwrap_or(x.dtype), x.shape))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let output = args.output(0)?;
        elementwise::fill(
            cx.stream(),
            bits_of("value", self.whole, self.real, output.view().dtype())?,
            output,
        )
    }
}

fn listed(attrs: &Attrs<'_>, dtype: DType) -> Result<Content> {
    let mut bytes = Vec::new();
    for name in VALUE_LISTS {
        for value in attrs.list(name)? {
            let (whole, real) = match *value {
                Attr::Bool(value) => (None, f64::from(value)),
                Attr::Int(value) => (Some(value), value as f64),
                Attr::Float(value) => (None, value),
                _ => return Err(error!(Invalid, "attribute `{name}` must be a list of numbers")),
            };
            bytes.extend(&bits_of(name, whole, real, dtype)?.to_le_bytes()[..dtype.size()]);
        }
    }
    let shape = Shape::from_signed(&attrs.ints("shape")?)?;
    let count = bytes.len() / dtype.size();
    ensure!(shape.numel() == Some(count), "it lists {count} values for the shape {shape}");
    Tensor::from_bytes(dtype, shape.dims(), &bytes).map(Content::Listed)
}

fn constant(attrs: &Attrs<'_>, dtype: DType) -> Result<Content> {
    // Whole numbers are kept apart, since an f64 cannot hold every i64.
    let (name, whole, real) = match attrs.string("str_value")? {
        "" => ("value", attrs.int("value").ok(), attrs.float("value")?),
        text => {
            let not_a_number =
                |_| error!(Invalid, "attribute `str_value` must be a number, not `{text:.200}`");
            ("str_value", text.parse::<i64>().ok(), text.parse::<f64>().map_err(not_a_number)?)
        }
    };
    bits_of(name, whole, real, dtype).map(Content::Constant)
}

/// The bits of the element that the attribute `name` gives as `real`, and as `whole` if it is an integer.
pub(super) fn bits_of(name: &str, whole: Option<i64>, real: f64, dtype: DType) -> Result<u64> {
    if dtype == DType::Bool {
        return Ok(u64::from(real != 0.0));
    }
    if !dtype.is_integer() {
        let mut bits = [0; 8];
        with_element!(dtype, T => bits[..dtype.size()].copy_from_slice(bytemuck::bytes_of(&T::from_f64(real))));
        return Ok(u64::from_le_bytes(bits));
    }
    let whole = whole.map_or(real as i128, i128::from);
    ensure!(
        !real.is_nan() && holds(dtype, whole),
        "attribute `{name}` is {real:?}, which {dtype} cannot hold"
    );
    Ok(whole as u64)
}

/// Whether an integer dtype has this value.
fn holds(dtype: DType, value: i128) -> bool {
    let count = 1 << (8 * dtype.size());
    let lowest = if dtype.is_unsigned() { 0 } else { -count / 2 };
    (lowest..lowest + count).contains(&value)
}

fn uniform(attrs: &Attrs<'_>, dtype: DType) -> Result<Content> {
    let (min, max, diagonal) = (attrs.float("min")?, attrs.float("max")?, attrs.int("diag_num")?);
    ensure!(
        min <= max && (max - min).is_finite(),
        "attributes `min` and `max` are {min:?} and {max:?}, which is no finite range"
    );
    ensure!(diagonal == 0, "attribute `diag_num` is {diagonal}, but only 0 is supported");
    random_floats(attrs, dtype, Distribution::Uniform { min, max })
}

fn mean_and_deviation(attrs: &Attrs<'_>) -> Result<(f64, f64)> {
    let (mean, deviation) = (attrs.float("mean")?, attrs.float("std")?);
    ensure!(mean.is_finite(), "attribute `mean` is {mean:?}, but must be finite");
    ensure!(
        (0.0..f64::INFINITY).contains(&deviation),
        "attribute `std` is {deviation:?}, but must be finite, from 0 up"
    );
    Ok((mean, deviation))
}

fn gaussian(attrs: &Attrs<'_>, dtype: DType) -> Result<Content> {
    let (mean, deviation) = mean_and_deviation(attrs)?;
    random_floats(attrs, dtype, Distribution::Normal { mean, deviation })
}

fn truncated(attrs: &Attrs<'_>, dtype: DType) -> Result<Content> {
    let ((mean, deviation), a, b) = (mean_and_deviation(attrs)?, attrs.float("a")?, attrs.float("b")?);
    ensure!(a <= b, "attributes `a` and `b` are {a:?} and {b:?}, which is no range");
    // Paddle 2 has no bounds.
    let is_bounded = ["a", "b"].iter().any(|&name| attrs.desc.attrs.contains_key(name));
    let bounds = [a, b].map(|bound| if is_bounded { bound } else { mean + bound * deviation });
    random_floats(attrs, dtype, Distribution::Truncated(Truncated::new(mean, deviation, bounds)))
}

fn random_floats(attrs: &Attrs<'_>, dtype: DType, distribution: Distribution) -> Result<Content> {
    ensure!(dtype.is_float(), "attribute `dtype` is {dtype}, but must be a floating-point type");
    Ok(Content::Random { distribution, seed: attrs.int("seed")? as u64 })
}

fn randint(attrs: &Attrs<'_>, dtype: DType) -> Result<Content> {
    ensure!(
        matches!(dtype, DType::I32 | DType::I64),
        "attribute `dtype` is {dtype}, but must be int32 or int64"
    );
    let (low, high) = (attrs.int("low")?, attrs.int("high")?);
    ensure!(
        low < high && holds(dtype, low.into()) && holds(dtype, i128::from(high) - 1),
        "attributes `low` and `high` are {low} and {high}, which is no range of {dtype}"
    );
    Ok(Content::Random {
        distribution: Distribution::Integers { low, high },
        seed: attrs.int("seed")? as u64,
    })
}
