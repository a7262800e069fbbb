// Finds the program of a call that Python has planned, and gives the call to that program's queue.

#pragma once

#include <c10/util/irange.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "work.h"

namespace {

using TensorRefs = c10::SmallVector<const Tensor*, 8>;

// What tells one plan from another. Each name is that of a `Call`.
struct Request {
  const char* name;
  TensorRefs outputs, inputs;
  const ReduceOp* op = nullptr;
  std::optional<int64_t> root;  // or the peer
  int64_t tag = 0;
};

class PlanCache {
 public:
  // `adapter` is a weak proxy, and `open` holds the batches and estimates that Python has open.
  PlanCache(py::object adapter, WorkPtr finished, py::dict open)
      : adapter_(std::make_shared<Target>(adapter)), finished_(std::move(finished)), open_(open) {}

  // These return null, with nothing done, if the call is for Python.
  template <class Options>
  WorkPtr collective(const Request& request, const Options& options) {
    if (is_diverted() || own_batch()) return nullptr;
    auto program = find(request);
    if (!program) return nullptr;
    auto job = std::make_shared<Job>();
    for (auto* side : {&request.outputs, &request.inputs}) {
      for (auto* tensor : *side) job->memory.emplace_back(*tensor);
    }
    job->add(program);
    if (!job->holds_its_memory() || job->has_overlap(program->apart)) return nullptr;
    for (auto* tensor : options.asyncOp ? request.outputs : TensorRefs()) job->add_output(*tensor);
    if (!program->queue->submit(job, options.asyncOp, options.timeout.count() / 1000.0)) return nullptr;
    return options.asyncOp ? work_for(job) : finished_;
  }

  WorkPtr message(const char* name, const Tensors& tensors, int peer, int tag) {
    if (is_diverted() || tensors.size() != 1) return nullptr;
    auto program = find({.name = name, .outputs = {&tensors[0]}, .root = peer, .tag = tag});
    if (!program) return nullptr;
    Batch* batch = own_batch();
    if (!batch) return start({{name, tensors[0], peer, tag, program}}, nullptr);
    batch->messages.push_back({name, tensors[0], peer, tag, program});
    return batch->work;
  }

  bool start_batch() {
    if (is_diverted()) return false;
    Batch batch{{}, c10::make_intrusive<CompiledWork>(adapter_)};
    std::lock_guard lock(mutex_);
    std::swap(batches_[std::this_thread::get_id()], batch);
    has_batches_ = true;
    return true;
  }

