//! The one error type.

use std::fmt::{self, Display};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// What went wrong, for callers that react differently to different failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad argument, program, file or flag, or one past a limit.
    Invalid,
    /// A library, device or operator that is needed and absent.
    Unavailable,
    /// The operating system refused something.
    Io,
    /// Too little host or device memory.
    OutOfMemory,
    /// A device or one of its libraries reported a failure.
    Device,
    /// Ranks disagree on a call or a setting.
    Mismatch,
    /// Ranks wait for each other in a cycle.
    Deadlock,
    /// A rank that is needed died, failed or left.
    PeerLost,
    /// A wait reached its deadline.
    Timeout,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Details {
    #[serde(with = "WireKind")]
    kind: ErrorKind,
    message: String,
}

/// Ranks send each other errors. This and the hidden impls keep serde out of the public interface.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum WireKind {
    Invalid,
    Unavailable,
    Io,
    OutOfMemory,
    Device,
    Mismatch,
    Deadlock,
    PeerLost,
    Timeout,
}

#[doc(hidden)]
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

#[doc(hidden)]
impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::deserialize(deserializer).map(Self)
    }
}

/// The result of everything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Makes an error, for operators, devices and engines written outside this crate.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into() }))
    }

    /// What `error!` makes. Names from files reach messages this way, so they are made printable.
    #[cold]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, printable_lines(&message.to_string()))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Puts `place` (a file, an operator, a rank) before the message.
    #[cold]
    pub(crate) fn within(mut self, place: impl Display) -> Self {
        self.0.message = format!("{}: {}", printable(&place.to_string()), self.0.message);
        self
    }

    /// Describes a failed system call; `action` completes "cannot ...".
    #[cold]
    pub(crate) fn io(action: impl Display, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let kind = match cause.kind() {
            std::io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        Self::new(kind, printable(&format!("cannot {action}: {cause}")))
    }
}

/// Builds an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::formatted($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`ErrorKind::Invalid`] error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!(Invalid, $($message)+));
        }
    }};
}

pub(crate) use {ensure, error};

/// The text with control characters and other invisible ones escaped, as `\n` or `\u{1b}`.
pub(crate) fn printable(text: &str) -> String {
    // These stay, so that a message can be passed on without changing again.
    const KEPT: [char; 3] = ['\\', '"', '\''];
    let mut printable = String::with_capacity(text.len());
    for part in text.split_inclusive(KEPT) {
        let plain = part.trim_end_matches(KEPT);
        printable.extend(plain.escape_debug());
        printable += &part[plain.len()..];
    }
    printable
}

/// As [`printable`], but keeps a message's own line breaks. Those are followed by an indent, and are
/// not within a name's backticks, so no name can pass for a message of its own.
pub(crate) fn printable_lines(message: &str) -> String {
    let mut lines = message.split("\n  ");
    let first = lines.next().unwrap_or_default();
    let toggles = |line: &str| line.matches('`').count() % 2 == 1;
    let (mut text, mut is_in_name) = (printable(first), toggles(first));
    for line in lines {
        text += if is_in_name { "\\n  " } else { "\n  " };
        text += &printable(line);
        is_in_name ^= toggles(line);
    }
    text
}

/// The end of a message about an unknown name: the nearest known one, if any is near.
pub(crate) fn suggestion<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LONGEST_NAME: usize = 100;
    if unknown.len() > LONGEST_NAME {
        return String::new();
    }
    let lower = unknown.to_lowercase();
    let scored = known
        .into_iter()
        .map(|name| (strsim::normalized_damerau_levenshtein(&lower, &name.to_lowercase()), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1))) {
        Some((likeness, name)) if likeness >= 0.5 => format!("; did you mean `{name}`?"),
        _ => String::new(),
    }
}

/// "1 rank" or "2 ranks", for messages.
pub(crate) fn count_of_ranks(count: usize) -> String {
    format!("{count} {}", if count == 1 { "rank" } else { "ranks" })
}

/// Joins items with commas, for messages.
pub(crate) fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
