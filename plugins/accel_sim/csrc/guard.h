// Devices, streams and events as torch calls them. Each call makes the contexts that CUDAGuardImpl's does.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace sim {

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kSim, current_device()}; }
  void setDevice(c10::Device device) const override { set_device(resolve(device).index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count) maybe_set_device(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kSim, exchange_device(resolve(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return pool_stream(device, priority);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_high_priority) const override {
    return pool_stream(device, is_high_priority ? 1 - kPriorities : 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Device device = resolve(stream.device());
    return make_stream(device, std::exchange(current_stream_ids[device.index()], stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    visit(stream.device_index());
    captures->permit_asking(stream);
    return scheduler->reached(scheduler->mark(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  // Not marked as an override, since older releases lack it.
  bool isStreamCapturing(const c10::Stream& stream) const {
    visit(stream.device_index());
    return is_capturing(stream);
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    c10::Device device = resolve({kSim, index});
    visit(device.index(), kRestore);
    captures->permit_asking(device);
    scheduler->synchronize_device(device.index());
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    heap.record_stream(data.get(), stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    require_streams();
    TORCH_CHECK(index == -1 || index == stream.device_index(), "an event of sim:", +index,
                " can't be recorded on a stream of ", stream.device(), ".");
    visit(stream.device_index(), kRestore);
    std::shared_ptr<Clock::time_point> time;
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {
      time = std::make_shared<Clock::time_point>();
      if (!is_capturing(stream)) scheduler->enqueue(stream, [time] { *time = Clock::now(); });
    }
    delete static_cast<Event*>(std::exchange(*event, new Event{captures->record(stream), time}));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (!event) return;
    visit(point_of(event).mark.stream.device_index(), set_device);
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (!event) return;
    visit(stream.device_index(), kRestore);
    captures->wait(stream, point_of(event));
  }
  bool queryEvent(void* event) const override {
    if (!event) return true;
    captures->permit_asking(point_of(event));
    return scheduler->reached(point_of(event).mark);
  }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    captures->permit_asking(point_of(event));
    scheduler->synchronize(point_of(event).mark);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto time_of = [this](void* event) {
      TORCH_CHECK(event && static_cast<Event*>(event)->time,
                  "both events must be recorded, with enable_timing=True.");
      TORCH_CHECK(queryEvent(event), "both events must be completed before their elapsed time is read.");
      return *static_cast<Event*>(event)->time;
    };
    std::chrono::duration<double, std::milli> elapsed = time_of(end) - time_of(start);
    visit(point_of(start).mark.stream.device_index(), kRestore);
    return elapsed.count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Event {
    Point point;
    std::shared_ptr<Clock::time_point> time;  // Only with enable_timing.
  };

  // Before torch 2.14, coming back to a device makes a context there. In destroyEvent it still does.
  static constexpr auto kRestore = SIM_TORCH_AT_LEAST(14) ? maybe_set_device : set_device;

  static const Point& point_of(void* event) { return static_cast<Event*>(event)->point; }
};

}  // namespace sim
