use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock};

use super::event::EventPool;
use super::{Allocator, AllocatorKind, Device, DeviceStream, Event, HostQueue, Place, lock};
use crate::error::{Result, error};

/// An in-order queue of work on one place. Clones name the same queue.
///
/// The CPU's calc stream is the calling thread. A ring's comm stream costs nothing until used.
#[derive(Clone)]
pub struct Stream(Arc<Queue>);

struct Queue {
    place: Place,
    device: Option<DeviceAndEvents>,
    native: OnceLock<Arc<dyn DeviceStream>>,
    host: Option<HostQueue>,
    /// The last result of [`Stream::mark`], with the [`DeviceStream::launch_count`] before it.
    last_mark: Mutex<Option<(u64, Event)>>,
}

type DeviceAndEvents = (Arc<dyn Device>, Arc<EventPool>);

impl Stream {
    fn new(
        place: Place,
        device: Option<DeviceAndEvents>,
        native: OnceLock<Arc<dyn DeviceStream>>,
        host: Option<HostQueue>,
    ) -> Self {
        Self(Arc::new(Queue { place, device, native, host, last_mark: Mutex::default() }))
    }

    /// The CPU's calc stream.
    pub(crate) fn cpu() -> Self {
        Self::new(Place::Cpu, None, OnceLock::new(), None)
    }

    /// The calc stream of `device`.
    pub(crate) fn calc(place: Place, device: Arc<dyn Device>) -> Self {
        let native = OnceLock::from(device.calc_stream());
        let device = Some((Arc::clone(&device), EventPool::new(device)));
        Self::new(place, device, native, None)
    }

    /// A new stream on the same place.
    pub(crate) fn sibling(&self) -> Self {
        let device = self.0.device.clone();
        let host = device.is_none().then(HostQueue::default);
        Self::new(self.0.place, device, OnceLock::new(), host)
    }

    /// A stream on the same device that queues its work on `native`.
    pub(crate) fn sibling_on(&self, native: Arc<dyn DeviceStream>) -> Self {
        Self::new(self.0.place, self.0.device.clone(), OnceLock::from(native), None)
    }

    /// Where its work runs.
    #[inline]
    pub fn place(&self) -> Place {
        self.0.place
    }

    /// The vendor's own stream behind this one, for engines and kernels of that vendor.
    pub fn native<T: DeviceStream>(&self) -> Result<&T> {
        let native: &dyn Any = self.queue()?;
        let wanted = std::any::type_name::<T>();
        native.downcast_ref().ok_or_else(|| error!(Invalid, "a stream on {} is no {wanted}", self.place()))
    }

    pub(crate) fn queue(&self) -> Result<&dyn DeviceStream> {
        if let Some(native) = self.0.native.get() {
            return Ok(&**native);
        }
        let device = self.device().ok_or_else(|| error!(Invalid, "the CPU has no device stream"))?;
        let made = device.create_stream()?;
        Ok(&**self.0.native.get_or_init(|| made))
    }

    #[inline]
    pub(crate) fn device(&self) -> Option<&Arc<dyn Device>> {
        self.0.device.as_ref().map(|(device, _)| device)
    }

    /// The queue behind a CPU comm stream.
    #[inline]
    pub(crate) fn host_queue(&self) -> Option<&HostQueue> {
        self.0.host.as_ref()
    }

    /// Whether it is a CPU comm stream with callbacks left to run.
    #[inline]
    pub(crate) fn has_host_work(&self) -> bool {
        self.host_queue().is_some_and(|queue| !queue.is_idle())
    }

    pub(crate) fn is(&self, other: &Stream) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether it can have work: a comm stream on a device does not exist until used.
    pub(crate) fn is_started(&self) -> bool {
        self.0.native.get().is_some()
    }

    /// Whether a framework is capturing a graph on it.
    pub(crate) fn is_capturing(&self) -> bool {
        self.0.native.get().is_some_and(|native| native.is_capturing())
    }

    pub(crate) fn allocator(&self, kind: AllocatorKind) -> Allocator {
        Allocator::new(kind, self.place(), self.device().cloned())
    }

    /// Takes an event from the device's pool.
    pub(crate) fn event(&self) -> Result<Event> {
        self.0.device.as_ref().map_or(Ok(Event::default()), |(_, pool)| pool.take())
    }

    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        event.native().map_or(Ok(()), |event| self.queue()?.record(event))
    }

    /// An event that stands for the work queued so far.
    pub(crate) fn mark(&self) -> Result<Event> {
        if self.device().is_none() {
            return Ok(Event::default());
        }
        let launches = self.queue()?.launch_count();
        if let Some((_, event)) = lock(&self.0.last_mark).as_ref().filter(|(seen, _)| Some(*seen) == launches)
        {
            return Ok(event.clone());
        }
        let event = self.event()?;
        self.record(&event)?;
        if let Some(launches) = launches {
            *lock(&self.0.last_mark) = Some((launches, event.clone()));
        }
        Ok(event)
    }

    /// Holds later work back until `event` is done, without blocking the host.
    pub(crate) fn wait(&self, event: &Event) -> Result<()> {
        event.native().map_or(Ok(()), |event| self.queue()?.wait(event))
    }

    /// Holds the later work of this device's calc stream back until `event` is done.
    pub(crate) fn calc_waits_for(&self, event: &Event) -> Result<()> {
        self.device().zip(event.native()).map_or(Ok(()), |(device, event)| device.calc_stream().wait(event))
    }

    /// Makes memory that was just allocated usable here: it is ordered on the calc stream.
    pub(crate) fn after_allocation(&self) -> Result<()> {
        let (Some(device), event) = (self.device(), self.event()?) else { return Ok(()) };
        event.native().map_or(Ok(()), |event| device.calc_stream().record(event))?;
        if !self.is_capturing() {
            return self.wait(&event);
        }
        // A graph cannot wait for work outside it. A framework queues nothing else on our calc stream.
        while !event.is_done()? {
            std::thread::yield_now();
        }
        Ok(())
    }
}
