// `Record` and `History` of `engine/supervision/recorder.py`, for a group on the compiled path.

#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>

#include "target.h"

namespace {

// The clock of Python's `time.monotonic`.
double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Record {
  Shared plan;  // a Call and its route's summary
  // If the call is only like the plan's: each tensor's number of dimensions and its sizes, then any splits.
  c10::SmallVector<int64_t, 6> sizes;
  size_t weight = 0;
  int64_t tag = 0;
  uint64_t seq = 0;
  double timeout = 0, created = 0;
  std::atomic<double> started = 0, finished = 0;
  std::atomic<bool> is_awaited = false;
};

using RecordPtr = std::shared_ptr<Record>;
using Records = c10::SmallVector<RecordPtr, 2>;

class History {
 public:
  History(size_t length, size_t most_weight) : length(length), most_weight_(most_weight) {}

  // Numbers the record. The caller drops the `forgotten` outside every lock, since that may take the GIL.
  void add(const RecordPtr& record, Records& forgotten) {
    std::lock_guard lock(mutex_);
    record->seq = ++count, record->created = now();
    records_.push_back(record);
    weight_ += record->weight;
    while (records_.size() > (weight_ <= most_weight_ ? length : 1)) {
      weight_ -= records_.front()->weight;
      forgotten.push_back(std::move(records_.front()));
      records_.pop_front();
    }
  }

  std::vector<RecordPtr> recent() {
    std::lock_guard lock(mutex_);
    return {records_.begin(), records_.end()};
  }

  void log(std::string_view header, int64_t number) {
    std::lock_guard lock(mutex_);
    log_.append(header).append((const char*)&number, sizeof number);
  }

  std::string take_log() {
    std::lock_guard lock(mutex_);
    return std::exchange(log_, {});
  }

  const size_t length;
  std::atomic<uint64_t> count = 0;

 private:
  const size_t most_weight_;
  std::mutex mutex_;
  std::deque<RecordPtr> records_;
  std::string log_;
  size_t weight_ = 0;
};

}  // namespace
