// The Work of a call on the compiled path.

#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "work_queue.h"

namespace {

// Answers a plain wait itself. For all else it makes the Work that the call would have had in Python.
class CompiledWork : public Work {
 public:
  explicit CompiledWork(Shared adapter) : adapter_(std::move(adapter)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    // The base's `synchronize` takes this Work out of torch's registry.
    auto unregister = c10::make_scope_exit([&] {
      if (allow_inflight_collective_as_graph_input() && all([](auto& job) { return job->is_done(); }))
        Work::synchronize();
    });
    if (is_in_python_ || timeout != kNoTimeout || !all([](auto& job) { return job->queue->wait(job); }))
      call<void>("wait", timeout);
    return true;
  }
  bool isCompleted() override { return has_succeeded() || call<bool>("is_completed"); }
  bool isSuccess() const override { return has_succeeded() || call<bool>("is_success"); }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() { wait(kNoTimeout); }  // older releases lack it
  int sourceRank() const override { return call<int>("_source_rank"); }
  Tensors result() override { return call<Tensors>("result"); }
  uint64_t getSequencenumber() const override { return call<uint64_t>("_get_sequence_number"); }

  float getDuration() const override { return call<float>("_get_duration"); }
  bool hasFutureResult() const { return true; }  // older releases lack it

  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    py::gil_scoped_acquire gil;
    return in_python().cast<WorkPtr>()->getFutureResult();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    py::gil_scoped_acquire gil;
    if (!ends_soon()) return in_python().cast<WorkPtr>()->getFuture();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(jobs[0]->outputs);
    return future;
  }

  // With the GIL. Returns whether it is one collective on the host, whose outputs are now in place. A small
  // one ends in less time than it takes to wake the threads that complete a future.
  bool ends_soon() const {
    if (is_in_python_ || !is_collective || jobs[0]->device_work) return false;
    py::gil_scoped_release release;
    const JobPtr& job = jobs[0];
    return job->queue->ends_within(job, job->is_small ? kBriefSeconds : 0) && !job->check_for_lost_output() &&
           std::all_of(job->outputs.begin(), job->outputs.end(), [](auto& each) { return each.is_cpu(); });
  }

  // With the GIL.
  py::object in_python() const {
    if (!is_in_python_ && jobs.empty()) adapter_->call<void>("take_over_batch");
    if (!is_in_python_ && jobs.size()) {
      py::list operations;
      for (auto& job : jobs) operations.append(job->queue->adopt(job));
      move_to_python(jobs[0]->make_work->object()(operations));
    }
    TORCH_CHECK(is_in_python_, "this call was made inside a batch that has not ended, on another thread");
    return work_.object();
  }

  const Target& adapter() const { return *adapter_; }

  void move_to_python(py::object work) const {
    if (!is_in_python_.exchange(true)) work_.set(std::move(work));
  }

  // One for each queue, in the order in which to wait. A batch has none until it has ended.
  c10::SmallVector<JobPtr, 2> jobs;
  bool is_collective = false;

 private:
  static constexpr double kBriefSeconds = 200e-6;

  template <class Condition>
  bool all(Condition condition) const {
    return jobs.size() && std::all_of(jobs.begin(), jobs.end(), condition);
  }

  bool has_succeeded() const {
    return !is_in_python_ && all([](auto& job) { return job->state & Job::kSucceeded && !job->device_work; });
  }

  template <class Result, class... Arguments>
  Result call(const char* method, Arguments... arguments) const {
    py::gil_scoped_acquire gil;
    return in_python().attr(method)(arguments...).template cast<Result>();
  }

  Shared adapter_;
  mutable Target work_;
  mutable std::atomic<bool> is_in_python_ = false;
};

}  // namespace
