// A process group that passes each call to the method of `_group.Group` with that name.
#pragma once

#include "paddle/fluid/distributed/collective/process_group_with_stream.h"
#include "paddle/phi/backends/context_pool.h"
#include "python.h"

namespace ringops {

namespace dist = phi::distributed;

// `pending` is a `_order.Pending`, or None for a call that has ended.
class Task : public dist::ProcessGroup::Task {
 public:
  Task(int rank, py::object pending, bool sync_op)
      : dist::ProcessGroup::Task(rank, dist::CommType::UNKNOWN, sync_op),
        pending_(pending.is_none() ? py::handle() : pending.release()) {}

  ~Task() override {
    if (pending_ && Py_IsInitialized()) InPython([&] { pending_.dec_ref(); });
  }

  bool IsCompleted() override {
    return !pending_ || InPython([&] { return pending_.attr("is_completed")().cast<bool>(); });
  }

  bool Wait(std::chrono::milliseconds timeout) override {
    if (pending_) InPython([&] { pending_.attr("wait")(timeout.count()); });
    return true;
  }

  void Synchronize() override { Wait(kWaitTimeout); }

 private:
  py::handle pending_;
};

// The CPU has no calc stream to choose, and Paddle sets `sync_op` along with `use_calc_stream`.
class ProcessGroup : public paddle::distributed::ProcessGroupWithStream {
  using Result = std::shared_ptr<dist::ProcessGroup::Task>;
  using In = const DenseTensor&;
  using Out = DenseTensor*;
  using Sizes = const std::vector<int64_t>&;

 public:
  // Paddle keeps a group until after the interpreter has ended, so `group` is never released.
  ProcessGroup(py::object group, int rank, int size, int id)
      : ProcessGroupWithStream(rank, size, id), group_(group.release()) {}

  std::string GetBackendName() const override { return "RINGOPS"; }

  // Paddle asks for the context in order to queue work behind the group's calls, such as cutting a
  // gathered tensor into a list. On the CPU that work runs at once.
  phi::DeviceContext* GetDeviceContext(const phi::Place&) const override {
    InPython([&] { group_.attr("synchronize")(); });
    return phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
  }

  phi::DeviceContext* GetDeviceContext(const phi::Place& place, bool) const override {
    return GetDeviceContext(place);
  }

  void StartCoalescing() override {
    InPython([&] { group_.attr("start_batch")(); });
  }

  void EndCoalescing(std::optional<std::vector<Result>>) override {
    InPython([&] { group_.attr("end_batch")(); });
  }

  Result AllReduce(Out out, In in, const dist::AllreduceOptions& options, bool sync_op, bool) override {
    return Call("all_reduce", sync_op, out, in, static_cast<int>(options.reduce_op));
  }

  // DataParallel's, which needs the result at once.
  Result AllReduce(std::vector<DenseTensor>& ins, std::vector<DenseTensor>& outs,
                   const dist::AllreduceOptions& options) override {
    return AllReduce(&outs.at(0), ins.at(0), options, true, false);
  }

  Result Reduce(Out out, In in, const dist::ReduceOptions& options, bool sync_op, bool) override {
    return Call("reduce", sync_op, out, in, static_cast<int>(options.reduce_op), options.root_rank);
  }

  Result ReduceScatter(Out out, In in, const dist::ReduceScatterOptions& options, bool sync_op, bool) override {
    return Call("reduce_scatter", sync_op, out, in, static_cast<int>(options.reduce_op));
  }

  Result Broadcast(Out out, In in, const dist::BroadcastOptions& options, bool sync_op, bool) override {
    return Call("broadcast", sync_op, out, in, options.source_rank + options.source_root);
  }

  Result AllGather(Out out, In in, int64_t offset, int64_t count, bool sync_op, bool) override {
    return Call("all_gather", sync_op, out, in, offset, count);
  }

  Result Gather(Out out, In in, const dist::GatherOptions& options, bool sync_op, bool) override {
    return Call("gather", sync_op, out, in, options.root_rank);
  }

  Result Scatter(Out out, In in, const dist::ScatterOptions& options, bool sync_op, bool) override {
    return Call("scatter", sync_op, out, in, options.root_rank);
  }

  Result AllToAll(Out out, In in, Sizes out_rows, Sizes in_rows, bool sync_op, bool) override {
    return Call("all_to_all_single", sync_op, out, in, out_rows, in_rows);
  }

  Result AllToAll(std::vector<DenseTensor>* outs, const std::vector<DenseTensor>& ins, bool sync_op, bool) override {
    std::vector<Out> written;
    for (DenseTensor& out : *outs) written.push_back(&out);
    return Call("all_to_all", sync_op, written, ins);
  }

  Result AllToAll(std::vector<DenseTensor>* outs, const std::vector<DenseTensor>& ins, bool sync_op) override {
    return AllToAll(outs, ins, sync_op, false);
  }

  Result Send(In in, int peer, int64_t offset, int64_t count, bool sync_op, bool) override {
    return Call("send", sync_op, in, peer, offset, count);
  }

  Result Recv(Out out, int peer, int64_t offset, int64_t count, bool sync_op, bool) override {
    return Call("recv", sync_op, out, peer, offset, count);
  }

  Result Barrier(const dist::BarrierOptions&) override { return Call("barrier", true); }

 private:
  template <typename... Values>
  Result Call(const char* method, bool sync_op, const Values&... values) {
    return InPython([&] {
      Arguments convert;
      const py::tuple arguments = py::make_tuple(convert(values)...);
      const py::object pending = group_.attr(method)(convert.Owner(), sync_op, *arguments);
      return std::make_shared<ringops::Task>(rank_, pending, sync_op);
    });
  }

  py::handle group_;
};

}  // namespace ringops
