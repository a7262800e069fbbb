// Runs shm's calls on ranks that are threads, so that a sanitizer sees both ends. It checks every value.
//
// Arguments: ranks, rounds, whether to read peers directly, and the three fields of a `Layout`.

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "shm.cpp"

namespace {

thread_local bool uses_regions = false;

template <class T>
struct Allocator {
  using value_type = T;
  T* allocate(size_t count) {
    if (!uses_regions) return std::allocator<T>().allocate(count);
    int descriptor = memfd_create("region", 0);
    return ftruncate(descriptor, count * sizeof(T)) ? nullptr
                                                    : reinterpret_cast<T*>(Regions::add(descriptor));
  }
  void deallocate(T* values, size_t count) {
    if (uses_regions) return Regions::remove(reinterpret_cast<char*>(values));
    std::allocator<T>().deallocate(values, count);
  }
  bool operator==(const Allocator&) const = default;
};

using Values = std::vector<int32_t, Allocator<int32_t>>;
constexpr uint64_t kInt32 = 7 << 16 | 4 << 24;

void require(bool is_true, const char* what, int round) {
  if (is_true) return;
  std::fprintf(stderr, "%s is wrong in round %d\n", what, round);
  std::_Exit(1);
}

template <class Function>
Values make(size_t count, Function value) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = value(i);
  return values;
}

void run_rank(accel_calls* calls, int rank, int size, int rounds) {
  std::mt19937 same_on_all_ranks(1);
  for (int round = 0; round < rounds; ++round) {
    size_t count = 1 + same_on_all_ranks() % (1 << same_on_all_ranks() % 19);
    // Now and then the tensors are in regions: on every rank, or on all but one.
    uses_regions = round % 8 == 1 || (round % 16 == 2 && rank);
    if (round % 8 == 1 || round % 16 == 2) count = count % (1 << 14) + (round % 16 == 1 ? 1 << 16 : 1 << 14);
    int root = round % size, next = (rank + 1) % size, previous = (rank + size - 1) % size;
    auto of = [&](int rank, size_t i) { return int32_t(i * 7 + rank * 1001 + round); };
    auto sum = [&](size_t i) { return of(0, i) * size + 1001 * size * (size - 1) / 2; };
    auto own = [&](size_t i) { return of(rank, i); };
    auto finish = [&](int64_t status, uint64_t ticket) {
      while (status == ACCEL_PENDING) status = calls->wait(calls, ticket, 0.05);
      require(status == ACCEL_ENDED, "a status", round);
    };
    auto call = [&](Method method, Values& output, const Values& input) {
      accel_collective collective{method | kInt32, output.data(), input.data(), count, root};
      if (method == kNotes) collective.count = input.size();
      if (rank != root && method == kGather) collective.output = nullptr;
      if (rank != root && method == kScatter) collective.input = nullptr;
      uint64_t ticket;
      int64_t status = calls->collective(calls, &collective, &ticket);
      finish(status, ticket);
      return output;
    };

    Values one = make(count, own), all = make(count * size, own), few(count), many(count * size);
    Values notes(4 * size);
    call(kNotes, notes, Values(4));
    Values gathered = make(count * size, [&](size_t i) { return of(i / count, i % count); });
    require(call(kAllGather, many, one) == gathered, "all_gather", round);
    require(call(kGather, many = Values(count * size), one) == gathered || rank != root, "gather", round);
    require(call(kScatter, few, all) == make(count, [&](size_t i) { return of(root, rank * count + i); }),
            "scatter", round);
    require(call(kReduceScatter, few, all) == make(count, [&](size_t i) { return sum(rank * count + i); }),
            "reduce_scatter", round);
    require(call(kAllToAll, many, all) ==
                make(count * size, [&](size_t i) { return of(i / count, rank * count + i % count); }),
            "all_to_all", round);
    require(call(kAllReduce, few = one, few) == make(count, sum), "all_reduce", round);
    require(call(kReduce, few = one, few) == (rank == root ? make(count, sum) : one), "reduce", round);
    require(call(kBroadcast, few = one, few) == make(count, [&](size_t i) { return of(root, i); }),
            "broadcast", round);

    // The receives are posted in the other order, so the first message comes early.
    Values first(count), second(count * size);
    accel_message messages[] = {{kInt32, one.data(), count, 1, next, false},
                                {kInt32, all.data(), count * size, 2, next, false},
                                {kInt32, second.data(), count * size, 2, previous, true},
                                {kInt32, first.data(), count, 1, previous, true}};
    uint64_t ticket;
    int64_t status = calls->transfer(calls, messages, 4, &ticket);
    finish(status, ticket);
    auto theirs = [&](size_t i) { return of(previous, i); };
    require(first == make(count, theirs) && second == make(count * size, theirs), "a message", round);
  }
}

}  // namespace

int main(int, char** arguments) {
  auto number = [&](int place) { return std::atoi(arguments[place]); };
  int size = number(1), nbytes = number(4);
  void* memory = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::vector<int64_t> pids(size, getpid());
  std::vector<accel_calls*> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(shm_open_calls(static_cast<char*>(memory), nbytes, rank, size, pids.data(), number(3),
                                   false, true, number(5), number(6)));
    require(ranks.back(), "the layout", 0);
  }
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(run_rank, ranks[rank], rank, size, number(2));
  for (std::thread& thread : threads) thread.join();
  for (accel_calls* calls : ranks) shm_free(calls);
}
