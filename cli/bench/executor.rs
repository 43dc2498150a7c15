//! Times the executor's own cost for each operator.

use serde_json::json;

use super::{Row, median_time_of};
use crate::error::ensure;
use crate::{Executor, OpDesc, Plan, Program, Result, Runtime};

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
