// torch's symmetric memory and windows, which only C++ can implement. Each class forwards to an object of
// `accel_plugins/one_sided`. What only some releases have is not marked as an override.

#include <torch/csrc/distributed/c10d/symm_mem/SymmetricMemory.hpp>

#define HAS_WINDOW __has_include(<torch/csrc/distributed/c10d/Window.hpp>)
#if HAS_WINDOW
#include <torch/csrc/distributed/c10d/Window.hpp>
#endif

#include "target.h"

namespace {

using symmetric_memory::SymmetricMemory;
using GroupName = std::optional<std::string>;

class ForwardingMemory : public SymmetricMemory {
 public:
  explicit ForwardingMemory(const py::object& target)
      : target_(target),
        buffers_(pointers(target.attr("buffer_ptrs")())),
        pads_(pointers(target.attr("signal_pad_ptrs")())) {}

  py::object target() const { return target_.object(); }

  std::vector<void*> get_buffer_ptrs() override { return buffers_; }
  std::vector<void*> get_signal_pad_ptrs() override { return pads_; }
  void** get_buffer_ptrs_dev() override { return refuse_kernels(); }
  void** get_signal_pad_ptrs_dev() override { return refuse_kernels(); }
  size_t get_buffer_size() override { return member<size_t>("buffer_size"); }
  size_t get_signal_pad_size() { return member<size_t>("signal_pad_size"); }
  size_t get_offset() { return 0; }
  bool has_multicast_support() override { return false; }
  void* get_multicast_ptr() override { return nullptr; }
  int get_rank() override { return member<int>("rank"); }
  int get_world_size() override { return buffers_.size(); }
  c10::Device get_device() { return member<c10::Device>("device"); }
  std::string get_group_name() { return member<std::string>("group_name"); }
  bool world_within_direct_access() { return true; }

  Tensor get_buffer(int rank, c10::IntArrayRef sizes, c10::ScalarType dtype, int64_t offset) {
    return target_.call<Tensor>("get_buffer", rank, sizes.vec(), dtype, offset);
  }
  Tensor get_signal_pad(int rank, c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                        int64_t offset) {
    return target_.call<Tensor>("get_signal_pad", rank, sizes.vec(), dtype, offset);
  }

  void barrier(int channel, size_t timeout_ms) override {
    target_.call<void>("barrier", channel, timeout_ms);
  }
  void put_signal(int peer, int channel, size_t timeout_ms) override {
    target_.call<void>("put_signal", peer, channel, timeout_ms);
  }
  void wait_signal(int peer, int channel, size_t timeout_ms) override {
    target_.call<void>("wait_signal", peer, channel, timeout_ms);
  }

 private:
  static std::vector<void*> pointers(const py::object& addresses) {
    std::vector<void*> all;
    for (py::handle each : addresses) all.push_back(reinterpret_cast<void*>(each.cast<uintptr_t>()));
    return all;
  }

  static void** refuse_kernels() {
    TORCH_CHECK_NOT_IMPLEMENTED(false,
                                "accel-plugins keeps no table of pointers for kernels. Use buffer_ptrs.");
  }

  template <class Value>
  Value member(const char* name) const {
    py::gil_scoped_acquire gil;
    return target_.object().attr(name).cast<Value>();
  }

  Target target_;
  const std::vector<void*> buffers_, pads_;
};

class ForwardingAllocator : public symmetric_memory::SymmetricMemoryAllocator {
 public:
  ForwardingAllocator(py::object target, c10::DeviceType type) : target_(std::move(target)), type_(type) {}

