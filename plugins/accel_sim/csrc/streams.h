// Streams: queues of tasks that run as late as they may, so that a missing dependency gives a wrong value.
//
// A task runs when the host waits for it, on the waiting thread. Real devices also make progress unasked, and
// ranks would deadlock without that, so a task that nobody has asked for starts in the background after 50
// ms.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Stream.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

// Declared here so that building needs no Python headers.
extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace sim {

using Ticket = int64_t;  // Tasks of all streams are numbered in the order of submission.
using Lock = std::unique_lock<std::mutex>;

enum class Schedule { kLazy, kSideFirst, kImmediate };

// All that was submitted to a stream up to some moment.
struct Mark {
  c10::Stream stream;
  Ticket ticket;
};

// A thread must not wait with the GIL, which the task that it waits for may need.
template <typename Wait>
void without_gil(Wait wait) {
  void* state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  wait();
  if (state) PyEval_RestoreThread(state);
}

class Scheduler {
 public:
  std::atomic<Schedule> schedule{Schedule::kLazy};

  Scheduler() {
    // Tasks must not see the modes of whichever thread runs them, so take the state of a new one.
    std::thread([this] {
      at::AutoDispatchBelowADInplaceOrView no_autograd;
      task_state_.emplace();
    }).join();
  }

  // Returns a scheduler with the same settings and no tasks.
  Scheduler* successor() const { return new Scheduler(*this); }

  Mark mark(c10::Stream stream) { return {stream, last_ticket_}; }

  // Says whether the mark has been reached, and does nothing to get there.
  bool reached(Mark mark) {
    Lock lock(mutex_);
    return reached_locked(mark);
  }

  // Queues a task and never blocks, so destructors may call it.
  Mark enqueue(c10::Stream stream, std::function<void()> work, bool communicates = false) {
    Lock lock(mutex_);
    Ticket ticket = ++last_ticket_;
    Queue& queue = queues_[stream];
    queue.tasks.push_back({ticket, std::move(work), communicates});
    if (communicates) queue.last_communication = ticket;
    if (!std::exchange(clock_running_, true)) std::thread([this] { run_clock(); }).detach();
    return {stream, ticket};
  }

  // Queues a kernel or a host function, and runs as much as the schedule asks for.
  void submit(c10::Stream stream, std::function<void()> work, bool communicates = false) {
    Mark mark = enqueue(stream, std::move(work), communicates);
    if (schedule == Schedule::kImmediate) return synchronize(mark);
    Lock lock(mutex_);
    if (reached_locked(mark)) return;
    const auto& tasks = queues_[stream].tasks;
    if (tasks.size() > kQueueDepth) {
      Mark half{stream, tasks[kQueueDepth / 2].ticket};
      lock.unlock();
      run(half);
    } else if (schedule == Schedule::kSideFirst && stream.id() != 0) {
      bool is_held_up = released_.count(stream) && tasks.size() > 1;
      release(mark);
      lock.unlock();
      if (!is_held_up) give_head_start(mark);
    }
  }

  // Makes `stream` wait for the mark. A failure before the mark becomes the waiter's.
  void wait(c10::Stream stream, Mark mark) {
    if (stream == mark.stream) return;
    {
      Lock lock(mutex_);
      if (reached_locked(mark) && !failures_.count(mark.stream)) return;
    }
    enqueue(stream, [this, mark] { synchronize(mark); });
  }

  // Runs the stream up to the mark, and raises the first failure on the way, once.
  void synchronize(Mark mark) {
    run(mark);
    Lock lock(mutex_);
    auto failure = failures_.find(mark.stream);
    if (failure == failures_.end() || failure->second.ticket > mark.ticket) return;
    std::exception_ptr error = failure->second.error;
    failures_.erase(failure);
    std::rethrow_exception(error);
  }

  void synchronize_device(c10::DeviceIndex device) {
    std::vector<Mark> marks;
    {
      Lock lock(mutex_);
      for (const auto& [stream, queue] : queues_) marks.push_back(mark(stream));
      for (const auto& [stream, failure] : failures_) marks.push_back(mark(stream));
    }
    std::erase_if(marks, [&](Mark mark) { return mark.stream.device_index() != device; });
    // Side streams go first, so that they get no order after the default stream that they did not ask for.
    std::sort(marks.begin(), marks.end(), [](Mark a, Mark b) { return a.stream.id() > b.stream.id(); });
    for (Mark mark : marks) run(mark);
    for (Mark mark : marks) synchronize(mark);
  }

  // Runs the stream up to the mark, and keeps any failure for `synchronize`.
  void run(Mark mark) {
    if (!reached(mark)) without_gil([&] { run_tasks(mark); });
  }

  // Ends background work, which must not outlive the interpreter.
  void stop() {
    Lock lock(mutex_);
    stopped_ = true;
    changed_.wait_for(lock, std::chrono::seconds(5), [this] { return released_.empty(); });
  }

  // Runs `work` with the state that tasks have.
  template <typename Work>
  void as_task(Work work) {
    at::ThreadLocalStateGuard guard(*task_state_);
    work();
  }

 private:
  static constexpr size_t kQueueDepth = 1024;  // As on a real device, a full queue blocks the host.
  static constexpr std::chrono::milliseconds kTick{10};
  static constexpr size_t kTicksOfDelay = 5;

  struct Task {
    Ticket ticket;
    std::function<void()> work;
    bool communicates;
  };
  struct Queue {
    std::deque<Task> tasks;  // A task stays at the front while it runs.
    bool running = false;
    Ticket last_communication = 0;
  };
  struct Failure {
    Ticket ticket;
    std::exception_ptr error;
  };

  Scheduler(const Scheduler& other) : schedule(other.schedule.load()), task_state_(other.task_state_) {}

  bool reached_locked(Mark mark) const {
    auto queue = queues_.find(mark.stream);
    return queue == queues_.end() || queue->second.tasks.front().ticket > mark.ticket;
  }

  void run_tasks(Mark mark, bool in_background = false) {
    at::ThreadLocalStateGuard guard(*task_state_);
    Lock lock(mutex_);
    while (!reached_locked(mark) && !(in_background && stopped_)) {
      if (queues_[mark.stream].running) {
        changed_.wait(lock);
      } else {
        run_first_task(mark.stream, lock);
      }
    }
  }

  void run_first_task(c10::Stream stream, Lock& lock) {
    Queue& queue = queues_[stream];
    queue.running = true;
    Task task = std::move(queue.tasks.front());
    if (task.communicates) {
      // The peer that this task waits for may itself be waiting for one of our other streams.
      for (const auto& [other, its] : queues_) {
        if (other != stream) release({other, its.last_communication});
      }
    }
    lock.unlock();
    std::exception_ptr error;
    try {
      task.work();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    task.work = nullptr;
    lock.lock();
    if (error) failures_.try_emplace(stream, Failure{task.ticket, error});
    queue.running = false;
    queue.tasks.pop_front();
    if (queue.tasks.empty()) queues_.erase(stream);
    changed_.notify_all();
  }

  // Has a background thread run the stream up to the mark. The mutex is held.
  void release(Mark mark) {
    if (stopped_ || reached_locked(mark)) return;
    auto [entry, is_new] = released_.try_emplace(mark.stream, mark.ticket);
    entry->second = std::max(entry->second, mark.ticket);
    if (is_new) std::thread([this, mark] { run_released(mark.stream); }).detach();
  }

  void run_released(c10::Stream stream) {
    Lock lock(mutex_);
    while (!stopped_ && !reached_locked({stream, released_[stream]})) {
      Mark mark{stream, released_[stream]};
      lock.unlock();
      run_tasks(mark, /*in_background=*/true);
      lock.lock();
    }
    released_.erase(stream);
    changed_.notify_all();
  }

  // The wait has a limit because the task may need a peer, and the peer may need this host to go on.
  void give_head_start(Mark mark) {
    without_gil([&] {
      Lock lock(mutex_);
      changed_.wait_for(lock, 2 * kTick, [&] { return reached_locked(mark); });
    });
  }

  // Counts ticks and not time, so that a process that was descheduled does not find all its tasks overdue.
  void run_clock() {
    std::deque<Ticket> history;
    Lock lock(mutex_);
    while (!stopped_ && !queues_.empty()) {
      history.push_back(last_ticket_);
      lock.unlock();
      std::this_thread::sleep_for(kTick);
      lock.lock();
      if (history.size() == kTicksOfDelay) {
        for (const auto& [stream, queue] : queues_) release({stream, history.front()});
        history.pop_front();
      }
    }
    clock_running_ = false;
  }

  std::mutex mutex_;  // Never held while a task runs or is destroyed.
  std::condition_variable changed_;
  std::atomic<Ticket> last_ticket_{0};
  std::unordered_map<c10::Stream, Queue> queues_;  // An idle stream has no entry.
  std::unordered_map<c10::Stream, Failure> failures_;
  std::unordered_map<c10::Stream, Ticket> released_;  // One entry for each background thread.
  std::optional<at::ThreadLocalState> task_state_;
  bool clock_running_ = false;
  bool stopped_ = false;
};

// Never destroyed: tensors are still being freed while the process exits.
inline Scheduler* scheduler = nullptr;

}  // namespace sim
