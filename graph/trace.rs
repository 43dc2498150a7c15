//! Records when each step ran, and writes that in Chrome's trace format.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::time::{ClockId, clock_gettime};
use serde_json::{json, to_string};

use super::site::Site;
use crate::device::cuda::{CudaDevice, CudaEvent};
use crate::device::{DeviceEvent, Stream, lock};
use crate::error::{Error, Result};

/// A rank records this many steps, and after them only failures.
const MAX_SPANS: usize = 1_000_000;
/// What every trace starts with, and tells it from other files.
const HEAD: &str = "{\"traceEvents\":[";

/// Every rank inserts its events before this, so the file is valid JSON between writers.
fn tail(job: u64) -> String {
    format!("{{}}],\"otherData\":{{\"job\":\"{job:016x}\"}}}}\n")
}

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

    /// Whether the file holds a trace.
    pub(crate) fn is_in(path: &Path) -> bool {
        let mut start = [0; HEAD.len()];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == HEAD.as_bytes()
    }

    /// Adds this rank's events to the file, in which the first rank of `job` replaces an earlier
    /// trace. `failure` is what ended the rank; one that came before any step replaces nothing.
    pub(crate) fn write_to(&self, path: &Path, job: u64, rank: usize, failure: Option<&Error>) -> Result<()> {
        let has_started = failure.is_none() || !lock(&self.state).spans.is_empty();
        let (tail, head) = (tail(job), format!("{HEAD}\n"));
        let write = || {
            if !has_started && !path.exists() {
                return Ok(());
            }
            let mut file =
                OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
            file.lock()?;
            let (len, mut end) = (file.metadata()?.len(), vec![0; tail.len()]);
            let events_end = len.saturating_sub(tail.len() as u64);
            if file.read_exact_at(&mut end, events_end).is_ok() && end == tail.as_bytes() {
                file.seek(SeekFrom::Start(events_end))?;
            } else if !has_started {
                return Ok(());
            } else if len == 0 || Self::is_in(path) {
                file.set_len(0)?;
                file.write_all(head.as_bytes())?;
            } else {
                return Err(io::Error::other("it is not a trace"));
            }
            let mut output = BufWriter::new(file);
            self.write_events(&mut output, rank, failure)?;
            output.write_all(tail.as_bytes())?;
            output.flush()
        };
        write().map_err(|cause| Error::io(format_args!("write {}", path.display()), cause))
    }

    fn write_events(&self, output: &mut impl Write, rank: usize, failure: Option<&Error>) -> io::Result<()> {
        let spans = &lock(&self.state).spans;
        let mut emit = |event: fmt::Arguments<'_>| writeln!(output, "{event},");
        let thread = |ring_id: Option<u32>| ring_id.map_or(0, |ring_id| u64::from(ring_id) + 1);
        let name_of = |kind, tid, name| json!({"ph": "M", "name": kind, "pid": rank, "tid": tid, "args": {"name": name}});
        emit(format_args!("{}", name_of("process_name", 0, format!("rank {rank}"))))?;
        for ring_id in spans.iter().map(|span| span.ring_id).collect::<BTreeSet<_>>() {
            let name =
                ring_id.map_or("calc stream".to_owned(), |ring_id| format!("comm stream of ring {ring_id}"));
            emit(format_args!("{}", name_of("thread_name", thread(ring_id), name)))?;
        }
        // There may be a million, and whoever has pressed Ctrl-C is waiting, so no JSON tree is built.
        for Span { site, ring_id, times: [start, end], failure } in spans {
            let (name, variable) = (to_string(&site.name)?, to_string(&site.variable)?);
            let error = failure.as_ref().map(|failure| format!(r#","error":{}"#, json!(failure.to_string())));
            emit(format_args!(
                r#"{{"ph":"X","name":{name},"pid":{rank},"tid":{},"ts":{start},"dur":{},"args":{{"op":{},"variable":{variable}{}}}}}"#,
                thread(*ring_id),
                end - start,
                site.index,
                error.unwrap_or_default()
            ))?;
        }
        let Some(failure) = failure else { return Ok(()) };
        let args = json!({"error": failure.to_string()});
        emit(format_args!(
            "{}",
            json!({"ph": "i", "s": "p", "name": "failed", "pid": rank, "tid": 0, "ts": now(), "args": args})
        ))
    }
}
