// Runs one channel's jobs, and takes the GIL only for a step in Python. Whatever is out of the ordinary goes
// to a job's owner, `engine/execution/compiled_queue.py`, which words the errors.

#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <thread>

#include "streams.h"

namespace {

// Shared with Python, whose callbacks run in this order.
std::atomic<uint64_t> stamps;
// A forked child leaves its parent's queues alone, whose locks may be held for ever.
std::atomic<int> forks;

// Some callers hold the GIL, such as torch's binding of `synchronize`. The server and the watchdog need it.
struct WithoutGil {
  WithoutGil() {
    if (PyGILState_Check()) release.emplace();
  }
  std::optional<py::gil_scoped_release> release;
};

// A thread claims a job to advance it. In order, or where Python is involved, that also takes the queue's one
// turn. Nothing that may take the GIL happens under `mutex_`: not even dropping a job or a record.
class WorkQueue {
 public:
  // Where a job starts. On its caller, one of a queue that runs in order also ends there.
  enum Place { kQueued, kOnCallerIfFree, kOnCaller };

  // If it `is_concurrent`, jobs start at once, and end in any order.
  WorkQueue(std::shared_ptr<History> history, Count callbacks, bool is_concurrent, double nap_seconds,
            size_t most_jobs)
      : is_concurrent(is_concurrent),
        history_(std::move(history)),
        callbacks_(std::move(callbacks)),
        nap_seconds_(nap_seconds),
        most_jobs_(most_jobs) {}

  // Before the queue is given a program that needs them.
  void use_streams(c10::Stream side, bool is_ordered, bool takes_async) {
    streams_.emplace(side, is_ordered, takes_async);
  }
  Streams& streams() { return streams_.value(); }
  RecordPtr sweep() {
    return streams().sweep([&] { return has_stopped(); });
  }

  bool has_stopped() const { return is_stopped_ || forks != forks_; }
  uint64_t next_seq() const { return history_->count + 1; }
  size_t backlog() const { return size_; }
  pthread_t thread_inside() const { return turn_; }

  // Says whether a planned call can be taken now. Otherwise Python makes it, as another job of this queue.
  bool accepts(const Program& program, bool is_async) {
    if (has_stopped() || needs_python() || (program.launches && *program.launches)) return false;
    if (!program.only_on_caller) return size_ < most_jobs_;
    return !size_ && (!is_async || (streams_ && streams_->takes_async)) &&
           !(streams_ && streams_->is_capturing());
  }

  // Takes a planned call. A blocking one has ended when this returns.
  void submit(const JobPtr& job, bool is_async, double call_timeout) {
    WithoutGil released;
    const Program& program = *job->program;
    job->is_async = is_async;
    job->stage();
    for (auto& record : job->records) {
      record->timeout = call_timeout > 0 ? call_timeout : timeout.load();
      record->is_awaited = !is_async;
    }
    add(job, program.only_on_caller ? kOnCaller : is_async || program.is_private ? kQueued : kOnCallerIfFree);
    if (is_async || job->is_on_caller) return;
    await(job, [&](py::handle error) {
      if (!withdraw(*job)) abandon(job, error);
    });
    if (!(job->state & Job::kSucceeded)) raise(job);
  }

  // Takes any job.
  void add(const JobPtr& job, Place place) {
    WithoutGil released;
    Records forgotten;
    std::unique_lock lock(mutex_);
    if (!is_concurrent && place == kOnCaller) changed_.wait(lock, [&] { return is_stopped_ || !size_; });
    job->is_on_caller = !is_concurrent && place != kQueued && !size_;
    while (!job->is_on_caller && !is_served_ && !is_stopped_) start_server(lock, *job);
    if (!job->is_in_python) record(*job, forgotten);
    if (is_stopped_) {
      lock.unlock();
      if (job->end(Job::kUnsuccessful)) report(job);
      return job->is_on_caller ? raise(job) : void();
    }
    // A message that can't block starts at once, since its peer may be waiting for it. So does a small call
    // that no waiter could run, as far as it goes without waiting.
    bool is_free = is_concurrent ? unstarted_.empty() : job->messages.size() && !size_;
    bool starts_here = job->is_on_caller || (is_free && !job->may_block && (!job->is_in_python || place)) ||
                       (job->program->only_polls && !size_ && job->is_small);
    job->place = jobs_.insert(jobs_.end(), job), ++size_;
    submitted_ += !job->is_on_caller;
    starts_here = starts_here && claim(*job);
    if (is_concurrent && !starts_here) job->is_unstarted = true, unstarted_.push_back(job);
    bool is_urgent = job->may_block || job->is_unstarted;
    lock.unlock();
    if (job->is_on_caller) return run_here(job);
    if (starts_here) advance(job, kOnlyStart);
    // Otherwise the server's next look is soon enough. The caller may well wait first, and run it itself.
    if (is_urgent) hurry(*job);
  }

