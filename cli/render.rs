//! Tensors as text for people.

use crate::tensor::{Float8Format, with_element};
use crate::{Complex, DType, Element, Result, Runtime, Tensor};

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
    let bytes = tensor.view().as_bytes()?;
    let element: &dyn Fn(usize) -> String = match tensor.dtype() {
        DType::Bool => &|index| (bytes[index] != 0).to_string(),
        DType::I16 => &|index| format!("{}", at::<i16>(bytes, index)),
        DType::U16 => &|index| format!("{}", at::<u16>(bytes, index)),
        DType::U32 => &|index| format!("{}", at::<u32>(bytes, index)),
        DType::U64 => &|index| format!("{}", at::<u64>(bytes, index)),
        DType::Complex64 => &|index| format!("{}", at::<Complex<f32>>(bytes, index)),
        DType::Complex128 => &|index| format!("{}", at::<Complex<f64>>(bytes, index)),
        dtype if dtype.is_float8() => {
            &move |index| format!("{:?}", Float8Format::of(dtype).widen(bytes[index]))
        }
        dtype => with_element!(dtype, T => &|index| format!("{:?}", at::<T>(bytes, index))),
    };
    Ok(nest(dims, 0, numel > SHOWN_WHOLE, margin, element))
}

fn at<T: Element>(bytes: &[u8], index: usize) -> T {
    bytemuck::cast_slice(bytes)[index]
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
