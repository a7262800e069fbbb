// A route as `engine/execution/lowering.py` hands it over, and one call's way through it.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <accel_plugins.h>
#include <c10/core/InferenceMode.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <list>
#include <thread>
#include <variant>

#include "memory.h"

namespace {

// The clock of Python's `time.monotonic`.
double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Place {
  int slot;  // or -1 for no tensor
  size_t offset;
};

struct Allocate {
  int slot;
  size_t nbytes;
};

struct Copy {
  Place target, source;
  size_t nbytes;
  bool is_on_device;
};

struct Collective {
  uint64_t code;
  Place output, input;
  uint64_t count;
  int64_t root;
};

struct Message {
  uint64_t code;
  Place place;
  uint64_t count;
  int64_t peer;
  bool is_receive;
};

using Exchange = std::vector<Message>;

// Gathers the ranks' headers. Python judges any but the ones that it last agreed to.
struct Compare {
  uint64_t code;
  std::string header, agreed;
  int64_t rank;  // if they travel as messages, and otherwise -1
};

using Step = std::variant<Allocate, Copy, Collective, Exchange, Compare>;

class WorkQueue;
struct DeviceWork;

struct Program {
  std::shared_ptr<WorkQueue> queue;
  std::shared_ptr<Target> plan;
  size_t weight;  // of its call, as `Call.weight` has it
  Target make_work;
  std::vector<Step> steps;  // a send or a receive has one Exchange of one Message
  std::vector<int> writes, apart;
  std::string logged;
  size_t slots;
  bool copies_input;
};

// What the flight recorder keeps.
struct Entry {
  std::shared_ptr<Target> plan;
  size_t weight = 0;
  int64_t tag = 0;
  uint64_t seq = 0;
  double timeout = 0, created = 0;
  std::atomic<double> started = 0, finished = 0;
  std::atomic<bool> is_awaited = false;
};

// One collective, or one batch of messages. Only the thread that has claimed it may advance it.
struct Job {
  enum Progress { kPending, kEnded, kFailed, kDisputed };
  enum State { kSucceeded = 1, kUnsuccessful = 2, kDone = 3, kAdopted = 4 };

  void add(std::shared_ptr<Program> program, int64_t tag = 0) {
    Entry& entry = *entries.emplace_back(std::make_shared<Entry>());
    entry.plan = program->plan, entry.weight = program->weight, entry.tag = tag;
    programs.push_back(std::move(program));
  }

  void add_output(const Tensor& tensor) {
    outputs.push_back(tensor);
    const auto& storage = tensor.storage();
    output_memory_.push_back({storage.unsafeGetStorageImpl(), storage.data(), storage.nbytes()});
  }

  // A tensor's own `resize_` holds no lock, so it may have copied the old values just as the job ended. On
  // a device nothing follows a storage that moves. Only the first wait asks, since the tensor is the caller's
  // again after that.
  bool check_for_lost_output() {
    if (was_awaited_.exchange(true)) return false;
    for (size_t index = 0; index < outputs.size(); ++index) {
      const auto& storage = outputs[index].storage();
      auto [impl, data, nbytes] = output_memory_[index];
      if (storage.unsafeGetStorageImpl() != impl) continue;  // the tensor was given another, as by `set_`
      has_lost_output |= device_work ? storage.data() != data : storage.nbytes() > nbytes;
    }
    return has_lost_output;
  }

  Program& program() const { return *programs[0]; }
  bool is_done() const { return state & kDone; }

  bool writes(size_t slot) const {
    if (messages.size()) return messages[slot].is_receive;
    return std::binary_search(program().writes.begin(), program().writes.end(), slot);
  }

  bool holds_its_memory() const {
    return std::all_of(memory.begin(), memory.end(), [](auto& each) { return each.is_held(); });
  }

  // Says whether one of these slots is written, and shares memory with another.
  template <class Slots>
  bool has_overlap(const Slots& slots) const {
    c10::SmallVector<int, 8> sorted;
    for (int slot : slots) sorted.push_back(slot);
    std::sort(sorted.begin(), sorted.end(), [&](int a, int b) { return memory[a].data < memory[b].data; });
    const char *end = nullptr, *end_of_written = nullptr;
    for (int slot : sorted) {
      const Memory& each = memory[slot];
      if (!each.nbytes) continue;
      if (each.data < (writes(slot) ? end : end_of_written)) return true;
      end = std::max<const char*>(end, each.data + each.nbytes);
      if (writes(slot)) end_of_written = std::max<const char*>(end_of_written, each.data + each.nbytes);
    }
    return false;
  }

  // Goes on until the end, or until the Communicator has been waited for for about this long.
  Progress advance(accel_calls* calls, double patience) {
    auto& steps = program().steps;
    for (; step < steps.size(); ++step) {
      if (status == ACCEL_ENDED)
        status = std::visit([&](auto& each) { return start(each, calls); }, steps[step]);
      if (status == ACCEL_PENDING && patience >= 0) status = calls->wait(calls, ticket_, patience);
      if (status != ACCEL_ENDED) return status == ACCEL_PENDING ? kPending : kFailed;
      if (auto* compare = std::get_if<Compare>(&steps[step]); compare && headers != compare->agreed) {
        return kDisputed;
      }
    }
    return kEnded;
  }

