//! What the Python tests cannot reach: indices out of range, and views of the wrong kind.

use super::*;

const PLAIN: Descent = Descent { rate: 0.5, momentum: 0.0, weight_decay: 0.0, nesterov: 0 };

#[test]
fn a_bad_index_is_named_and_nothing_is_written() -> Result<()> {
    let mut table = [3.0f32, 4.0, 5.0, 12.0];
    for (rows, positions, message) in [
        ([0i64, 2], [0i64, 1], "index 2 at position 1 is out of range for 2 rows"),
        ([0, 1], [-1, 1], "index -1 at position 0 is out of range for 2 rows"),
    ] {
        let values = [1.0f32; 4][..].into();
        let gradient = RowGradient { rows: rows[..].into(), positions: positions[..].into(), values };
        let matrix = TensorViewMut::from(&mut table[..]).reshape(&[2, 2])?;
        assert_eq!(descend(&Stream::cpu(), PLAIN, gradient, matrix, None).unwrap_err().to_string(), message);
    }
    assert_eq!(table, [3.0, 4.0, 5.0, 12.0]);
    Ok(())
}

#[test]
fn units_must_fit_the_table() -> Result<()> {
    let table = TensorView::from(&[3.0f64, 4.0][..]).reshape(&[1, 2])?;
    let refusal = |units| normalise(&Stream::cpu(), table, None, units).unwrap_err().to_string();
    let (mut narrow, mut long) = ([0.0f32; 2], [0.0f64; 3]);
    assert_eq!(refusal((&mut narrow[..]).into()), "rows of float64 cannot become float32");
    assert!(refusal((&mut long[..]).into()).starts_with("expected 2 elements of float64"));
    Ok(())
}
