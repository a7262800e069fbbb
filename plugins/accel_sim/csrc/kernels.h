// Operators: a few that allocate, copy or make views, and a fallback that queues the CPU kernel for the rest.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "host_call.h"

namespace sim {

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

// Ordered as on CUDA. A non-blocking copy to or from pinned memory is only queued, and one from pageable
// memory reads it at once. Any other copy to or from the host waits for the stream.
inline at::Tensor copy(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  at::Tensor from = (is_sim(source) ? host_view(source) : source).expand(target.sizes());
  at::Tensor to = is_sim(target) ? host_view(target) : target;
  c10::Stream stream = current_stream(is_sim(source) ? source.device() : target.device());
  const at::Tensor& host = is_sim(source) ? target : source;
  if (non_blocking && PinnedAllocator::owns(host.storage().data())) {
    submit(stream, [to = to.tensor_data(), from = from.tensor_data()] { copy_values(to, from); });
    return target;
  }
  if (!is_sim(target) || (!is_sim(source) && !non_blocking)) {
    synchronize(stream);
    scheduler->as_task([&] { copy_values(to, from); });
    return target;
  }
  if (!is_sim(source)) from = from.clone();
  c10::Stream target_stream = current_stream(target.device());
  wait_stream(stream, target_stream);
  submit(stream, [to, from] { copy_values(to, from); });
  wait_stream(target_stream, stream);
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
