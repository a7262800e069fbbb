// Device memory: addresses that the host cannot read, and freed blocks that are reused in stream order.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <ranges>
#include <unordered_set>

#include "capture.h"

#define SIM_HAS_DEVICE_ALLOCATOR SIM_TORCH_AT_LEAST(9)
#define SIM_HAS_HOST_ALLOCATOR SIM_TORCH_AT_LEAST(12)

#if SIM_HAS_HOST_ALLOCATOR
#include <ATen/core/CachingHostAllocator.h>
#endif

namespace sim {

// A device address is the host address with this bit set, which neither x86-64 nor AArch64 maps.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;
// NaN in every floating-point dtype, and -1 in the signed integers.
constexpr int kPoison = 0xFF;

// Queued tasks share the ownership, so a tensor that is freed too early gives poison and never a crash.
struct Block {
  Block(size_t size, c10::Stream stream, CaptureId capture)
      : memory(c10::GetDefaultCPUAllocator()->allocate(size)), size(size), stream(stream), capture(capture) {
    poison();
  }
  // Memory that other processes may have mapped. It is never poisoned or reused.
  Block(c10::DataPtr shared, size_t size, c10::Stream stream)
      : memory(std::move(shared)), size(size), stream(stream), capture() {}
  void poison() { std::memset(memory.get(), kPoison, size); }
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(memory.get()) | kDeviceBit; }

  c10::DataPtr memory;
  size_t size;
  c10::Stream stream;
  CaptureId capture;  // Only the capture that allocated a block reuses it, so it stays its graph's.
  std::atomic<bool> has_other_streams = false;  // As told by record_stream.
  bool is_poison_queued = false;
};

struct Usage {
  int64_t current = 0;
  int64_t peak = 0;
};

class Heap {
 public:
  std::mutex mutex;

  void* allocate(size_t size, c10::Stream stream) {
    touch(stream.device_index());
    CaptureId capture = captures->id_of(stream);
    auto block = reuse(size, stream, capture);
    if (!block) block = std::make_shared<Block>(size, stream, capture);
    Lock lock(mutex);
    Usage& usage = usage_[stream.device_index()];
    usage.current += size;
    usage.peak = std::max(usage.peak, usage.current);
    blocks_[block->address()] = block;
    return reinterpret_cast<void*>(block->address());
  }

  void free(void* address) {
    Lock lock(mutex);
    auto block = std::move(blocks_.extract(reinterpret_cast<uintptr_t>(address)).mapped());
    usage_[block->stream.device_index()].current -= block->size;
    if (block.use_count() > 1 && !block->has_other_streams) freed_in_use_.push_back(block);
  }

  void* adopt(std::shared_ptr<Block> block) {
    Lock lock(mutex);
    blocks_[block->address()] = block;
    return reinterpret_cast<void*>(block->address());
  }

  void disown(void* address) {
    Lock lock(mutex);
    auto entry = blocks_.extract(reinterpret_cast<uintptr_t>(address));
    lock.unlock();  // the memory's owner may need the GIL to free it
  }

  std::shared_ptr<Block> find(const void* pointer) {
    auto address = reinterpret_cast<uintptr_t>(pointer);
    Lock lock(mutex);
    auto next = blocks_.upper_bound(address);
    auto block = next == blocks_.begin() ? nullptr : std::prev(next)->second;
    TORCH_CHECK(block && address < block->address() + block->size, pointer, " is not allocated sim memory.");
    return block;
  }

  void record_stream(const void* pointer, c10::Stream stream) {
    if (!pointer) return;
    auto block = find(pointer);
    if (stream != block->stream) block->has_other_streams = true;
  }

  Usage usage(c10::DeviceIndex device, bool reset_peak = false) {
    Lock lock(mutex);
    Usage& usage = usage_[device];
    if (reset_peak) usage.peak = usage.current;
    return usage;
  }

 private:
  // A caching allocator may give this allocation any block that was freed on its stream, even one that tasks
  // still use. So all of those are poisoned, in stream order, and one that fits is returned.
  std::shared_ptr<Block> reuse(size_t size, c10::Stream stream, CaptureId capture) {
    Lock lock(mutex);
    std::erase_if(freed_in_use_, [](const auto& block) { return block.expired(); });
    std::shared_ptr<Block> chosen;
    for (auto& candidate : freed_in_use_ | std::views::reverse) {
      auto block = candidate.lock();
      if (!block || block->stream != stream || block->capture != capture) continue;
      if (!std::exchange(block->is_poison_queued, true)) {
        enqueue(stream, [candidate] {
          if (auto block = candidate.lock()) block->poison();
        });
      }
      if (!chosen && block->size == size) {
        block->is_poison_queued = false;
        chosen = block;
        candidate.reset();
      }
    }
    return chosen;
  }

