// A queue of records in shared memory, from one rank to another.

#pragma once

#include "group.h"
#include "pace.h"
#include "regions.h"

// What a message is. Sender and receiver must agree on all of it.
struct Envelope {
  int64_t tag;
  uint64_t code, count;

  bool operator==(const Envelope&) const = default;
  size_t nbytes() const { return count * Code::of(code).itemsize; }
};

// One piece of a message.
struct alignas(64) Record {
  // Where the piece is. Any other value is the number of a spare.
  enum Where : int64_t { kFollows = -1, kLent = -2, kInRegion = -3 };

  Envelope envelope;
  int64_t where;
  uint64_t nbytes;
  union {
    const char* address;  // of a lent message, in its sender's memory
    Location location;    // of one that is in a region
  };
  double seconds;  // that the sender took to copy a large one's piece
};

class Ring {
 public:
  // Each end counts the bytes that it has passed, and the lent messages that it has answered for.
  struct Ends {
    struct alignas(kLine) End {
      std::atomic<uint64_t> position, answers;
    } sender, receiver;
    // The receiver times both ways, and says which it wants next.
    alignas(kLine) std::atomic<bool> wants_copies[Pace::kRanges];
  };

  Ring(Ends* ends, char* bytes, size_t capacity) : ends(ends), bytes_(bytes), capacity_(capacity) {}

  // Returns where the next record goes, or null if the ring is full, and how much may follow it.
  std::pair<Record*, size_t> room(size_t wanted) {
    // The receiver's cache line is fetched only when what is known of it is not enough.
    if (!fits(wanted)) other_ = ends->receiver.position.load(std::memory_order_acquire);
    if (!free()) return {nullptr, 0};
    return {record(), std::min(free(), capacity_ - position_ % capacity_) - sizeof(Record)};
  }

  // A message that wraps round takes two records.
  bool fits(size_t nbytes) const { return 2 * sizeof(Record) + nbytes <= free(); }

  void publish() { ends->sender.position.store(pass(), std::memory_order_release); }

  const Record* peek() {
    if (position_ == other_) other_ = ends->sender.position.load(std::memory_order_acquire);
    return position_ == other_ ? nullptr : record();
  }

  void consume() { ends->receiver.position.store(pass(), std::memory_order_release); }

  Ends* const ends;

 private:
  size_t free() const { return capacity_ - (position_ - other_); }
  Record* record() const { return reinterpret_cast<Record*>(bytes_ + position_ % capacity_); }

  uint64_t pass() {
    size_t following = record()->where == Record::kFollows ? record()->nbytes : 0;
    return position_ += sizeof(Record) + (following + sizeof(Record) - 1) / sizeof(Record) * sizeof(Record);
  }

  char* const bytes_;
  const size_t capacity_;
  uint64_t position_ = 0, other_ = 0;
};
