//! Paddle's marks for a program's inputs and results. Loaders read them; plans skip them.

use super::{Args, Inference, OpContext, OpDef, Operator, Role};
use crate::error::{Result, error};

pub(super) fn defs() -> Vec<OpDef> {
    let def = |name, summary| {
        OpDef::new(name, summary, |_| Ok(Mark))
            .optional_input("X")
            .optional_output("Out")
            .attr("col", 0)
            .role(Role::Marker)
    };
    vec![def("feed", "Marks Out as an input"), def("fetch", "Marks X as a result")]
}

struct Mark;

impl Operator for Mark {
    fn infer(&self, _: &mut Inference<'_>) -> Result<()> {
        Err(error!(Invalid, "it only marks a variable in a program, and cannot be called"))
    }

    fn run(&self, _: &OpContext<'_>, _: &mut Args<'_>) -> Result<()> {
        Ok(())
    }
}
