//! Operators by name.

use std::collections::BTreeMap;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyList, PyString, PyTuple};
use ringops::internal::{in_place_slots, required_outputs};
use ringops::{AllocatorKind, Attr, DType, OpDesc, Registry};

use crate::dlpack::{Array, ArrayMut, Tensor, mark_written};
use crate::error::{Outcome, invalid};
use crate::job::Job;

type Object<'py> = Bound<'py, PyAny>;

/// A built operator. `ringops.Op` documents it.
#[pyclass(frozen, module = "ringops._native")]
pub struct Operator(pub ringops::Op);

fn scalar(name: &str, value: &Object<'_>) -> PyResult<Attr> {
    if value.is_instance_of::<PyBool>() {
        value.extract().map(Attr::Bool)
    } else if value.is_instance_of::<PyString>() {
        value.extract().map(Attr::Str)
    } else if !value.is_instance_of::<PyFloat>() && value.hasattr("__index__")? {
        value.extract().map(Attr::Int)
    } else {
        value.extract().map(Attr::Float).map_err(|_: PyErr| {
            PyTypeError::new_err(format!(
                "attribute {name} must be a bool, a number, a string or a list of them"
            ))
        })
    }
}

fn attribute(name: &str, value: &Object<'_>) -> PyResult<Attr> {
    if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        return value.try_iter()?.map(|item| scalar(name, &item?)).collect::<PyResult<_>>().map(Attr::List);
    }
    scalar(name, value)
}

#[pymethods]
impl Operator {
    #[new]
    fn new(name: &str, attrs: BTreeMap<String, Object<'_>>) -> Outcome<Self> {
        let mut desc = OpDesc::new(name);
        for (name, value) in &attrs {
            desc = desc.attr(name, attribute(name, value)?);
        }
        Ok(Self(Registry::builtin().create(&desc)?))
    }

    fn run(
        &self,
        job: &Bound<'_, Job>,
        inputs: BTreeMap<String, Object<'_>>,
        outputs: BTreeMap<String, Option<Object<'_>>>,
    ) -> Outcome<BTreeMap<String, Tensor>> {
        let mut read = BTreeMap::new();
        for (slot, tensor) in &inputs {
            read.insert(&**slot, Array::borrow(tensor, &format!("input {slot}"))?);
        }
        let mut written = BTreeMap::new();
        for (slot, tensor) in outputs.iter().filter_map(|(slot, tensor)| Some((slot, tensor.as_ref()?))) {
            written.insert(&**slot, ArrayMut::borrow(tensor, &format!("output {slot}"))?);
        }
        let mut made: Vec<&str> =
            required_outputs(&self.0).filter(|slot| !outputs.contains_key(*slot)).collect();
        made.extend(outputs.iter().filter(|(_, tensor)| tensor.is_none()).map(|(slot, _)| &**slot));
        let in_place = in_place_slots(&self.0).filter(|(input, output)| {
            read.get(input).zip(written.get(output)).is_some_and(|(input, output)| {
                input.overlaps(output)
                    && (input.view().address(), input.view().spec())
                        == (output.view().address(), output.view().spec())
            })
        });
        in_place.inspect(|(input, _)| drop(read.remove(input)));

        let outcome = job.get().0.rank.run(job.py(), |runtime| {
            Array::hand_all_to(runtime, read.values(), written.values())?;
            let context = runtime.device_context();
            let empty =
                || ringops::Tensor::zeros_in(context.allocator(AllocatorKind::Device), DType::F32, &[0]);
            let made = made.iter().map(|&slot| Ok((slot, empty()?)));
            let mut made = made.collect::<ringops::Result<Vec<_>>>()?;
            let mut call =
                read.iter().fold(self.0.call(runtime), |call, (slot, array)| call.input(slot, array.view()));
            for (slot, array) in &mut written {
                let is_shared = in_place.is_some_and(|(_, output)| output == *slot);
                call = if is_shared {
                    call.in_place(array.view_mut())
                } else {
                    call.output(slot, array.view_mut())
                };
            }
            let shapes =
                made.iter_mut().fold(call, |call, (slot, tensor)| call.output(slot, tensor)).run()?;
            Ok((shapes, made, context.stream().clone()))
        });
        for (slot, array) in &written {
            outputs[*slot].iter().try_for_each(|tensor| mark_written(array, tensor, &outcome))?;
        }
        let (shapes, made, stream) = outcome?;

        let shape = |slot| {
            shapes.get(slot).ok_or_else(|| invalid(format!("{} gives no output {slot} here", self.0.name())))
        };
        let filled = written
            .into_iter()
            .map(|(slot, array)| Ok((slot.into(), Tensor::within(array, shape(slot)?.dims())?)));
        let made = made
            .into_iter()
            .map(|(slot, tensor)| Ok((slot.into(), Tensor::new(tensor, Some(stream.clone()))?)));
        filled.chain(made).collect()
    }
}
