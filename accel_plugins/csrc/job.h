// One call, and its way through its program's steps.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/InferenceMode.h>

#include <list>

#include "history.h"
#include "memory.h"
#include "program.h"

namespace {

struct DeviceWork;

// `api/communicator.py`'s, which outlives every job.
py::handle message_class;

// One collective, or one batch of messages. Only the thread that has claimed it may advance it.
struct Job {
  enum Progress { kPending, kEnded, kFailed, kDisputed };
  enum State { kSucceeded = 1, kUnsuccessful = 2, kDone = 3, kAdopted = 4 };

  explicit Job(ProgramPtr first) : program(std::move(first)), queue(program->queue), owner(program->owner) {
    may_block = program->may_block, uses_python = program->uses_python, make_work = program->make_work;
  }

  // Returns the record of a call that this plan serves. The caller adds its sizes.
  Record& add_record(const Program& planned, int64_t tag = 0) {
    Record& record = *records.emplace_back(std::make_shared<Record>());
    record.plan = planned.plan, record.weight = planned.weight, record.tag = tag;
    return record;
  }

  void add_message(ProgramPtr planned, size_t count) {
    headers.push_back(planned->header.fill(count, {}));
    may_block |= planned->may_block, uses_python |= planned->uses_python;
    messages.push_back(std::move(planned));
  }

  void add_output(const Tensor& tensor) {
    outputs.push_back(tensor);
    const auto& storage = tensor.storage();
    output_memory_.push_back({storage.unsafeGetStorageImpl(), storage.data(), storage.nbytes()});
  }

  // A tensor's own `resize_` holds no lock, so it may have copied the old values just as the job ended. On
  // a device nothing follows a storage that moves. Only the first wait asks, since the tensor is the caller's
  // again after that.
  bool check_for_lost_output() {
    if (was_awaited_.exchange(true)) return false;
    for (size_t index = 0; index < outputs.size(); ++index) {
      const auto& storage = outputs[index].storage();
      auto [impl, data, nbytes] = output_memory_[index];
      if (storage.unsafeGetStorageImpl() != impl) continue;  // the tensor was given another, as by `set_`
      has_lost_output |= device_work ? storage.data() != data : storage.nbytes() > nbytes;
    }
    return has_lost_output;
  }

  bool is_done() const { return state & kDone; }
  bool reads(size_t slot) const { return messages.size() ? !writes(slot) : has(program->reads, slot); }
  bool writes(size_t slot) const {
    return messages.size() ? batch_of(slot).data.is_receive : has(program->writes, slot);
  }

  // Gives the steps their own memory where they can't use the caller's.
  void stage() {
    for (size_t slot = 0; slot < memory.size(); ++slot) {
      if (program->is_private || memory[slot].is_strided()) memory[slot].stage();
    }
  }

  // Reads the caller's tensors when the job's turn has come, since an earlier one may write them.
  void fill() {
    for (size_t slot = 0; slot < memory.size(); ++slot) {
      if (reads(slot)) memory[slot].fill();
    }
  }

  void write_back() {
    for (size_t slot = 0; slot < memory.size() && !error.object(); ++slot) {
      if (writes(slot)) memory[slot].write_back();
    }
  }

  // Goes on until the end, or until the Communicator has been waited for for about this long.
  Progress advance(double patience) {
    for (; step_ < program->steps.size(); ++step_) {
      const Step& step = program->steps[step_];
      if (status == ACCEL_ENDED) status = std::visit([&](auto& each) { return start(each); }, step);
      if (status == ACCEL_PENDING && patience >= 0) status = wait(patience);
      if (status != ACCEL_ENDED && status != ACCEL_PENDING) return kFailed;
      // A receive whose header doesn't fit may be waiting for data that won't come.
      if (auto* batch = std::get_if<Batch>(&step); batch && batch->header && !headers_fit()) return kDisputed;
      if (status == ACCEL_PENDING) return kPending;
      if (auto* compare = std::get_if<Compare>(&step)) {
        read_packets(*compare);
        if (!HeaderForm::agree(headers[0], gathered)) return kDisputed;
        deliver_packets(*compare);
      }
    }
    return kEnded;
  }

