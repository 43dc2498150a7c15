//! The unified path: communication contexts by key.

#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use super::Runtime;
use crate::bootstrap::Store;
use crate::comm::{CommHandle, Ring, RingSpec};
use crate::device::{DeviceContext, lock};
use crate::error::{Result, error};

pub(super) struct Context {
    pub(super) handle: CommHandle,
    pub(super) device_context: DeviceContext,
}

impl Context {
    /// Passes a new ring's id through `store`, under `key`, and connects.
    pub(super) fn create(
        runtime: &Runtime,
        store: &dyn Store,
        key: &str,
        spec: &RingSpec<'_>,
    ) -> Result<Arc<Self>> {
        let id = runtime.share_id(store, key, spec)?;
        let communicator = runtime.connect(&*runtime.backend, runtime.calc_stream(), &id, spec)?;
        let stream = communicator.calc.sibling();
        let handle = CommHandle::new(communicator, stream.clone(), Some([stream.event()?, stream.event()?]));
        Ok(Arc::new(Self { handle, device_context: DeviceContext::new(stream) }))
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

/// The contexts that serve rings while `FLAGS_dynamic_static_unified_comm` is on. A ring's key is
/// its id in decimal.
#[derive(Clone, Copy)]
pub struct CommContextManager<'rt>(pub(super) &'rt Runtime);

impl CommContextManager<'_> {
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
            let context = Context::create(self.0, store, &format!("context/{key}"), spec)?;
            let _replaced = lock(&self.0.rings).contexts.insert(key.into(), context);
        }
        Ok(())
    }

    /// Whether a context has this key.
    pub fn has(&self, key: &str) -> bool {
        lock(&self.0.rings).contexts.contains_key(&key.into())
    }

    /// The context with this key.
    pub fn get(&self, key: &str) -> Result<CommContext<'static>> {
        let context = lock(&self.0.rings).contexts.get(&key.into()).cloned();
        let context = context.ok_or_else(|| error!(Invalid, "the context manager has no context `{key}`"))?;
        Ok(CommContext(context, PhantomData))
    }

    /// Removes a context, and says whether there was one.
    pub fn release(&self, key: &str) -> bool {
        let removed = lock(&self.0.rings).contexts.remove(&key.into());
        removed.is_some()
    }
}

/// A ring's communicator, with a device context and two events of its own.
#[derive(Clone)]
pub struct CommContext<'rt>(Arc<Context>, PhantomData<&'rt ()>);

impl CommContext<'_> {
    /// Its rank, size and calls.
    pub fn ring(&self) -> Ring<'static> {
        Ring::blocking(self.0.handle.clone())
    }

    /// Its comm stream and allocators.
    pub fn device_context(&self) -> &DeviceContext {
        &self.0.device_context
    }
}
