//! Launches `centres.cu`. Each function needs the checks of its namesake in `kernels::centres`.

use super::each::{WARP, launch_each};
use super::sources::CENTRES;
use crate::device::Stream;
use crate::device::cuda::{Argument, CudaDevice, Fault};
use crate::error::Result;
use crate::kernels::arguments::centres::{Descent, RowGradient, Selection, bad_index};
use crate::tensor::{TensorView, TensorViewMut};

/// The columns that a thread takes at a time.
const QUAD: usize = 4;

/// `Selection` in `centres.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Parameters {
    indices: u64,
    count: usize,
    table_rows: usize,
    width: usize,
    packed: u64,
    bad_index: Fault,
}

impl Parameters {
    fn new(stream: &Stream, selection: Selection<'_>, matrices: &[&TensorView<'_>]) -> Result<Self> {
        let Selection { indices, count, table_rows, width } = selection;
        let aligned =
            |view: &&TensorView<'_>| view.address().is_multiple_of((QUAD * view.dtype().size()) as u64);
        Ok(Self {
            indices: indices.map_or(0, |indices| indices.address()),
            count,
            table_rows,
            width,
            packed: (width.is_multiple_of(QUAD) && matrices.iter().all(aligned)).into(),
            bad_index: CudaDevice::behind(stream)?.status.fault(bad_index),
        })
    }
}

pub(in crate::kernels) unsafe fn normalise(
    stream: &Stream,
    selection: Selection<'_>,
    table: TensorView<'_>,
    units: TensorViewMut<'_>,
) -> Result<()> {
    let parameters = Parameters::new(stream, selection, &[&table, units.view()])?;
    let arguments: [&dyn Argument; _] = [&parameters, &table.address(), &units.view().address()];
    let name = ["centres_normalise", units.view().dtype().name()];
    // SAFETY: the output has a row for each index, and the kernel reads only rows of the table.
    unsafe { launch_each(stream, &CENTRES, &name, selection.count * WARP, &arguments) }
}

pub(in crate::kernels) unsafe fn normalise_grad(
    stream: &Stream,
    selection: Selection<'_>,
    table: TensorView<'_>,
    units_grad: TensorView<'_>,
    rows_grad: TensorViewMut<'_>,
) -> Result<()> {
    let parameters = Parameters::new(stream, selection, &[&table, &units_grad, rows_grad.view()])?;
    let arguments: [&dyn Argument; _] =
        [&parameters, &table.address(), &units_grad.address(), &rows_grad.view().address()];
    let name = ["centres_normalise_grad", units_grad.dtype().name()];
    // SAFETY: both gradients have a row for each index, and the kernel reads only rows of the table.
    unsafe { launch_each(stream, &CENTRES, &name, selection.count * WARP, &arguments) }
}

pub(in crate::kernels) unsafe fn descend(
    stream: &Stream,
    selection: Selection<'_>,
    descent: Descent,
    RowGradient { positions, values, .. }: RowGradient<'_>,
    table: TensorViewMut<'_>,
    velocity: Option<TensorViewMut<'_>>,
) -> Result<()> {
    let (table, velocity) = (table.into_view(), velocity.map(TensorViewMut::into_view));
    let parameters = Parameters::new(stream, selection, &[&values, &table, &velocity.unwrap_or(table)])?;
    let velocity = velocity.map_or(0, |velocity| velocity.address());
    let arguments: [&dyn Argument; _] =
        [&parameters, &descent, &positions.address(), &values.address(), &table.address(), &velocity];
    let name = ["centres_descend", table.dtype().name()];
    // SAFETY: the velocity is as large as the table, and the kernel checks each row and position.
    unsafe { launch_each(stream, &CENTRES, &name, selection.count * WARP, &arguments) }
}
