//! `ringops check`

use clap::Args;

use super::programs::{Aim, Programs};
use crate::Result;
use crate::error::{list, printable};

const NOTES_SHOWN: usize = 20;

#[derive(Args)]
pub(super) struct Check {
    #[command(flatten)]
    programs: Programs,
    /// The number of ranks
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    nproc: u32,
}

impl Check {
    pub(super) fn execute(&self) -> Result<String> {
        let report = self.programs.verify(self.nproc as usize, Aim::Check)?;
        let undecided: Vec<_> = report.undecided().collect();
        let mut text: String =
            undecided.iter().take(NOTES_SHOWN).map(|note| format!("undecided: {note}\n")).collect();
        if undecided.len() > NOTES_SHOWN {
            text += &format!("undecided: {} more\n", undecided.len() - NOTES_SHOWN);
        }
        let opaque = list(report.opaque_operators().map(printable));
        if !opaque.is_empty() {
            text += &format!(
                "note: ringops cannot run these as they are used, so their declared shapes were trusted: {opaque}\n"
            );
        }
        let rest =
            if undecided.is_empty() { "" } else { ", but what is listed as undecided was not checked" };
        Ok(text
            + &format!(
                "ok: no fault found (ranks: {}, calls matched: {}){rest}\n",
                self.nproc,
                report.calls()
            ))
    }
}
