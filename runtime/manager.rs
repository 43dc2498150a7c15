//! The unified path: communication contexts by key.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{RingSpec, Runtime};
use crate::bootstrap::Store;
use crate::comm::Communicator;
use crate::comm::{CommHandle, Ring};
use crate::device::{DeviceContext, Event};
use crate::error::{Result, error};

pub(crate) struct ContextState {
    pub(crate) communicator: Communicator,
    pub(crate) device_context: DeviceContext,
    /// Recorded on the calc stream for the comm stream to wait on, and the reverse.
    pub(crate) compute_event: Event,
    pub(crate) comm_event: Event,
}

impl ContextState {
    /// Passes a new ring's id through `store`, under `key`, and connects.
    pub(super) fn create(
        runtime: &Runtime,
        store: &dyn Store,
        key: &str,
        spec: &RingSpec<'_>,
    ) -> Result<Arc<Self>> {
        let communicator = runtime.connect(&runtime.share_id(store, key, spec)?, spec)?;
        let stream = communicator.calc.sibling();
        let (compute_event, comm_event) = (stream.event()?, stream.event()?);
        Ok(Arc::new(Self {
            communicator,
            device_context: DeviceContext::new(stream),
            compute_event,
            comm_event,
        }))
    }
}

/// A key. One that spells a ring id is kept as a number, so that operators look up no string.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Ring(u32),
    Name(String),
}

impl From<&str> for Key {
    fn from(key: &str) -> Self {
        key.parse()
            .ok()
            .filter(|id: &u32| id.to_string() == key)
            .map_or_else(|| Self::Name(key.to_owned()), Self::Ring)
    }
}

pub(super) type Contexts = BTreeMap<Key, Arc<ContextState>>;

/// The contexts that serve rings while `FLAGS_dynamic_static_unified_comm` is on. A ring's key is
/// its id in decimal.
#[derive(Clone, Copy)]
pub struct CommContextManager<'rt>(pub(super) &'rt Runtime);

impl<'rt> CommContextManager<'rt> {
    /// Makes the device with this index the runtime's place, for contexts created from now on.
    pub fn set_device_id(&self, index: u32) -> Result<()> {
        self.0.select_device(index)
    }

    /// Joins a ring of the runtime's engine as member `rank`; its id goes through `store`. Returns
    /// once all members have joined, or at once if the key is already taken.
    ///
    /// Only the same ranks can use a key of one store again; others need a
    /// [`PrefixStore`](crate::PrefixStore).
    pub fn create_comm_context(&self, store: &dyn Store, key: &str, rank: usize, size: usize) -> Result<()> {
        self.create(store, key, &RingSpec::unlisted(format!("ring {key}"), rank, size))
    }

    pub(crate) fn create(&self, store: &dyn Store, key: &str, spec: &RingSpec<'_>) -> Result<()> {
        if !self.has(key) {
            let state = ContextState::create(self.0, store, &format!("context/{key}"), spec)?;
            self.0.contexts.borrow_mut().insert(key.into(), state);
        }
        Ok(())
    }

    /// Whether a context has this key.
    pub fn has(&self, key: &str) -> bool {
        self.find(&key.into()).is_some()
    }

    /// The context with this key.
    pub fn get(&self, key: &str) -> Result<CommContext<'rt>> {
        let state = self
            .find(&key.into())
            .ok_or_else(|| error!(Invalid, "the context manager has no context `{key}`"))?;
        Ok(CommContext { state, runtime: self.0 })
    }

    #[inline]
    pub(super) fn find(&self, key: &Key) -> Option<Arc<ContextState>> {
        self.0.contexts.borrow().get(key).cloned()
    }

    /// Removes a context, and says whether there was one.
    pub fn release(&self, key: &str) -> bool {
        let removed = self.0.contexts.borrow_mut().remove(&key.into());
        removed.is_some()
    }
}

/// A ring's communicator, with a device context and two events of its own.
#[derive(Clone)]
pub struct CommContext<'rt> {
    pub(super) state: Arc<ContextState>,
    pub(super) runtime: &'rt Runtime,
}

impl<'rt> CommContext<'rt> {
    pub(super) fn home(&self) -> CommHandle {
        CommHandle::Context(Arc::clone(&self.state))
    }

    /// Its rank, size and calls.
    pub fn ring(&self) -> Ring<'rt> {
        Ring::blocking(self.home())
    }

    /// Its comm stream and allocators.
    pub fn device_context(&self) -> &DeviceContext {
        &self.state.device_context
    }
}
