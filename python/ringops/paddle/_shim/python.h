// Calls from Paddle's C++ into the package's Python, with tensors as the spans of `_spans.py`.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <iterator>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

namespace paddle::experimental {
// The wheel has this function, but no header for it.
phi::DenseTensor CheckAndTrans2NewContiguousTensor(const phi::DenseTensor&);
}  // namespace paddle::experimental

namespace ringops {

namespace py = pybind11;
using phi::DataType;
using phi::DenseTensor;

// In the order in which the native half numbers them.
constexpr DataType kDataTypes[] = {
    DataType::BOOL,      DataType::INT8,        DataType::UINT8,     DataType::INT32,     DataType::INT64,
    DataType::FLOAT16,   DataType::BFLOAT16,    DataType::FLOAT32,   DataType::FLOAT64,   DataType::INT16,
    DataType::UINT16,    DataType::UINT32,      DataType::UINT64,    DataType::COMPLEX64, DataType::COMPLEX128,
    DataType::FLOAT8_E4M3FN, DataType::UNDEFINED, DataType::FLOAT8_E5M2,
};

[[noreturn]] inline void Refuse(const std::string& message) {
  py::set_error(py::module_::import("ringops").attr("InvalidError"), message.c_str());
  throw py::error_already_set();
}

// Paddle's operators, its autograd and its executor end the process on any exception but their own.
struct PythonError : common::enforce::EnforceNotMet {
  explicit PythonError(const py::error_already_set& raised)
      : EnforceNotMet(common::errors::Unavailable("%s", Describe(raised)), "ringops", 0), raised(raised) {}

  static std::string Describe(const py::error_already_set& raised) {
    return py::str("{}: {}").format(raised.type().attr("__name__"), raised.value());
  }

  py::error_already_set raised;
};

// Runs `body` with the GIL, from any thread.
template <typename Body>
auto InPython(Body body) {
  py::gil_scoped_acquire gil;
  try {
    return body();
  } catch (const py::error_already_set& raised) {
    throw PythonError(raised);
  }
}

// Turns one call's arguments into Python's, and holds their memory.
class Arguments {
 public:
  template <typename Scalar>
  py::object operator()(const Scalar& value) {
    return py::cast(value);
  }

  template <typename Item>
  py::object operator()(const std::vector<Item>& items) {
    py::list list;
    for (const Item& item : items) list.append((*this)(item));
    return std::move(list);
  }

  py::object operator()(DataType dtype) {
    const DataType* found = std::find(std::begin(kDataTypes), std::end(kDataTypes), dtype);
    if (dtype == DataType::UNDEFINED || found == std::end(kDataTypes)) {
      Refuse("a tensor of " + phi::DataTypeToString(dtype) + " cannot be communicated");
    }
    return py::int_(found - std::begin(kDataTypes));
  }

  // A tensor to read.
  py::object operator()(const DenseTensor& tensor) {
    return Span(paddle::experimental::CheckAndTrans2NewContiguousTensor(Checked(tensor)));
  }

  py::object operator()(const DenseTensor* tensor) { return (*this)(*tensor); }

  // A tensor to write.
  py::object operator()(DenseTensor* tensor) {
    if (Checked(*tensor).numel() > 0 && !tensor->meta().is_contiguous()) {
      Refuse("the call would write to a tensor that is not contiguous; pass its contiguous()");
    }
    return Span(*tensor);
  }

  // What keeps the memory of all those tensors allocated.
  py::object Owner() {
    return py::capsule(new Allocations(std::move(held_)), [](void* held) { delete static_cast<Allocations*>(held); });
  }

 private:
  using Allocations = std::vector<std::shared_ptr<phi::Allocation>>;

  static const DenseTensor& Checked(const DenseTensor& tensor) {
    if (tensor.numel() != 0 && !tensor.initialized()) Refuse("a tensor of the call has no memory");
    return tensor;
  }

  py::object Span(const DenseTensor& tensor) {
    py::tuple dims(std::max(tensor.dims().size(), 0));
    for (size_t axis = 0; axis < dims.size(); ++axis) dims[axis] = tensor.dims()[axis];
    held_.push_back(tensor.Holder());
    const auto address = reinterpret_cast<uintptr_t>(tensor.numel() > 0 ? tensor.data() : nullptr);
    return py::make_tuple(address, tensor.numel(), (*this)(tensor.dtype()), dims);
  }

  Allocations held_;
};

}  // namespace ringops
