// A c10d::Backend that forwards every call to a Python object, by the method names of torch 2.14.
// One source serves every vendor, and torch 2.8 to 2.13.

#pragma once

#include <torch/version.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "target.h"

#define HAS_SPLIT (TORCH_VERSION_MINOR >= 9)

namespace {

class CppWork : public Work {
 public:
  explicit CppWork(py::object work) : target_(std::move(work)) {}

  const py::object& target() const { return target_.object(); }

  // The base's `synchronize` takes this Work out of torch's registry.
  bool wait(std::chrono::milliseconds timeout) override {
    try {
      target_.call<void>("wait", timeout);
    } catch (...) {
      if (allow_inflight_collective_as_graph_input() && isCompleted()) Work::synchronize();
      throw;
    }
    Work::synchronize();
    return true;
  }
  void synchronize() override { wait(kNoTimeout); }
  bool isCompleted() override { return target_.call<bool>("is_completed"); }
  bool isSuccess() const override { return target_.call<bool>("is_success"); }
  int sourceRank() const override { return target_.call<int>("_source_rank"); }
  Tensors result() override { return target_.call<Tensors>("result"); }
  uint64_t getSequencenumber() const override { return target_.call<uint64_t>("_get_sequence_number"); }

  // The Python object is itself a Work, and torch's wrapper for those knows how to unwrap a future.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    py::gil_scoped_acquire gil;
    return target_.object().cast<WorkPtr>()->getFuture();
  }

 private:
  Target target_;
};

class CppBackend : public Backend {
 public:
  explicit CppBackend(const py::object& target)
      : Backend(target.attr("rank").cast<int>(), target.attr("size").cast<int>()),
        target_(target),
        name_(target.attr("name").cast<std::string>()),
        supports_coalescing_(target.attr("supports_coalescing").cast<bool>()),
        supports_splitting_(target.attr("supports_splitting").cast<bool>()) {}

  py::object target() const { return target_.object(); }
  const std::string getBackendName() const override { return name_; }
  bool supportsCoalescing() const override { return supports_coalescing_; }
  bool supportsSplitting() const override { return supports_splitting_; }

