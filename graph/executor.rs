//! Holds a plan's variables and runs its steps on their streams.

use std::sync::{Arc, Mutex, RwLock};

use super::Plan;
use super::lower::{Lowered, Slot, Step};
use super::replay::Replay;
use super::step::{Cell, Layout};
use super::trace::Trace;
use crate::comm::CommHandle;
use crate::device::{HostCallback, Stream, lock};
use crate::error::{Error, Result, ensure, error, suggestion};
use crate::monitor::Marker;
use crate::ops::{Args, OpContext, RingUse};
use crate::tensor::{Tensor, TensorSpec, TensorView};

/// Runs a [`Plan`], any number of times. Persistable variables carry over from run to run.
///
/// ```
/// use ringops::{DType, Executor, OpDesc, Plan, Program, Runtime, Shape, TensorSpec};
///
/// let mut program = Program::new();
/// program.declare_input("x", TensorSpec::new(DType::F32, Shape::new(&[2])?));
/// program.push(OpDesc::new("c_allreduce_max").input("X", "x").output("Out", "peak"));
///
/// let runtime = Runtime::from_env()?;
/// let mut executor = Executor::new(Plan::new(&runtime, &program, &["peak"])?);
/// executor.feed("x", &[1.5_f32, -2.0])?;
/// executor.run()?;
/// assert_eq!(executor.fetch("peak")?.as_slice::<f32>()?, [1.5, -2.0]);
/// # Ok::<(), ringops::Error>(())
/// ```
pub struct Executor<'rt> {
    plan: Plan<'rt>,
    replay: Option<Box<Replay>>,
    calc: Stream,
    cells: Arc<[Cell]>,
    contents: Vec<Contents>,
    steps: Vec<Runner>,
    scratch: Vec<Tensor>,
    trace: Option<Arc<Trace>>,
}

/// What a variable holds between runs.
#[derive(Clone, Copy, PartialEq)]
enum Contents {
    Nothing,
    /// A value that the next run may start from.
    Input,
    Result,
}

enum Runner {
    Calc(Layout),
    /// The marker stands for the step while it may be in flight.
    Comm(Arc<CommStep>, Option<Marker>),
}

/// A step on a comm stream. On the CPU, that stream's thread runs it.
struct CommStep {
    lowered: Arc<Lowered>,
    index: usize,
    ring_id: u32,
    cells: Arc<[Cell]>,
    state: Mutex<CommState>,
}

#[derive(Default)]
struct CommState {
    layout: Layout,
    scratch: Vec<Tensor>,
    /// Set from when the step is queued until it starts.
    order: Option<(CommHandle, Option<Arc<Trace>>)>,
    failure: Option<Error>,
}

impl CommStep {
    fn issue(&self, state: &mut CommState, handle: &CommHandle, trace: Option<&Trace>) -> Result<()> {
        let step = &self.lowered.steps[self.index];
        let label = step.op.as_ref().map(|op| op.label).unwrap_or_default();
        let cx = OpContext::on_comm_stream(self.ring_id, handle, &label);
        let mut run = || {
            state.layout.run((&self.lowered, step, &self.cells), &cx, &mut state.scratch, || {
                Ok(Some(handle.geometry()))
            })
        };
        Trace::span(trace, &step.site, Some(self.ring_id), cx.stream(), &mut run)
            .map_err(|cause| cause.within(&step.site))
    }
}

impl HostCallback for CommStep {
    fn run(&self) {
        let mut state = lock(&self.state);
        if let Some((handle, trace)) = state.order.take() {
            state.failure = handle.in_background(|| self.issue(&mut state, &handle, trace.as_deref())).err();
        }
    }
}

impl<'rt> Executor<'rt> {
    /// An executor whose variables are all unset.
    pub fn new(plan: Plan<'rt>) -> Self {
        let (calc, lowered) = (plan.runtime.calc_stream(), &plan.lowered);
        let buffer = |variable| Cell(RwLock::new(plan.new_buffer(variable)));
        let cells: Arc<[Cell]> = (0..lowered.variables.len()).map(buffer).collect();
        let replay = Replay::new(&plan, &cells).map(Box::new);
        let layout = |step: &Step| Layout::new(step, replay.is_some());
        let runner = |(index, step): (usize, &Step)| match step.ring {
            Some(RingUse::Comm(ring_id)) => {
                let mut state = CommState {
                    layout: layout(step),
                    scratch: Args::new_scratch(&calc),
                    ..CommState::default()
                };
                state.layout.outgrown = calc.device().map(|_| Vec::new());
                let state = Mutex::new(state);
                let step = CommStep {
                    lowered: Arc::clone(lowered),
                    index,
                    ring_id,
                    cells: Arc::clone(&cells),
                    state,
                };
                Runner::Comm(Arc::new(step), None)
            }
            _ => Runner::Calc(layout(step)),
        };
        let steps = lowered.steps.iter().enumerate().map(runner).collect();
        let (contents, scratch) = (vec![Contents::Nothing; cells.len()], Args::new_scratch(&calc));
        Self { plan, replay, calc, cells, contents, steps, scratch, trace: None }
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan<'rt> {
        &self.plan
    }

