//! The product of two matrices, and its gradients.

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::error::{Result, ensure, error};
use crate::kernels::matmul::{Matrix, matmul, matmul_scratch};
use crate::tensor::{DType, Shape, TensorSpec, TensorView, TensorViewMut};

const OUT_GRAD: usize = 2;

pub(super) fn defs() -> Vec<OpDef> {
    let factors =
        |def: OpDef| def.with_cuda_kernel().inputs(&["X", "Y"]).attr("trans_x", false).attr("trans_y", false);
    vec![
        factors(OpDef::new("matmul_v2", "The product of two matrices", Matmul::new)).outputs(&["Out"]),
        factors(OpDef::new("matmul_v2_grad", "The gradients of matmul_v2", |attrs| {
            Matmul::new(attrs).map(MatmulGrad)
        }))
        .inputs(&["Out@GRAD"])
        .optional_output("X@GRAD")
        .optional_output("Y@GRAD"),
    ]
}

struct Matmul {
    transposed: [bool; 2],
}

impl Matmul {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        Ok(Self { transposed: [attrs.bool("trans_x")?, attrs.bool("trans_y")?] })
    }

    fn product(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let x = cx.float_input(0)?;
        let y = cx.input_of(1, &[x.dtype])?;
        let size = |name, spec: TensorSpec, transposed| match *spec.shape.dims() {
            [rows, columns] => Ok(if transposed { [columns, rows] } else { [rows, columns] }),
            _ => Err(error!(Invalid, "input {name} is {spec}, but only 2-D matrices are supported")),
        };
        let [trans_x, trans_y] = self.transposed;
        let ([rows, x_depth], [y_depth, columns]) = (size("X", x, trans_x)?, size("Y", y, trans_y)?);
        ensure!(
            Shape::dims_agree(x_depth, y_depth),
            "cannot multiply X {x} by Y {y} with trans_x = {trans_x} and trans_y = {trans_y}: the inner sizes \
             are {x_depth} and {y_depth}"
        );
        Ok(TensorSpec::new(x.dtype, Shape::new(&[rows, columns])?))
    }

    fn factor<'a>(&self, args: &Args<'a>, slot: usize) -> Result<Matrix<'a>> {
        Ok(Matrix { view: args.input(slot)?, transposed: self.transposed[slot] })
    }
}

fn scratch<'a>(args: &mut Args<'a>, tensors: [&TensorView<'_>; 3]) -> Result<TensorViewMut<'a>> {
    args.scratch(DType::U8, matmul_scratch(tensors))
}

impl Operator for Matmul {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, self.product(cx)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, y, out) = (self.factor(args, 0)?, self.factor(args, 1)?, args.output(0)?);
        let scratch = scratch(args, [&x.view, &y.view, out.view()])?;
        matmul(cx.stream(), x, y, out, scratch)
    }
}

struct MatmulGrad(Matmul);

impl Operator for MatmulGrad {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.input_like(OUT_GRAD, self.0.product(cx)?)?;
        (0..2).try_for_each(|slot| cx.set_output(slot, cx.input(slot)?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, y) = (self.0.factor(args, 0)?, self.0.factor(args, 1)?);
        let gradient = Matrix { view: args.input(OUT_GRAD)?, transposed: false };
        let mut scratch = scratch(args, [&x.view, &y.view, &gradient.view])?;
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
