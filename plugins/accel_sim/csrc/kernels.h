// Operators: a few that allocate, copy or make views, and a fallback that queues the CPU kernel for the rest.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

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
    auto kernel = [op = op_, stack = std::move(host_arguments_), outputs = std::move(outputs)]() mutable {
      op.callBoxed(stack);
      for (const auto& [output, shape] : outputs) {
        TORCH_CHECK(output.sizes().equals(shape), op.schema().name(), " on sim was given an output of shape ",
                    at::IntArrayRef(shape), " for a result of shape ", output.sizes(),
                    ". Resize it to 0 first.");
      }
    };
    scheduler->submit(current_stream(*device_), std::move(kernel));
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
      for (const Pair& pair : tensors_) {
        if (pair.host.is_same(host)) return pair.device;
      }
      TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == at::kStrided, "sim has no ", host.layout(), " tensors.");
      at::Tensor dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
      at::Tensor result =
          dense.new_empty_strided(dense.sizes(), dense.strides(), dense.options().device(*device_));
      scheduler->submit(current_stream(*device_), [view = host_view(result), dense] { view.copy_(dense); });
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

inline void fallback(const c10::OperatorHandle& op, Stack* stack) {
  const std::string& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(!minimal || name == "aten::_local_scalar_dense",
                              "the minimal sim device has no ", "kernel for ", name,
                              ": it can only allocate and copy.");
  HostCall call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  call.can_defer() ? call.defer(*stack) : call.run(*stack);
}

// For CPU kernels that touch no data themselves.
inline void reuse_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

inline at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<at::Device> device, std::optional<bool>,
                        std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(at::Device(kSim)));
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(at::Device(kSim)));
  return at::detail::empty_strided_generic(size, stride, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

// The CPU kernels of resize_ and set_ touch data only to grow a storage, so that is done for them.
inline void reserve(const c10::Storage& storage, size_t size) {
  if (size > storage.nbytes()) resize_storage(storage, size);
}

inline void resize(const c10::OperatorHandle& op, Stack* stack) {
  auto arguments = torch::jit::last(*stack, 3);  // self, size, memory_format
  const at::Tensor& self = arguments[0].toTensor();
  at::DimVector size = arguments[1].toDimVector();
  at::detail::check_size_nonnegative(size);
  if (!self.sizes().equals(size) && c10::multiply_integers(size) > 0) {
    reserve(self.storage(),
            at::detail::computeStorageNbytesContiguous(size, self.itemsize(), self.storage_offset()));
  }
  reuse_cpu_kernel(op, stack);
}

inline void set_storage(const c10::OperatorHandle& op, Stack* stack) {
  auto arguments = torch::jit::last(*stack, 5);  // self, source, storage_offset, size, stride
  size_t itemsize = arguments[0].toTensor().itemsize();
  c10::Storage storage = arguments[1].toStorage();
  int64_t offset = arguments[2].toInt();
  at::DimVector size = arguments[3].toDimVector();
  at::DimVector stride = arguments[4].toDimVector();
  if (storage.device_type() == kSim && c10::multiply_integers(size) > 0) {
    reserve(storage, stride.empty() ? at::detail::computeStorageNbytesContiguous(size, itemsize, offset)
                                    : at::detail::computeStorageNbytes(size, stride, itemsize, offset));
  }
  reuse_cpu_kernel(op, stack);
}

inline at::Tensor& set_empty(at::Tensor& self) { return self.set_(self.new_empty({0}).storage()); }

inline void copy_values(const at::Tensor& target, const at::Tensor& source) {
  bool narrows = minimal && (source.scalar_type() == at::kLong || target.scalar_type() == at::kLong);
  target.copy_(narrows ? source.to(at::kInt) : source);
}

// Ordered as on CUDA: a copy to or from the host waits for the stream, unless it is a non-blocking upload.
inline at::Tensor copy(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  at::Tensor from = (is_sim(source) ? host_view(source) : source).expand(target.sizes());
  at::Tensor to = is_sim(target) ? host_view(target) : target;
  c10::Stream stream = current_stream(is_sim(source) ? source.device() : target.device());
  if (!is_sim(target) || (!is_sim(source) && !non_blocking)) {
    synchronize(stream);
    scheduler->as_task([&] { copy_values(to, from); });
    return target;
  }
  if (!is_sim(source)) from = from.clone();
  c10::Stream target_stream = current_stream(target.device());
  scheduler->wait(stream, scheduler->mark(target_stream));
  scheduler->submit(stream, [to, from] { copy_values(to, from); });
  scheduler->wait(target_stream, scheduler->mark(stream));
  return target;
}

inline void record_stream(at::Tensor& self, at::Stream stream) {
  heap.record_stream(self.storage().data(), stream);
}

// Module.to() and FSDP keep a Parameter and swap its data. torch allows that only between devices it knows.
inline bool can_swap_data(const at::Tensor& self, const at::Tensor& from) {
  auto is_dense = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || is_sim(tensor)) && tensor.key_set().has(c10::DispatchKey::Dense);
  };
  return is_dense(self) && is_dense(from);
}

inline void register_kernels() {
  using c10::DispatchKey;
  using torch::CppFunction;
  auto library = [](const char* space, DispatchKey key) -> torch::Library& {
    return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  };
  torch::Library& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_copy_from", TORCH_FN(copy));
  aten.impl("record_stream", TORCH_FN(record_stream));
  aten.impl("set_", TORCH_FN(set_empty));
  aten.impl("resize_", CppFunction::makeFromBoxedFunction<&resize>());
  aten.impl("set_.source_Storage_storage_offset", CppFunction::makeFromBoxedFunction<&set_storage>());
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
        "set_.source_Storage", "set_.source_Tensor", "is_set_to", "native_dropout"}) {
    aten.impl(name, CppFunction::makeFromBoxedFunction<&reuse_cpu_kernel>());
  }
  // These have a default kernel that does not lead to the fallback.
  for (const char* name : {"convolution", "convolution_backward"}) {
    aten.impl(name, CppFunction::makeFromBoxedFunction<&fallback>());
  }
  library("_", DispatchKey::PrivateUse1).fallback(CppFunction::makeFromBoxedFunction<&fallback>());
  // At the autograd key too, so that, as on CUDA, a tensor subclass is never asked.
  for (DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
    library("aten", key).impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
  }
  // Resolving these bits is itself a copy, and would never end.
  for (DispatchKey key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
    library("aten", key).impl("_copy_from", CppFunction::makeFallthrough());
  }
  // torch 2.8 has none, and its collectives raise without one.
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(DispatchKey::AutogradPrivateUse1)) {
    library("_", DispatchKey::AutogradPrivateUse1).fallback(CppFunction::makeFallthrough());
  }
}

}  // namespace sim
