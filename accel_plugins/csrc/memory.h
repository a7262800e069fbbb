// The memory that a job's steps use: a caller's tensor, which it holds meanwhile, or scratch.

#pragma once

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "strided.h"

namespace {

// Puts off the freeing of memory that is in use, as when FSDP resizes a storage in the middle of a call.
// A storage keeps `Pins::free` as its deleter afterwards, since another thread could not safely put torch's
// back.
class Pins {
 public:
  static bool can_pin(const c10::Storage& storage) {
    auto deleter = storage.data_ptr().get_deleter();
    return deleter == &free || deleter == torchs_deleter();
  }

  // Returns the storage's memory and sets its size, or returns null if it has just lost it.
  static void* pin(const c10::Storage& storage, size_t& nbytes) {
    (void)storage.mutable_data_ptr().compare_exchange_deleter(torchs_deleter(), &free);
    std::lock_guard lock(table().mutex);
    void* memory = storage.mutable_data();
    nbytes = storage.nbytes();
    if (!memory || storage.data_ptr().get_deleter() != &free || storage.data() != memory) return nullptr;
    Use& use = table().uses[memory];
    ++use.count, use.storage = storage.unsafeGetStorageImpl();
    return memory;
  }

  // Returns the address of the new memory that a storage was given in place of this.
  static const void* successor(const void* memory) {
    std::lock_guard lock(table().mutex);
    return table().uses.at(memory).successor;
  }

  static void unpin(void* memory) {
    std::unique_lock lock(table().mutex);
    auto found = table().uses.find(memory);
    if (--found->second.count) return;
    bool is_freed = found->second.is_freed;
    table().uses.erase(found);
    lock.unlock();
    if (is_freed) torchs_deleter()(memory);
  }

 private:
  struct Use {
    int count = 0;
    bool is_freed = false;
    const c10::StorageImpl* storage = nullptr;
    const void* successor = nullptr;
  };

  struct Table {
    Table() {
      auto unlock = [] { table().mutex.unlock(); };
      pthread_atfork([] { table().mutex.lock(); }, unlock, unlock);
    }
    std::mutex mutex;
    std::unordered_map<const void*, Use> uses;
  };

  static Table& table() {
    static auto* table = new Table;  // never destroyed, since tensors are still freed at exit
    return *table;
  }

  static c10::DeleterFnPtr torchs_deleter() { return c10::GetDefaultCPUAllocator()->raw_deleter(); }

  static void free(void* memory) {
    std::unique_lock lock(table().mutex);
    if (auto found = table().uses.find(memory); found != table().uses.end()) {
      found->second.is_freed = true, found->second.successor = found->second.storage->data();
      return;
    }
    lock.unlock();
    torchs_deleter()(memory);
  }
};

class Memory {
 public:
  struct Range {
    const char *start, *end;
    bool is_written;
  };

