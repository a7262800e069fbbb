// Sends and receives, through a ring for each ordered pair of ranks. Data moves only while some thread starts
// or waits for a transfer.
//
// A large message may use a rendezvous: the receiver reads it through a mapping of its region or with
// `process_vm_readv`, and the sender then confirms that the buffer was still valid.

#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "pace.h"
#include "ring.h"
#include "spares.h"

class Messages {
 public:
  // Takes the rest of the segment. A few ranks share spares in pairs. In a larger group each sender may have
  // its own.
  Messages(Group& group, Carver& carver, bool has_own_spares)
      : group_(group), bells_(carver.take<Bell>(group.size)), mappings_(group) {
    size_t size = group.size, others = size - 1, directions = std::max(size * others, size_t(1));
    auto* ends = carver.take<Ring::Ends>(directions);
    // By sender and receiver.
    std::vector<Spares> spares(size * size);
    size_t shared_bytes = carver.left() / directions / 2 / Spares::kEach / kLine * kLine;
    for (size_t sender = 0; sender < size; ++sender) {
      if (has_own_spares)
        std::fill_n(&spares[sender * size], size, Spares(carver, Spares::kEach, kSpareBytes));
      for (size_t receiver = 0; size <= kFewRanks && receiver < sender; ++receiver) {
        spares[sender * size + receiver] = spares[receiver * size + sender] =
            Spares(carver, 2 * Spares::kEach, shared_bytes);
      }
    }
    size_t capacity = carver.left() / directions / kLine * kLine;
    char* bytes = carver.take<char>(directions * capacity);
    most_copied_ = std::max(Spares::kEach * kSpareBytes,
                            size <= kFewRanks ? capacity + Spares::kEach * shared_bytes : 0);
    auto end = [&](int sender, int receiver) {
      size_t index = sender * others + receiver - (receiver > sender);
      return End{Ring(ends + index, bytes + index * capacity, capacity), spares[sender * size + receiver]};
    };
    for (int places = 1; places < group.size; ++places) {
      int peer = group.after(places);
      peers_.push_back({peer, end(group.rank, peer), end(peer, group.rank)});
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
      // A signal's exception can make Python miss the end, and wait again.
      if (!transfers_[ticket]) return transfers_.erase(ticket);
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
  static constexpr size_t kSpareBytes = 128 << 10, kMostInRing = 16 << 10, kFewRanks = 4;

  // It rings for every change to a rank's rings: one thing to sleep on.
  struct alignas(kLine) Bell {
    Signal signal;
  };

  // A message on its way. One that came before its receive has its own memory, and no transfer yet.
  struct Parcel {
    Envelope envelope;
    char* data;
    size_t* remaining;
    int64_t* source = nullptr;  // where a receive from any source is told which
    uint64_t serial = 0;        // of a receive
    std::shared_ptr<char[]> aside;
    char* target = nullptr;  // the buffer of a receive that was posted for an early message
    const char* lent = nullptr;
    Loan loan;                     // of a send from a region
    std::shared_ptr<char> mapped;  // where its receiver reads it
    size_t moved = 0;
    double seconds = 0;  // that both ranks have spent on a large one
    bool is_whole = false;
  };
  using Parcels = std::deque<std::shared_ptr<Parcel>>;
  using ByTag = std::unordered_map<int64_t, std::list<std::shared_ptr<Parcel>>>;

  struct End {
    Ring ring;
    Spares spares;
    Parcels parcels, lent;  // the lent ones wait for the other end's word
    uint64_t answered = 0;
  };

  struct Peer {
    int rank;
    End out, in;
    ByTag receives, early;
    Pace two_copies[Pace::kRanges];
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
      throw failure_.emplace(Failure{kNoMemory});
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
    auto parcel = std::make_shared<Parcel>(Parcel{envelope});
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
    parcel.loan.end();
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
    for (; !end.parcels.empty() && pushed < most_copied_; ring_bell(peer)) {
      Parcel& parcel = *end.parcels.front();
      size_t total = parcel.envelope.nbytes(), rest = total - parcel.moved;
      Record* record;
      size_t room;
      std::tie(record, room) = end.ring.room(rest);
      if (!record) break;
      *record = {parcel.envelope, Record::kFollows, std::min(rest, room), {parcel.data}};
      if (!parcel.moved && total > most_copied_) parcel.loan = Regions::lend(parcel.data, total);
      if (parcel.loan || (!parcel.moved && should_lend(peer, parcel))) {
        record->where = parcel.loan ? Record::kInRegion : Record::kLent;
        if (parcel.loan) record->location = parcel.loan.location;
        end.lent.push_back(std::move(end.parcels.front()));
        end.parcels.pop_front();
      } else {
        bool wants_spare = rest > kMostInRing || !end.ring.fits(rest), is_large = total > most_copied_;
        // A peer that is sending too is about to use the spares that it has read.
        bool is_crossing = is_large && !peer.in.parcels.empty() && !peer.in.parcels.front()->lent;
        int spare = wants_spare ? end.spares.take(group_.rank, is_crossing) : -1;
        // Shared spares come back as soon as room in the ring would, and are quicker to write.
        if (wants_spare && spare < 0 && is_large && end.spares.are_shared()) break;
        if (spare >= 0) record->where = spare, record->nbytes = std::min(rest, end.spares.nbytes);
        char* target = spare < 0 ? reinterpret_cast<char*>(record + 1) : end.spares.data(spare);
        record->seconds = timed(total, [&] { copy(target, parcel.data + parcel.moved, record->nbytes); });
        group_.raise_if_aborted();  // the user may have had the tensor back, and changed it
        pushed += record->nbytes;
        if ((parcel.moved += record->nbytes) == total) complete_first(end.parcels);
      }
      end.ring.publish();
      pushed += sizeof(Record);
    }
    return pushed;
  }

  bool should_lend(const Peer& peer, const Parcel& parcel) const {
    size_t nbytes = parcel.envelope.nbytes();
    return nbytes > most_copied_ && !peer.out.ring.ends->wants_copies[Pace::range(nbytes)] &&
           group_.members[peer.rank].is_reader && group_.can_lend(parcel.data);
  }

  // What was read counts only once its sender, told that the read is over, has said that it had not aborted,
  // so that the tensor was unchanged.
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
    for (; pulled < most_copied_ && (!end.parcels.empty() || expects(peer)); ring_bell(peer)) {
      const Record* record = end.ring.peek();
      if (!record) break;
      if (end.parcels.empty()) end.parcels.push_back(match(peer, record->envelope));
      Parcel& parcel = *end.parcels.front();
      if (record->where == Record::kInRegion)
        parcel.mapped = mappings_.find(peer.rank, record->location, parcel.envelope.nbytes());
      if (parcel.mapped || record->where == Record::kLent) {
        parcel.lent = parcel.mapped ? parcel.mapped.get() : record->address;
        end.ring.consume();
        ring_bell(peer);
        return true;
      }
      const void* source =
          record->where < 0 ? static_cast<const void*>(record + 1) : end.spares.data(record->where);
      parcel.seconds += record->seconds + timed(parcel.envelope.nbytes(), [&] {
                          copy(parcel.data + parcel.moved, source, record->nbytes);
                        });
      parcel.moved += record->nbytes, pulled += sizeof(Record) + record->nbytes;
      if (record->where >= 0) end.spares.give_back(record->where, group_.rank);
      end.ring.consume();
      if (parcel.moved < parcel.envelope.nbytes()) continue;
      weigh(peer, parcel);
      complete_first(end.parcels);
    }
    return pulled;
  }

  void read_piece(Peer& peer) {
    End& end = peer.in;
    Parcel& parcel = *end.parcels.front();
    size_t length = std::min(parcel.envelope.nbytes() - parcel.moved, kReadBytes);
    parcel.seconds += timed(parcel.envelope.nbytes(), [&] {
      int reads_from = parcel.mapped ? group_.rank : peer.rank;
      group_.read(reads_from, parcel.data + parcel.moved, parcel.lent + parcel.moved, length);
    });
    if ((parcel.moved += length) < parcel.envelope.nbytes()) return;
    weigh(peer, parcel);
    end.lent.push_back(std::move(end.parcels.front()));
    end.parcels.pop_front();
    ++end.ring.ends->receiver.answers;
    ring_bell(peer);
  }

  // Returns the seconds, if the message is one that could go either way.
  template <class Function>
  double timed(size_t total, Function move_piece) const {
    if (total <= most_copied_) return move_piece(), 0;
    double start = now();
    return move_piece(), now() - start;
  }

  // Ranks that share a core would also pay for a context switch for each piece, which these times don't show.
  void weigh(Peer& peer, const Parcel& parcel) {
    if (!parcel.seconds || parcel.mapped || !group_.weighs_ways || !group_.has_own_core) return;
    int range = Pace::range(parcel.moved);
    peer.two_copies[range].note(!parcel.lent, parcel.seconds, parcel.moved);
    peer.in.ring.ends->wants_copies[range] = peer.two_copies[range].is_next();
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
  // A send of up to this size is never lent: if there is room for it, it ends without its receiver.
  size_t most_copied_;

  std::mutex mutex_;
  Mappings mappings_;
  std::vector<Peer> peers_;
  ByTag from_anyone_;
  // How many messages each has still to end.
  std::unordered_map<uint64_t, size_t> transfers_;
  uint64_t tickets_ = 0, serials_ = 0, turns_ = 0;
  double hopeful_ = 0;
  std::optional<Failure> failure_;
};
