// Runs one channel's jobs without the GIL. Whatever is out of the ordinary goes to its owner,
// `engine/execution/work_queue.py`, which validates the calls and words the errors.

#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <deque>

#include "streams.h"

namespace {

using JobPtr = std::shared_ptr<Job>;

// Shared with Python, whose callbacks run in this order.
std::atomic<uint64_t> stamps;
// A forked child leaves its parent's queues alone, whose locks may be held for ever.
std::atomic<int> forks;

// A Python dict whose size is read without the GIL. A thread sees its own changes at once, and its calls have
// no order with those of another thread.
class Watched {
 public:
  explicit Watched(py::dict dict) : dict_(std::move(dict)) {}
  bool is_empty() const { return !((PyDictObject*)dict_.object().ptr())->ma_used; }

 private:
  Target dict_;
};

// Some callers hold the GIL, such as torch's binding of `synchronize`. The server and the watchdog need it.
struct WithoutGil {
  WithoutGil() {
    if (PyGILState_Check()) release.emplace();
  }
  std::optional<py::gil_scoped_release> release;
};

// Nothing that may take the GIL happens under `mutex_`: not even dropping a job or an entry.
class WorkQueue {
 public:
  struct Settings {
    bool is_concurrent;      // jobs start at once, and end in any order
    bool may_block;          // starting a call may wait for a peer
    bool only_on_caller;     // a job that would wait in the queue is left to Python
    bool names_streams;      // the Communicator is asked for each job's stream
    bool has_fixed_streams;  // its answer depends only on the current stream
    size_t history_length, history_weight;
    double nap_seconds;
  };

  WorkQueue(py::object owner, accel_calls* calls, py::dict pending, py::dict launches, py::dict callbacks,
            Settings settings)
      : owner_(std::move(owner)),
        calls_(calls),
        pending_(pending),
        launches_(launches),
        callbacks_(callbacks),
        settings_(settings) {}

  // Before the queue is given any job.
  void use_streams(c10::Stream side, bool is_ordered, bool takes_async) {
    streams_.emplace(side, is_ordered, takes_async);
  }
  Streams& streams() { return streams_.value(); }
  std::shared_ptr<Entry> sweep() {
    return streams().sweep([&] { return has_stopped(); });
  }

  bool has_stopped() const { return is_stopped_ || forks != forks_; }

  // Says whether a call or a wait needs what only Python does: a callback's order, or a profiler's record.
  bool is_observed() const { return !callbacks_.is_empty() || at::hasCallbacks(); }

  // Takes the job, or returns false with nothing done. A blocking call has ended when this returns.
  bool submit(const JobPtr& job, bool is_async, double call_timeout) {
    if (has_stopped() || is_observed() || inside_ == this) return false;
    WithoutGil released;
    job->is_async = is_async;
    job->is_on_caller = !is_async || (streams_ && streams_->takes_async);
    if ((settings_.only_on_caller && !job->is_on_caller) || (streams_ && streams_->is_capturing()))
      return false;
    bool starts_here = job->is_on_caller || settings_.is_concurrent;
    c10::SmallVector<std::shared_ptr<Entry>, 2> forgotten;
    {
      std::unique_lock lock(mutex_);
      while (!job->is_on_caller && !is_served_ && !is_stopped_) start_server(lock);
      if (is_stopped_ || is_held_ || !pending_.is_empty() || !launches_.is_empty()) return false;
      if (jobs_.size() >= (is_async && !job->is_on_caller ? kMostJobs : 1)) return false;
      double time = now();
      for (size_t index = 0; index < job->entries.size(); ++index) {
        auto& entry = job->entries[index];
        entry->seq = ++sequence_;
        entry->timeout = call_timeout > 0 ? call_timeout : timeout.load();
        entry->created = time;
        if (starts_here || job->messages.size()) entry->started = time;
        entry->is_awaited = !is_async;
        if (auto& header = job->programs[index]->logged; header.size()) {
          int64_t number = job->messages.size() ? entry->tag : entry->seq;
          log_.append(header).append((const char*)&number, sizeof number);
        }
        history_.push_back(entry);
        weight_ += entry->weight;
        while (history_.size() > (weight_ <= settings_.history_weight ? settings_.history_length : 1)) {
          weight_ -= history_.front()->weight;
          forgotten.push_back(std::move(history_.front()));
          history_.pop_front();
        }
      }
      job->stamp = ++stamps;
      job->place = jobs_.insert(jobs_.end(), job);
      if (starts_here) claim(*job);
    }
    if (job->is_on_caller) {
      run_here(job);
      return true;
    }
    if (starts_here) advance(job, kOnlyStart);
    // Otherwise the server's next look is soon enough. The caller may well wait first, and run the job
    // itself.
    if (!is_helpable()) hurry(*job);
    return true;
  }