    /// Whether the last run was launched as one CUDA graph.
    ///
    /// That starts with the third run. A replay gives the same bits, and random operators without a seed draw
    /// anew. A plan is not replayed:
    ///
    /// - with a trace, or with an operator that you have registered;
    /// - if a ring that it uses has several ranks;
    /// - if an operator needs the host: `Cond`, `global_scatter`, `global_gather`, `c_gen_nccl_id`,
    ///   `c_comm_init`, or a sampler with more labels than `num_samples` that leaves out some classes;
    /// - for up to two runs after an input gets another shape, dtype or buffer, as by
    ///   [`Executor::feed_owned`] on the GPU or by [`Executor::take`], and after a ring is made again or a
    ///   flag selects another. New values through [`Executor::feed`] are no change.
    pub fn is_replaying(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| replay.has_graph())
    }

    /// A trace times each step, so they are launched one by one.
    pub(crate) fn record_to(&mut self, trace: Option<Arc<Trace>>) {
        self.replay.take_if(|_| trace.is_some());
        self.trace = trace;
    }

    /// Sets an input to a copy of `tensor`, which is on the CPU or the runtime's place.
    pub fn feed<'t>(&mut self, name: &str, tensor: impl Into<TensorView<'t>>) -> Result<()> {
        let tensor = tensor.into();
        let variable = self.input(name, tensor.spec())?;
        self.contents[variable] = Contents::Nothing;
        let mut cell = self.cells[variable].write();
        if cell.is_shared() && cell.spec() != tensor.spec() {
            *cell = self.plan.new_buffer(variable);
        }
        cell.resize(tensor.spec())?;
        self.calc.copy(tensor, cell.view_mut())?;
        self.contents[variable] = Contents::Input;
        // A copy within a device has only been queued, and the borrow ends here.
        if tensor.as_bytes().is_ok() { Ok(()) } else { self.plan.runtime.monitor.synchronize(&self.calc) }
    }

    /// Sets an input to `tensor`, without a copy if it is on the runtime's place.
    pub fn feed_owned(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        if tensor.place() != self.calc.place() {
            return self.feed(name, &tensor);
        }
        let variable = self.input(name, tensor.spec())?;
        *self.cells[variable].write() = tensor;
        self.contents[variable] = Contents::Input;
        Ok(())
    }

    fn input(&self, name: &str, given: &TensorSpec) -> Result<usize> {
        let lowered = &self.plan.lowered;
        let &variable = self.plan.inputs.get(name).ok_or_else(|| {
            error!(Invalid, "the program has no input `{name}`{}", suggestion(name, self.plan.inputs()))
        })?;
        lowered.variables[variable].accept(given).map(|()| variable)
    }

    /// A copy on the CPU of a variable that the plan fetches, or of a persistable one.
    pub fn fetch(&self, name: &str) -> Result<Tensor> {
        let tensor = self.cells[self.result(name)?].read();
        self.plan.runtime.download(&*tensor)
    }

    /// Moves such a variable out, on the runtime's place and without a copy unless it is part of a
    /// fused buffer.
    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        let variable = self.result(name)?;
        self.contents[variable] = Contents::Nothing;
        let mut cell = self.cells[variable].write();
        if cell.is_shared() {
            return self.plan.runtime.upload(&*cell);
        }
        Ok(std::mem::replace(&mut *cell, self.plan.new_buffer(variable)))
    }

    fn result(&self, name: &str) -> Result<usize> {
        let &variable =
            self.plan.results.get(name).ok_or_else(|| error!(Invalid, "the plan does not fetch `{name}`"))?;
        ensure!(
            self.contents[variable] != Contents::Nothing,
            "variable `{name}` has no value: it has not been fed or computed"
        );
        Ok(variable)
    }

    /// Runs every step, and returns when all streams are done.
    ///
    /// If a step fails while other ranks may be waiting for this one, the runtime is aborted.
    /// A failed run has no results to fetch.
    ///
    /// Where sizes are known, only the first run allocates. On the CPU, the exceptions are the `gemm`
    /// crate's buffer for large matrix products, and a rank that has waited 2 ms and looks for the cause.
    pub fn run(&mut self) -> Result<()> {
        for (variable, contents) in self.plan.lowered.variables.iter().zip(&self.contents) {
            let declared = || variable.declared.spec.map(|spec| format!(", {spec},")).unwrap_or_default();
            ensure!(
                !variable.is_input || *contents == Contents::Input,
                "input `{}`{} was not given",
                variable.name,
                declared()
            );
        }
        let outcome = self.run_steps();
        if let Err(cause) = &outcome {
            self.recover(cause);
        }
        if let Some(trace) = &self.trace {
            trace.read_device_times();
        }
        for (variable, contents) in self
            .plan
            .lowered
            .variables
            .iter()
            .zip(&mut self.contents)
            .filter(|(variable, _)| variable.is_written)
        {
            *contents = match outcome {
                Err(_) => Contents::Nothing,
                Ok(()) if variable.declared.persistable => Contents::Input,
                Ok(()) => Contents::Result,
            };
        }
        outcome
    }

    fn run_steps(&mut self) -> Result<()> {
        let (runtime, mut replay) = (self.plan.runtime, self.replay.take());
        let queued = match &mut replay {
            Some(replay) => replay.queue(runtime, &mut || self.queue_steps()),
            None => self.queue_steps(),
        };
        self.replay = replay;
        queued.and_then(|()| runtime.monitor.synchronize(&self.calc))
    }

    fn queue_steps(&mut self) -> Result<()> {
        let (runtime, lowered, trace) = (self.plan.runtime, &*self.plan.lowered, self.trace.as_deref());
        // Only steps on comm streams share the variables. Without them, nothing needs a lock or a wait.
        if let (Some(cells), None) = (Arc::get_mut(&mut self.cells), trace) {
            for (step, runner) in lowered.steps.iter().zip(&mut self.steps) {
                let (Some(op), Runner::Calc(layout)) = (&step.op, runner) else { continue };
                let cx = OpContext::on_calc_stream(runtime, &self.calc, &op.label);
                let geometry = || {
                    step.ring.map(|ring| Ok(runtime.resolve(ring.id(), &op.label)?.geometry())).transpose()
                };
                let outcome = match layout.run_unlocked(step, op, cells, &cx, &mut self.scratch) {
                    Ok(false) => layout.run((lowered, step, cells), &cx, &mut self.scratch, geometry),
                    outcome => outcome.map(drop),
                };
                outcome.map_err(|cause| cause.within(&step.site))?;
            }
            return Ok(());
        }
        for (index, step) in lowered.steps.iter().enumerate() {
            self.plan.waits[index].iter().try_for_each(|&earlier| self.join(earlier))?;
            let Some(op) = &step.op else { continue };
            let resolve = |ring_id| runtime.resolve(ring_id, &op.label);
            match &mut self.steps[index] {
                Runner::Calc(layout) => {
                    let cx = OpContext::on_calc_stream(runtime, &self.calc, &op.label);
                    let geometry = || step.ring.map(|ring| Ok(resolve(ring.id())?.geometry())).transpose();
                    let mut run =
                        || layout.run((lowered, step, &self.cells), &cx, &mut self.scratch, geometry);
                    Trace::span(trace, &step.site, None, &self.calc, &mut run)
                        .map_err(|cause| cause.within(&step.site))?;
                }
                Runner::Comm(job, marker) => {
                    let handle = resolve(job.ring_id).map_err(|cause| cause.within(&step.site))?;
                    if let (None, Some(queue)) = (&marker, handle.comm_stream().host_queue()) {
                        queue.reserve(lowered.steps.len());
                    }
                    *marker = Some(if self.calc.device().is_some() {
                        handle.wait_compute()?;
                        let issued = job.issue(&mut lock(&job.state), &handle, trace);
                        let end = runtime.monitor.mark(handle.comm_stream())?;
                        // A step that fails may have queued work, which `recover` must join.
                        if issued.is_err() {
                            *marker = Some(end);
                            return issued;
                        }
                        end
                    } else {
                        lock(&job.state).order = Some((handle.clone(), self.trace.clone()));
                        runtime.monitor.submit(handle.comm_stream(), job.clone())?
                    });
                }
            }
        }
        self.plan.waits[lowered.steps.len()].iter().try_for_each(|&earlier| self.join(earlier))
    }

    /// Makes the calc stream wait for a step, unless that ran inline.
    fn join(&self, index: usize) -> Result<()> {
        let Runner::Comm(job, Some(marker)) = &self.steps[index] else { return Ok(()) };
        self.plan.runtime.monitor.order(&self.calc, marker)?;
        lock(&job.state).failure.take().map_or(Ok(()), Err)
    }

    /// Leaves no step in flight, and no peer waiting.
    fn recover(&mut self, cause: &Error) {
        let runtime = self.plan.runtime;
        if runtime.size() > 1 && self.plan.lowered.steps.iter().any(|step| step.ring.is_some()) {
            runtime.abort(cause);
        }
        for runner in &mut self.steps {
            if let Runner::Comm(_, marker) = runner {
                let _ = marker.take().map(|marker| runtime.monitor.order(&self.calc, &marker));
            }
        }
    }
}

impl Slot {
    /// Checks a tensor that is given for this variable against its declaration.
    pub(super) fn accept(&self, given: &TensorSpec) -> Result<()> {
        let Some(declared) = self.declared.spec else { return Ok(()) };
        let fits = declared.dtype == given.dtype && declared.shape.agrees_with(&given.shape);
        ensure!(fits, "input `{}` is {given}, but the program declares {declared}", self.name);
        Ok(())
    }
}
