//! Variables that are views of one buffer, which `coalesce_tensor` makes.

use std::collections::HashSet;
use std::sync::Arc;

use super::Program;
use super::lower::Step;
use super::step::Cell;
use crate::error::{Result, ensure};
use crate::kernels::elementwise::fill;
use crate::ops::{Coalesce, OpContext, OpDesc, Position};

/// Runs a `coalesce_tensor`. Where the views are in place from an earlier run, nothing moves.
pub(super) fn coalesce(op: &Coalesce, step: &Step, cells: &[Cell], cx: &OpContext<'_>) -> Result<()> {
    let [Some(fused), views @ ..] = &step.outputs[..] else { return Ok(()) };
    let input = |member: usize| step.inputs.get(member).copied().flatten();
    let shapes = || op.shapes(step.inputs.iter().flatten().map(|&input| *cells[input].read().spec()));
    let spec = op.fused(shapes())?;

    let count = shapes().count();
    ensure!(count == views.len(), "it has {count} inputs but {} outputs", views.len());

    let mut fused = cells[*fused].write();
    if !fused.is_shared() || *fused.spec() != spec {
        *fused = fused.sibling(spec)?;
        fill(cx.stream(), 0, fused.view_mut())?;
    }
    let mut offset = 0;
    for (member, shape) in shapes().enumerate() {
        let mut part = fused.share(offset, shape?)?;
        offset += op.padded(part.numel());
        if let Some(source) = input(member).filter(|_| op.copies) {
            let source = cells[source].read();
            if source.view().address() != part.view().address() {
                cx.stream().copy(source.view(), part.view_mut())?;
            }
        }
        if let Some(view) = views[member] {
            *cells[view].write() = part;
        }
    }
    op.constant.map_or(Ok(()), |bits| fill(cx.stream(), bits, fused.view_mut()))
}

impl Program {
    /// Variables are handed from a startup program to the main one by value. So where the main one
    /// uses a fused buffer that `startup` makes, it makes the buffer again, from the views' values.
    ///
    /// Returns nothing if this program needs no such change.
    pub(crate) fn with_views_of(&self, startup: &Program) -> Option<Self> {
        let made_here = |op: &OpDesc| op.outputs.get("FusedOutput").cloned().unwrap_or_default();
        startup.ops.iter().find(|op| op.name == "coalesce_tensor")?;
        let own: HashSet<_> = self.ops.iter().flat_map(made_here).collect();
        let used = OpDesc::with_nested(&self.ops)
            .flat_map(|op| op.inputs.values().chain(op.outputs.values()).flatten());
        let used: HashSet<_> = used.filter(|name| !own.contains(*name)).collect();
        let needed = startup
            .ops
            .iter()
            .enumerate()
            .filter(|(_, op)| made_here(op).iter().any(|fused| used.contains(fused)));
        let remade: Vec<_> = needed
            .map(|(index, op)| {
                let mut op = op.clone().attr("copy_data", true).attr("set_constant", false);
                op.inputs.insert("Input".to_owned(), op.outputs.get("Output").cloned().unwrap_or_default());
                op.position =
                    Some(Position { outermost: 0, index, within: " of the startup program".into() });
                op
            })
            .collect();
        let mut program = (!remade.is_empty()).then(|| self.clone())?;
        for name in remade.iter().flat_map(|op| &op.inputs["Input"]) {
            let declared = || startup.variables.get(name).cloned().unwrap_or_default();
            program.variables.entry(name.clone()).or_insert_with(declared).persistable = true;
        }
        // Messages count operators as the file does.
        let within = Arc::<str>::from("");
        for (index, op) in program.ops.iter_mut().enumerate() {
            op.position = Some(Position { outermost: index, index, within: Arc::clone(&within) });
        }
        program.ops.splice(..0, remade);
        Some(program)
    }
}
