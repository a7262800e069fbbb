// Where collectives meet: in each round every rank writes its own slot, and then reads anyone's.
//
// There are two sets of slots. Nobody can pass round r + 1 before all have finished reading round r, so a
// rank may fill the next set at once, while slower ranks still read the last.

#pragma once

#include <coroutine>
#include <utility>

#include "group.h"

// Why an algorithm stops: to meet the other ranks, to do so and show them its slot, or only so that its
// caller can look at the time.
enum Stop { kMeeting, kShowing, kBreak };

// An algorithm that is under way. It is a coroutine, so that any thread can go on with it, or give it up.
class Rounds {
 public:
  struct promise_type {
    Rounds get_return_object() { return Rounds(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    std::suspend_always yield_value(Stop value) { return stop = value, std::suspend_always(); }
    void return_void() {}
    void unhandled_exception() { throw; }
    Stop stop;
  };
  using Handle = std::coroutine_handle<promise_type>;

  explicit Rounds(Handle handle = nullptr) : handle_(handle) {}
  Rounds(Rounds&& other) : handle_(std::exchange(other.handle_, nullptr)) {}
  void operator=(Rounds other) { std::swap(handle_, other.handle_); }
  ~Rounds() {
    if (handle_) handle_.destroy();
  }

  // Runs to the next stop. Returns false at the end.
  bool resume() { return handle_.resume(), !handle_.done(); }
  Stop stop() const { return handle_.promise().stop; }

 private:
  Handle handle_;
};

class Board {
 public:
  static constexpr size_t kNoteBytes = 16;

  Board(Group& group, Carver& carver, size_t slot_bytes)
      : slot_bytes(slot_bytes),
        group_(group),
        gates_(carver.take<Gate>(group.size)),
        slots_(carver.take<char>(2 * group.size * slot_bytes)) {}

  // Where to write before the next meeting. A note has one more byte, for a flag.
  char* own_slot() const { return slot(group_.rank, showings_); }
  char* own_note() const { return gates_[group_.rank].notes[rounds_ & 1]; }

  // What a rank wrote before the last one.
  const char* slot(int rank) const { return slot(rank, showings_ - 1); }
  const char* note(int rank) const { return gates_[rank].notes[~rounds_ & 1]; }

  void arrive(Stop stop) {
    group_.raise_if_aborted();  // the user may have had the tensor back, and changed it
    gates_[group_.rank].arrivals.raise();
    awaited_ = 1, hopeful_ = 0, showings_ += stop == kShowing;
  }

  // Returns whether every rank has arrived by the deadline.
  bool meet(double deadline) {
    for (; awaited_ < group_.size; ++awaited_) {
      int peer = group_.after(awaited_);
      Signal& arrivals = gates_[peer].arrivals;
      if (arrivals.read() != rounds_) continue;
      if (!hopeful_) hopeful_ = now() + Group::kHopefulSeconds;
      if (group_.wait(arrivals, rounds_, deadline, hopeful_)) continue;
      for (int rank = 0; rank < group_.size; ++rank) {
        if (group_.members[rank].has_left && gates_[rank].arrivals.read() == rounds_)
          throw Failure{kDeparted, rank};
      }
      return false;
    }
    ++rounds_;
    return true;
  }

  const size_t slot_bytes;

 private:
  // One cache line brings a rank's arrival and its note.
  struct alignas(kLine) Gate {
    Signal arrivals;
    char notes[2][kNoteBytes + 1];
  };

  // Two ranks swap slots, so that each writes to the lines that it has just brought into its own cache.
  char* slot(int rank, uint32_t showing) const {
    return slots_ +
           (group_.size == 2 ? (rank + showing) & 1 : (showing & 1) * group_.size + rank) * slot_bytes;
  }

  Group& group_;
  Gate* const gates_;
  char* const slots_;
  uint32_t rounds_ = 0, showings_ = 0;
  int awaited_ = 0;
  double hopeful_ = 0;
};