  // Returns whether the job has succeeded. If not, Python's `wait` has the last word.
  bool wait(const JobPtr& job) {
    if (job->concluder == pthread_self() && !job->is_done()) return true;  // a tensor's finalizer asks
    if (needs_python() || at::hasCallbacks()) return false;
    WithoutGil released;
    await(job, [&](py::handle) { job->owner->call<void>("note_interruption", job); });
    if (!(job->state & Job::kSucceeded) || job->check_for_lost_output()) return false;
    if (job->device_work && has_stopped()) return false;
    if (job->device_work) job->device_work->order(streams_->current());
    for (auto& record : job->records) record->is_awaited = true;
    return true;
  }

  // Advances the job, and what it depends on, on this thread. Returns false if that is up to the server.
  bool help(const JobPtr& job, double patience) {
    if (turn_ == pthread_self() || !can_run(*job)) return job->is_done();
    ++helpers_;
    auto leave = c10::make_scope_exit([&] { --helpers_; });
    double deadline = now() + patience;
    for (bool is_first = true; !job->is_done() && !has_stopped(); is_first = false) {
      double left = deadline - now();
      if (!is_first && left <= 0) return true;
      if (progress(job, std::clamp(left, 0.0, is_concurrent ? nap_seconds_ : left), !is_first)) continue;
      if (!is_concurrent) break;
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, Seconds(nap_seconds_),
                        [&] { return is_stopped_ || !claims_ || job->is_done(); });
    }
    return job->is_done();
  }

  // Returns whether the job has succeeded within about this time, on any thread.
  bool ends_within(const JobPtr& job, double patience) {
    double deadline = now() + patience;
    if (patience && !help(job, patience)) yield_until([&] { return job->is_done(); }, deadline - now());
    return job->state & Job::kSucceeded;
  }

  void hurry(Job& job) {
    if (job.is_done() || has_stopped()) return;
    {
      std::lock_guard lock(mutex_);
      urgent_until_ = std::max(urgent_until_, job.records[0]->seq), ++wakeups_;
    }
    work_.notify_one();
  }

  // Runs what no waiting caller does, and returns once the queue has been idle for a while.
  void serve() {
    std::unique_lock lock(mutex_);
    server_ = pthread_self();
    uint64_t seen = submitted_;
    for (double busy = now(); !is_stopped_ && (size_ || now() < busy + kIdleSeconds);) {
      uint64_t wakeups = wakeups_;
      bool goes_on = size_ && !(is_concurrent && helpers_);
      lock.unlock();
      goes_on = goes_on && progress(nullptr, is_concurrent ? nap_seconds_ : kSliceSeconds, true);
      lock.lock();
      if (!goes_on)
        work_.wait_for(lock, Seconds(nap_seconds_), [&] { return is_stopped_ || wakeups != wakeups_; });
      if (seen != submitted_ || size_) seen = submitted_, busy = now();
    }
    is_served_ = false, server_ = 0;
  }

