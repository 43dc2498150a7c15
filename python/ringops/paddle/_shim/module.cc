// The extension module that `_build.py` compiles against the installed Paddle. It only translates types.

#include "kernels.h"
#include "process_group.h"

PYBIND11_MODULE(_shim, module) {
  namespace py = pybind11;
  using Base = phi::distributed::ProcessGroup;

  if (!py::detail::get_type_info(typeid(Base))) throw py::import_error("this Paddle has another pybind11 ABI");
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const ringops::PythonError& error) {
      py::set_error(error.raised.type(), error.raised.value());
    }
  });

  py::class_<ringops::Output>(module, "Output").def("allocate", &ringops::Output::Allocate);
  module.def("add_ring", ringops::AddRing);
  module.def("register_kernels", ringops::RegisterKernels);
  module.def("process_group", [](py::object group, int rank, int size, int id) -> std::shared_ptr<Base> {
    return std::make_shared<ringops::ProcessGroup>(group, rank, size, id);
  });
}
