//! The rewrites that make a plan faster or smaller. Each keeps a program free of new waits.

pub(super) mod arena;
pub(super) mod buckets;
pub(super) mod buffers;
pub(super) mod losses;
pub(super) mod streams;

use super::lower::{Lowered, Step};
use super::shapes::{Shapes, Value};
use crate::monitor::Label;
use crate::ops::{CommInit, GenerateId, Registry, RingUse, Traffic};
use crate::runtime::Runtime;
use crate::tensor::Shape;

/// What a dynamic dimension counts as, where a size only guides a choice.
const ASSUMED_DIMENSION: usize = 1 << 16;

/// What the declared inputs tell about a program.
pub(super) struct Survey {
    steps: Vec<Facts>,
    /// The most bytes that each variable is likely to hold.
    sizes: Vec<usize>,
}

#[derive(Default)]
struct Facts {
    /// Empty if they cannot be told.
    calls: Vec<Traffic>,
    /// The likely bytes of its inputs and outputs together.
    bytes: usize,
}

fn likely_bytes(Value { spec, .. }: &Value) -> usize {
    let dims =
        spec.shape.dims().iter().map(|&dim| if dim == Shape::UNKNOWN { ASSUMED_DIMENSION } else { dim });
    dims.fold(spec.dtype.size(), usize::saturating_mul).min(Shape::MAX_NUMEL)
}

impl Survey {
    /// A step that will fail tells nothing here, and reports its fault when it runs.
    pub(super) fn new(lowered: &Lowered, runtime: &Runtime) -> Self {
        let values =
            lowered.variables.iter().map(|variable| Value::declared(variable.declared.spec)).collect();
        let (mut shapes, mut sizes) = (Shapes::new(lowered, values), vec![0; lowered.variables.len()]);
        let survey = |step: &Step| {
            let read: usize =
                step.inputs.iter().flatten().map(|&input| likely_bytes(&shapes.values[input])).sum();
            let handle = step.ring.map(|ring| runtime.find_ring(ring.id()).ok_or(())).transpose();
            let calls = handle
                .ok()
                .and_then(|handle| shapes.infer(step, handle.map(|handle| handle.geometry()), false).ok()?);
            let mut bytes = read;
            for &output in step.outputs.iter().flatten() {
                if calls.is_none() {
                    shapes.values[output] = Value::declared(None);
                }
                let written = likely_bytes(&shapes.values[output]);
                (bytes, sizes[output]) = (bytes + written, written.max(sizes[output]));
            }
            Facts { calls: calls.unwrap_or_default(), bytes }
        };
        Self { steps: lowered.steps.iter().map(survey).collect(), sizes }
    }
}

impl Step {
    /// Whether another rank can hold it up, or be held up by it.
    fn involves_peers(&self) -> bool {
        matches!(self.ring, Some(RingUse::Calc(_) | RingUse::Comm(_)))
            || self.operator::<GenerateId>().is_some()
            || self.operator::<CommInit>().is_some()
    }

    /// Whether its ring exists, and has other members.
    fn has_peers(&self, runtime: &Runtime) -> bool {
        self.ring.and_then(|ring| runtime.find_ring(ring.id())).is_some_and(|handle| handle.geometry().1 > 1)
    }

    /// Whether it is a collective of ours that does nothing else, and no `Cond` can skip.
    fn is_plain_collective(&self, facts: &Facts) -> bool {
        let only_moves = |name| Registry::builtin().get(name).is_some_and(|def| def.runs_anywhere());
        let is_collective =
            matches!(facts.calls[..], [call] if call != Traffic::barrier() && !call.kind.is_point_to_point());
        is_collective
            && (self.bucket.is_some() || self.inputs.iter().flatten().count() == 1)
            && self.op.as_ref().is_some_and(|op| only_moves(op.def.name))
    }

    /// Gives it another name in messages and traces.
    fn rename(&mut self, name: String) {
        if let Some(op) = &mut self.op {
            op.label = Label::new(&name, Some(self.site.index));
        }
        std::sync::Arc::make_mut(&mut self.site).name = name;
    }
}
