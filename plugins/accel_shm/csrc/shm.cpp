// shm's calls. `segment.py` makes the memory, and `library.py` has the words for every failure.

#include "collectives.h"
#include "messages.h"

namespace {

// A ticket for a transfer is never this.
constexpr uint64_t kCollective = 0;

template <class Function>
int64_t to_status(Function has_ended) {
  try {
    return has_ended() ? ACCEL_ENDED : ACCEL_PENDING;
  } catch (const Failure& failure) {
    return failure.status();
  } catch (const std::bad_alloc&) {
    return kNoMemory;
  }
}

struct Shm : accel_calls {
  Group group;
  std::optional<Collectives> collectives;
  std::optional<Messages> messages;
  std::mutex in_collective;
};

Shm& shm(accel_calls* calls) { return *static_cast<Shm*>(calls); }

}  // namespace

extern "C" {

int64_t shm_collective(accel_calls* self, const accel_collective* call, uint64_t* ticket) {
  *ticket = kCollective;
  return to_status([&] { return shm(self).collectives->start(*call), false; });
}

// From Python a peer may be -1. That array stays in place until the end, and the source is written to it.
int64_t shm_transfer(accel_calls* self, accel_message* messages, size_t count, uint64_t* ticket) {
  return to_status([&] { return !(*ticket = shm(self).messages->start(messages, count)); });
}

int64_t shm_wait(accel_calls* self, uint64_t ticket, double timeout) {
  return to_status([&] {
    if (ticket != kCollective) return shm(self).messages->wait(ticket, now() + timeout);
    std::lock_guard lock(shm(self).in_collective);
    return shm(self).collectives->run(now() + timeout);
  });
}

// Without slots there are no collectives. Returns null if the memory is too small.
accel_calls* shm_open_calls(char* memory, size_t nbytes, int rank, int size, const int64_t* pids,
                            bool is_reader, bool has_own_core, bool weighs_ways, size_t slot_bytes,
                            bool has_own_spares) try {
  std::unique_ptr<Shm> made(new Shm{{shm_collective, shm_transfer, shm_wait}});
  Carver carver(memory, nbytes);
  Group& group = made->group;
  group.rank = rank, group.size = size, group.has_own_core = has_own_core, group.weighs_ways = weighs_ways;
  group.pids.assign(pids, pids + size);
  group.members = carver.take<Member>(size);
  group.members[rank].is_reader = is_reader;
  if (slot_bytes) made->collectives.emplace(group, carver, slot_bytes);
  made->messages.emplace(group, carver, has_own_spares);
  return made.release();
} catch (...) {
  return nullptr;
}

void shm_abort(accel_calls* self) {
  Group& group = shm(self).group;
  group.is_aborted = true, group.members[group.rank].has_aborted = true;
  shm(self).messages->abort();
  std::lock_guard lock(shm(self).in_collective);
}

// After an abort a peer starts no further piece, but it may be in the middle of one.
bool shm_is_writing(accel_calls* self, int peer) { return shm(self).group.members[peer].writes_up_to; }

void shm_shut_out(accel_calls* self, int peer) {
  std::lock_guard lock(shm(self).in_collective);
  shm(self).collectives->shut_out(peer);
}

void shm_leave(accel_calls* self) { shm(self).group.members[shm(self).group.rank].has_left = true; }

const Envelope* shm_mismatch(accel_calls* self) { return shm(self).messages->mismatch; }

void shm_free(accel_calls* self) { delete &shm(self); }

// This and `shm_map` return an errno, or 0.
int shm_add_region(char** start, int descriptor) { return (*start = Regions::add(descriptor)) ? 0 : errno; }

void shm_remove_region(const char* start) { Regions::remove(start); }

int shm_map(char** start, Mapping** mapping, int64_t pid, uint64_t descriptor, uint64_t inode) try {
  *mapping = new Mapping(pid, {inode, descriptor, 0}, true);
  return *start = (*mapping)->start, 0;
} catch (int error) {
  return error;
}

void shm_unmap(Mapping* mapping) { delete mapping; }
}