  // Returns whether the job has succeeded. If not, Python's `wait` has the last word.
  bool wait(const JobPtr& job) {
    if (is_observed() || inside_ == this) return false;
    WithoutGil released;
    for (bool helps = is_helpable(); !job->is_done() && !has_stopped(); helps &= settings_.is_concurrent) {
      if (!(helps && help(job, kSliceSeconds))) sleep_until_done(*job);
      if (job->is_done()) break;
      hurry(*job);
      on_signal(false, [&](py::handle) { owner_.call<void>("note_interruption", job); });
    }
    if (!(job->state & Job::kSucceeded) || job->check_for_lost_output()) return false;
    if (job->device_work && has_stopped()) return false;
    if (job->device_work) job->device_work->order(streams_->current());
    for (auto& entry : job->entries) entry->is_awaited = true;
    return true;
  }

  // Advances the job, and those before it, on this thread. Returns false if that is up to another.
  bool help(const JobPtr& job, double patience) {
    double deadline = now() + patience;
    while (!job->is_done() && is_helpable() && !has_stopped()) {
      std::unique_lock lock(mutex_);
      if (job->is_done() || jobs_.empty()) break;
      JobPtr next = settings_.is_concurrent ? job : jobs_.front();
      if (is_stopped_ || next->claimant != std::thread::id()) {
        lock.unlock();
        return false;
      }
      claim(*next);
      lock.unlock();
      advance(next, std::max(deadline - now(), 0.0));
      if (now() >= deadline) return true;
    }
    return job->is_done();
  }

  void hurry(Job& job) {
    if (job.is_done() || has_stopped()) return;
    {
      std::lock_guard lock(mutex_);
      urgent_until_ = std::max(urgent_until_, job.entries[0]->seq);
    }
    work_.notify_one();
  }

  // Runs what no waiting caller does, and returns once the queue has been idle for a while.
  void serve() {
    std::unique_lock lock(mutex_);
    uint64_t seen = sequence_;
    for (double busy = now(); !is_stopped_ && (!jobs_.empty() || now() < busy + kIdleSeconds);) {
      if (seen != sequence_ || !jobs_.empty()) std::tie(seen, busy) = std::pair(sequence_.load(), now());
      if (auto due = claim_due(); !due.empty()) {
        bool may_wait = claims_ == due.size();  // otherwise a caller is moving the data
        lock.unlock();
        for (auto& job : due) {
          double patience = settings_.is_concurrent ? settings_.nap_seconds : kSliceSeconds;
          advance(job, may_wait && job == due.back() ? patience : 0);
          may_wait &= !job->is_done() || job == due.back();
        }
        bool goes_on =
            may_wait || std::any_of(due.begin(), due.end(), [](auto& job) { return job->is_done(); });
        uint64_t last = due.back()->entries.back()->seq;
        due.clear();
        // Every job passes through this thread, so it stays at hand for the next.
        if (!is_helpable()) yield_until([&] { return last != sequence_; });
        lock.lock();
        if (goes_on) continue;
      }
      work_.wait_for(lock, std::chrono::duration<double>(settings_.nap_seconds));
    }
    is_served_ = false;
  }

  // Python is about to call the Communicator: lets the earlier jobs end, and takes no more until `let_go`.
  void hold() {
    {
      std::lock_guard lock(mutex_);
      is_held_ = true;
      if (jobs_.empty()) return;
    }
    py::gil_scoped_release release;
    std::unique_lock lock(mutex_);
    work_.notify_one();
    changed_.wait(lock, [&] { return is_stopped_ || jobs_.empty(); });
  }
  void let_go() { is_held_ = false; }