  // Python has found that the job may go on after its comparison.
  void agree() { deliver_packets(std::get<Compare>(program->steps[step_++])); }

  Tensors tensors() const {
    Tensors all;
    for (auto& each : memory) all.push_back(each.view(0, each.nbytes, each.tensor.scalar_type()));
    return all;
  }

  // Lets go of the inputs, of every storage, and of the Communicator.
  void release() {
    for (auto& each : memory) each.release();
    scratch_.clear(), messages.clear(), packets_.reset(), handle_.reset(), program.reset();
  }

  // Returns how the job has ended.
  State conclude() {
    for (size_t slot = 0; slot < memory.size(); ++slot) {
      has_lost_output |= writes(slot) && !error.object() && !memory[slot].deliver(is_async);
    }
    bool is_finished = !device_work && !is_in_python;  // otherwise its stream or its Operation says when
    if (!has_lost_output && !error.object() && !device_work) concluder = pthread_self();
    release();
    if (has_lost_output || error.object()) return kUnsuccessful;
    double time = now();
    for (auto& record : records) {
      if (is_finished) record->finished = time;
    }
    return kSucceeded;
  }

  // The first outcome counts. Returns whether Python must now be told of it.
  bool end(int outcome) {
    for (int old = state; !(old & kDone);) {
      if (state.compare_exchange_weak(old, old | outcome)) return old & kAdopted;
    }
    return false;
  }

  ProgramPtr program;
  const std::shared_ptr<WorkQueue> queue;
  const Shared owner;  // the queue's Python half
  Shared make_work;
  Records records;
  c10::SmallVector<ProgramPtr, 2> messages;  // the plan of each, if it is a batch
  c10::SmallVector<Memory, 2> memory;        // the caller's outputs, and then its inputs
  c10::SmallVector<Header, 2> headers;       // this rank's: the collective's, or each message's
  c10::SmallVector<Header, 4> gathered;      // those that have come
  size_t unit = 1;
  c10::SmallVector<int64_t, 4> counts;  // of an all-to-all: from each rank, and then for each
  Tensors outputs;
  std::shared_ptr<DeviceWork> device_work;  // if its end means only that it is queued on a stream
  uint64_t stamp = 0;
  bool is_async = false, is_in_python = false, is_prepared = false, may_block, uses_python;
  bool is_small = false;  // its steps take less time than it does to hand it to another thread
  int64_t status = ACCEL_ENDED;

  std::atomic<int> state = 0;
  std::atomic<pthread_t> concluder = 0;  // has delivered the result, and lets go of the tensors
  bool has_lost_output = false;
  Target operation, error;  // Python's, once it has had to take part

  // The queue's lock guards these.
  pthread_t claimant = 0;
  bool is_on_caller = false, is_unstarted = false, is_withdrawn = false;
  std::list<std::shared_ptr<Job>>::iterator place;

 private:
  struct Region {
    char* data() const { return memory ? memory->data + offset : nullptr; }
    const Memory* memory = nullptr;
    size_t offset = 0, nbytes = 0;
  };

  struct Posted {
    const Message& like;
    Region region;
    int64_t peer, tag;
    bool is_receive;
  };
  using List = c10::SmallVector<Posted, 8>;

  static bool has(const std::vector<int>& sorted, int slot) {
    return std::binary_search(sorted.begin(), sorted.end(), slot);
  }

  const Batch& batch_of(size_t message) const { return std::get<Batch>(messages[message]->steps[0]); }