  void agree() { std::get<Compare>(program().steps[step++]).agreed = headers; }

  // Lets go of the inputs, and of every storage.
  void release() {
    for (auto& each : memory) each.release();
    scratch_.clear();
  }

  // Returns how the job has ended.
  State conclude() {
    for (size_t slot = 0; slot < memory.size(); ++slot) {
      has_lost_output |= writes(slot) && !error.object() && !memory[slot].deliver(is_async);
    }
    release();
    if (has_lost_output || error.object()) return kUnsuccessful;
    double time = now();
    for (auto& entry : entries) {
      if (!device_work) entry->finished = time;
    }
    return kSucceeded;
  }

  // The first outcome counts. Returns whether Python must now be told of it.
  bool end(int outcome) {
    for (int old = state; !(old & kDone);) {
      if (state.compare_exchange_weak(old, old | outcome)) return old & kAdopted;
    }
    return false;
  }

  c10::SmallVector<std::shared_ptr<Entry>, 2> entries;
  c10::SmallVector<std::shared_ptr<Program>, 2> programs;  // one for each entry
  c10::SmallVector<Memory, 2> memory;
  c10::SmallVector<accel_message, 2> messages;
  Tensors outputs;
  std::shared_ptr<DeviceWork> device_work;  // if its end means only that it is queued on a stream
  uint64_t stamp = 0;
  bool is_async = false, is_prepared = false;
  size_t step = 0;
  int64_t status = ACCEL_ENDED;
  std::string headers;

  std::atomic<int> state = 0;
  bool has_lost_output = false;
  Target operation, error;  // Python's, once it has had to take part

  // The queue's lock guards these.
  std::thread::id claimant;
  bool is_on_caller = false;
  std::list<std::shared_ptr<Job>>::iterator place;

 private:
  char* address(Place place) const {
    if (place.slot < 0) return nullptr;
    size_t slot = place.slot;
    return (slot < memory.size() ? memory[slot].data : (char*)scratch_[slot].get()) + place.offset;
  }

  Tensor part(Place place, size_t nbytes) const {
    const Tensor& whole = memory[place.slot].tensor;
    int64_t length = nbytes / whole.itemsize(), start = place.offset / whole.itemsize();
    return whole.as_strided({length}, {1}, whole.storage_offset() + start);
  }

  int64_t start(const Allocate& step, accel_calls*) {
    scratch_.resize(program().slots);
    scratch_[step.slot] = c10::GetCPUAllocator()->allocate(step.nbytes);
    return ACCEL_ENDED;
  }

  int64_t start(const Copy& step, accel_calls*) {
    if (step.is_on_device) {
      c10::InferenceMode outside_autograd;
      at::AutoDispatchBelowADInplaceOrView keeps_versions;
      part(step.target, step.nbytes).copy_(part(step.source, step.nbytes));
    } else if (step.nbytes) {
      std::memmove(address(step.target), address(step.source), step.nbytes);
    }
    return ACCEL_ENDED;
  }

  int64_t start(const Collective& step, accel_calls* calls) {
    accel_collective call{step.code, address(step.output), address(step.input), step.count, step.root};
    return calls->collective(calls, &call, &ticket_);
  }

  int64_t start(const Exchange& step, accel_calls* calls) {
    if (messages.size()) {
      // As in Python, the sends come first.
      auto sorted = messages;
      std::stable_partition(sorted.begin(), sorted.end(), [](auto& each) { return !each.is_receive; });
      return calls->transfer(calls, sorted.data(), sorted.size(), &ticket_);
    }
    c10::SmallVector<accel_message, 8> listed;
    for (auto& each : step) {
      listed.push_back({each.code, address(each.place), each.count, 0, each.peer, each.is_receive});
    }
    return calls->transfer(calls, listed.data(), listed.size(), &ticket_);
  }

  int64_t start(const Compare& step, accel_calls* calls) {
    size_t length = step.header.size();
    headers = step.agreed;
    if (step.rank < 0) {
      accel_collective call{step.code, headers.data(), step.header.data(), length, 0};
      return calls->collective(calls, &call, &ticket_);
    }
    c10::SmallVector<accel_message, 8> listed;
    for (bool is_receive : {false, true}) {
      for (int64_t peer = 0; peer < int64_t(headers.size() / length); ++peer) {
        char* data = &headers[(is_receive ? peer : step.rank) * length];
        if (peer != step.rank) listed.push_back({step.code, data, length, 0, peer, is_receive});
      }
    }
    return calls->transfer(calls, listed.data(), listed.size(), &ticket_);
  }

  std::vector<c10::DataPtr> scratch_;
  uint64_t ticket_ = 0;
  c10::SmallVector<std::tuple<const c10::StorageImpl*, const void*, size_t>, 2> output_memory_;
  std::atomic<bool> was_awaited_ = false;
};

}  // namespace
