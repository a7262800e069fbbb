// The sim device as torch sees it, and the C functions that runtime.py calls.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include "kernels.h"

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  Mark mark;
  std::shared_ptr<Clock::time_point> time;  // Only with enable_timing.
};

void require_streams() {
  TORCH_CHECK_NOT_IMPLEMENTED(!minimal, "the minimal sim device has no streams or events.");
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static constexpr c10::StreamId kPoolSize = 32;

  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(c10::Device device) const override { current_device = resolve(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kSim, std::exchange(current_device, resolve(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last{kPoolSize};
    require_streams();
    return make_stream(device, ++last);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    static std::atomic<c10::StreamId> turn{0};
    require_streams();
    return make_stream(device, 1 + turn++ % kPoolSize);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Device device = resolve(stream.device());
    return make_stream(device, std::exchange(current_stream_ids[device.index()], stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return scheduler->reached(scheduler->mark(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    scheduler->synchronize_device(resolve({kSim, index}).index());
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    heap.record_stream(data.get(), stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    require_streams();
    TORCH_CHECK(index == -1 || index == stream.device_index(), "an event of sim:", +index,
                " can't be recorded on a stream of ", stream.device(), ".");
    std::shared_ptr<Clock::time_point> time;
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {
      time = std::make_shared<Clock::time_point>();
      scheduler->enqueue(stream, [time] { *time = Clock::now(); });
    }
    destroyEvent(std::exchange(*event, new Event{scheduler->mark(stream), time}), index);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) scheduler->wait(stream, static_cast<Event*>(event)->mark);
  }
  bool queryEvent(void* event) const override {
    return !event || scheduler->reached(static_cast<Event*>(event)->mark);
  }
  void synchronizeEvent(void* event) const override {
    if (event) scheduler->synchronize(static_cast<Event*>(event)->mark);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto time_of = [this](void* event) {
      TORCH_CHECK(event && static_cast<Event*>(event)->time,
                  "both events must be recorded, with enable_timing=True.");
      TORCH_CHECK(queryEvent(event), "both events must be completed before their elapsed time is read.");
      return *static_cast<Event*>(event)->time;
    };
    return std::chrono::duration<double, std::milli>(time_of(end) - time_of(start)).count();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(current_device, resolve({kSim, index}).index());
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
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
  };
  pthread_atfork(before, in_parent, in_child);
}

void register_operators() {
  auto& ops = *new torch::Library(torch::Library::DEF, "accel_sim", std::nullopt, __FILE__, __LINE__);
  ops.def("host_view(Tensor tensor) -> Tensor", [](const at::Tensor& tensor) {
    TORCH_CHECK(is_sim(tensor), "expected a sim tensor, but got one on ", tensor.device(), ".");
    return host_view(tensor);
  });
  ops.def("default_generator(Device device) -> Generator?",
          [](c10::Device device) { return std::optional(default_generator(device)); });
  ops.def("memory_allocated(Device device) -> int",
          [](c10::Device device) { return heap.usage(resolve(device).index()).current; });
}

// Runs the Python function with this number. It reports a failure through sim_fail.
void (*call_host_function)(int64_t) = nullptr;
thread_local std::optional<std::string> host_function_failure;

}  // namespace

extern "C" bool sim_install(int count, bool is_minimal, void (*callback)(int64_t)) {
  if (at::isPrivateUse1HooksRegistered() || c10::impl::hasDeviceGuardImpl(kSim)) return false;
  device_count = count;
  minimal = is_minimal;
  call_host_function = callback;
  scheduler = new Scheduler;
  if (minimal) scheduler->schedule = Schedule::kImmediate;
  c10::SetAllocator(kSim, &allocator);
  c10::impl::DeviceGuardImplRegistrar(kSim, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_kernels();
  register_operators();
  survive_forks();
  return true;
}

extern "C" int sim_exchange_schedule(int schedule) {
  return static_cast<int>(scheduler->schedule.exchange(static_cast<Schedule>(schedule)));
}

extern "C" void sim_launch(int device, int64_t function) {
  auto work = [function] {
    call_host_function(function);
    auto failure = std::exchange(host_function_failure, std::nullopt);
    TORCH_CHECK(!failure, *failure);
  };
  scheduler->submit(current_stream({kSim, static_cast<c10::DeviceIndex>(device)}), work,
                    /*communicates=*/true);
}

extern "C" void sim_fail(const char* message) { host_function_failure = message; }

extern "C" void sim_stop() { scheduler->stop(); }

}  // namespace sim
