// The `record_param_comms` range, as NCCL's backend writes it. Only C++ can give the profiler its fields.

#pragma once

#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "target.h"

namespace {

// What all calls of a plan share. `engine/supervision/tracing.py` says what each member means.
struct ParamComms {
  // Calls `run` inside the range, and tells it whether an observer wants the call's arguments.
  template <class Run>
  void record(int64_t seq, const Tensors& outputs, const Tensors& inputs, Sizes output_splits,
              Sizes input_splits, [[maybe_unused]] bool is_async, Run run) const {
    auto number = std::make_tuple(seq, is_p2p);
    if (outputs.empty() && inputs.empty()) {
      RECORD_PARAM_COMMS(number, group, rank, name.c_str(), 0, 0, at::kByte, Sizes(), Sizes(), start, stride, size);
      return void(run(guard.isActive() && guard.needsInputs()));
    }
    const Tensors& read = is_in_place ? outputs : inputs;
    if (name == "all_to_all") output_splits = counts(outputs), input_splits = counts(inputs);
    auto dtype = (outputs.empty() ? inputs : outputs)[0].scalar_type();
#ifdef RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP
    RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP(number, group, read, outputs, rank, name.c_str(), total(read),
                                          total(outputs), dtype, input_splits, output_splits, start, stride,
                                          size, is_async);
#else
    RECORD_PARAM_COMMS_DATA(number, group, read, outputs, rank, name.c_str(), total(read), total(outputs), dtype,
                            input_splits, output_splits, start, stride, size);
#endif
    run(guard.isActive() && guard.needsInputs());
  }

  std::string name;
  std::tuple<std::string, std::string> group;
  int rank, start, stride, size;
  bool is_p2p, is_in_place;

 private:
  static Sizes counts(const Tensors& tensors) {
    Sizes each;
    for (auto& tensor : tensors) each.push_back(tensor.numel());
    return each;
  }

  static int64_t total(const Tensors& tensors) {
    int64_t sum = 0;
    for (auto& tensor : tensors) sum += tensor.numel();
    return sum;
  }
};

}  // namespace
