//! Lets variables whose lives do not overlap share a buffer.
//!
//! A life ends when the program has waited for the variable's last use, so sharing adds no wait.

use std::collections::{BTreeSet, HashMap};

use super::Survey;
use crate::graph::lower::{Lowered, filled};
use crate::graph::schedule;

#[derive(Clone, Copy, Default)]
struct Life {
    /// The step before which all its uses are done.
    end: usize,
    /// The same, without its last use.
    earlier_end: usize,
    last_step: usize,
}

/// Renumbers the steps' variables, and returns for each the variable whose buffer it now is in.
pub(in crate::graph) fn share(
    lowered: &mut Lowered,
    survey: Survey,
    fetched: &BTreeSet<usize>,
) -> Vec<usize> {
    let Survey { mut sizes, .. } = survey;
    let lives = lives(lowered);
    let is_temporary = |variable: usize| {
        let slot = &lowered.variables[variable];
        !slot.is_input && !slot.declared.persistable && !slot.is_aliased()
    };
    let mut dies: Vec<_> =
        (0..lives.len()).map(|variable| is_temporary(variable) && !fetched.contains(&variable)).collect();
    let mut hosts: Vec<_> =
        (0..lives.len()).map(|variable| (!is_temporary(variable)).then_some(variable)).collect();
    let mut deaths = vec![Vec::new(); lowered.steps.len() + 1];
    // Free buffers by the power of two of their size, so that a small variable never holds a large one.
    let mut free = HashMap::<Option<u32>, Vec<usize>>::new();
    for (index, step) in lowered.steps.iter().enumerate() {
        for host in deaths[index]
            .iter()
            .filter(|&&variable: &&usize| dies[variable])
            .filter_map(|&variable| hosts[variable])
        {
            free.entry(sizes[host].checked_ilog2()).or_default().push(host);
        }
        // An output that is written in part would show the rest of the input that it overwrites.
        let in_place =
            step.op.as_ref().filter(|_| !step.may_leave_output()).map_or(&[][..], |op| &op.def.in_place);
        for (slot, output) in filled(&step.outputs) {
            if hosts[output].is_some() {
                continue;
            }
            let overwritable =
                in_place.iter().find(|&&(_, to)| to == slot).and_then(|&(from, _)| step.inputs[from]);
            let spent = |&input: &usize| {
                dies[input] && lives[input].last_step == index && lives[input].earlier_end <= index
            };
            let inherited = overwritable.filter(spent).and_then(|input| {
                dies[input] = false;
                hosts[input]
            });
            let host =
                inherited.or_else(|| free.get_mut(&sizes[output].checked_ilog2())?.pop()).unwrap_or(output);
            (hosts[output], sizes[host]) = (Some(host), sizes[host].max(sizes[output]));
            deaths[lives[output].end].push(output);
        }
    }
    let hosts: Vec<_> =
        hosts.into_iter().enumerate().map(|(variable, host)| host.unwrap_or(variable)).collect();
    for step in &mut lowered.steps {
        step.inputs
            .iter_mut()
            .chain(&mut step.outputs)
            .flatten()
            .for_each(|variable| *variable = hosts[*variable]);
    }
    hosts
}

fn lives(lowered: &Lowered) -> Vec<Life> {
    let mut lives = vec![Life::default(); lowered.variables.len()];
    for (index, (step, done)) in lowered.steps.iter().zip(schedule::done_before(lowered)).enumerate() {
        for &variable in step.inputs.iter().chain(&step.outputs).flatten() {
            let Life { end, .. } = lives[variable];
            lives[variable] = Life { end: end.max(done), earlier_end: end, last_step: index };
        }
    }
    lives
}