  std::map<uintptr_t, std::shared_ptr<Block>> blocks_;
  std::vector<std::weak_ptr<Block>> freed_in_use_;
  Usage usage_[kMaxDevices];
};

inline Heap& heap = *new Heap;

// The bytes at a device address, as a CPU storage that keeps them mapped but not allocated.
inline c10::Storage host_storage(const void* pointer, size_t size) {
  c10::DataPtr data(nullptr, c10::Device(c10::kCPU));
  if (pointer) {
    using Owner = std::shared_ptr<Block>;
    auto* host = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pointer) & ~kDeviceBit);
    auto disown = [](void* owner) { delete static_cast<Owner*>(owner); };
    data = c10::DataPtr(host, new Owner(heap.find(pointer)), disown, c10::Device(c10::kCPU));
  }
  return {c10::Storage::use_byte_size_t(), size, std::move(data), c10::GetDefaultCPUAllocator(), true};
}

// A CPU tensor on a sim tensor's memory. Only a task may read or write it.
inline at::Tensor host_view(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                   tensor.storage_offset());
  TORCH_CHECK(needed <= storage.nbytes(), "a sim tensor of shape ", tensor.sizes(), " needs ", needed,
              " bytes, but its storage has been resized to ", storage.nbytes(), ".");
  at::Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(host_storage(storage.data(), storage.nbytes()),
                                               c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// The other way round: a sim tensor of bytes on a CPU storage's memory, as a driver maps a peer's.
inline at::Tensor device_view(const c10::Storage& host, c10::Device device) {
  auto disown = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr shared(host.mutable_data(), new c10::Storage(host), disown, c10::Device(c10::kCPU));
  touch(device.index());
  void* address =
      heap.adopt(std::make_shared<Block>(std::move(shared), host.nbytes(), current_stream(device)));
  c10::DataPtr data(address, address, [](void* address) { heap.disown(address); }, device);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), host.nbytes(), std::move(data)),
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), caffe2::TypeMeta::Make<uint8_t>());
  view.unsafeGetTensorImpl()->set_sizes_contiguous({int64_t(host.nbytes())});
  return view;
}

inline void copy_bytes(c10::Storage to, c10::Storage from, c10::Device device) {
  if (size_t size = std::min(to.nbytes(), from.nbytes())) {
    submit(current_stream(device), [to, from, size] { std::memcpy(to.mutable_data(), from.data(), size); });
  }
}

inline c10::DataPtr allocate_on(c10::Device device, size_t size) {
  if (size == 0) return {nullptr, device};
  void* address = heap.allocate(size, current_stream(device));
  return {address, address, [](void* address) { heap.free(address); }, device};
}

inline void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "this sim storage is not resizable.");
  c10::DataPtr data = allocate_on(storage.device(), size);
  copy_bytes(host_storage(data.get(), size), host_storage(storage.data(), storage.nbytes()),
             storage.device());
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

#if SIM_HAS_DEVICE_ALLOCATOR
struct AllocatorBase : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}  // Nothing is cached.
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    heap.record_stream(data.get(), stream);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Usage usage = heap.usage(resolve({kSim, device}).index());
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = usage.current;
    stats.allocated_bytes[0].peak = usage.peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override { heap.usage(resolve({kSim, device}).index(), true); }
};
#else
using AllocatorBase = c10::Allocator;
#endif

struct Allocator final : AllocatorBase {
  c10::DataPtr allocate(size_t size) override { return allocate_on({kSim, current_device()}, size); }
  void copy_data(void* target, const void* source, size_t size) const override {
    if (size)
      copy_bytes(host_storage(target, size), host_storage(source, size), heap.find(target)->stream.device());
  }
};

inline Allocator& allocator = *new Allocator;

#if SIM_HAS_HOST_ALLOCATOR
// torch.accelerator.Graph empties the host allocator's cache, and crashes if there is no such allocator.
struct PinnedAllocatorBase : at::HostAllocator {
  bool record_event(void*, void*, c10::Stream) override { return true; }  // Tasks keep what they use.
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
#else
using PinnedAllocatorBase = c10::Allocator;
#endif

// Ordinary host memory that says it is pinned, which DDP insists on.
class PinnedAllocator final : public PinnedAllocatorBase {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (!contexts) touch(current_device());  // Pinning needs a context, and any will do.
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(size);
    if (data) std::memset(data, kPoison, size);
    Lock lock(heap.mutex);
    if (data) addresses_.insert(data);
    return {data, data, free, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }

  static bool owns(const void* data) {
    Lock lock(heap.mutex);
    return addresses_.contains(data);
  }

 private:
  static void free(void* data) {
    Lock lock(heap.mutex);
    addresses_.erase(data);
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  static inline auto& addresses_ = *new std::unordered_set<const void*>;
};

inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

}  // namespace sim
