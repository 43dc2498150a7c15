//! `coalesce_tensor`: one buffer, of which several variables are views, so that one call moves them all.
//!
//! This file lays the buffer out. Only an executor can make its variables views.

use super::{Args, Attr, Attrs, Inference, OpContext, OpDef, OpDesc, Operator, Role};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Shape, TensorSpec};

pub(super) fn defs() -> Vec<OpDef> {
    let summary = "Makes each Output, of its Input's shape, a view of the flat FusedOutput; in programs only";
    vec![
        OpDef::new("coalesce_tensor", summary, Coalesce::new)
            .computes()
            .role(Role::Views)
            .input_list("Input")
            .outputs(&["FusedOutput"])
            .output_list("Output")
            .required_attr("dtype")
            .attr("copy_data", false)
            .attr("set_constant", false)
            .attr("constant", 0.0)
            .attr("use_align", true)
            .attr("align_size", -1)
            .attr("concated_shapes", Vec::<i64>::new())
            .attr("concated_ranks", Vec::<i64>::new()),
    ]
}

/// Whether the attributes give every view's shape, and no data is copied.
pub(super) fn states_sizes(desc: &OpDesc) -> bool {
    matches!(desc.attrs.get("concated_ranks"), Some(Attr::List(ranks)) if !ranks.is_empty())
        && desc.attrs.get("copy_data") != Some(&Attr::Bool(true))
}

pub(crate) struct Coalesce {
    dtype: DType,
    /// Whether each view starts with the value of its input.
    pub(crate) copies: bool,
    /// The bits that every element gets otherwise, if any.
    pub(crate) constant: Option<u64>,
    /// Each view starts at a multiple of this many elements.
    alignment: usize,
    /// The views' shapes, if the inputs are not read for them.
    stated: Vec<Shape>,
}

impl Coalesce {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let (dtype, copies) = (attrs.dtype("dtype")?, attrs.bool("copy_data")?);
        let constant = (attrs.bool("set_constant")? && !copies)
            .then(|| super::fill::bits_of("constant", None, attrs.float("constant")?, dtype))
            .transpose()?;
        // Paddle's own choice of padding differs by device, so no program can depend on it.
        let bytes = if attrs.bool("use_align")? { attrs.int("align_size")?.max(1) } else { 1 };
        ensure!(bytes <= 1 << 20, "attribute `align_size` is {bytes}, past the limit of 1 MiB");
        let (dims, mut stated) = (attrs.ints("concated_shapes")?, Vec::new());
        let mut rest = &dims[..];
        for rank in attrs.ints("concated_ranks")?.into_iter().filter(|_| states_sizes(attrs.desc)) {
            let own = usize::try_from(rank).ok().and_then(|rank| rest.split_off(..rank));
            let own =
                own.ok_or_else(|| error!(Invalid, "`concated_ranks` does not fit `concated_shapes`"))?;
            stated.push(Shape::from_signed(own)?);
        }
        Ok(Self { dtype, copies, constant, alignment: (bytes as usize).div_ceil(dtype.size()), stated })
    }

    /// The shape of each view.
    pub(crate) fn shapes(
        &self,
        inputs: impl Iterator<Item = TensorSpec>,
    ) -> impl Iterator<Item = Result<Shape>> {
        self.stated.iter().copied().map(Ok).chain(inputs.map(|input| {
            let fits = !self.copies || input.dtype == self.dtype;
            ensure!(fits, "it cannot copy an input of {input} into a buffer of {}", self.dtype);
            Ok(input.shape)
        }))
    }

    /// The distance from a view of `numel` elements to the next.
    pub(crate) fn padded(&self, numel: usize) -> usize {
        numel.next_multiple_of(self.alignment)
    }

    pub(crate) fn fused(&self, mut shapes: impl Iterator<Item = Result<Shape>>) -> Result<TensorSpec> {
        let total = shapes.try_fold(Some(0_usize), |total, shape| {
            let both = total.zip(shape?.numel());
            Ok::<_, crate::error::Error>(
                both.map(|(total, numel)| (total + self.padded(numel)).min(Shape::MAX_NUMEL + 1)),
            )
        })?;
        Ok(TensorSpec::new(self.dtype, Shape::new(&[total.unwrap_or(Shape::UNKNOWN)])?))
    }
}

impl Operator for Coalesce {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let inputs: Vec<_> = (0..cx.input_count()).filter_map(|slot| cx.optional_input(slot)).collect();
        cx.set_output(0, self.fused(self.shapes(inputs.iter().copied()))?)?;
        self.shapes(inputs.into_iter())
            .enumerate()
            .try_for_each(|(member, shape)| cx.set_output(1 + member, TensorSpec::new(self.dtype, shape?)))
    }

    fn run(&self, _: &OpContext<'_>, _: &mut Args<'_>) -> Result<()> {
        Err(error!(Invalid, "it makes a program's variables share memory, and cannot be called alone"))
    }
}
