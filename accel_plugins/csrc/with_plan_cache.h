// A bridge's Backend that offers each call to its PlanCache first.

#pragma once

#include <torch/version.h>

#include "plan_cache.h"

namespace {

// torch 2.14 renamed these.
#if TORCH_VERSION_MINOR >= 14
#define ALL_GATHER_SINGLE all_gather_single
#define REDUCE_SCATTER_SINGLE reduce_scatter_single
#define ALL_TO_ALL_SINGLE all_to_all_single
#define ALL_GATHER_SINGLE_COALESCED all_gather_single_coalesced
#define REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_single_coalesced
#else
#define ALL_GATHER_SINGLE _allgather_base
#define REDUCE_SCATTER_SINGLE _reduce_scatter_base
#define ALL_TO_ALL_SINGLE alltoall_base
#define ALL_GATHER_SINGLE_COALESCED allgather_into_tensor_coalesced
#define REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_tensor_coalesced
#endif

template <class Bridge>
class WithPlanCache : public Bridge {
 public:
  template <class... Arguments>
  explicit WithPlanCache(std::shared_ptr<PlanCache> plan_cache, const Arguments&... arguments)
      : Bridge(arguments...), cache_(std::move(plan_cache)) {}

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& opts) override {
    auto work = collective({"broadcast", refs(tensors), {}, nullptr, opts.rootRank}, opts);
    return work ? work : Bridge::broadcast(tensors, opts);
  }
  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& opts) override {
    auto work = collective({"all_reduce", refs(tensors), {}, &opts.reduceOp}, opts);
    return work ? work : Bridge::allreduce(tensors, opts);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& opts) override {
    auto work = collective({"all_reduce_coalesced", refs(tensors), {}, &opts.reduceOp}, opts);
    return work ? work : Bridge::allreduce_coalesced(tensors, opts);
  }
  WorkPtr reduce(Tensors& tensors, const ReduceOptions& opts) override {
    auto work = collective({"reduce", refs(tensors), {}, &opts.reduceOp, opts.rootRank}, opts);
    return work ? work : Bridge::reduce(tensors, opts);
  }
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const AllgatherOptions& opts) override {
    auto work = collective({"all_gather", refs(outputs), refs(inputs)}, opts);
    return work ? work : Bridge::allgather(outputs, inputs, opts);
  }
  WorkPtr ALL_GATHER_SINGLE(Tensor& output, Tensor& input, const AllgatherOptions& opts) override {
    auto work = collective({"all_gather_into_tensor", {&output}, {&input}}, opts);
    return work ? work : Bridge::ALL_GATHER_SINGLE(output, input, opts);
  }
  WorkPtr ALL_GATHER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                      const AllgatherOptions& opts) override {
    auto work = collective({"all_gather_into_tensor_coalesced", refs(outputs), refs(inputs)}, opts);
    return work ? work : Bridge::ALL_GATHER_SINGLE_COALESCED(outputs, inputs, opts);
  }
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const GatherOptions& opts) override {
    auto work = collective({"gather", refs(outputs), refs(inputs), nullptr, opts.rootRank}, opts);
    return work ? work : Bridge::gather(outputs, inputs, opts);
  }
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const ScatterOptions& opts) override {
    auto work = collective({"scatter", refs(outputs), refs(inputs), nullptr, opts.rootRank}, opts);
    return work ? work : Bridge::scatter(outputs, inputs, opts);
  }
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const ReduceScatterOptions& opts) override {
    auto work = collective({"reduce_scatter", refs(outputs), refs(inputs), &opts.reduceOp}, opts);
    return work ? work : Bridge::reduce_scatter(outputs, inputs, opts);
  }
  WorkPtr REDUCE_SCATTER_SINGLE(Tensor& output, Tensor& input, const ReduceScatterOptions& opts) override {
    auto work = collective({"reduce_scatter_tensor", {&output}, {&input}, &opts.reduceOp}, opts);
    return work ? work : Bridge::REDUCE_SCATTER_SINGLE(output, input, opts);
  }
  WorkPtr REDUCE_SCATTER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                          const ReduceScatterOptions& opts) override {
    auto work =
        collective({"reduce_scatter_tensor_coalesced", refs(outputs), refs(inputs), &opts.reduceOp}, opts);
    return work ? work : Bridge::REDUCE_SCATTER_SINGLE_COALESCED(outputs, inputs, opts);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const AllToAllOptions& opts) override {
    auto work = collective(
        {.name = "all_to_all", .outputs = refs(outputs), .inputs = refs(inputs), .ranks = this->getSize()},
        opts);
    return work ? work : Bridge::alltoall(outputs, inputs, opts);
  }
  WorkPtr ALL_TO_ALL_SINGLE(Tensor& output, Tensor& input, Sizes& output_splits, Sizes& input_splits,
                            const AllToAllOptions& opts) override {
    Request request{"all_to_all_single", {&output}, {&input}};
    request.output_splits = output_splits, request.input_splits = input_splits,
    request.ranks = this->getSize();
    auto work = collective(request, opts);
    return work ? work : Bridge::ALL_TO_ALL_SINGLE(output, input, output_splits, input_splits, opts);
  }
  WorkPtr barrier(const BarrierOptions& opts) override {
    auto work = collective({"barrier"}, opts);
    return work ? work : Bridge::barrier(opts);
  }
  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    auto work = cache_->message("send", tensors, peer, tag);
    return work ? work : Bridge::send(tensors, peer, tag);
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    auto work = cache_->message("recv", tensors, peer, tag);
    return work ? work : Bridge::recv(tensors, peer, tag);
  }
  void startCoalescing() override {
    if (!cache_->start_batch()) Bridge::startCoalescing();
  }
  WorkPtr endCoalescing() override {
    auto work = cache_->end_batch();
    return work ? work : Bridge::endCoalescing();
  }

 private:
  template <class Options>
  WorkPtr collective(const Request& request, const Options& options) {
    return cache_->collective(request, options, this->getRank());
  }

  static TensorRefs refs(const Tensors& tensors) {
    TensorRefs all;
    for (auto& tensor : tensors) all.push_back(&tensor);
    return all;
  }

  static TensorRefs refs(const TensorLists& lists) {
    TensorRefs all;
    for (auto& tensors : lists) all.append(refs(tensors));
    return all;
  }

  const std::shared_ptr<PlanCache> cache_;
};

}  // namespace
