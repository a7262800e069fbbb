// Sends and receives, by the rules of `rings.py`. Data moves only while some thread starts or waits for a
// transfer.

#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "ring.h"

class Messages {
 public:
  // Takes the rest of the segment. Many ranks make for small rings, so large pieces then go through spares.
  Messages(Group& group, Carver& carver, bool has_spares)
      : group_(group),
        bells_(carver.take<Bell>(group.size)),
        spare_count_(has_spares ? 2 : 0),
        spares_(carver.take<Spare>(group.size * spare_count_)) {
    size_t others = group.size - 1, pairs = group.size * others;
    auto* ends = carver.take<Ring::Ends>(pairs);
    size_t capacity = carver.left() / std::max(pairs, size_t(1)) / kLine * kLine;
    char* bytes = carver.take<char>(pairs * capacity);
    auto ring = [&](int sender, int receiver) {
      size_t index = sender * others + receiver - (receiver > sender);
      return Ring(ends + index, bytes + index * capacity, capacity);
    };
    for (int places = 1; places < group.size; ++places) {
      int peer = group.after(places);
      peers_.push_back({peer, {ring(group.rank, peer)}, {ring(peer, group.rank)}});
    }
  }

  // Returns a ticket, or 0 if the transfer has ended. The source of a receive from any is written to its
  // message.
  uint64_t start(accel_message* messages, size_t count) {
    std::lock_guard lock(mutex_);
    raise_if_stopped();
    uint64_t ticket = ++tickets_;
    size_t& remaining = transfers_[ticket] = count;
    latching([&] {
      for (auto* message = messages; message < messages + count; ++message) {
        Parcel parcel{
            {message->tag, message->code, message->count}, static_cast<char*>(message->data), &remaining};
        if (message->is_receive) {
          post(parcel, *message);
        } else {
          Peer& peer = find(message->peer);
          peer.out.parcels.push_back(std::make_shared<Parcel>(parcel));
          push(peer);
        }
      }
    });
    hopeful_ = now() + Group::kHopefulSeconds;
    if (remaining) return ticket;
    transfers_.erase(ticket);
    return 0;
  }

  bool wait(uint64_t ticket, double deadline) {
    Signal& bell = bells_[group_.rank].signal;
    for (;;) {
      uint32_t seen = bell.read();
      std::unique_lock lock(mutex_);
      raise_if_stopped();
      bool has_moved = latching([&] { return move(); });
      if (!transfers_.at(ticket)) return transfers_.erase(ticket);
      double time = now(), hopeful = has_moved ? hopeful_ = time + Group::kHopefulSeconds : hopeful_;
      if (time >= deadline) return !has_moved && latching([&] { return raise_if_hopeless(); });
      lock.unlock();
      if (!has_moved) group_.wait(bell, seen, deadline, hopeful);
    }
  }

  // Returns once no thread touches a tensor any more.
  void abort() {
    bells_[group_.rank].signal.raise();
    std::lock_guard lock(mutex_);
  }

  // After a mismatch: what was sent, and what was expected.
  Envelope mismatch[2];

 private:
  static constexpr size_t kSpareBytes = 128 << 10;
  const size_t kPieceBytes = tunable("T_PIECE", 64 << 10), kMostCopied = tunable("T_COPIED", 2 * kSpareBytes);

  // It rings for every change to a rank's rings: one thing to sleep on.
  struct alignas(kLine) Bell {
    Signal signal;
  };

  struct Spare {
    alignas(kLine) std::atomic<bool> is_taken;
    alignas(kLine) char bytes[kSpareBytes];
  };

  // A message on its way. One that came before its receive has its own memory, and no transfer yet.
  struct Parcel {
    Envelope envelope;
    char* data;
    size_t* remaining;
    int64_t* source = nullptr;  // where a receive from any source is told which
    uint64_t serial = 0;        // of a receive
    std::shared_ptr<char[]> aside;
    char* target = nullptr;  // the receive that it is then copied to
    const char* lent = nullptr;
    size_t moved = 0;
    bool is_whole = false;
  };
  using Parcels = std::deque<std::shared_ptr<Parcel>>;
  using ByTag = std::unordered_map<int64_t, std::list<std::shared_ptr<Parcel>>>;

  struct End {
    Ring ring;
    Parcels parcels, lent;  // the lent ones wait for the other end's word
    uint64_t answered = 0;
  };

  struct Peer {
    int rank;
    End out, in;
    ByTag receives, early;
  };

