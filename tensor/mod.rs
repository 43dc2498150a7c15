//! Tensors: element types, shapes, owned storage, borrowed views and files.

mod convert;
mod copy;
mod dtype;
pub(crate) mod file;
mod flat;
mod float8;
mod owned;
mod shape;
mod shape_code;
mod view;

pub(crate) use convert::like_slices;
pub(crate) use dtype::{Convert, with_element};
pub use dtype::{DType, Element};
pub(crate) use flat::Flat;
pub(crate) use float8::Float8Format;
pub use owned::Tensor;
pub use shape::{Shape, TensorSpec};
pub(crate) use shape_code::ShapeCode;
pub use view::{InOut, TensorView, TensorViewMut};