  Region find(const Span& span) const {
    if (span.slot < 0) return {};
    size_t slot = span.slot;
    if (counts.size() > memory.size()) {  // a slot is one rank's part of the output or of the input
      size_t ranks = counts.size() / 2;
      const Memory& whole = memory[slot / ranks];
      size_t before = std::accumulate(&counts[slot - slot % ranks], &counts[slot], size_t(0));
      return {&whole, before * whole.tensor.itemsize(), counts[slot] * size_t(whole.tensor.itemsize())};
    }
    const Memory& whole = slot < memory.size() ? memory[slot] : *scratch_[slot];
    return {&whole, span.offset * unit, span.nbytes < 0 ? whole.nbytes : span.nbytes * unit};
  }

  int64_t start(const Allocate& step) {
    scratch_.resize(program->slots);
    scratch_[step.slot].emplace(step.nbytes * unit);
    return ACCEL_ENDED;
  }

  int64_t start(const Copy& step) {
    Region target = find(step.target), source = find(step.source);
    if (!target.nbytes || target.data() == source.data()) return ACCEL_ENDED;
    if (step.is_on_device) {
      c10::InferenceMode outside_autograd;
      at::AutoDispatchBelowADInplaceOrView keeps_versions;
      auto part = [](Region each) { return each.memory->part(each.offset, each.nbytes); };
      part(target).copy_(part(source));
    } else {
      std::memmove(target.data(), source.data(), target.nbytes);
    }
    return ACCEL_ENDED;
  }

  int64_t start(const Collective& step) {
    char *output = find(step.output).data(), *input = find(step.input).data();
    accel_collective call{step.code, output, input, step.count * unit, step.root};
    return program->calls->collective(program->calls, &call, &ticket_);
  }

  int64_t start(const Combine& step) {
    auto borrow = [&](const Span& span) {
      Region region = find(span);
      return region.memory->borrow(region.offset, region.nbytes, span.dtype);
    };
    Tensor target = borrow(step.target);
    step.kernel(target, borrow(step.first), borrow(step.second));
    return ACCEL_ENDED;
  }

  int64_t start(const Compute& step) {
    py::gil_scoped_acquire gil;
    py::list tensors;
    for (auto& span : step.spans) tensors.append(span.slot < 0 ? py::none() : view(find(span), span.dtype));
    owner->call<void>("compute", step.function->object(), tensors);
    return ACCEL_ENDED;
  }

  int64_t start(const Exchange& step) {
    List list;
    for (auto& each : step.messages) {
      if (Region region = find(each.span); region.nbytes) {
        list.push_back({each, region, each.peer, 0, each.is_receive});
      }
    }
    return post(step.transfer, list);
  }

  int64_t start(const Compare& step) {
    gathered.resize(step.size);
    if (step.gather) {
      py::gil_scoped_acquire gil;
      auto own = py::make_tuple(py::bytes((char*)headers.data(), sizeof(Header)));
      auto joined = owner->call<std::string>("compute", step.gather->object(), own);
      gathered.resize(joined.size() / sizeof(Header));
      std::memcpy(gathered.data(), joined.data(), joined.size());
      return ACCEL_ENDED;
    }
    if (!step.packet_bytes) {
      accel_collective call{step.code, gathered.data(), headers.data(), sizeof(Header), 0};
      return program->calls->collective(program->calls, &call, &ticket_);
    }
    packets_.emplace(2 * step.size * step.packet_bytes);
    std::memset(packets_->data, 0, step.size * step.packet_bytes);
    List list;
    for (bool is_receive : {false, true}) {
      for (auto& each : step.packets.messages) {
        list.push_back({each, packet(step, each.peer, is_receive), each.peer, 0, is_receive});
        if (!is_receive) std::memcpy(list.back().region.data(), headers.data(), sizeof(Header));
      }
    }
    copy_carried(step, false);
    return post(step.packets.transfer, list);
  }

  Region packet(const Compare& step, int64_t peer, bool is_receive) const {
    return {&*packets_, (is_receive * step.size + peer) * step.packet_bytes, step.packet_bytes};
  }

