//! The extension module behind the `ringops` Python package. `ringops/_native.pyi` is its stub.
//!
//! A call borrows its tensors as [`dlpack::Array`]s, does its work in [`rank::Rank::run`], and
//! returns an [`error::Outcome`]. On a GPU, [`stream::CallerStream`] orders that work.

mod caller;
mod command;
mod dlpack;
mod error;
mod fork;
mod group;
mod job;
mod member;
mod nccl;
mod op;
mod program;
mod rank;
mod ring;
mod sharded;
mod stacks;
mod stream;
mod torch_store;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    fork::count_forks();
    ringops::internal::interrupt_waits_when(waiting::is_interrupted);
    ringops::internal::find_callers_with(waiting::another_thread_may_call);
    ringops::internal::read_stacks_with(stacks::INTERPRETER);
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(command::cpu_domain, module)?)?;
    module.add_class::<sharded::Kernels>()?;
    module.add_function(wrap_pyfunction!(job::get_flag, module)?)?;
    module.add_function(wrap_pyfunction!(job::set_flag, module)?)?;
    module.add_function(wrap_pyfunction!(job::launched_as, module)?)?;
    module.add_function(wrap_pyfunction!(program::check, module)?)?;
    module.add_class::<dlpack::Tensor>()?;
    module.add_class::<job::Job>()?;
    module.add_class::<op::Operator>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<program::Runner>()?;
    module.add_class::<ring::Ring>()?;
    group::register(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
