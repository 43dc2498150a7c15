//! The line of the user's code that makes a call.
//!
//! A call carries only a pointer to it, and posts only its [`SiteId`]. A rank publishes the text
//! behind an id once, before the first call from that line.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::Mutex;
use std::{env, fmt};

use serde::{Deserialize, Serialize};

use crate::device::lock;
use crate::error::printable;

/// The most lines of an interpreter's code that a process remembers. Generated code has no end of them.
const MAX_INTERNED: usize = 1 << 14;

thread_local! {
    static CURRENT: Cell<Site> = const { Cell::new(Site::Unknown) };
}

/// One line of a stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    /// Its path, on the rank's host.
    pub file: String,
    /// Counted from 1.
    pub line: u32,
    /// Empty if it is not known.
    pub function: String,
    /// Whether it is an installed package's code, and not the user's.
    pub is_library: bool,
}

/// The path is given from the folder of installed packages, or else from the working directory.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.short_path(), self.line)?;
        if self.function.is_empty() { Ok(()) } else { write!(f, " in {}", quoted(&self.function)) }
    }
}

impl Frame {
    pub(super) fn short_path(&self) -> String {
        let installed = self.file.rsplit_once("-packages/").map(|(_, rest)| rest).filter(|_| self.is_library);
        let local = || self.file.strip_prefix(env::current_dir().ok()?.to_str()?)?.strip_prefix('/');
        quoted(installed.or_else(local).unwrap_or(&self.file))
    }
}

/// A program's own text, made safe within one line of a message. There, a lone backtick would open a name.
pub(crate) fn quoted(text: &str) -> String {
    let text = printable(text);
    if text.matches('`').count() % 2 == 1 { text.replace('`', "'") } else { text }
}

/// Where a call is made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Site {
    /// As for an operator of a program, which has a position instead.
    #[default]
    Unknown,
    /// A line of Rust.
    Rust(&'static Location<'static>),
    /// A line of an interpreter's code, and the lines that led to it.
    Interpreted(&'static Vec<Frame>),
}

impl Site {
    /// The site with these frames, innermost first. Keep it, since this is slow.
    pub fn interpreted(frames: Vec<Frame>) -> Self {
        static INTERNED: Mutex<BTreeSet<&'static Vec<Frame>>> = Mutex::new(BTreeSet::new());
        let mut interned = lock(&INTERNED);
        if !interned.contains(&frames) && !frames.is_empty() && interned.len() < MAX_INTERNED {
            interned.insert(Box::leak(Box::new(frames.clone())));
        }
        interned.get(&frames).map_or(Self::Unknown, |frames| Self::Interpreted(frames))
    }

    /// Makes this the site of the thread's calls and waits, until the result is dropped.
    #[inline]
    pub fn enter(self) -> SiteScope {
        SiteScope(CURRENT.replace(self))
    }

    /// The one that the thread has entered.
    #[inline]
    pub(crate) fn current() -> Self {
        CURRENT.get()
    }

    /// The one that the thread has entered, or else the caller's line.
    #[inline]
    #[track_caller]
    pub(crate) fn here() -> Self {
        match CURRENT.get() {
            Self::Unknown => Self::Rust(Location::caller()),
            entered => entered,
        }
    }

    /// Differs between any two sites of a process. 0 if it is unknown.
    #[inline]
    pub(super) fn address(self) -> usize {
        match self {
            Self::Unknown => 0,
            Self::Rust(location) => std::ptr::from_ref(location).addr(),
            Self::Interpreted(frames) => std::ptr::from_ref(frames).addr(),
        }
    }

    pub(crate) fn innermost(self) -> Option<Frame> {
        self.frames().into_iter().next()
    }

    pub(super) fn frames(self) -> Vec<Frame> {
        match self {
            Self::Unknown => Vec::new(),
            Self::Rust(location) => {
                let (file, line) = (location.file().to_owned(), location.line());
                vec![Frame { file, line, function: String::new(), is_library: false }]
            }
            Self::Interpreted(frames) => frames.clone(),
        }
    }
}

/// See [`Site::enter`].
#[must_use = "the site holds until this is dropped"]
pub struct SiteScope(Site);

impl Drop for SiteScope {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

/// A hash of a site's lines in 31 bits, or 0 for an unknown one. It leaves folders out, so it is the
/// same on hosts that keep the code in different places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct SiteId(pub(super) u32);

impl SiteId {
    pub(super) const UNKNOWN: Self = Self(0);

    pub(super) fn of(frames: &[Frame]) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        for Frame { file, line, function, .. } in frames {
            let name = file.rsplit('/').next().unwrap_or_default();
            hasher.update(format!("{name}:{line}:{function}\n").as_bytes());
        }
        Self((hasher.finalize() >> 1).max(1))
    }
}

/// The ids of the sites that a ring's recent calls came from.
pub(crate) struct SiteCache([(usize, SiteId); 64]);

impl Default for SiteCache {
    fn default() -> Self {
        Self([Default::default(); _])
    }
}

impl SiteCache {
    #[inline(always)]
    pub(crate) fn id_of(&mut self, site: Site, publish: impl FnOnce(Site) -> SiteId) -> SiteId {
        let address = site.address();
        let entry = &mut self.0[address / 8 % 64];
        if entry.0 != address {
            *entry = (address, publish(site));
        }
        entry.1
    }
}
