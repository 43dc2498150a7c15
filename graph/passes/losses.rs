//! Substitutes a fused loss where only the loss's own gradient reads `Softmax`.

use std::collections::{BTreeSet, HashMap};

use crate::error::Result;
use crate::graph::Program;
use crate::graph::lower::{Lowered, Slot, Step, filled};
use crate::ops::{OpDesc, Registry};

const LOSSES: [&str; 2] = ["c_softmax_with_cross_entropy", "margin_cross_entropy"];

/// A loss whose `Softmax` nothing but these gradients has read so far.
struct Candidate {
    forward: usize,
    gradients: Vec<usize>,
    /// Logits and Label, and how often each had been written.
    operands: [(usize, usize); 2],
}

pub(in crate::graph) fn fuse(
    lowered: &mut Lowered,
    program: &Program,
    fetched: &BTreeSet<usize>,
) -> Result<()> {
    for Candidate { forward, gradients, operands: [(logits, _), _] } in find(lowered, program, fetched) {
        let log_sum = Some(lowered.variables.len());
        lowered.variables.push(Slot { is_written: true, ..Slot::default() });
        substitute(&mut lowered.steps[forward], program)?.outputs[0] = log_sum;
        for gradient in gradients {
            let step = substitute(&mut lowered.steps[gradient], program)?;
            step.inputs = vec![Some(logits), step.inputs[1], step.inputs[2], log_sum];
        }
    }
    Ok(())
}

fn substitute<'s>(step: &'s mut Step, program: &Program) -> Result<&'s mut Step> {
    let name = format!("fused_{}", step.site.name);
    let desc = OpDesc { name: name.clone(), ..program.ops[step.site.index].clone() };
    step.op = Some(Registry::builtin().create(&desc)?);
    step.rename(name);
    Ok(step)
}

fn find(lowered: &Lowered, program: &Program, fetched: &BTreeSet<usize>) -> Vec<Candidate> {
    let mut writes = vec![0; lowered.variables.len()];
    let (mut by_softmax, mut found) = (HashMap::<usize, Candidate>::new(), Vec::new());
    for (index, step) in lowered.steps.iter().enumerate() {
        for (slot, input) in filled(&step.inputs) {
            let Some(mut candidate) = by_softmax.remove(&input) else { continue };
            let intact = candidate.operands.iter().all(|&(operand, count)| writes[operand] == count);
            if slot == 0 && intact && is_gradient_of(step, &lowered.steps[candidate.forward], program) {
                candidate.gradients.push(index);
                by_softmax.insert(input, candidate);
            }
        }
        let opened = match (&step.inputs[..], &step.outputs[..]) {
            (&[Some(logits), Some(label)], &[Some(softmax), _]) if LOSSES.contains(&&*step.site.name) => {
                let operands = [logits, label].map(|operand| (operand, writes[operand]));
                Some((softmax, Candidate { forward: index, gradients: Vec::new(), operands }))
            }
            _ => None,
        };
        for output in lowered.touched(&step.outputs) {
            writes[output] += 1;
            found.extend(by_softmax.remove(&output));
        }
        by_softmax.extend(opened.filter(|(softmax, _)| {
            let variable = &lowered.variables[*softmax];
            !variable.declared.persistable && !variable.is_aliased()
        }));
    }
    by_softmax.retain(|softmax, _| !fetched.contains(softmax));
    found.extend(by_softmax.into_values());
    found.sort_by_key(|candidate| candidate.forward);
    found
}

/// The fused gradient recomputes the softmax, so its labels, logits and attributes must be the loss's.
fn is_gradient_of(step: &Step, loss: &Step, program: &Program) -> bool {
    let attrs = |step: &Step| {
        let desc = &program.ops[step.site.index];
        step.op.iter().flat_map(|op| &op.def.attrs).map(|attr| desc.attrs.get(attr.name)).collect::<Vec<_>>()
    };
    step.site.name.strip_suffix("_grad") == Some(&loss.site.name)
        && step.inputs[1] == loss.inputs[1]
        && step.inputs.get(3).is_none_or(|logits| *logits == loss.inputs[0])
        && attrs(step) == attrs(loss)
}
