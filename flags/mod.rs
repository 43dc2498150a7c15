//! Every `FLAGS_*` setting, in one table.

#![forbid(unsafe_code)]

use std::ffi::OsString;

use lazy_static::lazy_static;

use crate::error::{Result, error, suggestion};

/// A switch that is read from the environment and can be changed at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Flag {
    /// `FLAGS_dynamic_static_unified_comm`: rings live in the context manager, not the legacy table.
    DynamicStaticUnifiedComm,
    /// `FLAGS_deterministic_reduce`: every engine reduces in rank order, and so gives shm's bits.
    /// A ring keeps the value that its first member had when the ring was made.
    DeterministicReduce,
    /// `FLAGS_strict_check`: collectives that ranks make from different lines are a mismatch.
    StrictCheck,
}

struct Row {
    flag: Flag,
    name: &'static str,
    default: bool,
    help: &'static str,
}

/// In the order of [`Flag`]'s variants.
const TABLE: [Row; 3] = [
    Row {
        flag: Flag::DynamicStaticUnifiedComm,
        name: "FLAGS_dynamic_static_unified_comm",
        default: true,
        help: "keep rings in the context manager instead of the legacy per-ring table",
    },
    Row {
        flag: Flag::DeterministicReduce,
        name: "FLAGS_deterministic_reduce",
        default: false,
        help: "reduce in rank order on every engine, so that results have the same bits everywhere",
    },
    Row {
        flag: Flag::StrictCheck,
        name: "FLAGS_strict_check",
        default: false,
        help: "refuse a collective that ranks make from different lines of code",
    },
];

lazy_static! {
    static ref FROM_ENVIRONMENT: Result<Flags> = Flags::read(|name| std::env::var_os(name));
}

impl Flag {
    pub(crate) const COUNT: usize = TABLE.len();

    /// Every flag.
    pub fn all() -> impl Iterator<Item = Flag> {
        TABLE.iter().map(|row| row.flag)
    }

    /// Finds a flag by the name of its environment variable.
    pub fn from_name(name: &str) -> Result<Flag> {
        Self::all().find(|flag| flag.name() == name).ok_or_else(|| {
            let hint = suggestion(name, TABLE.iter().map(|row| row.name));
            error!(Invalid, "unknown flag `{name}`{hint}")
        })
    }

    /// The name of its environment variable.
    pub fn name(self) -> &'static str {
        TABLE[self as usize].name
    }

    /// What turning it on does.
    pub fn help(self) -> &'static str {
        TABLE[self as usize].help
    }
}

/// A value for every [`Flag`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flags([bool; TABLE.len()]);

impl Default for Flags {
    /// The built-in defaults, whatever the environment says.
    fn default() -> Self {
        Self(TABLE.map(|row| row.default))
    }
}

impl Flags {
    /// The values in this process's environment, which is read once.
    pub fn from_env() -> Result<Self> {
        FROM_ENVIRONMENT.clone()
    }

    /// The value of one flag.
    pub fn get(&self, flag: Flag) -> bool {
        self.0[flag as usize]
    }

    /// These values, with one changed.
    #[must_use]
    pub fn with(mut self, flag: Flag, value: bool) -> Self {
        self.0[flag as usize] = value;
        self
    }

    fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        Flag::all().try_fold(Self::default(), |flags, flag| {
            let Some(text) = variable(flag.name()) else {
                return Ok(flags);
            };
            match text.to_str() {
                Some("1" | "true" | "True" | "TRUE") => Ok(flags.with(flag, true)),
                Some("0" | "false" | "False" | "FALSE") => Ok(flags.with(flag, false)),
                _ => Err(error!(
                    Invalid,
                    "{} is {text:?}; use 1, true, True or TRUE, or 0, false, False or FALSE",
                    flag.name()
                )),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unified(text: Option<&str>) -> Result<bool> {
        Ok(Flags::read(|_| text.map(OsString::from))?.get(Flag::DynamicStaticUnifiedComm))
    }

    #[test]
    fn paddles_spellings_are_read() {
        assert!(unified(None).unwrap());
        for text in ["1", "true", "True", "TRUE"] {
            assert!(unified(Some(text)).unwrap());
        }
        for text in ["0", "false", "False", "FALSE"] {
            assert!(!unified(Some(text)).unwrap());
        }
    }

    #[test]
    fn an_unreadable_value_is_an_error() {
        for text in ["", "yes", "on", "t", "2", " 1"] {
            let message = unified(Some(text)).unwrap_err().to_string();
            assert!(message.contains(&format!("unified_comm is {text:?}")), "{message}");
        }
    }

    #[test]
    fn names_find_their_flags() {
        for flag in Flag::all() {
            assert_eq!(Flag::from_name(flag.name()).unwrap(), flag);
        }
        let message = Flag::from_name("dynamic_static_unified_comm").unwrap_err().to_string();
        assert!(message.contains("did you mean `FLAGS_dynamic"), "{message}");
    }
}
