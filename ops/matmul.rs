//! The product of two matrices, and its gradients.

use super::axes::{Dims, product};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error};
use crate::kernels::matmul::{Matrix, matmul, matmul_scratch};
use crate::tensor::{DType, Shape, TensorSpec, TensorView, TensorViewMut};

const OUT_GRAD: usize = 2;

pub(super) fn defs() -> Vec<OpDef> {
    let factors =
        |def: OpDef| def.with_cuda_kernel().inputs(&["X", "Y"]).attr("trans_x", false).attr("trans_y", false);
    let flattened =
        |def: OpDef| def.computes().inputs(&["X", "Y"]).attr("x_num_col_dims", 1).attr("y_num_col_dims", 1);
    vec![
        factors(OpDef::new(
            "matmul_v2",
            "The product of two matrices; unless it is transposed, X may have leading axes",
            Matmul::new,
        ))
        .outputs(&["Out"]),
        factors(OpDef::new("matmul_v2_grad", "The gradients of matmul_v2", |attrs| {
            Matmul::new(attrs).map(MatmulGrad)
        }))
        .inputs(&["Out@GRAD"])
        .optional_output("X@GRAD")
        .optional_output("Y@GRAD"),
        flattened(OpDef::new(
            "mul",
            "The product of X, with `x_num_col_dims` axes as its rows, and a matrix",
            Matmul::mul,
        ))
        .outputs(&["Out"]),
        flattened(OpDef::new("mul_grad", "Its gradients", |attrs| Matmul::mul(attrs).map(MatmulGrad)))
            .inputs(&["Out@GRAD"])
            .optional_output("X@GRAD")
            .optional_output("Y@GRAD"),
    ]
}

struct Matmul {
    transposed: [bool; 2],
    /// How many axes of X make its rows; without it, all but the last.
    row_axes: Option<usize>,
}

impl Matmul {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        Ok(Self { transposed: [attrs.bool("trans_x")?, attrs.bool("trans_y")?], row_axes: None })
    }

    fn mul(attrs: &Attrs<'_>) -> Result<Self> {
        let y_axes = attrs.int("y_num_col_dims")?;
        ensure!(y_axes == 1, "attribute `y_num_col_dims` is {y_axes}, but only 1 is supported");
        Ok(Self { transposed: [false; 2], row_axes: Some(attrs.size("x_num_col_dims")?) })
    }

    /// The axes of X that make its rows, and those that make its columns.
    fn split<'d>(&self, dims: &'d [usize]) -> Option<(&'d [usize], &'d [usize])> {
        let count = self.row_axes.unwrap_or(dims.len().saturating_sub(1));
        ((1..dims.len()).contains(&count) && (dims.len() == 2 || !self.transposed[0]))
            .then(|| dims.split_at(count))
    }

    fn product(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let x = cx.float_input(0)?;
        let y = cx.input_of(1, &[x.dtype])?;
        let [trans_x, trans_y] = self.transposed;
        let [y_depth, columns] = match *y.shape.dims() {
            [rows, columns] if trans_y => [columns, rows],
            [rows, columns] => [rows, columns],
            _ => return Err(error!(Invalid, "input Y is {y}, but only 2-D matrices are supported")),
        };
        let (outer, inner) = self.split(x.shape.dims()).ok_or_else(|| {
            error!(Invalid, "input X is {x}, but must be 2-D or, unless it is transposed, have leading axes")
        })?;
        let (rows, depth) = if trans_x { (inner, outer) } else { (outer, inner) };
        let x_depth = product(depth)?;
        ensure!(
            Shape::dims_agree(x_depth, y_depth),
            "cannot multiply X {x} by Y {y} with trans_x = {trans_x} and trans_y = {trans_y}: the inner sizes \
             are {x_depth} and {y_depth}"
        );
        let dims: Dims = rows.iter().copied().chain([columns]).collect();
        Ok(TensorSpec::new(x.dtype, Shape::new(&dims)?))
    }

    #[inline(always)]
    fn factor<'a>(&self, view: &'a TensorView<'a>, slot: usize) -> Matrix<'a> {
        let matrix = Matrix::new(view, self.row_axes.filter(|_| slot == 0).unwrap_or(view.dims().len() - 1));
        if self.transposed[slot] { matrix.transpose() } else { matrix }
    }
}

#[inline(always)]
fn scratch<'a>(args: &mut Args<'a>, tensors: [&TensorView<'_>; 3]) -> Result<TensorViewMut<'a>> {
    match matmul_scratch(tensors) {
        0 => Ok(<&mut [u8]>::default().into()),
        bytes => args.scratch(DType::U8, bytes),
    }
}

impl Operator for Matmul {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.product(cx)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, y, out) = (args.input(0)?, args.input(1)?, args.output(0)?);
        let scratch = scratch(args, [&x, &y, out.view()])?;
        matmul(cx.stream(), self.factor(&x, 0), self.factor(&y, 1), out, scratch)
    }
}

struct MatmulGrad(Matmul);

impl Operator for MatmulGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.input_like(OUT_GRAD, self.0.product(cx)?)?;
        (0..2).try_for_each(|slot| cx.set_output(slot, cx.input(slot)?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, y, gradient) = (args.input(0)?, args.input(1)?, args.input(OUT_GRAD)?);
        let mut scratch = scratch(args, [&x, &y, &gradient])?;
        let (x, y) = (self.0.factor(&x, 0), self.0.factor(&y, 1));
        let gradient = Matrix::new(&gradient, gradient.dims().len() - 1);
        for (slot, (left, right)) in
            [(gradient, y.transpose()), (x.transpose(), gradient)].into_iter().enumerate()
        {
            let Some(output) = args.optional_output(slot) else { continue };
            // A factor that is stored transposed has its gradient stored so too.
            let (left, right) =
                if self.0.transposed[slot] { (right.transpose(), left.transpose()) } else { (left, right) };
            matmul(cx.stream(), left, right, output, scratch.reborrow())?;
        }
        Ok(())
    }
}
