// The memory of a caller's tensor, held while a job uses it.

#pragma once

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "target.h"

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
  // Says whether the tensor's memory holds exactly its values. Python stages or refuses any other.
  static bool is_plain(const Tensor& tensor) {
    if (tensor.layout() != at::kStrided || !tensor.has_storage()) return false;
    if (tensor.is_nested() || tensor.is_conj() || tensor.is_neg() || !tensor.is_contiguous()) return false;
    const auto& storage = tensor.storage();
    if (!tensor.numel()) return true;
    return end_of(tensor) <= storage.nbytes() && storage.data() &&
           (!tensor.is_cpu() || Pins::can_pin(storage) || !storage.resizable());
  }

  explicit Memory(const Tensor& tensor)
      : tensor(tensor), nbytes(tensor.nbytes()), storage_(tensor.storage()) {
    if (!nbytes || !tensor.is_cpu() || (!Pins::can_pin(storage_) && !storage_.resizable())) {
      data = static_cast<char*>(tensor.mutable_data_ptr());
      return;
    }
    needs_pin_ = true;
    pinned_.reset(Pins::pin(storage_, storage_nbytes_));
    data = static_cast<char*>(pinned_.get()) + tensor.storage_offset() * tensor.itemsize();
  }

  // Another thread may have resized the storage since it was found plain.
  bool is_held() const {
    return !nbytes || (needs_pin_ ? pinned_ && end_of(tensor) <= storage_nbytes_ : !!data);
  }

  // From now on the job reads a copy, so the caller may change the tensor.
  void take_copy() {
    copy_.reset(new char[nbytes]);
    data = static_cast<char*>(std::memcpy(copy_.get(), data, nbytes));
    pinned_.reset();
  }

  // Returns whether what was written is in the tensor. torch moves even a storage that is resized to its own
  // size.
  bool deliver(bool is_async) const {
    if (!pinned_) return true;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    bool may_be_moving = is_async && is_known_to_python(*storage_.unsafeGetStorageImpl());
    if (!may_be_moving && storage_.data() == pinned_.get()) return true;
    // Python's `resize_` may be copying the old values right now. It holds the GIL until it has moved the
    // storage.
    py::gil_scoped_acquire gil;
    if (storage_.data() == pinned_.get()) return true;
    if (storage_.nbytes() != storage_nbytes_ || storage_.data() != Pins::successor(pinned_.get()))
      return false;
    std::memcpy(static_cast<char*>(storage_.mutable_data()) + (data - static_cast<char*>(pinned_.get())),
                data, nbytes);
    return true;
  }

  void release() {
    pinned_.reset(), copy_.reset();
    storage_ = {};
    tensor.reset();
  }

  Tensor tensor;
  char* data;
  size_t nbytes;

 private:
  static size_t end_of(const Tensor& tensor) {
    return tensor.storage_offset() * tensor.itemsize() + tensor.nbytes();
  }

  static bool is_known_to_python(const auto& storage) {
    if constexpr (requires { storage.pyobj_slot()->load_pyobj(); }) {
      return storage.pyobj_slot()->load_pyobj();
    } else {
      return storage.pyobj_slot()->_unchecked_untagged_pyobj();
    }
  }

  std::unique_ptr<char[]> copy_;
  c10::Storage storage_;  // the tensor may be given another, as by `set_`
  bool needs_pin_ = false;
  size_t storage_nbytes_ = 0;
  std::unique_ptr<void, void (*)(void*)> pinned_{nullptr, &Pins::unpin};
};

}  // namespace
