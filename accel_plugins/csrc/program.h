// A plan as `engine/execution/lowering.py` hands it over. Sizes and offsets are multiples of a call's unit.

#pragma once

#include <accel_plugins.h>

#include <array>
#include <variant>

#include "param_comms.h"

namespace {

struct Span {
  int slot;  // or -1 for no tensor
  size_t offset;
  int64_t nbytes;  // or -1 for all of the slot, whatever its size
  at::ScalarType dtype;
};

struct Allocate {
  int slot;
  size_t nbytes;
};

struct Copy {
  Span target, source;
  bool is_on_device;
};

struct Collective {
  uint64_t code;
  Span output, input;
  uint64_t count;
  int64_t root;
};

// Reduces two parts on the host, by one of torch's kernels.
struct Combine {
  Tensor& (*kernel)(Tensor& target, const Tensor& first, const Tensor& second);
  Span target, first, second;
};

// Calls a Python function on tensors. It ends before it returns.
struct Compute {
  Shared function;
  std::vector<Span> spans;
};

struct Message {
  uint64_t code;
  Span span;
  int64_t peer;
  bool is_receive;
};

struct Exchange {
  Shared transfer;  // in Python, or null for the one in C
  std::vector<Message> messages;
};

// Gathers the ranks' headers: by a Python function, or in packets, or else by the collective with this code.
struct Compare {
  Shared gather;
  uint64_t code;
  int64_t rank, size;
  size_t packet_bytes;
  Exchange packets, carried;  // each of the first is a template for one peer's two packets
};

// The user's sends and receives, which the job lists. `header` is the template for the one before each.
struct Batch {
  Shared transfer;
  Message data;
  std::optional<Message> header;
  bool has_data;
};

// Starts an `Operation` whose whole job is Python's.
struct Start {};

using Step = std::variant<Allocate, Copy, Collective, Combine, Compute, Exchange, Compare, Batch, Start>;

// As in `engine/dispatch/headers.py`.
using Header = std::array<uint64_t, 2>;

struct HeaderForm {
  Header fill(uint64_t unit, c10::IntArrayRef counts) const {
    Header header{base[0] + unit * per_unit[0], base[1] + unit * per_unit[1]};
    for (size_t index = 0; index < per_count.size(); ++index) header[1] += per_count[index] * counts[index];
    return header;
  }

  // Says whether these all stand for the same call, and need no other route.
  static bool agree(const Header& own, c10::ArrayRef<Header> all) {
    uint64_t balance = 0;
    for (auto& each : all) {
      if (each[0] != own[0] || each[1] & kOrigin) return false;
      balance += each[1];
    }
    return !balance;
  }

  // Of a message's: its count, its dtype, and the last byte, which tells one that has come.
  static bool fits(const Header& own, const Header& sent) {
    return own[0] == sent[0] && uint16_t(own[1]) == uint16_t(sent[1]);
  }
  static bool has_come(const Header& sent) { return sent[1] >> 56; }

  static constexpr uint64_t kOrigin = (1 << 24) - 1;
  Header base, per_unit;
  std::vector<uint64_t> per_count;
};

class WorkQueue;

// `lowering.Program` says what its members mean.
struct Program {
  std::shared_ptr<WorkQueue> queue;
  Shared owner, plan, judge, make_work, trace;
  ParamComms param_comms;
  accel_calls* calls = nullptr;
  std::vector<Step> steps;
  HeaderForm header;
  size_t weight = 0, slots = 0, copied_bytes = 0;
  std::vector<int> reads, writes, apart;
  int64_t own_share = -1, order = 0;
  std::optional<Count> launches;
  bool is_scaled = false, is_logged = false, uses_python = false, may_block = false, only_polls = false;
  bool only_on_caller = false, is_private = false, names_streams = false, has_fixed_streams = false;
};

using ProgramPtr = std::shared_ptr<Program>;

}  // namespace