  static std::shared_ptr<Parcel> pop(ByTag& table, int64_t tag) {
    auto found = table.find(tag);
    if (found == table.end()) return nullptr;
    auto parcel = std::move(found->second.front());
    found->second.pop_front();
    if (found->second.empty()) table.erase(found);
    return parcel;
  }

  Peer& find(int rank) { return peers_[(rank - group_.rank - 1 + group_.size) % group_.size]; }
  void ring_bell(const Peer& peer) { bells_[peer.rank].signal.raise(); }
  bool expects(const Peer& peer) const { return !peer.receives.empty() || !from_anyone_.empty(); }

  void raise_if_stopped() const {
    if (failure_) throw *failure_;
    group_.raise_if_aborted();
  }

  // A failure is final, since the caller may then free any tensor.
  template <class Function>
  auto latching(Function function) -> decltype(function()) {
    try {
      return function();
    } catch (const Failure& failure) {
      throw failure_.emplace(failure);
    } catch (const std::bad_alloc&) {
      throw failure_.emplace(kNoMemory);
    }
  }

  void post(Parcel& receive, accel_message& message) {
    bool is_from_any = message.peer < 0;
    receive.source = is_from_any ? &message.peer : nullptr, receive.serial = ++serials_;
    // Peers take turns at receives from any source.
    for (size_t tried = 0; tried < (is_from_any ? peers_.size() : 1); ++tried) {
      Peer& peer = is_from_any ? peers_[turns_++ % peers_.size()] : find(message.peer);
      if (auto early = pop(peer.early, message.tag)) {
        accept(receive, peer, early->envelope);
        early->remaining = receive.remaining, early->target = receive.data;
        if (early->is_whole) complete(*early);
        return;
      }
    }
    (is_from_any ? from_anyone_ : find(message.peer).receives)[message.tag].push_back(
        std::make_shared<Parcel>(receive));
  }

  // The receive that was posted first wins.
  std::shared_ptr<Parcel> match(Peer& peer, const Envelope& envelope) {
    auto first_serial = [&](ByTag& table) {
      auto found = table.find(envelope.tag);
      return found == table.end() ? UINT64_MAX : found->second.front()->serial;
    };
    ByTag& table = first_serial(from_anyone_) < first_serial(peer.receives) ? from_anyone_ : peer.receives;
    if (auto receive = pop(table, envelope.tag)) return accept(*receive, peer, envelope), receive;
    // It is in the way of a message that is wanted, so it is put aside.
    auto parcel = std::make_shared<Parcel>(envelope);
    parcel->aside.reset(parcel->data = new char[envelope.nbytes()]);
    return peer.early[envelope.tag].emplace_back(parcel);
  }

  void accept(Parcel& receive, const Peer& peer, const Envelope& envelope) {
    if (envelope != receive.envelope) {
      mismatch[0] = envelope, mismatch[1] = receive.envelope;
      throw Failure{kMismatch, peer.rank};
    }
    if (receive.source) *receive.source = peer.rank;
  }

  void complete(Parcel& parcel) {
    parcel.is_whole = true;
    if (parcel.target) std::memcpy(parcel.target, parcel.data, parcel.moved);
    if (parcel.remaining) --*parcel.remaining;
  }

  void complete_first(Parcels& parcels) {
    complete(*parcels.front());
    parcels.pop_front();
  }

  // Returns whether anything moved. It does at most one lap of each ring, so that none keeps the others
  // waiting.
  bool move() {
    bool has_moved = false;
    for (Peer& peer : peers_) has_moved |= push(peer) | answer(peer);
    for (Peer& peer : peers_) has_moved |= pull(peer);
    // Another thread may be asleep whose transfer this has ended.
    if (has_moved && transfers_.size() > 1) bells_[group_.rank].signal.raise();
    return has_moved;
  }

