//! Typed access to environment variables.

use std::num::NonZeroU16;
use std::str::FromStr;

use crate::bootstrap::Endpoint;
use crate::error::{Result, error};

/// Looks a variable up by name.
pub(super) type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// An environment, in which an empty variable counts as unset.
pub(super) struct Variables<'a>(pub(super) Environment<'a>);

impl Variables<'_> {
    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|text| !text.is_empty())
    }

    pub(super) fn is_set(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    /// `expected` completes "... is not ...".
    pub(super) fn parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let parse =
            |text: String| text.parse().map_err(|_| error!(Invalid, "{name} is {text:?}, not {expected}"));
        self.text(name).map(parse).transpose()
    }

    pub(super) fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.parsed(name, "a whole number")
    }

    pub(super) fn endpoint(&self, name: &str) -> Result<Option<Endpoint>> {
        self.parsed(name, "HOST:PORT")
    }

    pub(super) fn master_port(&self) -> Result<Option<u16>> {
        Ok(self.parsed("MASTER_PORT", "a port from 1 to 65535")?.map(NonZeroU16::get))
    }
}
