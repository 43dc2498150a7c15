//! Shows the user's Python around the lines that a message names.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;
use std::{env, fs};

use super::Mark;
use crate::error::list;
use crate::monitor::{Frame, RankSet};

/// With 0, messages quote no code.
const VARIABLE: &str = "RINGOPS_SHOW_SOURCE";
/// The lines above and below a marked one. The first that keeps the excerpt within its limit is taken.
const CONTEXTS: [(usize, usize); 6] = [(10, 8), (8, 3), (5, 2), (3, 1), (1, 0), (0, 0)];
const MAX_LINES: usize = 32;
const MAX_COLUMNS: usize = 110;
const MAX_FILE_BYTES: u64 = 4 << 20;

/// By line, counted from 0.
type Marks = BTreeMap<usize, BTreeMap<Mark, RankSet>>;

/// By path, each with its short form.
#[derive(Default)]
pub(super) struct Excerpt(BTreeMap<String, (String, Marks)>);

impl Excerpt {
    pub(super) fn mark(&mut self, frame: &Frame, ranks: RankSet, mark: Mark) {
        if !frame.is_library && frame.file.ends_with(".py") && frame.line > 0 {
            let (_, marks) =
                self.0.entry(frame.file.clone()).or_insert_with(|| (frame.short_path(), Marks::new()));
            marks.entry(frame.line as usize - 1).or_default().entry(mark).or_default().extend(ranks.iter());
        }
    }

    /// Leaves out a file that has changed since the job `started`, whose lines would mislead.
    pub(super) fn lines(self, started: SystemTime) -> Vec<String> {
        if env::var_os(VARIABLE).is_some_and(|value| value == "0") {
            return Vec::new();
        }
        let read = |(path, (name, marks)): (String, _)| {
            let facts =
                fs::metadata(&path).ok().filter(|facts| facts.is_file() && facts.len() <= MAX_FILE_BYTES)?;
            let bytes =
                facts.modified().is_ok_and(|time| time <= started).then(|| fs::read(&path).ok())??;
            let lines =
                String::from_utf8_lossy(&bytes).lines().map(|line| line.replace('\t', "    ")).collect();
            Some(File { name, lines, marks })
        };
        let (files, mut lines): (Vec<_>, Vec<_>) =
            (self.0.into_iter().filter_map(read).collect(), Vec::new());
        for context in CONTEXTS {
            lines = files.iter().flat_map(|file| file.show(context)).collect();
            if lines.len() <= MAX_LINES {
                break;
            }
        }
        lines.truncate(MAX_LINES);
        lines
    }
}

struct File {
    name: String,
    lines: Vec<String>,
    marks: Marks,
}

impl File {
    fn show(&self, (above, below): (usize, usize)) -> Vec<String> {
        let mut shown = BTreeSet::new();
        for &line in self.marks.keys().filter(|&&line| line < self.lines.len()) {
            shown.extend(line.saturating_sub(above)..self.lines.len().min(line + 1 + below));
            shown.extend(self.openers(line).take(above));
        }
        let (mut text, mut next) = (Vec::from_iter(shown.first().map(|_| format!("{}:", self.name))), None);
        for line in shown {
            let follows = next.replace(line + 1).is_none_or(|next| next == line);
            text.extend((!follows).then(|| "  ...".to_owned()));
            let code: String = self.lines[line].trim_end().chars().take(MAX_COLUMNS).collect();
            let who = self.marks.get(&line).map(|marks| {
                list(marks.iter().map(|(mark, ranks)| match mark {
                    Mark::Parted => format!("{ranks} when they parted"),
                    Mark::LastCall => format!("last call of {ranks}"),
                    Mark::Now => format!("{ranks} now"),
                }))
            });
            if !code.is_empty() {
                text.push(format!(
                    "{:5} | {code}{}",
                    line + 1,
                    who.map(|who| format!("  <-- {who}")).unwrap_or_default()
                ));
            }
        }
        text
    }

    /// The lines that open the blocks around `line`, innermost first.
    fn openers(&self, line: usize) -> impl Iterator<Item = usize> {
        let indent = |line: usize| self.lines[line].find(|letter: char| !letter.is_whitespace());
        let mut depth = indent(line).unwrap_or(0);
        (0..line).rev().filter(move |&earlier| {
            let is_code = |&start: &usize| start < depth && !self.lines[earlier][start..].starts_with('#');
            indent(earlier).filter(is_code).inspect(|&start| depth = start).is_some()
        })
    }
}
