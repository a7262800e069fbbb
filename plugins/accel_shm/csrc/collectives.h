// The collectives. Cache-sized chunks go through the board's slots, or each rank reads what it needs straight
// from its peers' tensors: through a mapping if they are in regions, and otherwise through the kernel.
//
// What was read counts only once its owner, told that the read is over, has answered from inside the same
// call. That shows that it was alive under that process id, and had not given the tensor back to its user.

#pragma once

#include <memory>

#include "board.h"
#include "pace.h"
#include "reduction.h"
#include "regions.h"

// In the order of `library.py`.
enum Method {
  kNotes,
  kBarrier,
  kBroadcast,
  kAllGather,
  kGather,
  kScatter,
  kAllToAll,
  kAllReduce,
  kReduce,
  kReduceScatter
};

class Collectives {
 public:
  Collectives(Group& group, Carver& carver, size_t slot_bytes)
      : group_(group),
        board_(group, carver, slot_bytes),
        rank_(group.rank),
        size_(group.size),
        row_bytes_(slot_bytes / std::max(size_ - 1, 1) / 64 * 64),
        parts_(size_),
        lent_(size_),
        mappings_(group) {}

  void start(const accel_collective& call) {
    code_ = Code::of(call.code);
    output_ = static_cast<char*>(call.output), input_ = static_cast<const char*>(call.input);
    part_bytes_ = call.count * code_.itemsize, root_ = call.root;
    rounds_ = part_bytes_ < kLeastPartBytes || size_ == 1 ? through_slots()
              : any_has_regions_                          ? mapped_if_all_lend()
                                                          : unmapped();
    is_meeting_ = false;
  }

  // Returns whether the collective has ended. It passes at least one stop, if the peers let it.
  bool run(double deadline) {
    for (bool is_first = true;; is_first = false) {
      if (is_meeting_ && !board_.meet(deadline)) return false;
      is_meeting_ = false;
      group_.raise_if_aborted();
      if (!is_first && part_bytes_ > kOneRoundBytes && now() > deadline) return false;
      if (!rounds_.resume()) return true;
      if ((is_meeting_ = rounds_.stop() != kBreak)) board_.arrive(rounds_.stop());
    }
  }

  // For an abort, once no thread is in `run`: keeps the piece that a peer is writing out of the tensor.
  void shut_out(int peer) {
    size_t end = group_.members[peer].writes_up_to, start = end - std::min(end, kWrittenBytes);
    if (end && loan_) loan_.region->make_private(output_ + start, end - start);
  }

 private:
  // Up to here it is quicker for every rank to reduce everything than to share the work in a second round.
  static constexpr size_t kOneRoundBytes = 16 << 10;
  // From this size in all, and this for each peer, one copy may save more than its further meetings cost.
  static constexpr size_t kLargeBytes = 512 << 10, kLeastPartBytes = 64 << 10;
  // A piece of a slot, and what is read from all peers together, stay in a core's cache until they are
  // reduced.
  static constexpr size_t kReducedBytes = 128 << 10, kScratchBytes = 256 << 10;
  // What a rank announces that it writes to its peers, and the steps that then stay in its first cache.
  static constexpr size_t kWrittenBytes = 256 << 10, kStepBytes = 4 << 10;

  Rounds unmapped() {
    bool is_in_place = code_.method == kBroadcast || code_.method == kReduce || code_.method == kAllReduce;
    bool is_large = part_bytes_ * (is_in_place ? 1 : size_) >= kLargeBytes;
    return is_large && may_read_ ? either_way() : through_slots();
  }

  Rounds through_slots() {
    switch (code_.method) {
      case kNotes:
        return notes();
      case kBarrier:
        return barrier();
      case kBroadcast:
        return broadcast();
      case kAllGather:
      case kGather:
        return gather();
      case kScatter:
        return scatter();
      case kAllToAll:
        return all_to_all();
      case kReduceScatter:
        return reduce_scatter();
      default:
        bool shares_work = code_.method == kAllReduce && size_ > 2 && part_bytes_ > kOneRoundBytes;
        return shares_work ? all_reduce_in_shares() : reduce_in_one_round();
    }
  }

  Rounds notes() {
    std::memcpy(board_.own_note(), input_, Board::kNoteBytes);
    board_.own_note()[Board::kNoteBytes] = Regions::any();
    co_yield kMeeting;
    any_has_regions_ = false;
    for (int rank = 0; rank < size_; ++rank) {
      std::memcpy(output_ + rank * Board::kNoteBytes, board_.note(rank), Board::kNoteBytes);
      any_has_regions_ |= board_.note(rank)[Board::kNoteBytes];
    }
  }