  WorkPtr end_batch() {
    Batch* batch = is_diverted() ? nullptr : own_batch();
    if (!batch || batch->messages.empty()) return nullptr;
    WorkPtr work;
    try {
      work = start(batch->messages, batch->work);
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
    Batch batch = pop_batch();
    py::list calls;
    for (auto& each : batch.messages)
      calls.append(py::make_tuple(each.name, Tensors{each.tensor}, each.peer, each.tag));
    return py::make_tuple(batch.work, calls);
  }

 private:
  struct Listed {
    const char* name;
    Tensor tensor;
    int peer, tag;
    std::shared_ptr<Program> program;
  };
  using List = c10::SmallVector<Listed, 2>;

  struct Batch {
    List messages;
    c10::intrusive_ptr<CompiledWork> work;
  };

  using Key = c10::SmallVector<int64_t, 16>;
  struct Hash {
    size_t operator()(const Key& key) const {
      return std::hash<std::string_view>()({(const char*)key.data(), key.size() * sizeof(int64_t)});
    }
  };

  // As in `engine/dispatch/channel.py`.
  static constexpr size_t kMostWeight = 16384, kWeightOfProgram = 8;

  static Tensors copies(const TensorRefs& tensors) {
    Tensors copied;
    for (auto* tensor : tensors) copied.push_back(*tensor);
    return copied;
  }

  bool is_diverted() const {
    return forks != forks_ || !open_.is_empty() || allow_inflight_collective_as_graph_input();
  }

  std::shared_ptr<Program> find(const Request& request) {
    auto op = request.op ? std::optional<int64_t>(request.op->op_) : std::nullopt;
    Key key{(int64_t)request.name, op.value_or(0), request.root.value_or(0), request.tag != 0,
            (int64_t)request.outputs.size()};
    for (auto* side : {&request.outputs, &request.inputs}) {
      for (auto* tensor : *side) {
        if (!tensor->defined() || !Memory::is_plain(*tensor)) return nullptr;
        key.append({(int64_t)tensor->scalar_type(), (int64_t)std::hash<c10::Device>()(tensor->device()),
                    tensor->dim()});
        key.append(tensor->sizes().begin(), tensor->sizes().end());
      }
    }
    Programs outdated;  // dropped after the lock is
    std::unique_lock lock(mutex_);
    if (auto found = programs_.find(key); found != programs_.end()) {
      if (!found->second || !found->second->queue->has_stopped()) return found->second;
      outdated.swap(programs_);  // the backend may have a new group
    }
    lock.unlock();
    auto answer = ask(request, op);
    if (!answer) return nullptr;
    lock.lock();
    size_t weight = kWeightOfProgram + request.outputs.size() + request.inputs.size();
    if (*answer) weight += (*answer)->steps.size();
    if (weight_ + weight > kMostWeight && outdated.empty()) outdated.swap(programs_);
    weight_ = (programs_.empty() ? 0 : weight_) + weight;
    programs_.try_emplace(key, *answer);
    return *answer;
  }

  // Python has no answer while the channel is not connected, and null for a route that only it can run.
  std::optional<std::shared_ptr<Program>> ask(const Request& request, std::optional<int64_t> op) {
    py::gil_scoped_acquire gil;
    py::object answer = adapter_->object().attr("find_program")(
        request.name, copies(request.outputs), copies(request.inputs), op, request.root, request.tag);
    if (answer.is_none()) return std::nullopt;
    return answer.is(py::bool_(false)) ? nullptr : answer.cast<std::shared_ptr<Program>>();
  }

  WorkPtr start(const List& messages, c10::intrusive_ptr<CompiledWork> work) {
    auto job = std::make_shared<Job>();
    for (auto& each : messages) {
      // A batch's earlier tensors may have changed since their calls.
      auto& planned = std::get<Exchange>(each.program->steps[0])[0];
      if (!Memory::is_plain(each.tensor) || each.tensor.numel() != planned.count) return nullptr;
      if (each.program->queue != messages[0].program->queue) return nullptr;
      Memory& memory = job->memory.emplace_back(each.tensor);
      if (!memory.is_held()) return nullptr;
      if (each.program->copies_input) memory.take_copy();
      void* data = memory.data;
      job->messages.push_back(
          {planned.code, data, planned.count, each.tag, planned.peer, planned.is_receive});
      if (planned.is_receive) job->add_output(each.tensor);
      job->add(each.program, each.tag);
    }
    if (messages.size() > 1 && job->has_overlap(c10::irange(int(messages.size())))) return nullptr;
    if (!job->program().queue->submit(job, true, 0)) return nullptr;
    return work_for(job, std::move(work));
  }

  WorkPtr work_for(JobPtr job, c10::intrusive_ptr<CompiledWork> work = nullptr) {
    if (!work) work = c10::make_intrusive<CompiledWork>(adapter_);
    work->job = std::move(job);
    return work;
  }

  Batch* own_batch() {
    if (!has_batches_ || forks != forks_) return nullptr;
    std::lock_guard lock(mutex_);
    auto found = batches_.find(std::this_thread::get_id());
    return found == batches_.end() ? nullptr : &found->second;
  }

  Batch pop_batch() {
    std::lock_guard lock(mutex_);
    auto node = batches_.extract(std::this_thread::get_id());
    has_batches_ = !batches_.empty();
    return node ? std::move(node.mapped()) : Batch{};
  }

  using Programs = std::unordered_map<Key, std::shared_ptr<Program>, Hash>;

  const std::shared_ptr<Target> adapter_;
  const WorkPtr finished_;
  const Watched open_;
  const int forks_ = forks;
  std::atomic<bool> has_batches_ = false;
  std::mutex mutex_;
  Programs programs_;
  size_t weight_ = 0;
  std::unordered_map<std::thread::id, Batch> batches_;
};

}  // namespace
