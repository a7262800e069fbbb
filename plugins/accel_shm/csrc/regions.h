// The memory of `share_memory`: files without a name, which a peer opens through its owner's /proc.
//
// A file never shrinks, and loses its pages only once nobody can touch them. So no access is ever a SIGBUS,
// whatever has become of the owner.

#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "group.h"

// Tells a peer where a tensor is. The inode is 0 if it is in no region.
struct Location {
  uint64_t inode, descriptor : 22, offset : 42;
};

// A file of this process's, and its mapping.
class Region {
 public:
  Region(int descriptor, char* start, size_t nbytes, uint64_t inode)
      : descriptor(descriptor), start(start), nbytes(nbytes), inode(inode) {}

  // Peers keep their mappings from call to call, which alone would keep the pages.
  ~Region() {
    if (!loans && owner_ == getpid() && lock_out_tensors())
      (void)!fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, nbytes);
    munmap(start, nbytes), close(descriptor);
  }

  // Gives these bytes pages that no peer has mapped, with the same values. A region that a peer has a tensor
  // on stays whole: that peer may write to it at any time anyway.
  void make_private(char* first, size_t length) {
    if (!lock_out_tensors()) return;
    is_whole = false;
    size_t page = getpagesize(), before = uintptr_t(first) % page;
    first -= before, length = (before + length + page - 1) / page * page;
    void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return;
    mremap(std::memcpy(pages, first, length), length, length, MREMAP_MAYMOVE | MREMAP_FIXED, first);
  }

  const int descriptor;
  char* const start;
  const size_t nbytes;
  const uint64_t inode;
  std::atomic<int> loans = 0;  // a call that fails never ends its loan
  std::atomic<bool> is_whole = true;

 private:
  // A peer's tensor holds a shared lock on the file.
  bool lock_out_tensors() { return !flock(descriptor, LOCK_EX | LOCK_NB); }

  const pid_t owner_ = getpid();
};

// Keeps a region while peers use a tensor in it.
class Loan {
 public:
  Loan() = default;
  Loan(std::shared_ptr<Region> region, const char* tensor) : region(std::move(region)) {
    location = {this->region->inode, uint64_t(this->region->descriptor),
                uint64_t(tensor - this->region->start)};
    ++this->region->loans;
  }

  explicit operator bool() const { return bool(region); }

  // Once every peer has said that it is done.
  void end() {
    if (region) --region->loans;
    *this = {};
  }

  std::shared_ptr<Region> region;
  Location location{};
};

// All of this process's regions. Any of its groups can lend from any.
class Regions {
 public:
  // Takes over the file. Returns null and sets errno if it can't be mapped.
  static char* add(int descriptor) {
    struct stat file;
    if (fstat(descriptor, &file)) return nullptr;
    void* start = mmap(nullptr, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (start == MAP_FAILED) return nullptr;
    auto region = std::make_shared<Region>(descriptor, static_cast<char*>(start), file.st_size, file.st_ino);
    std::lock_guard lock(table().mutex);
    table().by_start[region->start] = region, ++count_;
    return region->start;
  }

  static void remove(const char* start) {
    std::unique_lock lock(table().mutex);
    auto removed = table().by_start.extract(start);
    --count_;
    lock.unlock();
  }

  static bool any() { return count_.load(std::memory_order_relaxed); }

  static Loan lend(const char* tensor, size_t nbytes) {
    if (!any()) return {};
    std::lock_guard lock(table().mutex);
    auto next = table().by_start.upper_bound(tensor);
    if (next == table().by_start.begin()) return {};
    const auto& region = std::prev(next)->second;
    bool is_inside = tensor + nbytes <= region->start + region->nbytes;
    return is_inside && region->is_whole ? Loan(region, tensor) : Loan();
  }

 private:
  struct Table {
    Table() {
      auto unlock = [] { table().mutex.unlock(); };
      pthread_atfork([] { table().mutex.lock(); }, unlock, unlock);
    }
    std::mutex mutex;
    std::map<const char*, std::shared_ptr<Region>> by_start;
  };

  static Table& table() {
    static auto* table = new Table;  // never destroyed, since tensors are still freed at exit
    return *table;
  }

  static inline std::atomic<int> count_ = 0;
};

// A peer's region, mapped here.
class Mapping {
 public:
  // Throws an errno. One for a tensor keeps the pages for as long as it lasts, and not only for a loan.
  Mapping(int64_t pid, Location location, bool is_for_tensor)
      : path_("/proc/" + std::to_string(pid) + "/fd/" + std::to_string(location.descriptor)),
        inode_(location.inode) {
    // The owner may have closed it or died, and another file may have its number. That is not even opened.
    if (int error = problem()) throw error;
    int descriptor = open(path_.c_str(), O_RDWR | O_CLOEXEC);
    if (descriptor < 0) throw errno;
    struct stat file;
    bool is_there = !fstat(descriptor, &file) && file.st_ino == inode_ &&
                    !(is_for_tensor && flock(descriptor, LOCK_SH | LOCK_NB));
    void* mapped = MAP_FAILED;
    if (is_there) mapped = mmap(nullptr, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    int error = is_there ? errno : ENOENT;
    close(descriptor);  // the mapping keeps the lock
    if (mapped == MAP_FAILED) throw error;
    start = static_cast<char*>(mapped), nbytes = file.st_size;
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(start, nbytes); }

  // Returns an errno unless the owner still has the region.
  int problem() const {
    struct stat file;
    return stat(path_.c_str(), &file) ? errno : file.st_ino == inode_ && !file.st_nlink ? 0 : ENOENT;
  }

  char* start;
  size_t nbytes;

 private:
  const std::string path_;
  const uint64_t inode_;
};

// The regions that peers have lent from, mapped at their first use.
class Mappings {
 public:
  explicit Mappings(const Group& group) : group_(group) {}

  std::shared_ptr<char> find(int peer, Location location, size_t nbytes) {
    auto found = by_inode_.find({peer, location.inode});
    if (found == by_inode_.end()) {
      if (by_inode_.size() >= next_sweep_) {  // for those that their owners have freed
        std::erase_if(by_inode_, [](const auto& each) { return each.second->problem(); });
        next_sweep_ = by_inode_.size() + by_inode_.size() / 8;
      }
      try {
        auto mapping = std::make_shared<Mapping>(group_.pids[peer], location, false);
        found = by_inode_.emplace(std::pair(peer, location.inode), mapping).first;
      } catch (int error) {
        throw Failure{kUnmappable, peer, error};
      }
    }
    const auto& mapping = found->second;
    if (location.offset + nbytes > mapping->nbytes) throw Failure{kUnmappable, peer, ERANGE};
    return {mapping, mapping->start + location.offset};
  }

 private:
  const Group& group_;
  std::map<std::pair<int, uint64_t>, std::shared_ptr<Mapping>> by_inode_;
  size_t next_sweep_ = 0;
};
