// A graph: the steps of a capture, queued again at each replay.
#pragma once

#include "capture.h"

#if SIM_TORCH_AT_LEAST(12) && __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define SIM_HAS_ACCELERATOR_GRAPH 1
#endif

namespace sim {

class Graph {
 public:
  ~Graph() { reset(); }

  void begin(CaptureMode mode) {
    require_streams();
    TORCH_CHECK(!origin_, "this graph already holds a capture. Reset it, or make a new one.");
    c10::Stream stream = current_stream(kSim);
    capture_ = captures->begin(stream, mode);
    origin_ = stream;
  }

  void end() {
    TORCH_CHECK(capture_, "this graph is not capturing.");
    TORCH_CHECK(current_stream(kSim) == *origin_, "a capture must end on the stream that began it.");
    steps_ = captures->end(std::exchange(capture_, 0));
  }

  // The current stream takes the place of the capture's first. Each other gets a private one, so that
  // branches run side by side, and nothing on the streams that were captured holds them up.
  void replay() {
    TORCH_CHECK(steps_, "this graph has no successful capture to replay.");
    c10::Stream launcher = current_stream(origin_->device());
    if (last_replay_ && !is_capturing(launcher)) scheduler->wait(launcher, *last_replay_);
    std::unordered_map<c10::Stream, c10::Stream> lanes{{*origin_, launcher}};
    std::unordered_map<size_t, Point> events;
    for (size_t i = 0; i < steps_->size(); ++i) {
      const Step& step = (*steps_)[i];
      if (!lanes.contains(step.stream)) lanes.emplace(step.stream, private_stream(step.stream.device()));
      c10::Stream lane = lanes.at(step.stream);
      if (step.work) {
        submit(lane, step.work, step.communicates);
      } else if (step.awaited) {
        captures->wait(lane, events.at(*step.awaited));
      } else {
        events.emplace(i, captures->record(lane));
      }
    }
    last_replay_ = scheduler->mark(launcher);
  }

  void reset() {
    if (captures->is_active(capture_)) captures->abandon(capture_);
    capture_ = 0;
    origin_.reset();
    steps_.reset();
  }

 private:
  CaptureId capture_ = 0;
  std::optional<c10::Stream> origin_;
  std::optional<std::vector<Step>> steps_;
  std::optional<Mark> last_replay_;  // Replays of one graph never overlap.
};

#if SIM_HAS_ACCELERATOR_GRAPH
// What torch.accelerator.Graph calls. A pool is only a name: no two graphs share memory.
class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  explicit AcceleratorGraph(const at::GraphImplArgs&) {}

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode mode) override {
    static std::atomic<c10::CaptureId_t> last_pool{0};
    graph_.begin(mode == at::GraphCaptureMode::Relaxed       ? CaptureMode::kRelaxed
                 : mode == at::GraphCaptureMode::ThreadLocal ? CaptureMode::kThreadLocal
                                                             : CaptureMode::kGlobal);
    pool_ = pool.first || pool.second ? pool : c10::MempoolId_t{++last_pool, 0};
  }
  void capture_end() override { graph_.end(); }
  void instantiate() override {}
  void replay() override { graph_.replay(); }
  void reset() override { graph_.reset(); }
  c10::MempoolId_t pool() const override { return pool_; }
  void enable_debug_mode() override {}
  void debug_dump(const std::string&) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "sim can't dump a graph.");
  }

 private:
  Graph graph_;
  c10::MempoolId_t pool_;
};
#endif

inline void register_graph() {
#if SIM_HAS_ACCELERATOR_GRAPH
  at::GraphImplRegistry()->Register("SIM", [](at::GraphImplArgs arguments) {
    return std::unique_ptr<at::GraphImplInterface>(new AcceleratorGraph(arguments));
  });
#endif
}

}  // namespace sim
