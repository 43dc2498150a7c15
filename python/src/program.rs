//! Loading, checking and running programs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyString};
use ringops::{Executor, Plan, PlanOptions, Result, Runtime, Verifier};

use crate::dlpack::{Array, Tensor};
use crate::error::{Outcome, invalid};
use crate::job::Job;
use crate::member::{Executors, Member};
use crate::waiting::{detach, is_interrupted};

type Tensors<'py> = BTreeMap<String, Bound<'py, PyAny>>;

/// One rank's static graph. `str` gives it as TOML.
#[pyclass(frozen, module = "ringops")]
pub struct Program(Arc<ringops::Program>);

fn borrow_all<'a>(tensors: &'a Tensors<'_>) -> Outcome<Vec<(&'a str, Array)>> {
    tensors.iter().map(|(name, tensor)| Ok((&**name, borrow_input(name, tensor)?))).collect()
}

fn borrow_input(name: &str, tensor: &Bound<'_, PyAny>) -> Outcome<Array> {
    Array::borrow(tensor, &["input `", name, "`"].concat())
}

fn lend_all(tensors: BTreeMap<String, ringops::Tensor>) -> Outcome<BTreeMap<String, Tensor>> {
    tensors.into_iter().map(|(name, tensor)| Ok((name, Tensor::new(tensor, None)?))).collect()
}

#[pymethods]
impl Program {
    /// Reads a file in the format that its extension names: .toml, or Paddle's .json or .pdmodel.
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> Outcome<Self> {
        detach(py, || ringops::Program::load(path)).map(|program| Self(Arc::new(program)))
    }

    /// The variables that the file names as its results.
    #[getter]
    fn default_fetch(&self) -> Vec<String> {
        self.0.default_fetch().to_vec()
    }

    /// Reads tensors by name from a .safetensors, .npz or .pdiparams file, a folder of Paddle's
    /// parameter files, or "NAME=FILE" with one of those or a .npy.
    fn load_inputs(&self, py: Python<'_>, path: PathBuf) -> Outcome<BTreeMap<String, Tensor>> {
        lend_all(detach(py, || self.0.load_inputs(path))?)
    }

    fn __str__(&self) -> String {
        self.0.to_toml()
    }
}

/// Takes each rank's program, startup program and inputs. Returns the fields of `ringops.Report`.
#[pyfunction]
pub fn check(
    py: Python<'_>,
    ranks: Vec<(Py<Program>, Option<Py<Program>>, Tensors<'_>)>,
) -> Outcome<(usize, Vec<String>, Vec<String>)> {
    let mut given = Vec::new();
    for (program, startup, inputs) in &ranks {
        let specs: Vec<_> =
            borrow_all(inputs)?.iter().map(|(name, array)| (*name, *array.view().spec())).collect();
        given.push((&program.get().0, startup.as_ref().map(|startup| &startup.get().0), specs));
    }
    detach(py, || {
        let mut verifier = Verifier::new(given.len())?;
        for (index, (program, startup, specs)) in given.into_iter().enumerate() {
            // Asking takes the GIL, which can take milliseconds.
            if index % 64 == 63 && is_interrupted() {
                return Err(invalid("the check was interrupted"));
            }
            verifier.add_rank(program, startup, specs)?;
        }
        let report = verifier.finish()?;
        Ok((
            report.calls(),
            report.undecided().collect(),
            report.opaque_operators().map(str::to_owned).collect(),
        ))
    })
}

/// An executor that its job keeps. `ringops.Executor` documents it.
#[pyclass(frozen, module = "ringops._native")]
pub struct Runner {
    member: Arc<Member>,
    number: u64,
    /// Sorted, and each also as a key for the results.
    fetch: Vec<(String, Py<PyString>)>,
    #[pyo3(get)]
    inputs: Vec<String>,
}

fn with_executors<T: Send>(
    py: Python<'_>,
    member: &Member,
    work: impl FnOnce(&'static Runtime, &mut Executors) -> Result<T> + Send,
) -> Outcome<T> {
    // SAFETY: it is the member's runtime, and this file keeps it only in executors.
    member.rank.run(py, |runtime| unsafe { member.with_executors(runtime, work) })
}

#[pymethods]
impl Runner {
    #[new]
    fn new(
        job: &Bound<'_, Job>,
        program: &Program,
        mut fetch: Vec<String>,
        startup: Option<&Program>,
        optimize: bool,
    ) -> Outcome<Self> {
        let member = Arc::clone(&job.get().0);
        let (number, inputs) = with_executors(job.py(), &member, |runtime, executors| {
            let with_views =
                startup.and_then(|startup| ringops::internal::with_views_of(&program.0, &startup.0));
            let program = with_views.as_ref().unwrap_or(&program.0);
            let prepare = |program: &ringops::Program, fetch: &[String]| {
                Plan::with_options(runtime, program, fetch, PlanOptions::default().optimize(optimize))
                    .map(Executor::new)
            };
            let mut initial = BTreeMap::new();
            if let Some(startup) = startup {
                let names = ringops::internal::handed_on(&startup.0, program, &fetch);
                let mut first = prepare(&startup.0, &names)?;
                first.run()?;
                initial = names
                    .into_iter()
                    .map(|name| first.take(&name).map(|tensor| (name, tensor)))
                    .collect::<Result<_>>()?;
            }
            let mut executor = prepare(program, &fetch)?;
            let inputs: Vec<_> = executor.plan().inputs().map(str::to_owned).collect();
            for (name, tensor) in inputs.iter().filter_map(|name| initial.remove_entry(name)) {
                executor.feed_owned(&name, tensor)?;
            }
            executors.made += 1;
            executors.table.insert(executors.made, executor);
            Ok((executors.made, inputs))
        })?;
        fetch.sort();
        let fetch = fetch.iter().map(|name| (name.clone(), PyString::new(job.py(), name).unbind())).collect();
        Ok(Self { member, number, fetch, inputs })
    }

    /// No other thread has `feed`.
    fn run<'py>(&self, py: Python<'py>, feed: &Bound<'py, PyDict>) -> Outcome<Bound<'py, PyDict>> {
        let borrow = |(name, tensor): (Bound<'py, PyAny>, _)| {
            let name: PyBackedStr = name.extract()?;
            borrow_input(&name, &tensor).map(|array| (name, array))
        };
        let feed: Vec<_> = feed.iter().map(borrow).collect::<Outcome<_>>()?;
        let fetched: Vec<_> = with_executors(py, &self.member, |runtime, executors| {
            let executor = executors.table.get_mut(&self.number).expect("it is kept until this is dropped");
            for (name, array) in &feed {
                array.hand_to(runtime).and_then(|()| executor.feed(name, array.view()))?;
            }
            executor.run()?;
            self.fetch.iter().map(|(name, _)| executor.fetch(name)).collect()
        })?;
        let results = PyDict::new(py);
        for ((_, key), tensor) in self.fetch.iter().zip(fetched) {
            results.set_item(key, Tensor::new(tensor, None)?)?;
        }
        Ok(results)
    }
}

impl Drop for Runner {
    /// If the rank cannot be entered, the executor has ended with it or will.
    fn drop(&mut self) {
        Python::attach(|py| {
            with_executors(py, &self.member, |_, executors| {
                Ok(executors.table.remove(&self.number).is_some())
            })
            .ok()
        });
    }
}
