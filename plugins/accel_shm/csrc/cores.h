// Keeps ranks that wait for each other on cores of their own.
//
// Linux often wakes a process on its waker's core, and leaves it there while both keep yielding. A small call
// then takes nine times as long, though another core is idle.

#pragma once

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>

// Where a rank last had to wait for long, and when. It is only a hint, so it needs no order.
class Seat {
 public:
  void note(double time) {
    core_.store(std::max(sched_getcpu(), 0), kAnyOrder), time_.store(time, kAnyOrder);
  }
  int core() const { return core_.load(kAnyOrder); }

  bool is_beside(const Seat& other) const {
    return core() == other.core() && std::abs(time_.load(kAnyOrder) - other.time_.load(kAnyOrder)) < 0.5e-3;
  }

 private:
  static constexpr auto kAnyOrder = std::memory_order_relaxed;
  std::atomic<int> core_;
  std::atomic<double> time_;
};

// Returns how many threads of this host can run now, or 0 if it doesn't say.
inline int runnable_threads() {
  char text[64] = {};
  int count = 0, file = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
  if (file >= 0 && read(file, text, sizeof text - 1) > 0) sscanf(text, "%*s %*s %*s %d", &count);
  if (file >= 0) close(file);
  return count;
}

// Moves this thread to a core that is not taken, if one must be idle. It keeps the affinity that it had.
inline void move_off(const cpu_set_t& taken, double time) {
  static thread_local double next_try = 0;
  if (time < next_try) return;
  next_try = time + 0.3e-3;
  cpu_set_t allowed, others;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
  CPU_XOR(&others, &allowed, &taken);
  CPU_AND(&others, &others, &allowed);
  if (int runnable = runnable_threads(); !runnable || runnable > CPU_COUNT(&allowed) || !CPU_COUNT(&others))
    return;
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