  void* alloc(size_t nbytes, int index, const GroupName& group) override {
    return reinterpret_cast<void*>(target_.call<uintptr_t>("alloc", nbytes, index, group));
  }
  void free(void* start) override {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    py::error_scope pending;  // a tensor may be dropped while an exception is on its way
    target_.call<void>("free", uintptr_t(start));
  }
  size_t get_alloc_size(void* start) override {
    return target_.call<size_t>("get_alloc_size", uintptr_t(start));
  }
  bool has_allocation(void* start) { return target_.call<bool>("has_allocation", uintptr_t(start)); }
  c10::intrusive_ptr<SymmetricMemory> rendezvous(void* start, const GroupName& group) override {
    using Handle = std::optional<c10::intrusive_ptr<SymmetricMemory>>;
    return target_.call<Handle>("rendezvous", uintptr_t(start), group).value_or(nullptr);
  }
  bool has_multicast_support(int) override { return false; }
  c10::DeviceType supported_device_type() { return type_; }
  std::string name() { return "accel_plugins"; }

 private:
  Target target_;
  const c10::DeviceType type_;
};

#if HAS_WINDOW
// Without a target it has ended.
class ForwardingWork : public Work {
 public:
  explicit ForwardingWork(Shared target = nullptr) : target_(std::move(target)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    return target_ ? target_->call<void>("wait", timeout) : void(), true;
  }
  void synchronize() override { wait(kNoTimeout); }
  bool isCompleted() override { return !target_ || target_->call<bool>("is_completed"); }

 private:
  const Shared target_;
};

class ForwardingWindow : public Window {
 public:
  explicit ForwardingWindow(py::object target) : target_(std::move(target)) {}

  void tensor_register(const Tensor& tensor, bool owning) override {
    target_.call<void>("tensor_register", tensor, owning);
  }
  void tensor_deregister() override { target_.call<void>("tensor_deregister"); }
  Tensor map_remote_tensor(int64_t rank) override { return target_.call<Tensor>("map_remote_tensor", rank); }
  WindowAttr get_attr(int64_t peer) override { return target_.call<void>("check_peer", peer), WindowAttr(); }

  WorkPtr put(const Tensor& tensor, int64_t peer, int64_t offset, bool, const PutOptions&) override {
    return start("put", tensor, peer, offset);
  }
  WorkPtr signal(int64_t peer, bool, const SignalOptions&) override { return start("signal", peer); }
  WorkPtr wait_signal(int64_t peer, bool is_async, const WaitSignalOptions& options) override {
    return start("wait_signal", peer, is_async, options.timeout);
  }

 private:
  template <class... Arguments>
  WorkPtr start(const char* method, const Arguments&... arguments) {
    py::gil_scoped_acquire gil;
    return c10::make_intrusive<ForwardingWork>(share(target_.object().attr(method)(arguments...)));
  }

  Target target_;
};
#endif

}  // namespace

PYBIND11_MODULE(one_sided, module) {
  py::class_<ForwardingMemory, SymmetricMemory, c10::intrusive_ptr<ForwardingMemory>> memory(
      module, "SymmetricMemory");
  memory.def(py::init([](const py::object& target) { return c10::make_intrusive<ForwardingMemory>(target); }))
      .def_property_readonly("target", &ForwardingMemory::target);
  // torch's own would return tensors that don't keep their memory.
  for (const char* name : {"get_buffer", "get_remote_tensor", "get_signal_pad"}) {
    memory.def_property_readonly(
        name, [name](const ForwardingMemory& self) -> py::object { return self.target().attr(name); });
  }

  module.def("register_allocator", [](c10::Device device, py::object target) {
    auto allocator = c10::make_intrusive<ForwardingAllocator>(std::move(target), device.type());
    symmetric_memory::register_allocator(device.type(), std::move(allocator));
  });
  module.def("fence", [] { std::atomic_thread_fence(std::memory_order_seq_cst); });

#if HAS_WINDOW
  py::class_<ForwardingWindow, Window, c10::intrusive_ptr<ForwardingWindow>>(module, "Window")
      .def(py::init(
          [](py::object target) { return c10::make_intrusive<ForwardingWindow>(std::move(target)); }));
#endif
}
