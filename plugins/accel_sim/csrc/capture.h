// Stream capture, with CUDA's rules. All use of a stream comes through here, and is either noted in a capture
// or passed to the scheduler.
#pragma once

#include <list>

#include "devices.h"
#include "streams.h"

namespace sim {

// In the order of CAPTURE_MODES in graphs.py.
enum class CaptureMode { kGlobal, kThreadLocal, kRelaxed };

// Whose captures forbid this thread's unsafe calls. It is not the mode of any capture.
inline thread_local CaptureMode thread_mode = CaptureMode::kGlobal;

using CaptureId = uint64_t;  // 0 is no capture.

// One step of a capture: a task, a wait for an earlier step, or, with neither, an event.
struct Step {
  c10::Stream stream;
  std::function<void()> work;
  bool communicates = false;
  std::optional<size_t> awaited;
};

// For each stream of a capture, how many of its tasks come before some point.
using Progress = std::unordered_map<c10::Stream, size_t>;

// What an event records. In a capture that is a step, and the mark means nothing.
struct Point {
  Mark mark;
  CaptureId capture = 0;
  size_t step = 0;
  Progress progress;
};

// The captures that are under way. A call that breaks a rule raises, and spoils the captures concerned.
class Captures {
 public:
  CaptureId begin(c10::Stream stream, CaptureMode mode) {
    static std::atomic<CaptureId> last{0};
    TORCH_CHECK(stream.id() != 0, "a graph must be captured on a side stream, not on the default stream.");
    Lock lock(mutex_);
    TORCH_CHECK(!find(stream), stream, " is already capturing (cudaErrorIllegalState).");
    active_.push_back({++last, stream, mode, std::this_thread::get_id()});
    active_.back().streams[stream];
    return active_.back().id;
  }

  std::vector<Step> end(CaptureId id) {
    Capture capture = take(id);
    TORCH_CHECK(capture.mode == CaptureMode::kRelaxed || capture.thread == std::this_thread::get_id(),
                "a capture must end in the thread that began it (cudaErrorStreamCaptureWrongThread).");
    check_valid(capture);
    for (auto& [stream, progress] : capture.streams) {
      TORCH_CHECK(progress[stream] == capture.streams.at(capture.origin)[stream], "the capture has work on ",
                  stream, " that its first stream never waited for (cudaErrorStreamCaptureUnjoined).");
    }
    return std::move(capture.steps);
  }

  void abandon(CaptureId id) { take(id); }

  bool is_active(CaptureId id) {
    Lock lock(mutex_);
    return find(id);
  }

  CaptureId id_of(c10::Stream stream) {
    Lock lock(mutex_);
    Capture* capture = find(stream);
    return capture ? capture->id : 0;
  }

  // Takes the task if the stream is capturing.
  bool add(c10::Stream stream, std::function<void()>& work, bool communicates = false) {
    Lock lock(mutex_);
    Capture* capture = find(stream);
    if (!capture) return false;
    check_valid(*capture);
    capture->steps.push_back({stream, std::move(work), communicates});
    ++capture->streams[stream][stream];
    return true;
  }

  Point record(c10::Stream stream) {
    Lock lock(mutex_);
    Capture* capture = find(stream);
    if (!capture) return {scheduler->mark(stream)};
    check_valid(*capture);
    capture->steps.push_back({stream});
    return {{stream, 0}, capture->id, capture->steps.size() - 1, capture->streams[stream]};
  }

  // A stream that waits for a captured event joins that capture.
  void wait(c10::Stream stream, const Point& point) {
    Lock lock(mutex_);
    Capture *own = find(stream), *capture = find(point.capture);
    if (!own && !point.capture) return scheduler->wait(stream, point.mark);
    if (own && !capture) {
      refuse({own}, "a capturing stream waited for an event from outside its capture "
                    "(cudaErrorStreamCaptureIsolation)");
    }
    TORCH_CHECK(capture, "a stream waited for an event of a finished capture (cudaErrorCapturedEvent).");
    if (own && own != capture) {
      refuse({own, capture}, "a stream waited for an event of another capture (cudaErrorStreamCaptureMerge)");
    }
    if (stream.id() == 0) {
      refuse({capture}, "the default stream waited for a captured event (cudaErrorStreamCaptureImplicit)");
    }
    check_valid(*capture);
    Progress& progress = capture->streams[stream];
    for (auto [other, count] : point.progress) progress[other] = std::max(progress[other], count);
    capture->steps.push_back({stream, nullptr, false, point.step});
  }

