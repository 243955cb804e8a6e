#include "replay/address_space.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "log/diagnostics.h"

namespace kspy::replay {
namespace {

using Range = log::Capture::Range;

// The driver reserves addresses in blocks of the first size, and maps memory in those of the second.
constexpr std::uint64_t kReservedBlock = std::uint64_t{32} << 20;
constexpr std::uint64_t kMappedBlock = std::uint64_t{2} << 20;

constexpr const char* kAttemptVariable = "KSPY_REPLAY_ATTEMPT";
constexpr long kMaxAttempts = 32;

std::vector<Range> covering(std::vector<Range> ranges, std::uint64_t block) {
  std::ranges::sort(ranges, {}, &Range::address);
  std::vector<Range> whole;
  for (const Range& range : ranges) {
    const std::uint64_t begin = range.address / block * block;
    const std::uint64_t end = (range.end() + block - 1) / block * block;
    if (whole.empty() || whole.back().end() < begin) whole.push_back({begin, 0});
    whole.back().size = std::max(whole.back().end(), end) - whole.back().address;
  }
  return whole;
}

bool claim(const Range& range) {
  void* wanted = reinterpret_cast<void*>(range.address);
  return mmap(wanted, range.size, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0) == wanted;
}

// The kernel starts a process's mappings below the room that its stack may take, with or without
// randomisation.
[[noreturn]] void start_again(long attempt) {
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
  throw log::system_failure("cannot start kspy again");
}

// Otherwise each of the driver's threads would ask for a stack of that limit.
void use_ordinary_stacks() {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, std::size_t{8} << 20);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

}  // namespace

AddressSpace::AddressSpace(const log::Capture& capture) {
  std::vector<Range> regions;
  for (const log::Capture::Event& event : capture.events) {
    const auto* region = std::get_if<log::Capture::Region>(&event);
    if (region != nullptr && region->symbol.empty() && region->size > 0) regions.push_back(*region);
  }
  claimed_ = covering(regions, kReservedBlock);
  used_ = covering(regions, kMappedBlock);
  use_ordinary_stacks();

  const auto taken = std::ranges::find_if_not(claimed_, claim);
  if (taken == claimed_.end()) return;
  const char* attempts = std::getenv(kAttemptVariable);
  const long attempt = 1 + (attempts != nullptr ? std::strtol(attempts, nullptr, 10) : 0);
  if (attempt > 0 && attempt <= kMaxAttempts) start_again(attempt);
  throw std::runtime_error(
      fmt::format("cannot have the capture's addresses from {:#x} to {:#x}. Is ulimit -v too low?",
                  taken->address, taken->end()));
}

void AddressSpace::map(Driver& driver) const {
  for (const Range& range : claimed_) {
    munmap(reinterpret_cast<void*>(range.address), range.size);
    CUdeviceptr given = 0;
    KSPY_CUDA(driver, cuMemAddressReserve)(&given, range.size, 0, range.address, 0);
    if (given != range.address)
      throw std::runtime_error(
          fmt::format("the driver will not give the capture's addresses from {:#x}", range.address));
  }
  const CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = gpu};
  const CUmemAccessDesc access{gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  for (const Range& range : used_) {
    CUmemGenericAllocationHandle memory = 0;
    KSPY_CUDA(driver, cuMemCreate)(&memory, range.size, &properties, 0);
    KSPY_CUDA(driver, cuMemMap)(range.address, range.size, 0, memory, 0);
    KSPY_CUDA(driver, cuMemSetAccess)(range.address, range.size, &access, 1);
  }
}

}  // namespace kspy::replay
