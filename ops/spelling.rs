//! Paddle's two generations of collective operators, which differ only in how they are written.

use super::OpDef;

#[derive(Clone, Copy)]
pub(super) enum Spelling {
    /// `c_allgather` and the like: slots `X` and `Out`, and `use_calc_stream`.
    Legacy,
    /// `all_gather` and the like: slots `x` and `out`, always on the calc stream.
    Phi,
}

impl Spelling {
    pub(super) fn input(self) -> &'static [&'static str] {
        [&["X"], &["x"]][self as usize]
    }

    pub(super) fn output(self) -> &'static [&'static str] {
        [&["Out"], &["out"]][self as usize]
    }
}

impl OpDef {
    /// Adds the attributes of an operator that only communicates.
    #[must_use]
    pub(super) fn communicates(self, spelling: Spelling) -> Self {
        let def = self.on_any_place().attr("ring_id", 0);
        if let Spelling::Legacy = spelling { def.attr("use_calc_stream", false) } else { def }
    }

    /// As [`OpDef::communicates`], with one input and one output.
    #[must_use]
    pub(super) fn collective(self, spelling: Spelling) -> Self {
        self.inputs(spelling.input()).outputs(spelling.output()).communicates(spelling)
    }
}