  // Older releases lack these, so they are not marked as overrides.
  bool supportsTimeEstimation() const {
    py::gil_scoped_acquire gil;
    return py::getattr(target(), "supports_time_estimate", py::bool_(false)).cast<bool>();
  }
  bool supportsShrinking() const {
    py::gil_scoped_acquire gil;
    return py::getattr(target(), "supports_shrinking", py::bool_(false)).cast<bool>();
  }
  c10::intrusive_ptr<Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                     const c10::intrusive_ptr<Options>& options) {
    return target_.call<c10::intrusive_ptr<Backend>>("shrink", excluded, flags, options);
  }
  ErrorType getError() { return target_.call<ErrorType>("get_error"); }
  void suspend() { target_.call<void>("suspend"); }
  void resume() { target_.call<void>("resume"); }
  using Stats = std::unordered_map<std::string, uint64_t>;
  Stats getMemoryStats() { return target_.call<Stats>("memory_stats"); }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& opts) override {
    return start("broadcast", tensors, opts);
  }
  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& opts) override {
    return start("allreduce", tensors, opts);
  }
  WorkPtr allreduce_sparse(Tensors& tensors, const AllreduceOptions& opts) override {
    return start("allreduce_sparse", tensors, opts);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& opts) override {
    return start("allreduce_coalesced", tensors, opts);
  }
  WorkPtr reduce(Tensors& tensors, const ReduceOptions& opts) override {
    return start("reduce", tensors, opts);
  }
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const AllgatherOptions& opts) override {
    return start("allgather", outputs, inputs, opts);
  }
  WorkPtr _allgather_base(Tensor& output, Tensor& input, const AllgatherOptions& opts) override {
    return start("all_gather_single", output, input, opts);
  }
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const AllgatherOptions& opts) override {
    return start("allgather_coalesced", outputs, inputs, opts);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const AllgatherOptions& opts) override {
    return start("all_gather_single_coalesced", outputs, inputs, opts);
  }
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const GatherOptions& opts) override {
    return start("gather", outputs, inputs, opts);
  }
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const ScatterOptions& opts) override {
    return start("scatter", outputs, inputs, opts);
  }
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const ReduceScatterOptions& opts) override {
    return start("reduce_scatter", outputs, inputs, opts);
  }
  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const ReduceScatterOptions& opts) override {
    return start("reduce_scatter_single", output, input, opts);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const ReduceScatterOptions& opts) override {
    return start("reduce_scatter_single_coalesced", outputs, inputs, opts);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const AllToAllOptions& opts) override {
    return start("alltoall", outputs, inputs, opts);
  }
  WorkPtr alltoall_base(Tensor& output, Tensor& input, Sizes& output_splits, Sizes& input_splits,
                        const AllToAllOptions& opts) override {
    return start("all_to_all_single", output, input, output_splits, input_splits, opts);
  }
  WorkPtr barrier(const BarrierOptions& opts) override { return start("barrier", opts); }
  WorkPtr send(Tensors& tensors, int peer, int tag) override { return start("send", tensors, peer, tag); }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override { return start("recv", tensors, peer, tag); }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override { return start("recv_anysource", tensors, tag); }

  bool supportsTensorAlloc(c10::DeviceIndex index) override {
    return target_.call<bool>("supports_tensor_alloc", int(index));
  }
  Tensor allocateTensor(long size, at::TensorOptions options) override {
    using namespace py::literals;
    py::gil_scoped_acquire gil;
    auto dtype = c10::typeMetaToScalarType(options.dtype());
    return target()
        .attr("allocate_tensor")(size, "dtype"_a = dtype, "device"_a = options.device())
        .cast<Tensor>();
  }

  void startCoalescing() override { target_.call<void>("start_coalescing"); }
  WorkPtr endCoalescing() override { return start("end_coalescing"); }

  void monitoredBarrier(const BarrierOptions& opts, bool wait_all_ranks) override {
    target_.call<void>("monitored_barrier", opts, wait_all_ranks);
  }
  void waitForPendingWorks() override { target_.call<void>("_wait_for_pending_works"); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override {
    return target_.call<uint64_t>("_get_sequence_number_for_group");
  }
  void abort() override { target_.call<void>("abort"); }
  void shutdown() override { target_.call<void>("shutdown"); }

#if HAS_SPLIT
  void setTimeout(std::chrono::milliseconds timeout) override { target_.call<void>("set_timeout", timeout); }

  // torch passes these to `split` when the user has given no options.
  struct Inherited : Options {
    using Options::Options;
  };

  c10::intrusive_ptr<Options> getBackendOptions() override {
    py::gil_scoped_acquire gil;
    return c10::make_intrusive<Inherited>(name_, target().attr("timeout").cast<std::chrono::milliseconds>());
  }

  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<Store>& store, const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override {
    py::gil_scoped_acquire gil;
    py::object given = dynamic_cast<Inherited*>(options.get()) ? py::none() : py::cast(options);
    py::object child = target().attr("split")(store, ranks, options->group_name, options->timeout, given);
    return child.is_none() ? nullptr : child.cast<c10::intrusive_ptr<Backend>>();
  }

  c10::intrusive_ptr<Backend> merge(const c10::intrusive_ptr<Store>& store,
                                    const c10::intrusive_ptr<Options>& options, const int& rank,
                                    const int& size) {
    return target_.call<c10::intrusive_ptr<Backend>>("merge", store, options->group_name, options->timeout,
                                                     rank, size);
  }
#endif

 private:
  template <class... Arguments>
  WorkPtr start(const char* method, Arguments&... arguments) {
    py::gil_scoped_acquire gil;
    py::object work = target_.object().attr(method)(arguments...);
    if (py::type::of(work).is(py::type::of<Work>())) {
      return work.cast<WorkPtr>();  // torch's own, with no Python behind it
    }
    return c10::make_intrusive<CppWork>(std::move(work));
  }

  Target target_;
  const std::string name_;
  const bool supports_coalescing_;
  const bool supports_splitting_;
};

void bind_cpp_backend(py::module_& module) {
  // torch's own bindings would turn these answers into plainer objects, or lack them.
  py::class_<CppWork, Work, c10::intrusive_ptr<CppWork>>(module, "CppWork")
      .def("exception", [](const CppWork& work) { return work.target().attr("exception")(); })
      .def("get_future", [](const CppWork& work) { return work.target().attr("get_ordered_future")(); })
      .def("get_future_result", [](const CppWork& work) { return work.target().attr("get_future_result")(); })
      .def("_get_duration", [](const CppWork& work) { return work.target().attr("_get_duration")(); })
      .def("_get_op_type", [](const CppWork& work) { return work.target().attr("_get_op_type")(); });

  py::class_<CppBackend, Backend, c10::intrusive_ptr<CppBackend>>(module, "CppBackend")
      .def(py::init([](const py::object& target) { return c10::make_intrusive<CppBackend>(target); }))
      .def_property_readonly("target", &CppBackend::target)
      // For what this release's Backend has no binding of, such as get_error.
      .def("__getattr__",
           [](const CppBackend& backend, const py::str& name) -> py::object {
             return backend.target().attr(name);
           })
      // split_group copies this, and torch can't copy its own base class of options.
      .def_property_readonly("options", [](const CppBackend&) { return py::none(); })
      // Ranks outside a new group have no part in making it.
      .def("perform_nocolor_split", [](const CppBackend&, const py::object& /*device*/) {});
}

}  // namespace
