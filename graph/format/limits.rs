//! Limits on programs. Each loader counts before it builds, so a refusal takes no more memory than
//! the file.

use crate::error::{Result, ensure};

pub(super) const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_OPERATORS: usize = 1_000_000;
const MAX_VARIABLES: usize = 2_000_000;
/// An item is a protobuf field, a JSON value or a TOML token.
const MAX_ITEMS: usize = 16_000_000;
const MAX_BLOCK_DEPTH: usize = 32;

/// `depth` is 0 for the main block.
pub(in crate::graph) fn check_block_depth(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_BLOCK_DEPTH, "blocks are nested past the limit of {MAX_BLOCK_DEPTH} levels");
    Ok(())
}

pub(super) fn check_operators(count: usize) -> Result<()> {
    ensure!(count <= MAX_OPERATORS, "the program is past the limit of {MAX_OPERATORS} operators");
    Ok(())
}

pub(super) fn check_variables(count: usize) -> Result<()> {
    ensure!(count <= MAX_VARIABLES, "the program is past the limit of {MAX_VARIABLES} variables");
    Ok(())
}

pub(super) fn check_items(count: usize) -> Result<()> {
    ensure!(count <= MAX_ITEMS, "the program is past the limit of {MAX_ITEMS} items (names, numbers, lists)");
    Ok(())
}

/// Bounds the names that a file states once and a program repeats wherever they are referred to.
#[derive(Default)]
pub(super) struct NameBudget {
    spent: u64,
}

impl NameBudget {
    /// Accounts for one more copy of `name`.
    pub(super) fn spend(&mut self, name: &str) -> Result<()> {
        self.spend_bytes(size_of::<String>() + name.len())
    }

    pub(super) fn spend_bytes(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes as u64;
        ensure!(
            self.spent <= MAX_FILE_BYTES,
            "the names that operators refer to are past the limit of {} MiB",
            MAX_FILE_BYTES >> 20
        );
        Ok(())
    }
}
