//! Records when each step ran, and writes that in Chrome's trace format.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

use super::site::Site;
use crate::device::cuda::{CudaDevice, CudaEvent};
use crate::device::{DeviceEvent, Stream, lock};
use crate::error::{Error, Result};

/// A rank records this many steps, and after them only failures.
const MAX_SPANS: usize = 1_000_000;
/// Every rank inserts its events before this, so the file is valid JSON between writers.
const TAIL: &str = "{}]}\n";

/// One rank's recorded steps.
pub(crate) struct Trace {
    state: Mutex<State>,
    /// On a GPU, an event and the host's time when it passed.
    origin: Option<(CudaEvent, f64)>,
}

#[derive(Default)]
struct State {
    spans: Vec<Span>,
    /// Spans whose times are still the host's, with the events that have the GPU's.
    on_device: Vec<(usize, [CudaEvent; 2])>,
}

struct Span {
    site: Arc<Site>,
    /// The ring whose comm stream it ran on.
    ring_id: Option<u32>,
    times: [f64; 2],
    failure: Option<Error>,
}

/// Microseconds on a clock that all processes of a host share.
fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

fn device_time(stream: &Stream) -> Option<CudaEvent> {
    let event = stream.device().and_then(CudaDevice::of)?.timed_event().ok()?;
    stream.queue().ok()?.record(&event).ok().map(|()| event)
}

impl Trace {
    /// `calc` must be idle.
    pub(crate) fn new(calc: &Stream) -> Arc<Self> {
        let origin = device_time(calc).map(|event| {
            while matches!(event.is_done(), Ok(false)) {}
            (event, now())
        });
        Arc::new(Self { state: Mutex::default(), origin })
    }

    /// Runs a step, and records it if there is a trace.
    #[inline]
    pub(super) fn span(
        trace: Option<&Self>,
        site: &Arc<Site>,
        ring_id: Option<u32>,
        stream: &Stream,
        step: &mut impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let start = trace.map(|_| (now(), device_time(stream)));
        let outcome = step();
        if let Some((trace, (start, first))) = trace.zip(start) {
            let span = Span {
                site: Arc::clone(site),
                ring_id,
                times: [start, now()],
                failure: outcome.clone().err(),
            };
            let mut state = lock(&trace.state);
            let index = state.spans.len();
            if index < MAX_SPANS || outcome.is_err() {
                state.on_device.extend(first.zip(device_time(stream)).map(|events| (index, events.into())));
                state.spans.push(span);
            }
        }
        outcome
    }

    /// Replaces the host's times with the GPU's, for the steps that it has finished.
    pub(super) fn read_device_times(&self) {
        let (Some((origin, base)), state) = (&self.origin, &mut *lock(&self.state)) else { return };
        for (index, events) in state.on_device.drain(..) {
            if let [Ok(start), Ok(end)] = events.map(|event| event.seconds_since(origin)) {
                state.spans[index].times = [base + start * 1e6, base + end * 1e6];
            }
        }
    }

    /// Starts a trace with no events.
    pub(crate) fn create_file(path: &Path) -> Result<()> {
        std::fs::write(path, format!("{{\"traceEvents\":[\n{TAIL}"))
            .map_err(|cause| Error::io(format_args!("write {}", path.display()), cause))
    }

    /// Adds this rank's events to that file. `failure` is what ended the rank.
    pub(crate) fn append_to(&self, path: &Path, rank: usize, failure: Option<&Error>) -> Result<()> {
        let file = OpenOptions::new().write(true).open(path);
        file.and_then(|file| self.write(file, rank, failure))
            .map_err(|cause| Error::io(format_args!("write {}", path.display()), cause))
    }

    fn write(&self, mut file: File, rank: usize, failure: Option<&Error>) -> io::Result<()> {
        file.lock()?;
        file.seek(SeekFrom::End(-(TAIL.len() as i64)))?;
        let (mut output, spans) = (BufWriter::new(file), &lock(&self.state).spans);
        let mut emit = |event| writeln!(output, "{event},");
        let thread = |ring_id: Option<u32>| ring_id.map_or(0, |ring_id| u64::from(ring_id) + 1);
        emit(
            json!({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": format!("rank {rank}")}}),
        )?;
        for ring_id in spans.iter().map(|span| span.ring_id).collect::<BTreeSet<_>>() {
            let name =
                ring_id.map_or("calc stream".to_owned(), |ring_id| format!("comm stream of ring {ring_id}"));
            emit(
                json!({"ph": "M", "name": "thread_name", "pid": rank, "tid": thread(ring_id), "args": {"name": name}}),
            )?;
        }
        for Span { site, ring_id, times: [start, end], failure } in spans {
            let mut args = json!({"op": site.index, "variable": site.variable});
            if let Some(failure) = failure {
                args["error"] = failure.to_string().into();
            }
            emit(
                json!({"ph": "X", "name": site.name, "pid": rank, "tid": thread(*ring_id), "ts": start, "dur": end - start, "args": args}),
            )?;
        }
        if let Some(failure) = failure {
            emit(
                json!({"ph": "i", "s": "p", "name": "failed", "pid": rank, "tid": 0, "ts": now(), "args": {"error": failure.to_string()}}),
            )?;
        }
        output.write_all(TAIL.as_bytes())?;
        output.flush()
    }
}
