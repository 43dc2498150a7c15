//! An operator's position in its program.

use std::fmt;

use crate::error::printable;
use crate::ops::OpDesc;

/// Where a step stands in its program, for messages.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub(crate) index: usize,
    pub(crate) name: String,
    /// The operator's first input, or else its first output.
    pub(crate) variable: Option<String>,
    line: Option<usize>,
}

impl Site {
    pub(super) fn new(index: usize, desc: &OpDesc, variable: Option<&str>) -> Self {
        Self { index, name: desc.name.clone(), variable: variable.map(str::to_owned), line: desc.line }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "op {} ({})", self.index, printable(&self.name))?;
        if let Some(line) = self.line {
            write!(f, " at line {line}")?;
        }
        self.variable.as_ref().map_or(Ok(()), |variable| write!(f, ", variable `{}`", printable(variable)))
    }
}
