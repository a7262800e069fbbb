// What the collectives and the messages share: the ranks, their memory, and ways to wait.
//
// Ranks tell each other everything through atomics that release and acquire, so ARM keeps the order too.

#pragma once

#include <accel_plugins.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>
#include <utility>
#include <vector>

#include "copy.h"
#include "cores.h"

// Two cache lines, since some processors fetch them in pairs.
constexpr size_t kLine = 128;
// One read takes under a millisecond, so that an abort or a signal is soon seen.
constexpr size_t kReadBytes = 4 << 20;

// `library.py` has the same numbers, and the words for each.
enum Problem { kAborted = 2, kDeparted, kUnreadable, kMismatch, kUnmappable, kNoMemory };

// Is thrown, and becomes a status.
struct Failure {
  Problem problem;
  int64_t peer = 0, error = 0;
  int64_t status() const { return problem | error << 8 | peer << 24; }
};

// The fields of a call's code, lowest first.
struct Code {
  uint8_t method, op, kind, itemsize;
  uint32_t dtype;

  static Code of(uint64_t code) {
    return {uint8_t(code), uint8_t(code >> 8), uint8_t(code >> 16), uint8_t(code >> 24),
            uint32_t(code >> 32)};
  }
};

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A counter in shared memory that processes can sleep on.
class Signal {
 public:
  uint32_t read() const { return value_.load(std::memory_order_acquire); }

  void raise() {
    ++value_;
    if (sleepers_) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX);
  }

  void sleep(uint32_t seen, double seconds) {
    timespec time{time_t(seconds), long((seconds - time_t(seconds)) * 1e9)};
    ++sleepers_;
    if (value_ == seen) syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &time);
    --sleepers_;
  }

 private:
  std::atomic<uint32_t> value_, sleepers_;
};

// What a rank says of itself.
struct alignas(kLine) Member {
  std::atomic<bool> is_reader, has_left, has_aborted;
  // Where the piece ends that it is writing to its peers' tensors, or 0.
  alignas(kLine) std::atomic<size_t> writes_up_to;
  alignas(kLine) Seat seat;
};

// Hands out the parts of the segment, which starts as zeros. Every rank asks for the same ones.
class Carver {
 public:
  Carver(char* start, size_t nbytes) : next_(start), end_(start + nbytes) {}

  template <class Part>
  Part* take(size_t count) {
    size_t nbytes = (count * sizeof(Part) + kLine - 1) / kLine * kLine;
    if (nbytes > left()) throw Failure{kNoMemory};
    return reinterpret_cast<Part*>(std::exchange(next_, next_ + nbytes));
  }

  size_t left() const { return end_ - next_; }

 private:
  char *next_, *end_;
};

struct Group {
  void raise_if_aborted() const {
    if (is_aborted) throw Failure{kAborted};
  }

  // Returns whether the signal has changed. It is worth spinning until `hopeful`, since a sleep is slow to
  // end.
  bool wait(Signal& signal, uint32_t seen, double deadline, double hopeful) const {
    for (int spins = has_own_core ? 100 : 0; spins--; relax()) {
      if (signal.read() != seen) return true;
    }
    if (has_own_core) keep_apart();
    for (double time = now(); signal.read() == seen; time = now()) {
      raise_if_aborted();
      if (time >= deadline) return false;
      // The scheduler may have put the peer on this core.
      time < hopeful ? void(sched_yield()) : signal.sleep(seen, std::min(deadline - time, 0.05));
    }
    return true;
  }

  // Peers can't read every kind of memory: not what a device's driver has mapped.
  bool can_lend(const void* tensor) const {
    char byte;
    return members[rank].is_reader && !read_from(rank, &byte, tensor, 1);
  }

  void read(int peer, void* target, const void* source, size_t nbytes) const {
    if (peer == rank) return copy(target, source, nbytes);
    if (int error = read_from(peer, target, source, nbytes)) throw Failure{kUnreadable, peer, error};
  }

  // Returns the rank that is this many places after this one.
  int after(int places) const { return (rank + places) % size; }

  static constexpr double kHopefulSeconds = 500e-6;

  int rank, size;
  bool has_own_core;
  bool weighs_ways;  // otherwise one copy is used wherever it can be
  std::vector<int64_t> pids;
  Member* members;
  std::atomic<bool> is_aborted = false;

 private:
  void keep_apart() const {
    Seat& own = members[rank].seat;
    double time = now();
    own.note(time);
    // The higher of two ranks moves.
    if (std::none_of(members, members + rank, [&](Member& each) { return each.seat.is_beside(own); })) return;
    cpu_set_t taken{};
    for (int peer = 0; peer < size; ++peer) CPU_SET(members[peer].seat.core(), &taken);
    move_off(taken, time);
  }

  int read_from(int peer, void* target, const void* source, size_t nbytes) const {
    iovec local{target, nbytes}, remote{const_cast<void*>(source), nbytes};
    ssize_t count = process_vm_readv(pids[peer], &local, 1, &remote, 1, 0);
    return count == ssize_t(nbytes) ? 0 : count < 0 ? errno : EFAULT;
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
};