  bool push(Peer& peer) {
    End& end = peer.out;
    size_t pushed = 0;
    for (; !end.parcels.empty() && pushed < end.ring.capacity(); ring_bell(peer)) {
      Parcel& parcel = *end.parcels.front();
      size_t rest = parcel.envelope.nbytes() - parcel.moved;
      auto [record, room] = end.ring.room(std::min(rest, kPieceBytes));
      if (!record) break;
      *record = {parcel.envelope, Record::kFollows, std::min({rest, room, kPieceBytes}), parcel.data};
      // A send that fits ends without its receiver, so it is never lent.
      if (!parcel.moved && rest > kMostCopied && group_.members[peer.rank].is_reader &&
          group_.can_lend(parcel.data)) {
        record->where = Record::kLent;
        end.ring.publish();
        end.lent.push_back(std::move(end.parcels.front()));
        end.parcels.pop_front();
        pushed += sizeof(Record);
        continue;
      }
      char* target = reinterpret_cast<char*>(record + 1);
      for (int index = 0; index < spare_count_ && rest > room; ++index) {
        if (Spare& spare = spares_[group_.rank * spare_count_ + index]; !spare.is_taken.exchange(true)) {
          target = spare.bytes, record->where = index, record->nbytes = std::min(rest, kSpareBytes);
          break;
        }
      }
      if (record->nbytes) std::memcpy(target, parcel.data + parcel.moved, record->nbytes);
      group_.raise_if_aborted();  // the user may have had the tensor back, and changed it
      parcel.moved += record->nbytes, pushed += sizeof(Record) + record->nbytes;
      end.ring.publish();
      if (parcel.moved == parcel.envelope.nbytes()) complete_first(end.parcels);
    }
    return pushed;
  }

  // What was read counts only once its sender, told that the read is over, has said that it still stood by
  // it.
  bool answer(Peer& peer) {
    End &out = peer.out, &in = peer.in;
    bool has_answered = false;
    for (; !out.lent.empty() && out.answered < out.ring.ends->receiver.answers; has_answered = true) {
      group_.raise_if_aborted();
      out.ring.ends->sender.answers = ++out.answered;
      ring_bell(peer);
      complete_first(out.lent);
    }
    for (; !in.lent.empty() && in.answered < in.ring.ends->sender.answers; has_answered = true) {
      ++in.answered;
      complete_first(in.lent);
    }
    return has_answered;
  }

  bool pull(Peer& peer) {
    End& end = peer.in;
    if (!end.parcels.empty() && end.parcels.front()->lent) return read_piece(peer), true;
    size_t pulled = 0;
    for (; pulled < end.ring.capacity() && (!end.parcels.empty() || expects(peer)); ring_bell(peer)) {
      const Record* record = end.ring.peek();
      if (!record) break;
      if (end.parcels.empty()) end.parcels.push_back(match(peer, record->envelope));
      Parcel& parcel = *end.parcels.front();
      if (record->where == Record::kLent) {
        parcel.lent = record->address;
        end.ring.consume();
        ring_bell(peer);
        return true;
      }
      Spare* spare = record->where < 0 ? nullptr : &spares_[peer.rank * spare_count_ + record->where];
      const void* source = spare ? static_cast<const void*>(spare->bytes) : record + 1;
      if (record->nbytes) std::memcpy(parcel.data + parcel.moved, source, record->nbytes);
      parcel.moved += record->nbytes, pulled += sizeof(Record) + record->nbytes;
      if (spare) spare->is_taken = false;
      end.ring.consume();
      if (parcel.moved == parcel.envelope.nbytes()) complete_first(end.parcels);
    }
    return pulled;
  }

  void read_piece(Peer& peer) {
    End& end = peer.in;
    Parcel& parcel = *end.parcels.front();
    size_t length = std::min(parcel.envelope.nbytes() - parcel.moved, kReadBytes);
    group_.read(peer.rank, parcel.data + parcel.moved, parcel.lent + parcel.moved, length);
    if ((parcel.moved += length) < parcel.envelope.nbytes()) return;
    end.lent.push_back(std::move(end.parcels.front()));
    end.parcels.pop_front();
    ++end.ring.ends->receiver.answers;
    ring_bell(peer);
  }

  bool raise_if_hopeless() {
    std::vector<Peer*> gone;
    for (Peer& peer : peers_) {
      if (group_.members[peer.rank].has_left) gone.push_back(&peer);
    }
    // What they sent before leaving is still there.
    if (gone.empty() || move()) return false;
    for (Peer* peer : gone) {
      bool is_awaited = !peer->receives.empty() || (!from_anyone_.empty() && gone.size() == peers_.size());
      auto is_busy = [](const End& end) { return !end.parcels.empty() || !end.lent.empty(); };
      if (is_awaited || is_busy(peer->out) || is_busy(peer->in)) throw Failure{kDeparted, peer->rank};
    }
    return false;
  }

  Group& group_;
  Bell* const bells_;
  const int spare_count_;
  Spare* const spares_;

  std::mutex mutex_;
  std::vector<Peer> peers_;
  ByTag from_anyone_;
  // How many messages each has still to end.
  std::unordered_map<uint64_t, size_t> transfers_;
  uint64_t tickets_ = 0, serials_ = 0, turns_ = 0;
  double hopeful_ = 0;
  std::optional<Failure> failure_;
};