  // These three come before the host queries something or waits for it.
  void permit_asking(const Point& point) {
    Lock lock(mutex_);
    if (point.capture) {
      refuse({find(point.capture)}, "a captured event was queried or synchronized (cudaErrorCapturedEvent)");
    }
    permit_unsafe("an event");
  }

  void permit_asking(c10::Stream stream) {
    Lock lock(mutex_);
    if (Capture* capture = find(stream)) {
      refuse({capture}, "a capturing stream was queried or synchronized (cudaErrorStreamCaptureUnsupported)");
    }
    permit_unsafe("a stream");
  }

  void permit_asking(c10::Device device) {
    Lock lock(mutex_);
    for (Capture& capture : active_) {
      for (const auto& [stream, progress] : capture.streams) {
        if (stream.device() != device) continue;
        refuse({&capture}, "a device was synchronized during a capture (cudaErrorStreamCaptureUnsupported)");
      }
    }
    permit_unsafe("a device");
  }

 private:
  struct Capture {
    CaptureId id;
    c10::Stream origin;
    CaptureMode mode;
    std::thread::id thread;
    std::unordered_map<c10::Stream, Progress> streams;
    std::vector<Step> steps;
    std::string fault;  // The first rule that was broken.
  };

  Capture* find(c10::Stream stream) {
    auto found = std::ranges::find_if(active_, [&](auto& each) { return each.streams.contains(stream); });
    return found == active_.end() ? nullptr : &*found;
  }

  Capture* find(CaptureId id) {
    auto found = std::ranges::find(active_, id, &Capture::id);
    return found == active_.end() ? nullptr : &*found;
  }

  Capture take(CaptureId id) {
    Lock lock(mutex_);
    auto found = std::ranges::find(active_, id, &Capture::id);
    TORCH_CHECK(found != active_.end(), "this graph is not capturing.");
    Capture capture = std::move(*found);
    active_.erase(found);
    return capture;
  }

  void permit_unsafe(const char* what) {
    if (thread_mode == CaptureMode::kRelaxed) return;
    std::vector<Capture*> forbidding;
    for (Capture& capture : active_) {
      bool forbids = capture.thread == std::this_thread::get_id()
                         ? capture.mode != CaptureMode::kRelaxed
                         : capture.mode == CaptureMode::kGlobal && thread_mode == CaptureMode::kGlobal;
      if (forbids) forbidding.push_back(&capture);
    }
    if (forbidding.empty()) return;
    const char* who = forbidding[0]->thread == std::this_thread::get_id() ? "the capturing" : "another";
    refuse(forbidding, c10::str(who, " thread queried or synchronized ", what,
                                ", which the capture's mode forbids (cudaErrorStreamCaptureUnsupported)"));
  }

  static void refuse(const std::vector<Capture*>& spoiled, const std::string& fault) {
    for (Capture* capture : spoiled) {
      if (capture && capture->fault.empty()) capture->fault = fault;
    }
    TORCH_CHECK(false, fault, ".");
  }

  static void check_valid(const Capture& capture) {
    TORCH_CHECK(capture.fault.empty(), "the capture is invalid (cudaErrorStreamCaptureInvalidated), since ",
                capture.fault, ".");
  }

  std::mutex mutex_;  // Taken after the heap's and before the scheduler's. No task is destroyed under it.
  std::list<Capture> active_;
};

// Never destroyed, like the scheduler.
inline Captures* captures = new Captures;

inline bool is_capturing(c10::Stream stream) { return captures->id_of(stream) != 0; }

inline void submit(c10::Stream stream, std::function<void()> work, bool communicates = false) {
  touch(stream.device_index());
  if (!captures->add(stream, work, communicates)) scheduler->submit(stream, std::move(work), communicates);
}

// As `submit`, but it never blocks.
inline void enqueue(c10::Stream stream, std::function<void()> work) {
  if (!captures->add(stream, work)) scheduler->enqueue(stream, std::move(work));
}

inline void wait_stream(c10::Stream stream, c10::Stream other) {
  if (stream != other) captures->wait(stream, captures->record(other));
}

inline void synchronize(c10::Stream stream) {
  visit(stream.device_index());
  captures->permit_asking(stream);
  scheduler->synchronize(scheduler->mark(stream));
}

}  // namespace sim
