// Finds the program of a call that Python has planned, and gives the call to that program's queue.

#pragma once

#include <c10/util/irange.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <map>
#include <numeric>

#include "work.h"

namespace {

using TensorRefs = c10::SmallVector<const Tensor*, 8>;

// Each name is that of a `Call`.
struct Request {
  const char* name;
  TensorRefs outputs, inputs;
  const ReduceOp* op = nullptr;
  std::optional<int64_t> root;  // or the peer
  int64_t tag = 0;
  c10::IntArrayRef output_splits, input_splits;
  int ranks = 0;  // of an all-to-all

  TensorRefs tensors() const {
    TensorRefs all(outputs);
    all.append(inputs);
    return all;
  }
};

// A call's arguments to its plan, as `engine/planning/sizes.py` finds them.
struct Extent {
  // Returns nothing for a call that Python would refuse.
  static std::optional<Extent> of(const Request& request, const TensorRefs& tensors, int rank) {
    Extent extent;
    for (auto* tensor : tensors) extent.unit = std::gcd(extent.unit, tensor->numel());
    if (!request.ranks) return extent;
    auto& counts = extent.counts;
    bool is_list = std::string_view(request.name) == "all_to_all";
    for (auto* tensor : is_list ? tensors : TensorRefs()) counts.push_back(tensor->numel());
    if (!is_list && !(extent.split(*tensors[0], request.output_splits, request.ranks) &&
                      extent.split(*tensors[1], request.input_splits, request.ranks)))
      return std::nullopt;
    if (counts.size() != 2 * size_t(request.ranks) || counts[rank] != counts[request.ranks + rank])
      return std::nullopt;
    extent.unit = *std::max_element(counts.begin(), counts.end());
    extent.is_uneven = is_list || std::count(counts.begin(), counts.end(), extent.unit) < 2 * request.ranks;
    return extent;
  }

  bool split(const Tensor& tensor, c10::IntArrayRef splits, int ranks) {
    int64_t rows = tensor.dim() ? tensor.size(0) : 1, left = rows;
    if (!rows || (splits.size() && splits.size() != size_t(ranks))) return false;
    for (int index : c10::irange(ranks)) {
      int64_t part = splits.size() ? splits[index] : rows / ranks;
      if (part < 0 || part > left) return false;
      counts.push_back(part * (tensor.numel() / rows)), left -= part;
    }
    return !left;
  }

  int64_t unit = 0;
  c10::SmallVector<int64_t, 4> counts;
  bool is_uneven = false;
};

class PlanCache {
 public:
  // `adapter` is a weak proxy, and `open` counts the batches and estimates that Python has open.
  PlanCache(py::object adapter, WorkPtr finished, Count open)
      : adapter_(share(adapter)), finished_(std::move(finished)), open_(std::move(open)) {}

  // These return null, with nothing done, if the call is for Python.
  template <class Options>
  WorkPtr collective(const Request& request, const Options& options, int rank) {
    if (is_diverted() || own_batch()) return nullptr;
    TensorRefs tensors = request.tensors();
    if (!std::all_of(tensors.begin(), tensors.end(), [](auto* each) { return Memory::can_hold(*each); }))
      return nullptr;
    auto extent = Extent::of(request, tensors, rank);
    auto program = extent ? find(request, tensors, *extent) : nullptr;
    if (!program || !program->queue->accepts(*program, options.asyncOp)) return nullptr;
    auto job = std::make_shared<Job>(program);
    Record& record = job->add_record(*program);
    size_t nbytes = 0;
    for (auto* tensor : tensors) {
      if (!job->memory.emplace_back(*tensor).is_held()) return nullptr;
      nbytes += tensor->nbytes();
      note_sizes(record, tensor->sizes());
    }
    if (request.ranks) note_sizes(record, request.output_splits), note_sizes(record, request.input_splits);
    if (has_overlap(*job)) return nullptr;
    if (program->is_scaled) job->unit = extent->unit;
    if (program->header.per_count.size()) job->counts = extent->counts;
    job->headers.push_back(program->header.fill(job->unit, job->counts));
    for (auto* tensor : options.asyncOp ? request.outputs : TensorRefs()) job->add_output(*tensor);
    job->is_small = nbytes <= kSmallBytes;
    auto submit = [&] { program->queue->submit(job, options.asyncOp, options.timeout.count() / 1000.0); };
    if (at::hasCallbacks()) {
      program->param_comms.record(program->queue->next_seq(), copies(request.outputs), copies(request.inputs),
                                  request.output_splits.vec(), request.input_splits.vec(), options.asyncOp,
                                  [&](bool wants_arguments) {
                                    submit();
                                    trace(*program, job->records[0], options.asyncOp, 0, wants_arguments);
                                  });
    } else {
      submit();
    }
    if (!options.asyncOp) return finished_;
    auto work = c10::make_intrusive<CompiledWork>(adapter_);
    work->jobs.push_back(std::move(job)), work->is_collective = true;
    return work;
  }

