// Runs an operator's CPU kernel on sim tensors: in stream order, at once, or at each replay of a graph.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"
#include "random.h"

namespace sim {

using Stack = torch::jit::Stack;

inline bool is_sim(const at::Tensor& tensor) { return tensor.defined() && tensor.device().type() == kSim; }

// One call of an operator, with its arguments translated for the CPU kernel.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, Stack arguments) : op_(op), arguments_(std::move(arguments)) {
    const auto& declared = op.schema().arguments();
    for (size_t i = 0; i < declared.size(); ++i) {
      host_arguments_.push_back(to_host(arguments_[i], declared[i]));
    }
    TORCH_CHECK(device_, op.schema().name(), " has no sim tensor or device among its arguments.");
    TORCH_CHECK(!has_cpu_tensor_,
                "Expected all tensors to be on the same device, but found at least two devices, ", *device_,
                " and cpu! (in ", op.schema().name(), ")");
    for (size_t i = 0; i < declared.size(); ++i) {
      if (declared[i].name() == "generator") host_arguments_[i] = host_generator(arguments_[i], *device_);
    }
  }

  // An operator that only writes to its arguments can return before it has run. An empty one may be resized.
  bool can_defer() const {
    const auto& schema = op_.schema();
    auto is_empty = [](const Pair& pair) { return pair.written && pair.host.numel() == 0; };
    return schema.is_mutable() && schema.name().starts_with("aten::") &&
           !op_.hasTag(at::Tag::dynamic_output_shape) &&
           std::all_of(schema.returns().begin(), schema.returns().end(), is_written) &&
           std::none_of(tensors_.begin(), tensors_.end(), is_empty);
  }

  void defer(Stack& results) {
    std::vector<std::pair<at::Tensor, at::DimVector>> outputs;
    for (const Pair& pair : tensors_) {
      if (pair.written) outputs.emplace_back(pair.host, pair.host.sizes());
    }
    auto kernel = [op = op_, stack = std::move(host_arguments_), outputs = std::move(outputs)] {
      call(op, stack);
      for (const auto& [output, shape] : outputs) {
        TORCH_CHECK(output.sizes().equals(shape), op.schema().name(), " on sim was given an output of shape ",
                    at::IntArrayRef(shape), " for a result of shape ", output.sizes(),
                    ". Resize it to 0 first.");
      }
    };
    submit(current_stream(*device_), std::move(kernel));
    const auto& declared = op_.schema().arguments();
    for (const auto& result : op_.schema().returns()) {
      auto is_result = [&](const c10::Argument& argument) {
        return is_written(argument) && *argument.alias_info() == *result.alias_info();
      };
      results.push_back(
          arguments_.at(std::find_if(declared.begin(), declared.end(), is_result) - declared.begin()));
    }
  }

  // Only running the kernel tells the shapes of its results, so the host waits for the stream.
  void run(Stack& results) {
    if (is_capturing(current_stream(*device_)) && has_fixed_shapes()) return capture(results);
    synchronize(current_stream(*device_));
    scheduler->as_task([&] { op_.callBoxed(host_arguments_); });
    for (const Pair& pair : tensors_) {
      if (pair.written) follow_resize(pair);
    }
    for (const c10::IValue& result : host_arguments_) results.push_back(to_device(result));
  }

 private:
  struct Pair {
    at::Tensor device;
    at::Tensor host;
    bool written;
  };

  static bool is_written(const c10::Argument& argument) {
    return argument.alias_info() && argument.alias_info()->isWrite();
  }

  template <typename Convert>
  static c10::IValue map_tensors(const c10::IValue& value, Convert convert) {
    if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    c10::impl::GenericList converted(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) converted.push_back(map_tensors(item, convert));
    return converted;
  }

  // A call uses up its stack, and a graph makes the call again.
  static Stack call(const c10::OperatorHandle& op, Stack stack) {
    op.callBoxed(stack);
    return stack;
  }

  static std::vector<at::Tensor> tensors_in(const Stack& stack) {
    std::vector<at::Tensor> tensors;
    for (const c10::IValue& value : stack) {
      map_tensors(value, [&](const at::Tensor& each) -> c10::IValue { return tensors.emplace_back(each); });
    }
    return tensors;
  }

  // Says whether the host can do without the values. Indexing needs them only for a mask.
  bool has_fixed_shapes() const {
    auto is_mask = [](const Pair& pair) {
      return pair.host.scalar_type() == at::kBool || pair.host.scalar_type() == at::kByte;
    };
    if (op_.schema().name() == "aten::index") {
      return std::none_of(tensors_.begin() + 1, tensors_.end(), is_mask);
    }
    return !op_.hasTag(at::Tag::dynamic_output_shape) && !op_.hasTag(at::Tag::data_dependent_output);
  }

  // A capture has no values yet, so a rehearsal on zeros tells the shapes.
  void capture(Stack& results) {
    HostCall rehearsal = *this;
    scheduler->as_task([&] { rehearsal.run_on_zeros(); });
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Pair& pair = tensors_[i];
      at::IntArrayRef shape = rehearsal.tensors_[i].host.sizes();
      if (!pair.written || pair.host.sizes().equals(shape)) continue;
      scheduler->as_task([&] { pair.host.set_(host_view(pair.device.resize_(shape))); });
    }
    std::vector<at::Tensor> targets;  // Undefined for a result that is an argument.
    for (const c10::IValue& result : rehearsal.host_arguments_) {
      results.push_back(map_tensors(result, [&](const at::Tensor& host) -> c10::IValue {
        const Pair* pair = rehearsal.pair_of(host);
        at::Tensor tensor = pair ? pair->device : allocate_like(host);
        targets.push_back(pair ? at::Tensor() : host_view(tensor));
        return tensor;
      }));
    }
    submit(current_stream(*device_), [op = op_, stack = std::move(host_arguments_), targets] {
      std::vector<at::Tensor> values = tensors_in(call(op, stack));
      for (size_t i = 0; i < targets.size(); ++i) {
        if (targets[i].defined()) targets[i].copy_(values.at(i));
      }
    });
  }

  void run_on_zeros() {
    std::vector<Pair> zeros = tensors_;
    for (Pair& pair : zeros) pair.host = pair.host.clone().zero_();
    for (c10::IValue& argument : host_arguments_) {
      argument = map_tensors(argument, [&](const at::Tensor& host) -> c10::IValue {
        const Pair* pair = pair_of(host);
        return pair ? zeros[pair - tensors_.data()].host : host;
      });
    }
    tensors_ = std::move(zeros);
    op_.callBoxed(host_arguments_);
  }

  const Pair* pair_of(const at::Tensor& host) const {
    auto found = std::ranges::find_if(tensors_, [&](const Pair& pair) { return pair.host.is_same(host); });
    return found == tensors_.end() ? nullptr : &*found;
  }

  at::Tensor allocate_like(const at::Tensor& host) const {
    TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == at::kStrided, "sim has no ", host.layout(), " tensors.");
    at::Tensor dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
    return dense.new_empty_strided(dense.sizes(), dense.strides(), dense.options().device(*device_));
  }

  void use_device(c10::Device device) {
    TORCH_CHECK(!device_ || *device_ == device,
                "Expected all tensors to be on the same device, but found at least ", "two devices, ",
                *device_, " and ", device, "! (in ", op_.schema().name(), ")");
    device_ = device;
  }

  c10::IValue to_host(const c10::IValue& value, const c10::Argument& declared) {
    if (value.isDevice() && value.toDevice().type() == kSim) {
      use_device(resolve(value.toDevice()));
      return c10::Device(c10::kCPU);
    }
    return map_tensors(value, [&](const at::Tensor& tensor) -> c10::IValue {
      if (is_sim(tensor)) return view_of(tensor, is_written(declared));
      // As on other devices, scalars and indices may come from the CPU, and are read at once.
      has_cpu_tensor_ |= is_written(declared) || (tensor.dim() > 0 && !value.isOptionalTensorList());
      at::Tensor snapshot = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        snapshot.unsafeGetTensorImpl()->set_wrapped_number(true);
      return snapshot;
    });
  }

  at::Tensor view_of(const at::Tensor& tensor, bool written) {
    use_device(tensor.device());
    for (Pair& pair : tensors_) {
      if (pair.device.is_same(tensor)) {
        pair.written |= written;
        return pair.host;
      }
    }
    return tensors_.emplace_back(Pair{tensor, host_view(tensor), written}).host;
  }

  c10::IValue to_device(const c10::IValue& value) {
    return map_tensors(value, [&](const at::Tensor& host) -> c10::IValue {
      if (const Pair* pair = pair_of(host)) return pair->device;
      at::Tensor result = allocate_like(host);
      at::Tensor dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
      submit(current_stream(*device_), [view = host_view(result), dense] { view.copy_(dense); });
      return result;
    });
  }

  // The kernel may have resized an output, and moved it to CPU memory for that.
  static void follow_resize(const Pair& pair) {
    const c10::Storage& grown = pair.host.storage();
    const c10::Storage& storage = pair.device.storage();
    if (grown.nbytes() > storage.nbytes()) {
      storage.set_data_ptr_noswap(allocate_on(storage.device(), grown.nbytes()));
      storage.set_nbytes(grown.nbytes());
      copy_bytes(host_storage(storage.data(), grown.nbytes()), grown, storage.device());
    }
    pair.device.unsafeGetTensorImpl()->set_sizes_and_strides(pair.host.sizes(), pair.host.strides());
  }

  c10::OperatorHandle op_;
  Stack arguments_;
  Stack host_arguments_;
  std::vector<Pair> tensors_;
  std::optional<c10::Device> device_;
  bool has_cpu_tensor_ = false;
};

}  // namespace sim
