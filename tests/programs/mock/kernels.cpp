// The few kernels that the mock runs, on the host: kspy's own, and some of captured.cu and of
// foreign_addresses.cu.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <string_view>

#include "mock.h"

namespace {

void hash_pages(const char* base, std::size_t size, std::uint64_t* hashes) {
  for (std::size_t at = 0; at < size; at += 65536) {
    const std::string_view page(base + at, std::min<std::size_t>(size - at, 65536));
    *hashes++ =
        page.find_first_not_of('\0') == std::string_view::npos ? 0 : std::hash<std::string_view>()(page);
  }
}

// As on a GPU, a bad address ends the context and not the process.
void read_through(int* out, const int* source) {
  constexpr Result kIllegalAddress = 700;
  if (msync(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(source) / 4096 * 4096), 1, MS_ASYNC) ==
      0) {
    *out = *source;
  } else {
    kernel_fault = kIllegalAddress;
  }
}

struct Table {
  float** rows;
  int count;
};

}  // namespace

Result kernel_fault = 0;

// `step` is in tests/support/steps.py.
Result outcome_of(const KernelNodeParams& launch) {
  constexpr Result kIllegalAddress = 700, kMisalignedAddress = 716;
  if (launch.function->name != "_Z4stepPVii") return 0;
  const auto address = argument<std::uintptr_t>(launch, 0);
  if (msync(reinterpret_cast<void*>(address / 4096 * 4096), 1, MS_ASYNC) != 0) return kIllegalAddress;
  if (address % sizeof(int) != 0) return kMisalignedAddress;
  const int order = *argument<volatile int*>(launch, 0), tag = argument<int>(launch, 1);
  return order == tag ? kIllegalAddress : order == -tag ? kNotReady : 0;
}

void run_kernel(const KernelNodeParams& launch) {
  const std::string& name = launch.function->name;
  if (run_probe(launch)) return;
  run_edited_kernel(launch);
  if (name == "kspy_hash_pages")
    hash_pages(argument<const char*>(launch, 0), argument<std::size_t>(launch, 1),
               argument<std::uint64_t*>(launch, 2));
  // Not the time since boot, which can look like an address in AddressSanitizer's shadow memory.
  if (name == "read_clock")
    *argument<long*>(launch, 0) = std::chrono::system_clock::now().time_since_epoch().count();
  if (name == "_Z11read_storedPiPKS_") read_through(argument<int*>(launch, 0), *argument<int**>(launch, 1));
  if (name == "_Z14store_functionPPFiiE") *argument<void**>(launch, 0) = launch.function;
  // These two are in tests/support/stray_kernels.py.
  if (name == "put" || name == "put_through") {
    int* out = name == "put" ? argument<int*>(launch, 0) : *argument<int**>(launch, 0);
    std::fill_n(out + argument<int>(launch, 1), argument<int>(launch, 2), argument<int>(launch, 3));
  }
  if (name == "add_rows") {
    const auto table = argument<Table>(launch, 0);
    for (int row = 1; row < table.count; ++row) *table.rows[0] += *table.rows[row];
  }
  if (name == "scale_and_count") {
    int& calls = *static_cast<int*>(variable_of(launch.function->module, "calls"));
    const float factor = *static_cast<float*>(variable_of(launch.function->module, "factor"));
    auto* data = argument<float*>(launch, 0);
    for (int at = 0; at < argument<int>(launch, 1); ++at)
      data[at] = data[at] * factor + static_cast<float>(calls);
    ++calls;
  }
}
