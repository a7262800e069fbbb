// The sim device as torch sees it, and the C functions that driver.py calls.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <pthread.h>

#include <span>

#include "graph.h"
#include "guard.h"
#include "kernels.h"

namespace sim {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return has_context(resolve({kSim, index}).index());
  }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { set_device(resolve({kSim, index}).index()); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return exchange_device(resolve({kSim, index}).index());
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    c10::DeviceIndex previous = current_device();
    maybe_set_device(resolve({kSim, index}).index());
    return previous;
  }
  c10::Device getDeviceFromPtr(void* data) const override { return heap.find(data)->stream.device(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator({kSim, index});
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(resolve({kSim, index}));
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

// A forked child has none of the threads that may be running tasks, so it starts with empty streams.
void survive_forks() {
  auto before = [] { heap.mutex.lock(); };
  auto in_parent = [] { heap.mutex.unlock(); };
  auto in_child = [] {
    heap.mutex.unlock();
    scheduler = scheduler->successor();
    captures = new Captures;
  };
  pthread_atfork(before, in_parent, in_child);
}

void register_operators() {
  auto& ops = *new torch::Library(torch::Library::DEF, "accel_sim", std::nullopt, __FILE__, __LINE__);
  ops.def("host_view(Tensor tensor) -> Tensor", [](const at::Tensor& tensor) {
    TORCH_CHECK(is_sim(tensor), "expected a sim tensor, but got one on ", tensor.device(), ".");
    return host_view(tensor);
  });
  ops.def("device_view(Tensor host, Device device) -> Tensor",
          [](const at::Tensor& host, c10::Device device) {
            TORCH_CHECK(host.is_cpu(), "expected a CPU tensor, but got one on ", host.device(), ".");
            return device_view(host.storage(), resolve(device));
          });
  ops.def("default_generator(Device device) -> Generator?",
          [](c10::Device device) { return std::optional(default_generator(device)); });
  ops.def("memory_allocated(Device device) -> int",
          [](c10::Device device) { return heap.usage(resolve(device).index()).current; });
}

// Runs the Python function with this number, forgets it, or both. It reports a failure through sim_fail.
using HostCallback = void (*)(int64_t number, bool runs, bool forgets);
HostCallback host_callback = nullptr;
thread_local std::optional<std::string> host_function_failure;
std::atomic<bool> is_python_exiting{false};

// A Python function, which Python keeps for as long as a stream or a graph may run it.
class HostFunction {
 public:
  HostFunction(int64_t number, bool runs_once) : number_(number), runs_once_(runs_once) {}
  ~HostFunction() {
    if (!is_forgotten_ && !is_python_exiting) host_callback(number_, false, true);
  }

  void run() {
    is_forgotten_ = runs_once_;
    host_callback(number_, true, runs_once_);
    auto failure = std::exchange(host_function_failure, std::nullopt);
    TORCH_CHECK(!failure, *failure);
  }

 private:
  int64_t number_;
  bool runs_once_;
  bool is_forgotten_ = false;
};

// No exception may pass through ctypes, so this returns its message, or null.
template <typename Work>
const char* error_of(Work work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace

extern "C" bool sim_install(int count, bool is_minimal, bool with_streams, HostCallback callback) {
  if (at::isPrivateUse1HooksRegistered() || c10::impl::hasDeviceGuardImpl(kSim)) return false;
  device_count = count;
  minimal = is_minimal;
  has_streams = with_streams;
  host_callback = callback;
  scheduler = new Scheduler;
  if (!has_streams) scheduler->schedule = Schedule::kImmediate;
  c10::SetAllocator(kSim, &allocator);
#if SIM_HAS_HOST_ALLOCATOR
  at::setHostAllocator(kSim, &pinned_allocator);
#endif
  c10::impl::DeviceGuardImplRegistrar(kSim, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_kernels();
  register_operators();
  register_graph();
  survive_forks();
  return true;
}

extern "C" int sim_exchange_schedule(int schedule) {
  return static_cast<int>(scheduler->schedule.exchange(static_cast<Schedule>(schedule)));
}

extern "C" uint64_t sim_contexts() { return contexts; }

extern "C" const char* sim_launch(int device, int64_t number) {
  return error_of([&] {
    c10::Stream stream = current_stream({kSim, static_cast<c10::DeviceIndex>(device)});
    auto function = std::make_shared<HostFunction>(number, /*runs_once=*/!is_capturing(stream));
    submit(stream, [function] { function->run(); }, /*communicates=*/true);
  });
}

// Lets a C library queue a communication, as it would a kernel. Each of its `buffers` becomes the address at
// which `run` finds that device memory.
extern "C" const char* sim_queue(int device, int64_t stream_id, void** buffers, size_t count,
                                 void (*run)(void* argument, bool is_replay), void* argument) {
  return error_of([&] {
    c10::Stream stream = make_stream({kSim, static_cast<c10::DeviceIndex>(device)}, stream_id);
    std::vector<c10::Storage> mapped;
    for (void*& buffer : std::span(buffers, count))
      buffer = mapped.emplace_back(host_storage(buffer, 0)).mutable_data();
    submit(
        stream,
        [=, is_replay = is_capturing(stream), mapped = std::move(mapped)] { run(argument, is_replay); },
        /*communicates=*/true);
  });
}

extern "C" void sim_fail(const char* message) { host_function_failure = message; }

extern "C" int sim_is_capturing(int device) {
  return is_capturing(current_stream({kSim, static_cast<c10::DeviceIndex>(device)}));
}

extern "C" int sim_exchange_capture_mode(int mode) {
  return static_cast<int>(std::exchange(thread_mode, static_cast<CaptureMode>(mode)));
}

extern "C" Graph* sim_graph_new() { return new Graph; }

extern "C" void sim_graph_delete(Graph* graph) { delete graph; }

extern "C" const char* sim_graph_begin(Graph* graph, int mode) {
  return error_of([&] { graph->begin(static_cast<CaptureMode>(mode)); });
}

extern "C" const char* sim_graph_end(Graph* graph) {
  return error_of([&] { graph->end(); });
}

extern "C" const char* sim_graph_replay(Graph* graph) {
  return error_of([&] { graph->replay(); });
}

extern "C" void sim_stop() {
  is_python_exiting = true;
  scheduler->stop();
}

}  // namespace sim
