// Buffers for the pieces of messages that are too large for a ring.

#pragma once

#include "group.h"

// Either one sender's two, for all its peers, or four that two ranks share. Each rank may hold two.
class Spares {
 public:
  static constexpr int kEach = 2;

  Spares() = default;
  Spares(Carver& carver, int count, size_t nbytes)
      : nbytes(nbytes),
        count_(count),
        states_(carver.take<State>(count)),
        bytes_(carver.take<char>(count * nbytes)) {}

  // Returns a buffer's number, or -1. The best is one that this rank has just read: its cache has the lines.
  int take(int rank, bool leaves_peers) {
    int held = 0, best = -1, free = 0;
    for (int index = 0; index < count_; ++index) {
      int state = states_[index].value;
      held += state == holding(rank);
      if (leaves_peers && are_shared() && state < 0 && state != -holding(rank)) continue;
      if (state <= 0 && (best < 0 || state == -holding(rank))) best = index, free = state;
    }
    if (held >= kEach || best < 0) return -1;
    return states_[best].value.compare_exchange_strong(free, holding(rank)) ? best : take(rank, leaves_peers);
  }

  void give_back(int index, int reader) { states_[index].value = -holding(reader); }
  char* data(int index) const { return bytes_ + index * nbytes; }
  bool are_shared() const { return count_ > kEach; }

  size_t nbytes = 0;

 private:
  // It names the holder, or below zero the last reader of a free buffer.
  struct alignas(kLine) State {
    std::atomic<int> value;
  };

  static int holding(int rank) { return rank + 1; }

  int count_ = 0;
  State* states_ = nullptr;
  char* bytes_ = nullptr;
};