  Rounds barrier() { co_yield kMeeting; }

  Rounds broadcast() {
    // The root never reads a slot, so it may be slow to get the lines back from the others' caches.
    bool weighs = rank_ == root_ && part_bytes_ >= kLargeBytes;
    Pace& pace = streaming_[Pace::range(part_bytes_)];
    bool streams = weighs && pace.is_next();
    double began = weighs ? now() : 0;
    for (size_t start = 0, length; (length = piece(start, board_.slot_bytes)); start += length) {
      if (rank_ == root_) (streams ? stream : copy)(board_.own_slot(), input_ + start, length);
      co_yield kShowing;
      if (rank_ != root_) copy(output_ + start, board_.slot(root_), length);
    }
    if (weighs) pace.note(streams, now() - began, part_bytes_);
  }

  Rounds gather() {
    for (size_t start = 0, length; (length = piece(start, board_.slot_bytes)); start += length) {
      copy(board_.own_slot(), input_ + start, length);
      if (output_) copy(output_ + rank_ * part_bytes_ + start, input_ + start, length);
      co_yield kShowing;
      for (int places = 1; output_ && places < size_; ++places) {
        int peer = group_.after(places);
        copy(output_ + peer * part_bytes_ + start, board_.slot(peer), length);
      }
    }
  }

  Rounds scatter() {
    for (size_t start = 0, length; (length = piece(start, row_bytes_)); start += length) {
      if (input_) fill_rows(start, length);
      co_yield kShowing;
      copy(output_ + start, input_ ? own_part() + start : row_from(root_), length);
    }
  }

  Rounds all_to_all() {
    for (size_t start = 0, length; (length = piece(start, row_bytes_)); start += length) {
      fill_rows(start, length);
      co_yield kShowing;
      for (int rank = 0; rank < size_; ++rank) {
        copy(output_ + rank * part_bytes_ + start, rank == rank_ ? own_part() + start : row_from(rank),
             length);
      }
    }
  }

  Rounds reduce_scatter() {
    for (size_t start = 0, length; (length = piece(start, row_bytes_)); start += length) {
      fill_rows(start, length);
      co_yield kShowing;
      reduce_into(output_ + start, own_part() + start, length, [&](int peer) { return row_from(peer); });
    }
  }

  Rounds reduce_in_one_round() {
    bool is_target = code_.method == kAllReduce || rank_ == root_;
    for (size_t start = 0, length; (length = piece(start, std::min(board_.slot_bytes, kReducedBytes)));
         start += length) {
      if (code_.method == kAllReduce || !is_target) copy(board_.own_slot(), input_ + start, length);
      co_yield kShowing;
      if (is_target)
        reduce_into(output_ + start, input_ + start, length, [&](int peer) { return board_.slot(peer); });
    }
  }

  // Each rank reduces one share of a block, and then shows the result to the others.
  Rounds all_reduce_in_shares() {
    for (size_t start = 0, length; (length = piece(start, row_bytes_ * size_)); start += length) {
      char* block = output_ + start;
      for (int places = 1; places < size_; ++places) {
        auto [from, nbytes] = share(group_.after(places), length);
        copy(board_.own_slot() + (places - 1) * row_bytes_, block + from, nbytes);
      }
      co_yield kShowing;
      auto [mine, nbytes] = share(rank_, length);
      reduce_into(block + mine, block + mine, nbytes, [&](int peer) { return row_from(peer); });
      copy(board_.own_slot(), block + mine, nbytes);
      co_yield kShowing;
      for (int places = 1; places < size_; ++places) {
        auto [from, nbytes] = share(group_.after(places), length);
        copy(block + from, board_.slot(group_.after(places)), nbytes);
      }
    }
  }

