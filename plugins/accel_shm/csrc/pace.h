// Says whether to take an alternative to the usual way, by timing both. They give the same bits.
//
// Cores that share a cache pass data through a buffer faster than the kernel can pin and read a peer's pages.
// Cores that don't may be several times slower at it. A virtual machine changes from one to the other at
// will.

#pragma once

#include <algorithm>
#include <cstddef>

class Pace {
 public:
  // Which way is faster also depends on whether the data fits in a cache, so each range of sizes has a Pace.
  static constexpr int kRanges = 4;
  static int range(size_t nbytes) { return (nbytes >= 2 << 20) + (nbytes >= 8 << 20) + (nbytes >= 32 << 20); }

  bool is_next() const {
    if (trials_ < kFirstTrials) return trials_ % 2;
    // The slower way is tried again once that would waste no more than a small share of the time.
    double waste = costs_[!faster()] / costs_[faster()] - 1;
    return (since_trial_ - kLeastCalls) * kWastedShare > waste ? !faster() : faster();
  }

  void note(bool was_taken, double seconds, size_t nbytes) {
    double &cost = costs_[was_taken], measured = seconds / nbytes;
    since_trial_ = was_taken == faster() ? since_trial_ + 1 : 0;
    // A call is often slowed by chance, and never hastened.
    cost = cost ? std::min(measured, cost * kMostGrowth) : measured;
    trials_ = std::min(trials_ + 1, kFirstTrials);
  }

 private:
  static constexpr int kFirstTrials = 4, kLeastCalls = 8;
  static constexpr double kWastedShare = 0.02, kMostGrowth = 1.25;

  bool faster() const { return costs_[true] < costs_[false]; }

  double costs_[2] = {}, since_trial_ = 0;
  int trials_ = 0;
};
