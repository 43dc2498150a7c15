//! The prefix that a logger, a launcher or a comment puts on every line of a printed program.

/// The text from `start` on, line for line, with no prefixes and no trailing blanks.
///
/// The prefix is what the next line shares with the text before `start` on its own line. A logger that
/// marks only a message's first line leaves nothing to share.
pub(super) fn without_prefixes(text: &str, start: usize) -> String {
    let lead = text[..start].rsplit('\n').next().unwrap_or_default();
    let mut lines = text[start..].lines();
    let mut plain = lines.next().unwrap_or_default().trim_end().to_owned();
    let second = lines.clone().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let prefix = digits_merged(&second[..shared_length(&digits_merged(lead), second)]);
    for line in lines {
        plain.push('\n');
        plain.push_str(line[shared_length(&prefix, line)..].trim_end());
    }
    plain
}

/// With `0` for each number, since times and counters differ from line to line.
fn digits_merged(text: &str) -> Vec<char> {
    let mut pattern: Vec<_> = text.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    pattern.dedup_by(|a, b| (*a, *b) == ('0', '0'));
    pattern
}

/// The number of bytes at the start of `line` that follow `pattern`.
fn shared_length(pattern: &[char], line: &str) -> usize {
    let mut rest = line;
    for &wanted in pattern {
        let after = match wanted {
            '0' => rest.trim_start_matches(|c: char| c.is_ascii_digit()),
            _ => rest.strip_prefix(wanted).unwrap_or(rest),
        };
        if after.len() == rest.len() {
            break;
        }
        rest = after;
    }
    line.len() - rest.len()
}