  void copy_carried(const Compare& step, bool is_receive) {
    for (auto& each : step.carried.messages) {
      Region ours = find(each.span);
      if (each.is_receive != is_receive || !ours.nbytes) continue;
      char* packed = packet(step, each.peer, is_receive).data() + sizeof(Header);
      std::memcpy(is_receive ? ours.data() : packed, is_receive ? packed : ours.data(), ours.nbytes);
    }
  }

  void read_packets(const Compare& step) {
    for (int64_t rank = 0; step.packet_bytes && rank < step.size; ++rank) {
      const void* header = rank == step.rank ? (void*)headers.data() : packet(step, rank, true).data();
      std::memcpy(&gathered[rank], header, sizeof(Header));
    }
  }

  void deliver_packets(const Compare& step) { copy_carried(step, true); }

  int64_t start(const Batch& step) {
    if (step.header) packets_.emplace(messages.size() * sizeof(Header));
    List list;
    for (bool is_receive : {false, true}) {
      for (size_t index = 0; index < messages.size(); ++index) {
        const Message& data = batch_of(index).data;
        if (data.is_receive != is_receive) continue;
        int64_t tag = records[index]->tag;
        if (step.header) {
          Header header = is_receive ? Header{} : headers[index];
          Region region{&*packets_, index * sizeof header, sizeof header};
          std::memcpy(region.data(), &header, sizeof header);
          list.push_back({*step.header, region, data.peer, tag, is_receive});
        }
        if (step.has_data)
          list.push_back({data, {&memory[index], 0, memory[index].nbytes}, data.peer, tag, is_receive});
      }
    }
    return post(step.transfer, list);
  }

  bool headers_fit() {
    gathered.resize(messages.size());
    std::memcpy(gathered.data(), packets_->data, packets_->nbytes);
    for (size_t index = 0; index < messages.size(); ++index) {
      bool is_there = status == ACCEL_ENDED || HeaderForm::has_come(gathered[index]);
      if (is_there && !HeaderForm::fits(headers[index], gathered[index])) return false;
    }
    return true;
  }

  int64_t start(const Start&) {
    py::gil_scoped_acquire gil;
    return keep(owner->call<py::object>("start", operation.object()));
  }

  int64_t post(const Shared& transfer, const List& list) {
    if (list.empty()) return ACCEL_ENDED;
    if (transfer) {
      py::gil_scoped_acquire gil;
      py::list sides[2];
      for (auto& each : list)
        sides[each.is_receive].append(message_class(view(each.region, each.like.span.dtype), each.peer, each.tag));
      return keep(owner->call<py::object>("transfer", transfer->object(), sides[0], sides[1]));
    }
    c10::SmallVector<accel_message, 8> messages;
    for (auto& [like, region, peer, tag, is_receive] : list) {
      uint64_t count = region.nbytes / c10::elementSize(like.span.dtype);
      messages.push_back({like.code, region.data(), count, tag, peer, is_receive});
    }
    return program->calls->transfer(program->calls, messages.data(), messages.size(), &ticket_);
  }

  static py::object view(Region region, at::ScalarType dtype) {
    return py::cast(region.memory->view(region.offset, region.nbytes, dtype));
  }

  int64_t keep(py::object handle) {
    if (handle.is_none()) return ACCEL_ENDED;
    handle_.emplace(std::move(handle));
    return ACCEL_PENDING;
  }

  int64_t wait(double patience) {
    if (!handle_) return program->calls->wait(program->calls, ticket_, patience);
    if (!owner->call<bool>("poll", handle_->object(), patience)) return ACCEL_PENDING;
    handle_.reset();
    return ACCEL_ENDED;
  }

  size_t step_ = 0;
  std::vector<std::optional<Memory>> scratch_;
  std::optional<Memory> packets_;
  std::optional<Target> handle_;  // of a call that is pending in Python
  uint64_t ticket_ = 0;           // of one in C
  c10::SmallVector<std::tuple<const c10::StorageImpl*, const void*, size_t>, 2> output_memory_;
  std::atomic<bool> was_awaited_ = false;
};

using JobPtr = std::shared_ptr<Job>;

}  // namespace