  // With the GIL. Returns the job's Operation, which from now on ends when the job does.
  py::object adopt(const JobPtr& job) {
    if (!job->operation.object()) {
      py::object operation = owner_.object().attr("operation_for")(job);
      if (!job->operation.object()) job->operation.set(operation);  // Python may have switched threads
    }
    if (job->state.fetch_or(Job::kAdopted) & Job::kDone) report(job);
    hurry(*job);
    return job->operation.object();
  }

  // The group has failed or ended: no job is taken any more, and none succeeds.
  void stop() {
    std::lock_guard lock(mutex_);
    is_stopped_ = true;
    work_.notify_all();
    changed_.notify_all();
  }

  // Fails the jobs of a queue that has stopped. They keep their memory, which the Communicator may still use.
  void fail_pending() {
    for (auto& job : unfinished()) {
      if (job->end(Job::kUnsuccessful)) report(job);
    }
  }

  // Returns whether no thread is inside the Communicator.
  bool wait_until_quiet(double patience) {
    std::unique_lock lock(mutex_);
    auto is_mine = [](auto& job) { return job->claimant == std::this_thread::get_id(); };
    auto time =
        std::chrono::duration<double>(std::any_of(jobs_.begin(), jobs_.end(), is_mine) ? 0 : patience);
    return changed_.wait_for(lock, time, [&] { return !claims_; });
  }

  // Hands over the jobs that never ended, for their memory to be kept until the Communicator is closed.
  std::list<JobPtr> clear() {
    std::deque<std::shared_ptr<Entry>> history;
    std::lock_guard lock(mutex_);
    history.swap(history_);
    return claims_ ? jobs_ : std::exchange(jobs_, {});
  }

  std::vector<JobPtr> unfinished() {
    return collect([](Job& job) { return !job.is_done() && !job.is_on_caller; });
  }

  // Returns the oldest job that has started, and the one whose time runs out first.
  std::vector<JobPtr> running() {
    auto jobs = collect([](Job& job) { return !job.is_done() && job.entries[0]->started > 0; });
    auto first_by = [&](auto key) {
      return *std::min_element(jobs.begin(), jobs.end(), [&](auto& one, auto& other) {
        return key(*one->entries[0]) < key(*other->entries[0]);
      });
    };
    if (jobs.size() < 2) return jobs;
    if (!settings_.is_concurrent) return {jobs.front()};
    return {first_by([](Entry& entry) { return entry.seq; }),
            first_by([](Entry& entry) { return entry.started + entry.timeout; })};
  }

  std::vector<std::shared_ptr<Entry>> history() {
    std::lock_guard lock(mutex_);
    return {history_.begin(), history_.end()};
  }

  // The channel's calls, Python's included, as `engine/dispatch/deferred.py` reads them.
  void log(const std::string& entry) {
    std::lock_guard lock(mutex_);
    log_ += entry;
  }
  std::string take_log() {
    std::lock_guard lock(mutex_);
    return std::exchange(log_, {});
  }

  size_t backlog() {
    std::lock_guard lock(mutex_);
    return jobs_.size();
  }

  std::atomic<uint64_t>& sequence() { return sequence_; }
  std::atomic<double> timeout;

 private:
  static constexpr double kSliceSeconds = 0.05;   // between two looks for a signal
  static constexpr double kIdleSeconds = 0.1;     // for which the server stays after the last job
  static constexpr double kYieldSeconds = 50e-6;  // before a waiting thread sleeps
  static constexpr double kOnlyStart = -1;        // as a patience: don't wait at all
  static constexpr size_t kMostJobs = 4096, kPollsPerSlice = 16;

  // A caller could not be got out of a call that blocks, by Ctrl-C or by a timeout.
  bool is_helpable() const { return !settings_.may_block; }

  template <class Condition>
  static bool yield_until(Condition condition) {
    for (double end = now() + kYieldSeconds; !condition(); std::this_thread::yield()) {
      if (now() > end) return false;
    }
    return true;
  }

