#include "wire/ring.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace kspy::wire {
namespace {

constexpr std::size_t kRepeatedBytes = (kMaxSlotCells + 1) * kCellBytes;
constexpr std::size_t kRingEnd = sizeof(RingControl) + kRingBytes;
constexpr std::size_t kMappedBytes = kRingFileBytes + kRepeatedBytes + sizeof(PinnedArea);
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_SEAL;

static_assert(std::tuple_size_v<decltype(PinnedArea::launch_marks)> * kCellBytes == kRingBytes);

// Growing a file past `ulimit -f` would kill the process, even one in memory.
bool grow(int fd, std::uint64_t size) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) {
    errno = EFBIG;
    return false;
  }
  return ftruncate(fd, static_cast<off_t>(size)) == 0;
}

}  // namespace

RingMemory::RingMemory(int fd) {
  void* range = mmap(nullptr, kMappedBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) return;
  auto* base = static_cast<std::byte*>(range);
  const auto map = [&](std::size_t place, std::size_t size, off_t offset, int flags) {
    return mmap(base + place, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | flags, fd, offset) !=
           MAP_FAILED;
  };
  // Populated now, so that no launch takes a page fault.
  if (map(0, kRingEnd, 0, MAP_POPULATE) && map(kRingEnd, kRepeatedBytes, sizeof(RingControl), MAP_POPULATE) &&
      map(kRingEnd + kRepeatedBytes, kBulkBytes + sizeof(PinnedArea), kRingEnd, 0) &&
      madvise(base, kMappedBytes, MADV_DONTFORK) == 0) {
    base_ = base;
  } else {
    munmap(base, kMappedBytes);
  }
}

RingMemory::~RingMemory() {
  if (base_ != nullptr) munmap(base_, kMappedBytes);
}

std::byte* RingMemory::bulk() const { return base_ + kRingEnd + kRepeatedBytes; }

int create_ring_file() {
  const int fd = memfd_create("kspy-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0) return -1;
  if (fchmod(fd, 0600) == 0 && grow(fd, kRingFileBytes) && fcntl(fd, F_ADD_SEALS, kSeals) == 0 &&
      flock(fd, LOCK_EX) == 0) {
    return fd;
  }
  close(fd);
  return -1;
}

bool is_ring_file(int fd) {
  struct stat file{};
  const int seals = fcntl(fd, F_GET_SEALS);
  return seals >= 0 && (seals & kSeals) == kSeals && fstat(fd, &file) == 0 &&
         static_cast<std::uint64_t>(file.st_size) == kRingFileBytes;
}

bool add_pinned_area(int fd, const RingMemory& memory) {
  return memory.control().has_pinned_area = grow(fd, kRingFileBytes + sizeof(PinnedArea));
}

}  // namespace kspy::wire
