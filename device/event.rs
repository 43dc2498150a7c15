//! Events, and the pool that spares the cost of making them.

use std::sync::{Arc, Mutex};

use super::{Device, DeviceEvent, lock};
use crate::error::Result;

pub(super) struct EventPool {
    device: Arc<dyn Device>,
    idle: Mutex<Vec<Arc<dyn DeviceEvent>>>,
}

impl EventPool {
    pub(super) fn new(device: Arc<dyn Device>) -> Arc<Self> {
        Arc::new(Self { device, idle: Mutex::default() })
    }

    pub(super) fn take(self: &Arc<Self>) -> Result<Event> {
        let reused = lock(&self.idle).pop();
        let event = reused.map_or_else(|| self.device.create_event().map(Arc::from), Ok)?;
        Ok(Event(Some((event, Arc::clone(self)))))
    }
}

/// A pooled event; record it before use. On the CPU, whose calc stream is the calling thread,
/// it is always done. Clones name the same event.
#[derive(Clone, Default)]
pub(crate) struct Event(Option<(Arc<dyn DeviceEvent>, Arc<EventPool>)>);

impl Event {
    pub(super) fn native(&self) -> Option<&dyn DeviceEvent> {
        self.0.as_ref().map(|(event, _)| &**event)
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        self.native().map_or(Ok(true), DeviceEvent::is_done)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some((event, pool)) = self.0.take().filter(|(event, _)| Arc::strong_count(event) == 1) {
            lock(&pool.idle).push(event);
        }
    }
}