  template <class Condition>
  std::vector<JobPtr> collect(Condition condition) {
    std::vector<JobPtr> found;
    std::lock_guard lock(mutex_);
    std::copy_if(jobs_.begin(), jobs_.end(), std::back_inserter(found),
                 [&](auto& job) { return condition(*job); });
    return found;
  }

  // Before the job is queued, so that it doesn't run behind its caller's back if this raises.
  void start_server(std::unique_lock<std::mutex>& lock) {
    is_served_ = true;
    lock.unlock();
    try {
      owner_.call<void>("start_server");
    } catch (...) {
      is_served_ = false;
      throw;
    }
    lock.lock();
  }

  void claim(Job& job) {
    job.claimant = std::this_thread::get_id();
    if (job.entries[0]->started == 0) job.entries[0]->started = now();
    ++claims_;
  }

  std::vector<JobPtr> claim_due() {
    std::vector<JobPtr> due;
    size_t most = std::min(jobs_.size(), settings_.is_concurrent ? kPollsPerSlice : 1);
    for (double fresh = now() - settings_.nap_seconds / 2; most--;) {
      JobPtr& job = jobs_.front();
      Entry& entry = *job->entries[0];
      bool is_left_to_caller = entry.seq > urgent_until_ && !is_held_ && entry.created > fresh;
      if (job->claimant == std::thread::id() && !is_left_to_caller) claim(*due.emplace_back(job));
      if (settings_.is_concurrent) jobs_.splice(jobs_.end(), jobs_, jobs_.begin());
    }
    return due;
  }

  void sleep_until_done(Job& job) {
    if (yield_until([&] { return job.is_done(); })) return;
    hurry(job);
    std::unique_lock lock(mutex_);
    auto slice = std::chrono::duration<double>(kSliceSeconds);
    changed_.wait_for(lock, slice, [&] { return is_stopped_ || job.is_done(); });
  }

  void run_here(const JobPtr& job) {
    int outcome = 0;
    {
      auto release = c10::make_scope_exit([&] { unclaim(job, outcome); });
      while (!(outcome = step(job, kSliceSeconds)) && !is_stopped_) {
        on_signal(true, [&](py::handle error) { owner_.call<void>("abandon", job, error); });
      }
    }
    if (!outcome) owner_.call<void>("abandon", job);
    if (outcome != Job::kSucceeded) wait_in_python(job);
  }

  // Runs Python's signal handlers. If one raises, `react` is told first.
  template <class Reaction>
  void on_signal(bool is_inside, Reaction react) {
    py::gil_scoped_acquire gil;
    py::object executor = owner_.object().attr("executor");
    auto* outer = std::exchange(inside_, is_inside ? this : inside_);
    // C++ sets this, since calling a Python function to set it would run the handler first.
    if (is_inside) executor.attr("thread_inside") = PyThread_get_thread_ident();
    std::optional<py::error_already_set> error;
    if (PyErr_CheckSignals()) error.emplace();
    if (is_inside) executor.attr("thread_inside") = py::none();
    inside_ = outer;
    if (!error) return;
    if (is_inside) stop();  // first, since the job is left half way whatever happens next
    react(error->value());
    throw *error;
  }

  // Advances a claimed job, and gives up the claim.
  void advance(const JobPtr& job, double patience) {
    int outcome = 0;
    bool is_awaited = false;
    {
      auto release = c10::make_scope_exit([&] { is_awaited = unclaim(job, outcome); });
      outcome = step(job, patience);
    }
    if (is_awaited) report(job);
  }

  // Returns how the job has ended, or 0 if it has not, as when the queue has stopped.
  int step(const JobPtr& job, double patience) {
    for (bool has_ended = false; !is_stopped_;) {
      // Only while the queue runs: an aborted Communicator may return as if all were well.
      if (has_ended) return job->conclude();
      Job::Progress progress = Job::kFailed;
      std::string problem;
      try {
        c10::OptionalStreamGuard on_side_stream;
        prepare(job, on_side_stream);
        if (is_stopped_) break;
        Job::Progress reached = job->advance(calls_, patience);
        if (reached == Job::kEnded && job->device_work) {
          streams_->note_queued(*job);
          sweep();
        }
        progress = reached;
      } catch (const py::error_already_set&) {
        throw;
      } catch (const std::exception& error) {  // there is no memory for scratch, or the device has failed
        problem = error.what();
      }
      if (progress == Job::kPending) break;
      has_ended = progress == Job::kEnded || is_stopped_ || take_over(job, progress, problem);
    }
    return 0;
  }

