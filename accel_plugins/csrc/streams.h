// The order of a queue's jobs on a device. It keeps the rules of `engine/execution/streams.py`, with which it
// shares the channel's side stream and its last event.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "job.h"

namespace {

// The streams of a job, and the event at which it ends.
struct DeviceWork {
  DeviceWork(c10::Stream origin, c10::Stream stream)
      : origin(origin), stream(stream), end(stream.device_type()) {}

  // Makes the stream wait for the job.
  void order(c10::Stream waiter) {
    if (waiter != stream) end.block(waiter);
  }

  const c10::Stream origin, stream;
  c10::Event end;
};

// No event and no record is dropped under `mutex_`, since that may take the GIL.
class Streams {
 public:
  // If the Communicator is not stream-ordered, a job only waits for what its caller has queued.
  Streams(c10::Stream side, bool is_ordered, bool takes_async)
      : takes_async(takes_async), is_ordered_(is_ordered), side_(side), device_(side.device_type()) {}

  c10::Stream current() const { return device_.getStream(side_.device()); }
  bool is_capturing() const { return is_capturing(current()); }

  // Has the job's stream wait for the caller's work, and for the queue's earlier jobs.
  void begin(Job& job) {
    c10::Stream origin = current();
    if (!is_ordered_) return origin.synchronize();
    DeviceWork& device_work =
        *(job.device_work = std::make_shared<DeviceWork>(origin, job.is_async ? side_ : origin));
    if (device_work.stream != origin) {
      device_work.end.record(origin);  // it serves as the event of the start until the job is queued
      device_work.end.block(side_);
      for (auto& each : job.memory) {
        // Holding the tensor would not keep its memory, which FSDP frees by resizing the storage.
        at::AutoDispatchBelowADInplaceOrView outside_autograd;
        if (each.nbytes) each.tensor.record_stream(side_);
      }
    }
    if (auto earlier = last(); earlier && earlier->stream != device_work.stream)
      earlier->end.block(device_work.stream);
  }

  void note_queued(const Job& job) {
    job.device_work->end.record(job.device_work->stream);
    std::shared_ptr<DeviceWork> earlier;
    std::lock_guard lock(mutex_);
    earlier = std::exchange(last_, job.device_work);
    unfinished_.push_back({job.device_work, job.records});
  }

  // Returns the channel's last work on the device, or null if Python has made a call since.
  std::shared_ptr<DeviceWork> last() {
    std::lock_guard lock(mutex_);
    return last_;
  }

  void note_call_in_python() {
    std::shared_ptr<DeviceWork> earlier;
    std::lock_guard lock(mutex_);
    earlier.swap(last_);
  }

  // Forgets the jobs that have ended, and returns the first record of the first that has not.
  template <class Condition>
  RecordPtr sweep(Condition has_failed) {
    for (;;) {
      std::unique_lock lock(mutex_);
      if (unfinished_.empty()) return nullptr;
      if (!unfinished_.front().device_work->end.query()) return unfinished_.front().records[0];
      Queued ended = std::move(unfinished_.front());
      unfinished_.pop_front();
      ++count_ended;
      // An aborted kernel leaves its stream just as a successful one does.
      for (auto& record : ended.records) record->finished = has_failed() ? 0 : now();
      lock.unlock();  // before `ended` is dropped
    }
  }

  std::vector<RecordPtr> unfinished() {
    std::vector<RecordPtr> records;
    std::lock_guard lock(mutex_);
    for (auto& each : unfinished_) records.insert(records.end(), each.records.begin(), each.records.end());
    return records;
  }

  const bool takes_async;
  std::atomic<uint64_t> count_ended = 0;

 private:
  struct Queued {
    std::shared_ptr<DeviceWork> device_work;
    Records records;
  };

  // Before 2.12 only Python can tell.
  static bool is_capturing(const auto& stream) {
    if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
    return true;
  }

  const bool is_ordered_;
  const c10::Stream side_;
  const c10::impl::VirtualGuardImpl device_;
  std::mutex mutex_;
  std::shared_ptr<DeviceWork> last_;
  std::deque<Queued> unfinished_;
};

}  // namespace
