//! The registry, and a file for each family of operators.

#![forbid(unsafe_code)]

mod desc;

pub use desc::{Attr, OpDesc};
