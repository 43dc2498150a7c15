// CPU kernels that pass their ring and their arguments to the function of `_kernels.py` with their name.
//
// Most of these kernels have no argument for the ring. In dygraph, Paddle puts the ring's context on the
// device's before each call. Its executors do that only once on the CPU, so that all operators would get the
// first one's ring. There, `ring_id` is made the kernel's last attribute.
#pragma once

#include <map>

#include "paddle/fluid/pir/dialect/operator/interface/op_yaml_info.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/compat/op_utils.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/kernel_registry.h"
#include "python.h"

namespace ringops {

struct RingContext : phi::distributed::CommContext {
  explicit RingContext(int id) : CommContext(0, 1), id(id) {}
  const int id;
};

// Lets dygraph's operators name this ring.
inline void AddRing(int id) {
  auto& manager = phi::distributed::CommContextManager::GetInstance();
  if (!manager.Has(std::to_string(id))) manager.Emplace(std::to_string(id), std::make_unique<RingContext>(id));
}

// A kernel's output, which Python gives a dtype and a shape.
struct Output {
  py::object Allocate(size_t dtype, const py::sequence& sizes) const {
    std::vector<int64_t> dims;
    for (const py::handle size : sizes) dims.push_back(size.cast<int64_t>());
    tensor->Resize(common::make_ddim(dims));
    phi::DeviceContextPool::Instance().Get(phi::CPUPlace())->Alloc(tensor, kDataTypes[dtype]);
    return Arguments()(tensor);
  }

  DenseTensor* tensor;
};

// `_kernels.run`, which is never released.
inline py::handle run_kernel;

using In = const DenseTensor&;
using Ins = const std::vector<const DenseTensor*>&;
using Out = DenseTensor*;
using Outs = std::vector<DenseTensor*>;
using Dims = const std::vector<int>&;

class KernelArguments {
 public:
  template <typename Value>
  void Add(const Value& value) {
    list.append(convert_(value));
  }

  void Add(Out tensor) { list.append(tensor ? py::cast(Output{tensor}) : py::none()); }

  void Add(const Outs& tensors) {
    KernelArguments each;
    for (Out tensor : tensors) each.Add(tensor);
    list.append(each.list);
  }

  py::list list;

 private:
  Arguments convert_;
};

// Takes the arguments of one type from an executor's context, in order.
class ContextReader {
 public:
  explicit ContextReader(phi::KernelContext* context) : context_(*context) {}

  template <typename Type>
  void Read(KernelArguments& arguments) {
    if constexpr (std::is_same_v<Type, In>) {
      arguments.Add(context_.InputAt<DenseTensor>(context_.InputRangeAt(inputs_++).first));
    } else if constexpr (std::is_same_v<Type, Ins>) {
      const auto [start, end] = context_.InputRangeAt(inputs_++);
      arguments.Add(context_.InputsBetween<DenseTensor>(start, end));
    } else if constexpr (std::is_same_v<Type, Out>) {
      arguments.Add(context_.MutableOutputAt<DenseTensor>(context_.OutputRangeAt(outputs_++).first));
    } else if constexpr (std::is_same_v<Type, Outs>) {
      const auto [start, end] = context_.OutputRangeAt(outputs_++);
      arguments.Add(context_.MutableOutputBetween<DenseTensor>(start, end));
    } else {
      arguments.Add(context_.AttrAt<std::decay_t<Type>>(attributes_++));
    }
  }

  // After all the others.
  py::object Ring() const {
    return attributes_ < context_.AttrsSize() ? py::cast(context_.AttrAt<int>(attributes_)) : py::none();
  }

 private:
  phi::KernelContext& context_;
  size_t inputs_ = 0, attributes_ = 0, outputs_ = 0;
};

// `Name` is a type of its own for each kernel, since dygraph calls a plain function.
template <typename Name, typename... Types>
class Kernel {
 public:
  // Replaces the CPU kernels of this name, for all dtypes.
  static void Register(const char* name, bool has_ring) {
    name_ = name;
    auto& kernels = phi::KernelFactory::Instance().kernels()[name];
    for (DataType dtype : kDataTypes) {
      if (dtype == DataType::UNDEFINED) continue;
      const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype);
      phi::Kernel kernel(FromExecutor, reinterpret_cast<void*>(FromDygraph));
      phi::SetKernelArgsDef({std::type_index(typeid(Types))...}, key, kernel.mutable_args_def());
      if (has_ring) kernel.mutable_args_def()->AppendAttribute(phi::AttributeType::INT32);
      kernels[key] = kernel;
    }
  }

 private:
  static void FromDygraph(const phi::DeviceContext& device, Types... values) {
    const auto* ring = dynamic_cast<const RingContext*>(device.GetCommContext());
    // No later operator may take it for its own.
    const_cast<phi::DeviceContext&>(device).SetCommContext(nullptr);
    InPython([&] {
      KernelArguments arguments;
      (arguments.Add(values), ...);
      run_kernel(name_, ring ? py::cast(ring->id) : py::none(), arguments.list);
    });
  }