  WorkPtr message(const char* name, const Tensors& tensors, int peer, int tag) {
    if (is_diverted() || tensors.size() != 1 || !Memory::can_hold(tensors[0])) return nullptr;
    const Tensor& tensor = tensors[0];
    Request request{.name = name, .outputs = {&tensor}, .root = peer, .tag = tag};
    auto program = find(request, request.outputs, {.unit = tensor.numel()});
    if (!program) return nullptr;
    Listed listed{name, tensor, tensor.numel(), peer, tag, program};
    Open* batch = own_batch();
    if (!batch) return start({listed}, c10::make_intrusive<CompiledWork>(adapter_), false);
    batch->messages.push_back(listed);
    return batch->work;
  }

  bool start_batch() {
    if (is_diverted()) return false;
    Open batch{{}, c10::make_intrusive<CompiledWork>(adapter_)};
    std::lock_guard lock(mutex_);
    std::swap(batches_[pthread_self()], batch);
    has_batches_ = true;
    return true;
  }

  WorkPtr end_batch() {
    Open* batch = is_diverted() ? nullptr : own_batch();
    if (!batch || batch->messages.empty()) return nullptr;
    WorkPtr work;
    try {
      work = start(batch->messages, batch->work, true);
    } catch (...) {
      pop_batch();
      throw;
    }
    if (work) pop_batch();
    return work;
  }

  // Hands this thread's open batch to Python: its Work, and the arguments of each of its calls.
  py::object take_batch() {
    if (!own_batch()) return py::none();
    Open batch = pop_batch();
    py::list calls;
    for (auto& each : batch.messages)
      calls.append(py::make_tuple(each.name, Tensors{each.tensor}, each.peer, each.tag));
    return py::make_tuple(batch.work, calls);
  }

  // Programs refer to their Communicators.
  void clear() {
    Programs outdated;  // dropped after the lock is
    std::lock_guard lock(mutex_);
    outdated.swap(programs_), weight_ = 0;
  }

 private:
  struct Listed {
    const char* name;
    Tensor tensor;
    int64_t count;
    int peer, tag;
    ProgramPtr program;
  };
  using List = c10::SmallVector<Listed, 2>;

  struct Open {
    List messages;
    c10::intrusive_ptr<CompiledWork> work;
  };

  using Key = c10::SmallVector<int64_t, 16>;
  struct Hash {
    size_t operator()(const Key& key) const {
      return std::hash<std::string_view>()({(const char*)key.data(), key.size() * sizeof(int64_t)});
    }
  };
  // By the largest unit that it serves: the smallest, and the program, which is null if only Python can run
  // it.
  using Ranges = std::map<int64_t, std::pair<int64_t, ProgramPtr>>;
  using Programs = std::unordered_map<Key, Ranges, Hash>;

  // As in `engine/dispatch/channel.py`.
  static constexpr size_t kMostWeight = 16384, kWeightOfProgram = 8;
  static constexpr size_t kSmallBytes = 64 << 10;

  static Tensors copies(const TensorRefs& tensors) {
    Tensors copied;
    for (auto* tensor : tensors) copied.push_back(*tensor);
    return copied;
  }

  static void note_sizes(Record& record, c10::IntArrayRef sizes) {
    record.sizes.push_back(sizes.size()), record.sizes.append(sizes.begin(), sizes.end());
  }

  static bool has_overlap(const Job& job) {
    const auto& memory = job.memory;
    if (int64_t share = job.program->own_share;
        share >= 0 && !memory[0].is_strided() && !memory[1].is_strided()) {
      if (memory[1].data == memory[0].data + share * memory[1].nbytes) return false;
    }
    c10::SmallVector<Memory::Range, 8> ranges;
    for (int slot : job.program->apart) ranges.push_back(memory[slot].range(job.writes(slot)));
    return Memory::overlap(ranges);
  }

  bool is_diverted() const { return forks != forks_ || open_ || allow_inflight_collective_as_graph_input(); }

  ProgramPtr find(const Request& request, const TensorRefs& tensors, const Extent& extent) {
    auto op = request.op ? std::optional<int64_t>(request.op->op_) : std::nullopt;
    Key key{(int64_t)request.name, op.value_or(0),   request.root.value_or(0),
            request.tag != 0,      extent.is_uneven, (int64_t)request.outputs.size()};
    for (auto* tensor : tensors) {
      int64_t units = extent.is_uneven || !extent.unit ? 0 : tensor->numel() / extent.unit;
      key.append(
          {(int64_t)tensor->scalar_type(), (int64_t)std::hash<c10::Device>()(tensor->device()), units});
    }
    bool is_outdated = false;
    {
      std::lock_guard lock(mutex_);
      if (auto ranges = programs_.find(key); ranges != programs_.end()) {
        auto found = ranges->second.lower_bound(extent.unit);
        if (found != ranges->second.end() && found->second.first <= extent.unit) {
          const ProgramPtr& program = found->second.second;
          if (!(is_outdated = program && program->queue->has_stopped())) return program;
        }
      }
    }
    if (is_outdated) clear();  // the backend may have a new group
    return ask(request, op, key);
  }