  Rounds mapped_if_all_lend() {
    bool has_all_parts =
        code_.method == kScatter || code_.method == kAllToAll || code_.method == kReduceScatter;
    size_t nbytes = part_bytes_ * (has_all_parts ? size_ : 1);
    loan_ = Regions::lend(input_, nbytes);
    // Peers can as well read this rank's share of its output.
    if (char* share; !loan_ && code_.method == kAllGather &&
                     (loan_ = Regions::lend(share = output_ + rank_ * part_bytes_, nbytes))) {
      for (size_t start = 0, length; (length = piece(start, kReadBytes)); start += length) {
        copy(share + start, input_ + start, length);
        co_yield kBreak;
      }
      input_ = share;
    }
    std::memcpy(board_.own_note(), &loan_.location, sizeof(Location));
    co_yield kMeeting;
    auto location_of = [&](int rank) {
      Location location;
      return std::memcpy(&location, board_.note(rank), sizeof location), location;
    };
    auto is_source = [&](int rank) { return !is_from_root() || rank == root_; };
    bool all_lend = true;
    for (int rank = 0; rank < size_; ++rank) all_lend &= !is_source(rank) || location_of(rank).inode;
    std::vector<std::shared_ptr<char>> mapped;
    for (int rank = 0; all_lend && rank < size_; ++rank) {
      bool is_mapped = rank != rank_ && is_source(rank);
      if (is_mapped) mapped.push_back(mappings_.find(rank, location_of(rank), nbytes));
      lent_[rank] = is_mapped ? mapped.back().get() : input_;
    }
    if (!all_lend) loan_.end();
    Rounds rounds = !all_lend ? unmapped() : code_.method >= kAllReduce ? reduce_mapped() : read_parts(true);
    while (rounds.resume()) co_yield rounds.stop();
    if (!all_lend) co_return;
    co_yield kMeeting;  // all reads and writes are over
    co_yield kMeeting;  // and no rank had aborted by then, so no tensor had changed
    loan_.end();
  }

  // In an all_reduce each rank reduces one share, which nobody else touches, and writes it to every tensor.
  Rounds reduce_mapped() {
    if (code_.method == kReduce && rank_ != root_) co_return;
    bool writes = code_.method == kAllReduce;
    Share mine = own_share();
    std::atomic<size_t>& writes_up_to = group_.members[rank_].writes_up_to;
    for (size_t start = mine.start, end = start + mine.nbytes; start < end; start += kWrittenBytes) {
      size_t stop = std::min(start + kWrittenBytes, end);
      // In this order, and an abort in the other: either this rank sees the abort, or that sees the writer.
      if (writes) writes_up_to = stop;
      bool is_hopeless = std::any_of(group_.members, group_.members + size_,
                                     [](const Member& member) { return member.has_aborted.load(); });
      for (size_t at = start; !is_hopeless && at < stop; at += kStepBytes) {
        size_t length = std::min(kStepBytes, stop - at);
        char* target = output_ + at - (writes ? 0 : mine.start);
        auto of = [&](int peer) { return const_cast<char*>(lent_[peer]) + at; };
        reduce_into(target, input_ + at, length, of, writes ? of(group_.after(1)) : nullptr);
        for (int places = 2; writes && places < size_; ++places)
          copy(of(group_.after(places)), target, length);
      }
      writes_up_to = 0;
      if (is_hopeless) co_return;  // that rank never comes to the last meeting
      co_yield kBreak;
    }
  }

  Rounds either_way() {
    const char* mine = input_ ? input_ : output_;
    Pace& pace = two_copies_[code_.method][Pace::range(part_bytes_)];
    // Rank 0 chooses, by lending or not.
    bool lends = (rank_ || !group_.weighs_ways || !pace.is_next()) && group_.can_lend(mine);
    Note note{group_.members[rank_].is_reader, lends ? mine : nullptr};
    std::memcpy(board_.own_note(), &note, sizeof note);
    co_yield kMeeting;
    for (int rank = 0; rank < size_; ++rank) {
      std::memcpy(&note, board_.note(rank), sizeof note);
      may_read_ &= note.is_reader, lent_[rank] = note.address;
    }
    bool all_lend = std::all_of(lent_.begin(), lent_.end(), [](auto* address) { return address; });
    double start = now();
    Rounds rounds = !all_lend                    ? through_slots()
                    : code_.method >= kAllReduce ? read_and_reduce()
                                                 : read_parts(false);
    while (rounds.resume()) co_yield rounds.stop();
    if (all_lend) {
      co_yield kMeeting;  // all reads are over
      co_yield kMeeting;  // and no rank had aborted by then, so no tensor had changed
    }
    pace.note(!all_lend, now() - start, part_bytes_);
  }

