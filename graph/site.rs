//! An operator's position in its program.

use std::fmt;

use crate::error::printable;
use crate::ops::{OpDesc, Position};

/// Where a step stands in its program, for messages.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub(crate) index: usize,
    pub(crate) name: String,
    /// The operator's first input, or else its first output.
    pub(crate) variable: Option<String>,
    line: Option<usize>,
    position: Option<Position>,
}

impl Site {
    pub(super) fn new(index: usize, desc: &OpDesc, variable: Option<&str>) -> Self {
        let (line, position) = (desc.line, desc.position.clone());
        Self { index, name: desc.name.clone(), variable: variable.map(str::to_owned), line, position }
    }

    /// Sorts sites as the file has them.
    pub(super) fn order(&self) -> (usize, usize) {
        self.position.as_ref().map_or((self.index, 0), |position| (position.outermost, position.index))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (index, within) =
            self.position.as_ref().map_or((self.index, ""), |position| (position.index, &position.within));
        write!(f, "op {index} ({})", printable(&self.name))?;
        if let Some(line) = self.line {
            write!(f, " at line {line}")?;
        }
        f.write_str(within)?;
        self.variable.as_ref().map_or(Ok(()), |variable| write!(f, ", variable `{}`", printable(variable)))
    }
}