  // Python has no answer while the channel is not connected.
  ProgramPtr ask(const Request& request, std::optional<int64_t> op, const Key& key) {
    py::gil_scoped_acquire gil;
    py::object answer = adapter_->call<py::object>("find_program", request.name, copies(request.outputs),
                                                   copies(request.inputs), op, request.root, request.tag,
                                                   request.output_splits.vec(), request.input_splits.vec());
    if (answer.is_none()) return nullptr;
    auto [least, most, program] = answer.cast<std::tuple<int64_t, int64_t, ProgramPtr>>();
    size_t weight = kWeightOfProgram + key.size() / 3 + (program ? program->steps.size() : 0);
    if (weight_ + weight > kMostWeight) clear();
    std::lock_guard lock(mutex_);
    weight_ += weight;
    programs_[key].try_emplace(most, least, program);
    return program;
  }

  WorkPtr start(const List& messages, c10::intrusive_ptr<CompiledWork> work, bool is_batch) {
    c10::SmallVector<JobPtr, 2> jobs;
    Records records;
    c10::SmallVector<Memory::Range, 8> ranges;
    for (auto& [name, tensor, count, peer, tag, program] : messages) {
      // A batch's earlier tensors may have changed since their calls.
      if (!Memory::can_hold(tensor) || tensor.numel() != count) return nullptr;
      if (tensor.device() != messages[0].tensor.device()) return nullptr;
      auto place =
          std::find_if(jobs.begin(), jobs.end(), [&](auto& job) { return job->queue == program->queue; });
      if (place == jobs.end() && !program->queue->accepts(*program, true)) return nullptr;
      Job& job = place == jobs.end() ? *jobs.emplace_back(std::make_shared<Job>(program)) : **place;
      // One call of one `transfer` must take them all.
      auto &first = std::get<Batch>(job.program->steps[0]), &batch = std::get<Batch>(program->steps[0]);
      if (job.messages.size() && !(first.has_data && batch.has_data && !first.transfer == !batch.transfer))
        return nullptr;
      Memory& memory = job.memory.emplace_back(tensor);
      if (!memory.is_held()) return nullptr;
      if (memory.nbytes <= program->copied_bytes) {
        memory.take_copy();
      } else if (messages.size() > 1) {
        ranges.push_back(memory.range(batch.data.is_receive));
      }
      if (batch.data.is_receive) job.add_output(tensor);
      note_sizes(job.add_record(*program, tag), tensor.sizes());
      job.add_message(program, count), records.push_back(job.records.back());
    }
    if (Memory::overlap(ranges)) return nullptr;
    // A start may wait for the peer, so all ranks take the queues in one order.
    std::sort(jobs.begin(), jobs.end(),
              [](auto& a, auto& b) { return a->program->order < b->program->order; });
    for (auto& job : jobs) job->queue->submit(job, true, 0);
    // A receive may have a second step, which the peer's send waits for.
    std::stable_partition(jobs.begin(), jobs.end(), [](auto& job) { return job->outputs.size(); });
    work->jobs = std::move(jobs);
    if (at::hasCallbacks()) trace(messages, records, is_batch);
    return work;
  }

  static void trace(const Program& program, const RecordPtr& record, bool is_async, uint64_t batch,
                    bool wants_arguments) {
    py::gil_scoped_acquire gil;
    program.trace->object()(record, is_async, batch, wants_arguments);
  }

  // In the order in which they were started.
  static void trace(const List& messages, const Records& records, bool is_batch) {
    std::map<uint64_t, size_t> places;
    for (size_t place : c10::irange(records.size())) places[records[place]->seq] = place;
    for (auto& each : places) {
      const Listed& message = messages[each.second];
      message.program->param_comms.record(each.first, {message.tensor}, {}, {}, {}, true, [&](bool wants) {
        trace(*message.program, records[each.second], true, is_batch ? places.begin()->first : 0, wants);
      });
    }
  }

  Open* own_batch() {
    if (!has_batches_ || forks != forks_) return nullptr;
    std::lock_guard lock(mutex_);
    auto found = batches_.find(pthread_self());
    return found == batches_.end() ? nullptr : &found->second;
  }

  Open pop_batch() {
    std::lock_guard lock(mutex_);
    auto node = batches_.extract(pthread_self());
    has_batches_ = !batches_.empty();
    return node ? std::move(node.mapped()) : Open{};
  }

  const Shared adapter_;
  const WorkPtr finished_;
  const Count open_;
  const int forks_ = forks;
  std::atomic<bool> has_batches_ = false;
  std::mutex mutex_;
  Programs programs_;
  std::atomic<size_t> weight_ = 0;
  std::unordered_map<pthread_t, Open> batches_;
};

}  // namespace