  // With the GIL. Returns the job's Operation, which from now on ends when the job does.
  py::object adopt(const JobPtr& job) {
    if (!job->operation.object()) {
      py::object operation = job->owner->call<py::object>("operation_for", job);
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
    stop();
    for (auto& job : unfinished()) {
      if (job->end(Job::kUnsuccessful)) report(job);
    }
  }

  // Returns whether no thread is inside the Communicator.
  bool wait_until_quiet(double patience) {
    std::unique_lock lock(mutex_);
    auto is_mine = [](auto& job) { return job->claimant == pthread_self(); };
    bool is_inside = std::any_of(jobs_.begin(), jobs_.end(), is_mine);
    return changed_.wait_for(lock, Seconds(is_inside ? 0 : patience), [&] { return !claims_; });
  }

  // Hands over the jobs that never ended, for their memory to be kept until the Communicator is closed.
  std::list<JobPtr> clear() {
    std::deque<JobPtr> unstarted;
    std::lock_guard lock(mutex_);
    if (claims_) return {};
    unstarted.swap(unstarted_), size_ = 0;
    return std::exchange(jobs_, {});
  }

  std::vector<JobPtr> unfinished() {
    std::vector<JobPtr> found;
    std::lock_guard lock(mutex_);
    auto is_wanted = [](auto& job) { return !job->is_done() && !job->is_on_caller; };
    std::copy_if(jobs_.begin(), jobs_.end(), std::back_inserter(found), is_wanted);
    return found;
  }

  // Returns the record of the oldest job whose time is running, and of the one whose time runs out first.
  std::vector<RecordPtr> running() {
    std::lock_guard lock(mutex_);
    const RecordPtr *oldest = nullptr, *next = nullptr;
    auto deadline = [](auto& record) { return record->started + record->timeout; };
    for (auto& job : jobs_) {
      const RecordPtr& record = job->records[0];
      if (job->is_done() || !record->started) continue;
      if (!is_concurrent) return {record};
      if (!oldest || record->seq < (*oldest)->seq) oldest = &record;
      if (!next || deadline(record) < deadline(*next)) next = &record;
    }
    if (oldest == next) return oldest ? std::vector{*oldest} : std::vector<RecordPtr>();
    return {*oldest, *next};
  }

  // Returns the record of the job that has the turn.
  RecordPtr current() {
    std::lock_guard lock(mutex_);
    return current_ ? current_->records[0] : nullptr;
  }

  const bool is_concurrent;
  std::atomic<double> timeout;

 private:
  using Seconds = std::chrono::duration<double>;
  static constexpr double kSliceSeconds = 0.05;   // between two looks for a signal
  static constexpr double kIdleSeconds = 0.1;     // for which the server stays after the last job
  static constexpr double kYieldSeconds = 50e-6;  // before a waiting thread sleeps
  static constexpr double kOnlyStart = -1;        // as a patience: don't wait at all
  static constexpr size_t kPollsPerSlice = 16;

  // Only Python keeps a callback's order, or refuses a call from inside a call.
  bool needs_python() const { return callbacks_ || turn_ == pthread_self(); }

  // A waiter could not be got out of a call that blocks, by Ctrl-C, and leave it running.
  bool can_run(const Job& job) const { return !job.may_block || server_ == pthread_self(); }

  template <class Condition>
  static bool yield_until(Condition condition, double seconds = kYieldSeconds) {
    for (double end = now() + seconds; !condition(); std::this_thread::yield()) {
      if (now() > end) return false;
    }
    return true;
  }

  void record(Job& job, Records& forgotten) {
    job.stamp = ++stamps;
    for (size_t index = 0; index < job.records.size(); ++index) {
      Record& record = *job.records[index];
      history_->add(job.records[index], forgotten);
      if (job.messages.size()) record.started = record.created;
      if (job.program->is_logged) {
        history_->log({(char*)&job.headers[index], sizeof(Header)},
                      job.messages.size() ? record.tag : record.seq);
      }
    }
  }

  // Before the job is queued, so that it doesn't run behind its caller's back if this raises.
  void start_server(std::unique_lock<std::mutex>& lock, Job& job) {
    is_served_ = true;
    lock.unlock();
    try {
      job.owner->call<void>("start_server");
    } catch (...) {
      is_served_ = false;
      throw;
    }
    lock.lock();
  }

  bool claim(Job& job) {
    bool takes_turn = !is_concurrent || job.uses_python;
    if (is_stopped_ || job.is_done() || job.claimant || (takes_turn && turn_)) return false;
    job.claimant = pthread_self(), ++claims_;
    if (takes_turn) turn_ = job.claimant, current_ = &job;
    if (!job.records[0]->started) job.records[0]->started = now();
    return true;
  }

  // Returns whether Python must now be told of the job's end.
  bool unclaim(const JobPtr& job, int outcome) {
    std::list<JobPtr> ended;
    auto wake = c10::make_scope_exit([&] { changed_.notify_all(); });
    std::lock_guard lock(mutex_);
    job->claimant = 0, --claims_;
    if (current_ == job.get()) turn_ = 0, current_ = nullptr;
    if (std::exchange(job->is_unstarted, false)) unstarted_.pop_front();
    if (!outcome) return false;
    // First, so that a caller that wakes finds nothing queued, and can run its next call itself.
    ended.splice(ended.end(), jobs_, job->place), --size_;
    return job->end(outcome);
  }

  // Returns the jobs to advance now, with the one that is waited for last. The others take turns.
  c10::SmallVector<JobPtr, 2> find_due(const JobPtr& awaited, bool polls_others) {
    std::lock_guard lock(mutex_);
    if (!unstarted_.empty()) return {unstarted_.front()};
    c10::SmallVector<JobPtr, 2> due;
    size_t most = std::min(jobs_.size(), is_concurrent ? kPollsPerSlice * polls_others : 1);
    for (double fresh = now() - nap_seconds_ / 2; most--;) {
      JobPtr& job = jobs_.front();
      bool is_left_to_caller =
          !awaited && job->records[0]->seq > urgent_until_ && job->records[0]->created > fresh;
      if (!is_left_to_caller && !(is_concurrent && job == awaited)) due.push_back(job);
      if (is_concurrent) jobs_.splice(jobs_.end(), jobs_, jobs_.begin());
    }
    if (is_concurrent && awaited) due.push_back(awaited);
    return due;
  }

  // Returns false if this thread could advance nothing.
  bool progress(const JobPtr& awaited, double patience, bool polls_others) {
    auto due = find_due(awaited, polls_others);
    bool has_run = false;
    for (auto& job : due) {
      std::unique_lock lock(mutex_);
      if (!can_run(*job) || !claim(*job)) continue;
      double its_patience = job->is_unstarted ? kOnlyStart : job == due.back() ? patience : 0;
      lock.unlock();
      advance(job, its_patience), has_run = true;
      if (job->is_done()) patience = 0;
      // Every such job passes through the server, so that stays at hand for the next.
      if (job->is_done() && job->may_block) yield_until([&] { return size_ > 0; });
    }
    return has_run;
  }

  // Returns once the job is done or the queue has stopped. If a signal's handler raises, `react` is told
  // first.
  template <class Reaction>
  void await(const JobPtr& job, Reaction react) {
    for (bool helps = true; !job->is_done() && !has_stopped(); helps = is_concurrent) {
      if (!(helps && help(job, kSliceSeconds)) && !yield_until([&] { return job->is_done(); })) {
        hurry(*job);
        std::unique_lock lock(mutex_);
        changed_.wait_for(lock, Seconds(kSliceSeconds), [&] { return is_stopped_ || job->is_done(); });
      }
      if (job->is_done()) break;
      hurry(*job);
      on_signal(react);
    }
  }

  void run_here(const JobPtr& job) {
    int outcome = 0;
    bool is_adopted = false;
    {
      auto release = c10::make_scope_exit([&] { is_adopted = unclaim(job, outcome); });
      while (!(outcome = step(job, kSliceSeconds)) && !is_stopped_) {
        on_signal([&](py::handle error) { abandon(job, error); });
      }
    }
    if (is_adopted) report(job);
    if (outcome != Job::kSucceeded) raise(job);
  }

  template <class Reaction>
  static void on_signal(Reaction react) {
    py::gil_scoped_acquire gil;
    if (!PyErr_CheckSignals()) return;
    py::error_already_set error;
    react(error.value());
    throw error;
  }

  // Advances a claimed job, and gives up the claim.
  void advance(const JobPtr& job, double patience) {
    int outcome = 0;
    bool is_adopted = false;
    {
      auto release = c10::make_scope_exit([&] { is_adopted = unclaim(job, outcome); });
      outcome = step(job, patience);
    }
    if (is_adopted) report(job);
  }

  // Returns how the job has ended, or 0 if it has not, as when the queue has stopped.
  int step(const JobPtr& job, double patience) {
    for (bool has_ended = false; !is_stopped_;) {
      try {
        // Only while the queue runs: an aborted Communicator may return as if all were well.
        if (has_ended) return touch_tensors(*job, &Job::write_back) ? job->conclude() : 0;
        c10::OptionalStreamGuard on_side_stream;
        if (!prepare(job, on_side_stream)) break;
        Job::Progress progress = job->advance(patience);
        if (progress == Job::kPending || is_stopped_) break;
        if (progress == Job::kEnded && job->device_work) streams_->note_queued(*job), sweep();
        if (progress == Job::kFailed) job->owner->call<void>("fail", job, py::handle(Py_None));
        has_ended = progress != Job::kDisputed || !job->owner->call<bool>("judge", job);
        if (!has_ended) job->agree();
      } catch (py::error_already_set& error) {
        py::gil_scoped_acquire gil;
        if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
        fail(job, error.value()), has_ended = true;
      } catch (const std::exception& error) {  // there is no memory for scratch, or the device has failed
        py::gil_scoped_acquire gil;
        fail(job, py::handle(PyExc_RuntimeError)(error.what())), has_ended = true;
      }
    }
    return 0;
  }

  // A Communicator that can't abort is never waited for, so a failure must find no copy half done.
  bool touch_tensors(Job& job, void (Job::*copy)()) {
    std::unique_lock lock(mutex_, std::defer_lock);
    if (job.program->is_private) lock.lock();
    if (!is_stopped_) (job.*copy)();
    return !is_stopped_;
  }

  // Makes the job's stream and device current. The first time, it also puts the job behind all that must
  // precede it on the device, and tells the Communicator its stream. Returns whether the queue still runs.
  bool prepare(const JobPtr& job, c10::OptionalStreamGuard& current) {
    if (job->is_withdrawn) return job->owner->call<void>("interrupt", job), false;
    const Program& program = *job->program;
    bool is_first = !std::exchange(job->is_prepared, true), has_streams = streams_ && !job->is_in_python;
    if (has_streams && is_first) streams_->begin(*job);
    if (has_streams) current.reset_stream(job->device_work ? job->device_work->stream : streams_->current());
    if (!is_first) return true;
    if (job->device_work && !streams_->last()) job->owner->call<void>("follow_python");
    if (program.names_streams) {
      auto stream = streams_ ? streams_->current() : c10::Stream(c10::Stream::DEFAULT, c10::kCPU);
      auto known = handles_.find(stream);
      program.calls->stream =
          known != handles_.end() ? known->second : (void*)job->owner->call<uintptr_t>("stream");
      if (program.has_fixed_streams) handles_[stream] = program.calls->stream;
    }
    return touch_tensors(*job, &Job::fill);
  }

  // With the GIL. It raises again what is not an `Exception`, and so does one that comes meanwhile.
  void fail(const JobPtr& job, py::handle error) {
    if (!PyErr_GivenExceptionMatches(error.ptr(), PyExc_Exception)) return abandon(job, error);
    auto stop_on_signal = c10::make_scope_exit([&] {
      if (std::uncaught_exceptions()) stop();
    });
    job->owner->call<void>("fail", job, error);
  }

  // Keeps a job from running, unless it has started. Peers expect it, so the group fails in its turn.
  bool withdraw(Job& job) {
    std::lock_guard lock(mutex_);
    return job.is_withdrawn = !job.records[0]->started;
  }

  // Raises a signal handler's exception for a job that is left half way, whatever happens next.
  void abandon(const JobPtr& job, py::handle error) {
    stop();
    job->owner->call<void>("abandon", job, error);
  }

  void raise(const JobPtr& job) {
    py::gil_scoped_acquire gil;
    if (!job->is_done()) abandon(job, py::none());
    adopt(job).attr("wait")();
  }

  static void report(const JobPtr& job) { job->owner->call<void>("report", job); }

  const std::shared_ptr<History> history_;
  const Count callbacks_;
  const double nap_seconds_;
  const size_t most_jobs_;
  const int forks_ = forks;
  std::atomic<bool> is_stopped_ = false, is_served_ = false;
  std::atomic<size_t> size_ = 0, helpers_ = 0;
  std::atomic<pthread_t> turn_ = 0, server_ = 0;

  std::mutex mutex_;
  std::condition_variable work_, changed_;
  std::list<JobPtr> jobs_;
  std::deque<JobPtr> unstarted_;  // only if it is concurrent
  const Job* current_ = nullptr;
  size_t claims_ = 0;
  uint64_t urgent_until_ = 0, wakeups_ = 0, submitted_ = 0;

  std::optional<Streams> streams_;
  std::unordered_map<c10::Stream, void*> handles_;  // only for the thread that has the turn
};

}  // namespace