  // Makes the job's stream current. The first time, it also puts the job behind all that must precede it on
  // the device, and tells the Communicator its stream.
  void prepare(const JobPtr& job, c10::OptionalStreamGuard& current) {
    if (!streams_ && !settings_.names_streams) return;
    bool is_first = !std::exchange(job->is_prepared, true);
    if (streams_ && is_first) streams_->begin(*job);
    if (job->device_work && job->is_async) current.reset_stream(job->device_work->stream);
    if (!is_first) return;
    auto stream = streams_ ? streams_->current() : c10::Stream(c10::Stream::DEFAULT, c10::kCPU);
    bool follows_python = job->device_work && !streams_->last();
    auto known = handles_.find(stream);
    if (!follows_python && (known != handles_.end() || !settings_.names_streams)) {
      if (settings_.names_streams) calls_->stream = known->second;
      return;
    }
    in_python(job, [&] {
      py::object executor = owner_.object().attr("executor");
      executor.attr("thread_inside") = PyThread_get_thread_ident();
      auto leave = c10::make_scope_exit([&] { executor.attr("thread_inside") = py::none(); });
      calls_->stream = (void*)owner_.call<uintptr_t>("prepare", job, follows_python);
    });
    if (settings_.has_fixed_streams) handles_[stream] = calls_->stream;
  }

  // Returns false if the job is to go on here.
  bool take_over(const JobPtr& job, Job::Progress progress, const std::string& problem) {
    bool is_agreed = false;
    in_python(job, [&] {
      if (progress == Job::kFailed) return owner_.call<void>("fail", job, problem);
      is_agreed = owner_.call<bool>("settle_dispute", job);
    });
    if (is_agreed) job->agree();
    return !is_agreed;
  }

  // Runs Python in the middle of a job.
  template <class Function>
  void in_python(const JobPtr& job, Function function) {
    py::gil_scoped_acquire gil;
    auto* outer = std::exchange(inside_, this);
    auto restore = c10::make_scope_exit([&] { inside_ = outer; });
    try {
      function();
    } catch (py::error_already_set& error) {
      // It is a signal handler's exception: Python keeps any other in the job, or fails the group with it.
      stop();
      owner_.call<void>("abandon", job, error.value());
      throw;
    }
  }

  // Returns whether Python must now be told of the job's end.
  bool unclaim(const JobPtr& job, int outcome) {
    std::list<JobPtr> ended;
    auto wake = c10::make_scope_exit([&] { changed_.notify_all(); });
    std::lock_guard lock(mutex_);
    job->claimant = {};
    --claims_;
    if (!outcome) return false;
    // First, so that a caller that wakes finds nothing queued, and can run its next call itself.
    ended.splice(ended.end(), jobs_, job->place);
    return job->end(outcome);
  }

  void report(const JobPtr& job) { owner_.call<void>("report", job); }

  void wait_in_python(const JobPtr& job) {
    py::gil_scoped_acquire gil;
    adopt(job).attr("wait")();
  }

  // The queue whose call this thread is inside while it runs Python, such as a signal handler.
  static inline thread_local WorkQueue* inside_ = nullptr;

  Target owner_;
  accel_calls* const calls_;
  const Watched pending_, launches_, callbacks_;
  const Settings settings_;
  const int forks_ = forks;
  std::atomic<bool> is_stopped_ = false, is_held_ = false, is_served_ = false;
  std::atomic<uint64_t> sequence_ = 0;

  std::mutex mutex_;
  std::condition_variable work_, changed_;
  std::list<JobPtr> jobs_;
  std::deque<std::shared_ptr<Entry>> history_;
  std::string log_;
  size_t claims_ = 0, weight_ = 0;
  uint64_t urgent_until_ = 0;

  std::optional<Streams> streams_;
  std::unordered_map<c10::Stream, void*> handles_;  // only for the thread that has claimed a job
};

}  // namespace
