//! Tensors as text for people.

use crate::tensor::with_element;
use crate::{DType, Result, Runtime, Tensor};

/// A tensor with more elements than this shows only the ends of each long axis.
const SHOWN_WHOLE: usize = 200;
const ENDS: usize = 3;

/// One rank's fetched tensors.
pub(super) fn results(runtime: &Runtime, results: &[(String, Tensor)]) -> Result<String> {
    let (mut text, indent) = match runtime.size() {
        2.. if !results.is_empty() => (format!("rank {}\n", runtime.rank()), "  "),
        _ => (String::new(), ""),
    };
    for (name, tensor) in results {
        let margin = format!("\n{indent}  ");
        let separator = if tensor.dims().len() > 1 { &margin } else { " " };
        text += &format!(
            "{indent}{}: {} ={separator}{}\n",
            name.escape_debug(),
            tensor.spec(),
            elements(tensor, &margin)?
        );
    }
    Ok(text)
}

/// `margin` starts each line after the first.
fn elements(tensor: &Tensor, margin: &str) -> Result<String> {
    let (dims, numel) = (tensor.dims(), tensor.view().numel());
    if numel == 0 {
        return Ok("[]".to_owned());
    }
    with_element!(tensor.dtype(), T => {
        let values = tensor.as_slice::<T>()?;
        let element = |index: usize| match tensor.dtype() {
            DType::Bool => (values[index] != T::default()).to_string(),
            _ => format!("{:?}", values[index]),
        };
        Ok(nest(dims, 0, numel > SHOWN_WHOLE, margin, &element))
    })
}

fn nest(
    dims: &[usize],
    offset: usize,
    abridged: bool,
    margin: &str,
    element: &dyn Fn(usize) -> String,
) -> String {
    let Some((&len, inner)) = dims.split_first() else { return element(offset) };
    let (stride, margin) = (inner.iter().product::<usize>(), format!("{margin} "));
    let part = |index| nest(inner, offset + index * stride, abridged, &margin, element);
    let parts: Vec<_> = if abridged && len > 2 * ENDS {
        (0..ENDS).map(part).chain(["...".to_owned()]).chain((len - ENDS..len).map(part)).collect()
    } else {
        (0..len).map(part).collect()
    };
    format!("[{}]", parts.join(&if inner.is_empty() { ", ".to_owned() } else { format!(",{margin}") }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(dims: &[usize]) -> String {
        let values: Vec<i32> = (0..dims.iter().product::<usize>() as i32).collect();
        elements(&Tensor::from_slice(&values, dims).unwrap(), "\n").unwrap()
    }

    #[test]
    fn rows_line_up_and_long_axes_are_cut() {
        assert_eq!(shown(&[]), "0");
        assert_eq!(shown(&[2, 0]), "[]");
        assert_eq!(shown(&[2, 2]), "[[0, 1],\n [2, 3]]");
        assert_eq!(shown(&[1000]), "[0, 1, 2, ..., 997, 998, 999]");
    }
}
