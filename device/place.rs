use std::fmt;

/// The memory that holds a tensor, and the processor that works on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// The host.
    #[default]
    Cpu,
    /// The NVIDIA GPU with this index.
    Cuda(u32),
    /// Another vendor's device: the name that it was registered under, and its index.
    Custom(&'static str, u32),
}

impl Place {
    /// The device of the same kind that has this index.
    pub(crate) fn with_index(self, index: u32) -> Self {
        match self {
            Place::Cpu => Place::Cpu,
            Place::Cuda(_) => Place::Cuda(index),
            Place::Custom(name, _) => Place::Custom(name, index),
        }
    }

    /// The device's index among those of its kind; 0 for the host.
    pub fn index(self) -> u32 {
        match self {
            Place::Cpu => 0,
            Place::Cuda(index) | Place::Custom(_, index) => index,
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Place::Cpu => f.write_str("cpu"),
            Place::Cuda(index) => write!(f, "cuda:{index}"),
            Place::Custom(name, index) => write!(f, "{name}:{index}"),
        }
    }
}
