// Puts the GPU's memory back at a capture's addresses, so that pointers inside opaque structs stay valid.
//
// Those addresses lie among a process's libraries and heaps. If this process uses one, or would come to, it
// starts itself again with its mappings out of the way. So write nothing to stdout before map() has returned.
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <fstream>

#include "base/messages.h"
#include "base/ranges.h"
#include "record/captured.h"
#include "replay/driver.h"

namespace kspy::replay {

using record::Captured, record::Operation, record::Result, record::Step;

// The fewest ranges of whole blocks that cover some ranges.
struct Cover : std::vector<ByteRange> {
  Cover(std::vector<ByteRange> ranges, std::uint64_t block) {
    for (ByteRange& range : ranges) {
      const std::uint64_t first = range.address / block * block;
      range = {first, (range.end() + block - 1) / block * block - first};
    }
    vector::operator=(united(std::move(ranges), Neighbours::kJoin));
  }

  bool contains(const ByteRange& range) const {
    const auto above = std::ranges::upper_bound(*this, range.address, {}, &ByteRange::address);
    return above != begin() && range.end() <= std::prev(above)->end();
  }
};

class AddressSpace {
 public:
  explicit AddressSpace(const Captured& capture)
      : held(allocations_of(capture), 1), mapped(held, kMappedBlock), reserved(held, kReservedBlock) {
    use_ordinary_stacks();
    for (const ByteRange& range : reserved) {
      if (!will_stay_free(range)) start_again(range);
    }
  }

  // Hands the addresses to the driver, and puts memory behind them.
  void map() const {
    for (const ByteRange& range : reserved) {
      CUdeviceptr given = 0;
      KSPY_CUDA(cuMemAddressReserve, &given, range.size, 0, range.address, 0);
      if (given != range.address) start_again(range);
    }
    const CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = gpu};
    const CUmemAccessDesc access{gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    for (const ByteRange& range : mapped) {
      CUmemGenericAllocationHandle memory = 0;
      KSPY_CUDA(cuMemCreate, &memory, range.size, &properties, 0);
      KSPY_CUDA(cuMemMap, range.address, range.size, 0, memory, 0);
      KSPY_CUDA(cuMemSetAccess, range.address, range.size, &access, 1);
    }
  }

  Cover held;    // The capture's regions, without the modules' variables.
  Cover mapped;  // Memory comes in whole blocks, so there is some beside the regions too.
  Cover reserved;

 private:
  // The driver reserves addresses in blocks of the first size, and maps memory in those of the second.
  static constexpr std::uint64_t kReservedBlock = std::uint64_t{32} << 20;
  static constexpr std::uint64_t kMappedBlock = std::uint64_t{2} << 20;
  static constexpr const char* kAttemptVariable = "KSPY_REPLAY_ATTEMPT";

  // Where Linux would put a mapping of that size, given its address as a hint.
  static std::uint64_t place_for(const ByteRange& range) {
    void* given = mmap(reinterpret_cast<void*>(range.address), range.size, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (given != MAP_FAILED) munmap(given, range.size);
    return reinterpret_cast<std::uintptr_t>(given);
  }

  // The range is not held until the driver is loaded, because the driver would then refuse it for good.
  static bool will_stay_free(const ByteRange& range) {
    constexpr std::uint64_t kRoomToGrowDown = std::uint64_t{64} << 30;
    const std::uint64_t next_mapping = place_for({0, kReservedBlock});
    return place_for(range) == range.address &&
           (next_mapping < range.address || next_mapping >= range.end() + kRoomToGrowDown);
  }

  // Linux starts a process's mappings below the room that its stack may take, with or without randomisation.
  [[noreturn]] static void start_again(const ByteRange& wanted) {
    constexpr long kMaxAttempts = 8;
    const char* attempts = std::getenv(kAttemptVariable);
    const long attempt =
        1 + std::clamp(attempts != nullptr ? std::strtol(attempts, nullptr, 10) : 0, 0L, kMaxAttempts);
    if (attempt > kMaxAttempts)
      throw std::runtime_error(fmt::format("cannot have the capture's addresses from {:#x} to {:#x}",
                                           wanted.address, wanted.end()));

    constexpr rlim_t kStep = rlim_t{2} << 40;
    rlimit stack{};
    getrlimit(RLIMIT_STACK, &stack);
    stack.rlim_cur = std::min(stack.rlim_max, kStep * static_cast<rlim_t>(attempt));
    setrlimit(RLIMIT_STACK, &stack);
    setenv(kAttemptVariable, std::to_string(attempt).c_str(), 1);

    std::vector<std::string> words;
    std::ifstream command("/proc/self/cmdline");
    for (std::string word; std::getline(command, word, '\0');) words.push_back(word);
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    execv("/proc/self/exe", arguments.data());
    throw system_failure("cannot start kspy again");
  }

  // Otherwise each thread of the driver, or of a compiler, would ask for a stack as large as the raised
  // limit.
  static void use_ordinary_stacks() {
    constexpr std::size_t kOrdinary = std::size_t{8} << 20;
    if (rlimit stack{}; std::getenv(kAttemptVariable) != nullptr && getrlimit(RLIMIT_STACK, &stack) == 0) {
      stack.rlim_cur = std::min<rlim_t>(stack.rlim_cur, kOrdinary);
      setrlimit(RLIMIT_STACK, &stack);
    }
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kOrdinary);
    pthread_setattr_default_np(&attributes);
    pthread_attr_destroy(&attributes);
  }

  static std::vector<ByteRange> allocations_of(const Captured& capture) {
    std::vector<ByteRange> ranges;
    for (const record::Region* region : capture.all<record::Region>()) {
      if (region->symbol.empty() && region->size > 0) ranges.push_back(region->bytes());
    }
    return ranges;
  }
};

}  // namespace kspy::replay