  Rounds read_parts(bool are_mapped) {
    size_t offset = code_.method == kScatter || code_.method == kAllToAll ? rank_ * part_bytes_ : 0;
    if (!output_ || (code_.method == kBroadcast && rank_ == root_)) co_return;
    for (int places = 0; places < (is_from_root() ? 1 : size_); ++places) {
      int source = is_from_root() ? root_ : group_.after(places);
      char* target = output_ + (is_from_root() ? 0 : source * part_bytes_);
      for (size_t start = 0, length; (length = piece(start, kReadBytes)); start += length) {
        const char* part = lent_[source] + offset + start;
        are_mapped ? copy(target + start, part, length) : group_.read(source, target + start, part, length);
        co_yield kBreak;
      }
    }
  }

  // In an all_reduce each rank reduces one share in place, which nobody else reads until all have done so.
  Rounds read_and_reduce() {
    if (code_.method == kReduce && rank_ != root_) co_return;
    Share mine = own_share();
    char* target = output_ + (code_.method == kAllReduce ? mine.start : 0);
    size_t step = std::max(kScratchBytes / (size_ - 1) / 4096 * 4096, kLeastPartBytes);
    auto scratch = std::make_unique_for_overwrite<char[]>(step * (size_ - 1) + 64);
    char* rows = scratch.get() + -uintptr_t(scratch.get()) % 64;
    for (size_t start = 0; start < mine.nbytes; start += step) {
      size_t length = std::min(step, mine.nbytes - start), offset = mine.start + start;
      reduce_into(target + start, input_ + offset, length, [&](int peer) {
        char* row = rows + (peer - (peer > rank_)) * step;
        group_.read(peer, row, lent_[peer] + offset, length);
        return row;
      });
      co_yield kBreak;
    }
    if (code_.method != kAllReduce) co_return;
    co_yield kMeeting;
    for (int places = 1; places < size_; ++places) {
      int peer = group_.after(places);
      Share theirs = share(peer, part_bytes_);
      for (size_t start = theirs.start, end = start + theirs.nbytes; start < end; start += kReadBytes) {
        group_.read(peer, output_ + start, lent_[peer] + start, std::min(kReadBytes, end - start));
        co_yield kBreak;
      }
    }
  }

  struct Note {
    bool is_reader;
    const char* address;  // or null if peers can't read it
  };

  struct Share {
    size_t start, nbytes;
  };

  size_t piece(size_t start, size_t most) const { return std::min(most, part_bytes_ - start); }
  const char* own_part() const { return input_ + rank_ * part_bytes_; }
  bool is_from_root() const { return code_.method == kBroadcast || code_.method == kScatter; }

  // The part of the inputs that this rank reduces.
  Share own_share() const {
    if (code_.method == kAllReduce) return share(rank_, part_bytes_);
    return {code_.method == kReduceScatter ? rank_ * part_bytes_ : 0, part_bytes_};
  }

  // Shares are whole cache lines, so that no two ranks write to one.
  Share share(int rank, size_t nbytes) const {
    size_t length = ((nbytes + size_ - 1) / size_ + 63) / 64 * 64, start = std::min(rank * length, nbytes);
    return {start, std::min(length, nbytes - start)};
  }

  // A slot that holds something for each peer has one row for each, the next rank's first.
  void fill_rows(size_t start, size_t length) {
    for (int places = 1; places < size_; ++places) {
      const char* source = input_ + group_.after(places) * part_bytes_ + start;
      copy(board_.own_slot() + (places - 1) * row_bytes_, source, length);
    }
  }

  const char* row_from(int peer) const {
    return board_.slot(peer) + (rank_ - peer - 1 + size_) % size_ * row_bytes_;
  }

  template <class Find>
  void reduce_into(char* target, const char* own, size_t nbytes, Find part_of, char* twin = nullptr) {
    for (int rank = 0; rank < size_; ++rank) parts_[rank] = rank == rank_ ? own : part_of(rank);
    reduce(code_, target, twin, parts_, nbytes);
  }

  Group& group_;
  Board board_;
  const int rank_, size_;
  const size_t row_bytes_;
  bool may_read_ = true;
  // As of the last exchange of notes, which precedes each call. A group without any is spared a meeting.
  bool any_has_regions_ = false;
  Pace two_copies_[kReduceScatter + 1][Pace::kRanges], streaming_[Pace::kRanges];

  // The call that is under way.
  Code code_;
  char* output_;
  const char* input_;
  size_t part_bytes_;
  int root_;
  Rounds rounds_;
  bool is_meeting_;
  std::vector<const void*> parts_;
  std::vector<const char*> lent_;
  Loan loan_;
  Mappings mappings_;
};
