// The compiled calls of any CclTable. `compiled.py` gives each function's address and the order of its
// arguments.

#include <accel_plugins.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// In the order of `compiled.py`. A collective's code names its call.
enum Call { kGroupStart, kGroupEnd, kGetAsyncError, kSend, kRecv, kCalls = 12 };
enum Argument { kInput, kOutput, kCount, kDtype, kOp, kRoot, kPeer, kComm, kStream, kResultOut, kArguments };
enum Status { kClosed = 2, kFailed };

constexpr int kMostArguments = 8;

struct Function {
  // Every argument is an integer or a pointer, so each takes one register or one word of the stack.
  int (*address)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
  uint8_t order[kMostArguments];
};

struct Table {
  uint64_t comm;
  int64_t success, in_progress, is_nonblocking, all_to_all_parts;
  Function functions[kCalls];
};

// The fields of a call's code, lowest first.
struct Code {
  explicit Code(uint64_t code)
      : call(code & 0x7F), counts_all(code & 0x80), dtype(code >> 8 & 0xFFFFFFF), op(code >> 36) {}
  int call;
  bool counts_all;
  int64_t dtype, op;
};

struct Ccl : accel_calls {
  // Returns the status of a call that was made with `inside` held.
  int64_t make(int call, uint64_t (&arguments)[kArguments]) {
    if (is_closed) return kClosed;
    last_call = call, since = {};
    return status_of(raw(call, arguments));
  }

  int raw(int call, uint64_t (&arguments)[kArguments]) {
    arguments[kComm] = table.comm, arguments[kStream] = uint64_t(stream);
    auto& [function, at] = table.functions[call];
    auto& a = arguments;
    return function(a[at[0]], a[at[1]], a[at[2]], a[at[3]], a[at[4]], a[at[5]], a[at[6]], a[at[7]]);
  }

  int64_t status_of(int result) const {
    if (result == table.success) return ACCEL_ENDED;
    return result == table.in_progress ? ACCEL_PENDING : kFailed | last_call << 8 | int64_t(result) << 16;
  }

  // Polls the call that is in progress, with pauses in which `close` can come.
  int64_t settle(std::unique_lock<std::timed_mutex>& lock, double timeout) {
    auto start = Clock::now();
    if (since == Clock::time_point()) since = start;
    for (;;) {
      if (is_closed) return kClosed;
      int state = 0;
      uint64_t arguments[kArguments] = {};
      arguments[kResultOut] = uint64_t(&state);
      int result = raw(kGetAsyncError, arguments);
      int64_t status = status_of(result == table.success ? state : result);
      if (status != ACCEL_PENDING || Clock::now() - start >= Seconds(timeout)) return status;
      lock.unlock();
      Seconds pause = std::min(Seconds(Clock::now() - since) / 4, Seconds(0.001));
      pause < Seconds(50e-6) ? std::this_thread::yield() : std::this_thread::sleep_for(pause);
      lock.lock();
    }
  }

  Table table;
  std::timed_mutex inside;
  std::atomic<bool> is_closed = false;
  int last_call = 0;
  Clock::time_point since;
};

int64_t collective(accel_calls* self, const accel_collective* call, uint64_t*) {
  Ccl& ccl = *static_cast<Ccl*>(self);
  Code code(call->code);
  uint64_t count = call->count * (code.counts_all ? ccl.table.all_to_all_parts : 1);
  uint64_t arguments[kArguments] = {uint64_t(call->input), uint64_t(call->output), count,
                                    uint64_t(code.dtype),  uint64_t(code.op),      uint64_t(call->root)};
  std::lock_guard lock(ccl.inside);
  return ccl.make(code.call, arguments);
}

int64_t transfer(accel_calls* self, accel_message* messages, size_t count, uint64_t*) {
  Ccl& ccl = *static_cast<Ccl*>(self);
  std::unique_lock lock(ccl.inside);
  auto make = [&](int call, uint64_t (&&arguments)[kArguments]) {
    int64_t status = ccl.make(call, arguments);
    return status == ACCEL_PENDING ? ccl.settle(lock, 1e9) : status;
  };
  if (int64_t status = make(kGroupStart, {})) return status;
  for (auto* message = messages; message < messages + count; ++message) {
    uint64_t data = uint64_t(message->data), dtype = Code(message->code).dtype;
    int64_t status = make(message->is_receive ? kRecv : kSend,
                          {data, data, message->count, dtype, 0, 0, uint64_t(message->peer)});
    if (status != ACCEL_ENDED) {
      uint64_t none[kArguments] = {};
      ccl.raw(kGroupEnd, none);  // an open group would swallow every later call of this thread
      return status;
    }
  }
  uint64_t none[kArguments] = {};
  ccl.last_call = kGroupEnd, ccl.since = {};
  return ccl.status_of(ccl.raw(kGroupEnd, none));
}

int64_t wait(accel_calls* self, uint64_t, double timeout) {
  Ccl& ccl = *static_cast<Ccl*>(self);
  std::unique_lock lock(ccl.inside);
  return ccl.settle(lock, timeout);
}

}  // namespace

extern "C" {

Ccl* ccl_open(const Table* table) { return new Ccl{{collective, transfer, wait}, *table}; }

// Refuses any further call, and waits for the current one to return. One that blocks never would, so it only
// gets the time to reach the library, where the abort that follows can end it.
void ccl_close(Ccl* ccl, double entry_seconds) {
  ccl->is_closed = true;
  if (ccl->inside.try_lock_for(Seconds(ccl->table.is_nonblocking ? 1e6 : entry_seconds)))
    ccl->inside.unlock();
}

// Lets Python poll a nonblocking communicator between two calls.
bool ccl_try_enter(Ccl* ccl) { return ccl->inside.try_lock(); }
void ccl_leave(Ccl* ccl) { ccl->inside.unlock(); }

void ccl_free(Ccl* ccl) { delete ccl; }
}