  static void FromExecutor(phi::KernelContext* context) {
    InPython([&] {
      KernelArguments arguments;
      ContextReader reader(context);
      (reader.Read<Types>(arguments), ...);
      run_kernel(name_, reader.Ring(), arguments.list);
    });
  }

  static inline const char* name_;
};

inline void SetSignature(const std::string& op, phi::ArgumentMappingFn signature) {
  auto& signatures = phi::OpUtilsMap::Instance();
  signatures.InsertArgumentMappingFn(op, signature);
  *const_cast<phi::ArgumentMappingFn*>(signatures.GetArgumentMappingFn(op)) = signature;
}

// For the executor of a ProgramDesc.
inline void PassRingOfOperator(const std::string& op) {
  const phi::ArgumentMappingFn* mapping = phi::OpUtilsMap::Instance().GetArgumentMappingFn(op);
  SetSignature(op, [op, original = mapping ? *mapping : nullptr](const phi::ArgumentMappingContext& context) {
    auto signature = original ? original(context) : phi::DefaultKernelSignatureMap::Instance().Get(op);
    signature.attr_names.push_back("ring_id");
    return signature;
  });
}

// For the executor of PIR. Not every operator is there, or has a form that works in place.
inline void PassRingOfPirOperator(const std::string& op) {
  static std::map<std::string, OpInfoTuple> changed;
  for (const std::string& name : {"pd_op." + op, "pd_op." + op + "_"}) {
    const pir::OpInfo info = pir::IrContext::Instance()->GetRegisteredOpInfo(name);
    if (!info) continue;
    auto* interface = info.GetInterfaceImpl<paddle::dialect::OpYamlInfoInterface>();
    OpInfoTuple& description = changed[name] = interface->get_op_info_(name);
    std::get<paddle::dialect::OpRunTimeInfo>(description).kernel_param.push_back("ring_id");
    interface->get_op_info_ = [](const std::string& name) { return changed.at(name); };
  }
}

// The kernels of `op` cannot be replaced from outside Paddle, so it gets those of `signature`.
inline void Redirect(const char* op, const phi::KernelSignature& signature) {
  phi::KernelFactory::Instance().kernels().erase(op);
  SetSignature(op, [signature](const phi::ArgumentMappingContext&) { return signature; });
}

#define RINGOPS_KERNEL(name, ...)                                    \
  Kernel<struct name##_kernel, __VA_ARGS__>::Register(#name, true);  \
  PassRingOfOperator(#name);                                         \
  PassRingOfPirOperator(#name)

inline void RegisterKernels(py::object run) {
  run_kernel = run.release();
  RINGOPS_KERNEL(all_gather, In, int, Out);
  RINGOPS_KERNEL(all_reduce, In, int, Out);
  RINGOPS_KERNEL(all_to_all, In, Out);
  RINGOPS_KERNEL(barrier, In, Out);
  RINGOPS_KERNEL(broadcast, In, int, Out);
  RINGOPS_KERNEL(c_allreduce_sum, In, int, bool, bool, Out);
  RINGOPS_KERNEL(c_concat, In, int, int, int, bool, bool, Out);
  RINGOPS_KERNEL(c_identity, In, int, bool, bool, Out);
  RINGOPS_KERNEL(c_scatter, In, int, int, int, bool, Out);
  RINGOPS_KERNEL(c_softmax_with_cross_entropy, In, In, int64_t, int, int, Out, Out);
  RINGOPS_KERNEL(c_softmax_with_cross_entropy_grad, In, In, In, int64_t, int, int, Out);
  RINGOPS_KERNEL(c_split, In, int, int, bool, Out);
  RINGOPS_KERNEL(class_center_sample, In, int, int, int, int, int, bool, int, Out, Out);
  RINGOPS_KERNEL(global_gather, In, In, In, Out);
  RINGOPS_KERNEL(global_scatter, In, In, In, Out);
  RINGOPS_KERNEL(margin_cross_entropy, In, In, bool, int, int, int, float, float, float, float, Out, Out);
  RINGOPS_KERNEL(margin_cross_entropy_grad, In, In, In, In, bool, int, int, int, float, float, float, float, Out);
  RINGOPS_KERNEL(mp_allreduce_sum, In, Out);
  RINGOPS_KERNEL(p_recv, int, DataType, Dims, bool, Out);
  RINGOPS_KERNEL(p_send, In, int, bool);
  RINGOPS_KERNEL(partial_allgather, In, int, int, Out);
  RINGOPS_KERNEL(partial_recv, int, DataType, Dims, int, int, Out);
  RINGOPS_KERNEL(partial_send, In, int, int, int);
  RINGOPS_KERNEL(reduce, In, int, int, Out);
  RINGOPS_KERNEL(reduce_scatter, In, int, Out);
  Kernel<struct sync_calc_kernel, In, Out>::Register("sync_calc_stream", false);
  Kernel<struct sync_comm_kernel, Ins, int, Outs>::Register("sync_comm_stream", false);
  Redirect("send_v2", {"p_send", {"X"}, {"peer", "dynamic_shape", "ring_id"}, {}});
  Redirect("recv_v2", {"p_recv", {}, {"peer", "dtype", "out_shape", "dynamic_shape", "ring_id"}, {"Out"}});
}

}  // namespace ringops
