// The order of a lane's jobs on a device. It keeps the rules of `engine/execution/streams.py`, with which it
// shares the channel's side stream and its last event.

#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>

#include "job.h"

namespace {

// A job's passage through the device.
struct Flight {
  Flight(c10::Stream origin, c10::Stream stream)
      : origin(origin), stream(stream), end(stream.device_type()) {}

  // Makes the stream wait for the job.
  void order(c10::Stream waiter) {
    if (waiter != stream) end.block(waiter);
    if (waiter == origin) land();  // whatever reuses the tensors' memory is now queued behind the job
  }

  void land() {
    if (!has_landed.exchange(true)) storages.clear();
  }

  const c10::Stream origin, stream;
  c10::Event end;
  c10::SmallVector<c10::Storage, 2> storages;
  std::atomic<bool> has_landed = false;
};

// No event and no storage is dropped under `mutex_`, since that may take the GIL.
class Streams {
 public:
  // If the Communicator is not stream-ordered, a job only waits for what its caller has queued.
  Streams(c10::Stream side, bool is_ordered)
      : is_ordered(is_ordered), side_(side), device_(side.device_type()) {}

  c10::Stream current() const { return device_.getStream(side_.device()); }
  bool is_capturing() const { return is_capturing(current()); }

  // Returns the job's stream, which now waits for the caller's work and for the lane's earlier jobs.
  c10::Stream begin(Job& job) {
    c10::Stream origin = current();
    if (!is_ordered) return origin.synchronize(), origin;
    Flight& flight = *(job.flight = std::make_shared<Flight>(origin, job.is_async ? side_ : origin));
    if (flight.stream != origin) {
      flight.end.record(origin);  // it serves as the event of the start until the job is queued
      flight.end.block(side_);
      for (auto& each : job.memory) {
        // Holding a storage doesn't keep its memory, which FSDP frees by resizing it.
        const auto& storage = flight.storages.emplace_back(each.tensor.storage());
        if (each.nbytes) device_.recordDataPtrOnStream(storage.data_ptr(), side_);
      }
    }
    if (auto earlier = last(); earlier && earlier->stream != flight.stream) earlier->end.block(flight.stream);
    return flight.stream;
  }

  void note_queued(const Job& job) {
    job.flight->end.record(job.flight->stream);
    std::shared_ptr<Flight> earlier;
    std::lock_guard lock(mutex_);
    earlier = std::exchange(last_, job.flight);
    unfinished_.push_back({job.flight, job.entries});
  }

  // Returns the channel's last flight, or null if Python has made a call since.
  std::shared_ptr<Flight> last() {
    std::lock_guard lock(mutex_);
    return last_;
  }

  void note_call_in_python() {
    std::shared_ptr<Flight> earlier;
    std::lock_guard lock(mutex_);
    earlier.swap(last_);
  }

  // Forgets the jobs that have ended, and returns the first entry of the first that has not.
  template <class Condition>
  std::shared_ptr<Entry> oldest(Condition has_failed) {
    for (;;) {
      std::unique_lock lock(mutex_);
      if (unfinished_.empty()) return nullptr;
      if (!unfinished_.front().flight->end.query()) return unfinished_.front().entries[0];
      Queued ended = std::move(unfinished_.front());
      unfinished_.pop_front();
      // An aborted kernel leaves its stream just as a successful one does.
      for (auto& entry : ended.entries) entry->finished = has_failed() ? 0 : now();
      lock.unlock();
      ended.flight->land();
    }
  }

  const bool is_ordered;

 private:
  struct Queued {
    std::shared_ptr<Flight> flight;
    decltype(Job::entries) entries;
  };

  // Before 2.12 only Python can tell.
  static bool is_capturing(const auto& stream) {
    if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
    return true;
  }

  const c10::Stream side_;
  const c10::impl::VirtualGuardImpl device_;
  std::mutex mutex_;
  std::shared_ptr<Flight> last_;
  std::deque<Queued> unfinished_;
};

}  // namespace
