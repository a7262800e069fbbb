// Which device and stream are current in a thread, and which devices have a context.
//
// The functions that change the device make contexts where c10::cuda's do under CUDA 12 and later.
#pragma once

#include <c10/core/Stream.h>
#include <torch/version.h>

#include <algorithm>
#include <atomic>
#include <utility>

#define SIM_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= minor)

namespace sim {

constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

inline int device_count = 0;
inline bool minimal = false;
inline bool has_streams = true;
// One bit for each device. A context lasts as long as the process.
inline std::atomic<uint64_t> contexts{0};
// The device that the driver knows as the thread's, and one that it has yet to be told of.
inline thread_local c10::DeviceIndex driver_device = 0;
inline thread_local std::optional<c10::DeviceIndex> deferred_device;
inline thread_local c10::StreamId current_stream_ids[kMaxDevices] = {};

inline bool has_context(c10::DeviceIndex index) { return contexts >> index & 1; }
inline void touch(c10::DeviceIndex index) { contexts |= uint64_t{1} << index; }
inline c10::DeviceIndex current_device() { return deferred_device.value_or(driver_device); }

// Makes a context unless the driver has this device already, as it has device 0 in a new thread.
inline void set_device(c10::DeviceIndex index) {
  deferred_device.reset();
  if (std::exchange(driver_device, index) != index) touch(index);
}

// Never makes a context. A device guard ends with this.
inline void maybe_set_device(c10::DeviceIndex index) {
  if (has_context(index)) return set_device(index);
  deferred_device = index;
}

// A device guard starts with this.
inline c10::DeviceIndex exchange_device(c10::DeviceIndex index) {
  c10::DeviceIndex previous = current_device();
  if (deferred_device) touch(index);
  set_device(index);
  return previous;
}

// Goes to a device, uses it, and comes back by `restore`.
inline void visit(c10::DeviceIndex index, void (*restore)(c10::DeviceIndex) = maybe_set_device) {
  c10::DeviceIndex previous = exchange_device(index);
  touch(index);
  restore(previous);
}

// Gives a device without an index the current one, and checks that the device exists.
inline c10::Device resolve(c10::Device device) {
  c10::DeviceIndex index = device.has_index() ? device.index() : current_device();
  TORCH_CHECK(index < device_count, "sim:", +index, " does not exist: there are ", device_count,
              " sim device(s). Raise ACCEL_PLUGINS_SIM to have more.");
  return {kSim, index};
}

inline void require_streams() {
  TORCH_CHECK_NOT_IMPLEMENTED(has_streams, "this sim device has no streams or events.");
}

inline c10::Stream make_stream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, resolve(device), id);
}

inline c10::Stream current_stream(c10::Device device) {
  return make_stream(device, current_stream_ids[resolve(device).index()]);
}

constexpr int kPoolSize = 32;
constexpr int kPriorities = 4;

// Each device has a pool for each priority, from 0 down. Its streams take turns, whether in use or not.
inline c10::Stream pool_stream(c10::Device device, int priority) {
  static std::atomic<uint32_t> turns[kMaxDevices][kPriorities];
  require_streams();
  c10::DeviceIndex index = resolve(device).index();
  visit(index);
  int pool = -std::clamp(priority, 1 - kPriorities, 0);
  return make_stream(device, 1 + pool * kPoolSize + turns[index][pool]++ % kPoolSize);
}

// A stream that nobody else is given.
inline c10::Stream private_stream(c10::Device device) {
  static std::atomic<c10::StreamId> last{kPriorities * kPoolSize};
  return make_stream(device, ++last);
}

}  // namespace sim
