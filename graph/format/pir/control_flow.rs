//! PIR's regions, restated as blocks that assign to variables, which is how Paddle 2 has them.

use std::collections::HashSet;

use super::json::{Block, Op};
use super::naming::{Call, Step, Storage, assign};
use super::{Translator, Value};
use crate::error::{Result, ensure};
use crate::ops::OpDesc;

impl Translator {
    /// The results of `if` are variables that each branch assigns. Those of `while` are also its
    /// body's arguments, and its condition is one more such variable.
    pub(super) fn control_flow(&mut self, op: &Op, operands: &[Value]) -> Result<()> {
        let results = self.results(op, operands)?;
        let mut yielded = results.clone();
        let (mut inputs, mut arguments) = (vec![("X", operands.concat())], &[][..]);
        match (op.name(), operands.first()) {
            ("if", Some(condition)) => inputs = vec![("Cond", condition.clone())],
            ("while", Some(first)) => {
                let condition = vec![self.temporary(first)];
                yielded.insert(0, condition.clone());
                self.copy(operands, &yielded)?;
                (inputs, arguments) = (vec![("Condition", condition)], &results[..]);
            }
            _ => {}
        }
        for &operand in inputs.iter().flat_map(|(_, members)| members) {
            self.draft.storage[operand].is_read = true;
        }
        let desc = OpDesc { from_paddle: true, ..OpDesc::new(op.name()) };
        self.draft.steps.push(Step::Open(Call { desc, inputs, outputs: vec![("Out", results.concat())] }));
        for region in &op.regions {
            self.draft.steps.push(Step::Block);
            region.blocks.iter().try_for_each(|block| self.block(block, arguments, &yielded))?;
        }
        self.draft.steps.push(Step::Close);
        Ok(())
    }

    fn block(&mut self, block: &Block<Op>, arguments: &[Value], yielded: &[Value]) -> Result<()> {
        for (index, argument) in block.args.iter().chain(&block.kwargs).enumerate() {
            let value = match arguments.get(index) {
                Some(value) => value.clone(),
                None => {
                    vec![self.draft.add(Storage::new(format!("%{}", argument.id), argument.declared.spec()?))]
                }
            };
            self.define(argument.id, value)?;
        }
        for (index, op) in block.ops.iter().enumerate() {
            if op.name() == "yield" {
                let operands = self.operands(op)?;
                self.copy(&operands, yielded)?;
            } else {
                self.translate_at(index, op)?;
            }
        }
        Ok(())
    }

    /// Assigns all values at once: a loop may hand each of two variables to the other.
    fn copy(&mut self, sources: &[Value], targets: &[Value]) -> Result<()> {
        ensure!(
            sources.len() == targets.len(),
            "it hands on {} values, where {} are taken",
            sources.len(),
            targets.len()
        );
        let pairs = sources.iter().zip(targets).flat_map(|(source, target)| source.iter().zip(target));
        let mut pairs: Vec<_> =
            pairs.map(|(&from, &to)| (from, to)).filter(|(from, to)| from != to).collect();
        let overwritten: HashSet<_> = pairs.iter().map(|&(_, to)| to).collect();
        for (from, _) in pairs.iter_mut().filter(|(from, _)| overwritten.contains(from)) {
            let kept = self.temporary(&vec![*from]);
            self.draft.push(assign(*from, kept), None);
            *from = kept;
        }
        pairs.into_iter().for_each(|(from, to)| self.draft.push(assign(from, to), None));
        Ok(())
    }

    fn temporary(&mut self, like: &Value) -> usize {
        let name = format!("%copy{}", self.draft.storage.len());
        self.draft.add(Storage::new(name, self.spec(Some(like))))
    }
}
