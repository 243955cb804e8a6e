// libFuzzer's entry points. scripts/fuzz.sh builds them, and sets FUZZ_TARGET and FUZZ_SEEDS.
#include <cstdlib>

#include "base/files.h"
#include "fuzz/targets.h"

namespace {
kspy::test::Target target;
}

extern "C" {

std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

int LLVMFuzzerInitialize(int*, char***) {
  target = kspy::test::target_named(std::getenv("FUZZ_TARGET"));
  if (const char* folder = std::getenv("FUZZ_SEEDS")) {
    for (int count = 0; const std::string& seed : target.seeds())
      kspy::write_file(folder + ("/seed" + std::to_string(count++)), seed);
  }
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                    unsigned seed) {
  std::minstd_rand random(seed);
  if (target.vary == nullptr || random() % 8 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string input(data, data + size);
  for (int edits = 1 << random() % 6; edits > 0; --edits) target.vary(input, random);
  return input.copy(reinterpret_cast<char*>(data), max_size);
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  target.run(std::as_bytes(std::span(data, size)));
  return 0;
}
}
