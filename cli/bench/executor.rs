//! Times the executor's own cost for each operator, and what its optimisations gain.

use serde_json::json;

use super::{Row, median_time_of, median_times, time_calls};
use crate::error::ensure;
use crate::{DType, Executor, OpDesc, Plan, PlanOptions, Program, Result, Runtime, Tensor, TensorSpec};

const OPERATORS: usize = 1000;

pub(super) fn measure(runtime: &Runtime) -> Result<Row> {
    let mut program = Program::new();
    for index in 0..OPERATORS {
        program.push(
            OpDesc::new("scale")
                .input("X", format!("x{index}"))
                .output("Out", format!("x{}", index + 1))
                .attr("bias", 1.0),
        );
    }
    let last = format!("x{OPERATORS}");
    let mut executor = Executor::new(Plan::new(runtime, &program, &[&last])?);
    let start = [0.0_f32, 1.0, 2.0, 3.0];
    executor.feed("x0", &start[..])?;
    executor.run()?;
    let result = executor.fetch(&last)?;
    ensure!(
        result.as_slice::<f32>()? == start.map(|x| x + OPERATORS as f32),
        "wrong result: {:?}",
        result.as_slice::<f32>()?
    );
    let time_us = median_time_of(runtime, || executor.run())? / OPERATORS as f64;
    Ok(Row {
        title: format!("each of {OPERATORS} operators"),
        fields: json!({"operators": OPERATORS}),
        time_us,
    })
}

pub(super) fn buckets(runtime: &Runtime) -> Result<Vec<Row>> {
    const WORK: Sums = Sums { count: 200, numel: 256, product_side: None };
    WORK.compare(runtime, [Form::CalcStream, Form::Optimized])
}

pub(super) fn overlap(runtime: &Runtime) -> Result<Vec<Row>> {
    const WORK: Sums = Sums { count: 8, numel: 1 << 20, product_side: Some(320) };
    WORK.compare(runtime, [Form::CalcStream, Form::CommStream, Form::Optimized])
}

/// All-reduces of separate float32 inputs, each perhaps followed by a product of square matrices.
struct Sums {
    count: usize,
    numel: usize,
    product_side: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    CalcStream,
    CommStream,
    Optimized,
}

impl Sums {
    /// Times the forms in alternating batches, each against the first.
    fn compare<const N: usize>(&self, runtime: &Runtime, forms: [Form; N]) -> Result<Vec<Row>> {
        let mut executors =
            forms.iter().map(|&form| self.prepare(runtime, form)).collect::<Result<Vec<_>>>()?;
        let times: [f64; N] =
            median_times(runtime, |form, calls| time_calls(calls, || executors[form].run()))?;
        let row = |(form, time_us): (Form, f64)| {
            let form = ["unoptimised", "unoptimised on the comm stream", "optimised"][form as usize];
            let (count, bytes, speedup) = (self.count, self.numel * size_of::<f32>(), times[0] / time_us);
            Row {
                title: format!("{count} all-reduces of {bytes} bytes, {form} ({speedup:.2}x)"),
                fields: json!({"all_reduces": count, "bytes": bytes, "plan": form, "speedup": speedup}),
                time_us,
            }
        };
        Ok(forms.into_iter().zip(times).map(row).collect())
    }

    /// An executor that has been fed, and has run once with the right sums.
    fn prepare<'rt>(&self, runtime: &'rt Runtime, form: Form) -> Result<Executor<'rt>> {
        let sums: Vec<_> = (0..self.count).map(|index| format!("sum{index}")).collect();
        let mut program = Program::new();
        for (index, sum) in sums.iter().enumerate() {
            program.declare_input(format!("x{index}"), TensorSpec::sized(DType::F32, &[self.numel])?);
            let op = OpDesc::new("c_allreduce_sum").input("X", format!("x{index}")).output("Out", sum);
            program.push(op.attr("use_calc_stream", form != Form::CommStream));
            if let Some(side) = self.product_side {
                program.declare_input("matrix", TensorSpec::sized(DType::F32, &[side, side])?);
                program.push(
                    OpDesc::new("matmul_v2")
                        .input("X", "matrix")
                        .input("Y", "matrix")
                        .output("Out", "product"),
                );
            }
        }
        let options = PlanOptions::default().optimize(form == Form::Optimized);
        let mut executor = Executor::new(Plan::with_options(runtime, &program, &sums, options)?);
        let values = |index: usize, factor: usize| {
            (0..self.numel).map(move |at| (factor * ((index + at) % 97)) as f32)
        };
        for index in 0..self.count {
            executor.feed(&format!("x{index}"), &Vec::from_iter(values(index, runtime.rank() + 1))[..])?;
        }
        if let Some(side) = self.product_side {
            executor.feed("matrix", &Tensor::from_slice(&vec![0.5_f32; side * side], &[side, side])?)?;
        }
        executor.run()?;
        for (index, sum) in sums.iter().enumerate() {
            let expected = values(index, (1..=runtime.size()).sum());
            ensure!(
                expected.eq(executor.fetch(sum)?.as_slice::<f32>()?.iter().copied()),
                "wrong result in `{sum}`"
            );
        }
        Ok(executor)
    }
}