  // Python stages or refuses any other tensor.
  static bool can_hold(const Tensor& tensor) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.has_storage()) return false;
    if (tensor.is_nested() || tensor.is_conj() || tensor.is_neg()) return false;
    if (!tensor.numel()) return true;
    auto strides = tensor.strides();
    if (!tensor.is_contiguous() && (!tensor.is_cpu() || std::count(strides.begin(), strides.end(), 0)))
      return false;
    const auto& storage = tensor.storage();
    return tensor.storage_offset() * tensor.itemsize() + extent_of(tensor) <= storage.nbytes() &&
           storage.data() && (!tensor.is_cpu() || Pins::can_pin(storage) || !storage.resizable());
  }

  // Says whether one of these is written, and shares memory with another.
  static bool overlap(c10::SmallVectorImpl<Range>& ranges) {
    std::sort(ranges.begin(), ranges.end(), [](auto& a, auto& b) { return a.start < b.start; });
    const char *end = nullptr, *end_of_written = nullptr;
    for (auto& each : ranges) {
      if (each.start == each.end) continue;
      if (each.start < (each.is_written ? end : end_of_written)) return true;
      end = std::max(end, each.end);
      if (each.is_written) end_of_written = std::max(end_of_written, each.end);
    }
    return false;
  }

  // Scratch.
  explicit Memory(size_t nbytes) : nbytes(nbytes) { stage(); }

  explicit Memory(const Tensor& tensor)
      : tensor(tensor), nbytes(tensor.nbytes()), extent_(extent_of(tensor)), hold_(std::make_shared<Hold>()) {
    const auto& storage = hold_->storage = tensor.storage();
    if (!tensor.is_contiguous()) sizes_ = tensor.sizes(), strides_ = tensor.strides();
    if (!nbytes || !tensor.is_cpu() || (!Pins::can_pin(storage) && !storage.resizable())) {
      data = origin_ = static_cast<char*>(tensor.mutable_data_ptr());
      return;
    }
    // Another thread may have resized the storage since `can_hold`.
    size_t offset = tensor.storage_offset() * tensor.itemsize();
    hold_->pinned.reset(Pins::pin(storage, storage_nbytes_));
    if (hold_->pinned && offset + extent_ <= storage_nbytes_) data = origin_ = pinned() + offset;
  }

  bool is_held() const { return !nbytes || data; }
  bool is_strided() const { return strides_.size(); }
  Range range(bool is_written) const { return {origin_, origin_ + extent_, is_written}; }

  // From now on the steps use dense memory of their own.
  void stage() {
    if (own_) return;
    own_ = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(nbytes));
    data = static_cast<char*>(own_->get());
  }
  void fill() { copy(false); }
  void write_back() { copy(true); }

  // From now on the caller may change the tensor.
  void take_copy() { stage(), fill(), hold_.reset(); }

  // Returns a tensor for Python, which keeps the memory for as long as that keeps the tensor.
  Tensor view(size_t offset, size_t length, at::ScalarType dtype) const {
    std::shared_ptr<void> owner = own_ ? std::shared_ptr<void>(own_) : hold_;
    int64_t count = length / c10::elementSize(dtype);
    return at::from_blob(data + offset, {count}, [owner](void*) {}, at::TensorOptions(dtype));
  }

  // Returns a tensor for a kernel, which must not keep it.
  Tensor borrow(size_t offset, size_t length, at::ScalarType dtype) const {
    return at::from_blob(data + offset, {int64_t(length / c10::elementSize(dtype))}, at::TensorOptions(dtype));
  }

  // Returns part of a tensor on a device.
  Tensor part(size_t offset, size_t length) const {
    int64_t count = length / tensor.itemsize(), start = offset / tensor.itemsize();
    return tensor.as_strided({count}, {1}, tensor.storage_offset() + start);
  }

  // Returns whether what was written is in the tensor. torch moves even a storage that is resized to its own
  // size.
  bool deliver(bool is_async) const {
    if (!hold_->pinned) return true;
    const auto& storage = hold_->storage;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    bool may_be_moving = is_async && is_known_to_python(*storage.unsafeGetStorageImpl());
    if (!may_be_moving && storage.data() == pinned()) return true;
    // Python's `resize_` may be copying the old values right now. It holds the GIL until it has moved the
    // storage.
    py::gil_scoped_acquire gil;
    if (storage.data() == pinned()) return true;
    if (is_strided() || storage.nbytes() != storage_nbytes_ || storage.data() != Pins::successor(pinned()))
      return false;
    std::memcpy(static_cast<char*>(storage.mutable_data()) + (origin_ - pinned()), origin_, nbytes);
    return true;
  }

  void release() { hold_.reset(), own_.reset(), tensor.reset(); }

  Tensor tensor;
  char* data = nullptr;
  size_t nbytes;

 private:
  struct Hold {
    c10::Storage storage;  // the tensor may be given another, as by `set_`
    std::unique_ptr<void, void (*)(void*)> pinned{nullptr, &Pins::unpin};
  };

  static size_t extent_of(const Tensor& tensor) {
    if (tensor.is_contiguous()) return tensor.nbytes();
    size_t last = 0;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
    return (last + 1) * tensor.itemsize();
  }

  static bool is_known_to_python(const auto& storage) {
    if constexpr (requires { storage.pyobj_slot()->load_pyobj(); }) {
      return storage.pyobj_slot()->load_pyobj();
    } else {
      return storage.pyobj_slot()->_unchecked_untagged_pyobj();
    }
  }

  char* pinned() const { return static_cast<char*>(hold_->pinned.get()); }

  // Between the caller's memory and the staged one. It never takes the GIL.
  void copy(bool is_back) {
    if (!own_ || !hold_ || !nbytes) return;
    if (!is_strided()) return void(std::memcpy(is_back ? origin_ : data, is_back ? data : origin_, nbytes));
    auto options = at::TensorOptions(tensor.scalar_type());
    Tensor theirs = at::from_blob(origin_, sizes_, strides_, options),
           ours = at::from_blob(data, sizes_, options);
    is_back ? copy_strided(theirs, ours) : copy_strided(ours, theirs);
  }

  char* origin_ = nullptr;
  size_t extent_ = 0, storage_nbytes_ = 0;
  c10::SmallVector<int64_t, 2> sizes_, strides_;  // only if it is not contiguous
  std::shared_ptr<Hold> hold_;
  std::shared_ptr<c10::DataPtr> own_;
};

}  // namespace
