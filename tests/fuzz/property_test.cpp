// The fuzz targets on seeded damage. They abort if a parser lets anything unsound out.
#include <gtest/gtest.h>

#include <random>

#include "binary/cubin.h"
#include "binary/image.h"
#include "fuzz/targets.h"
#include "support/corpus.h"
#include "support/files.h"

namespace kspy::test {
namespace {

void feed_damaged(std::string_view name, const std::string& original, int rounds) {
  const auto target = target_named(name).run;
  std::mt19937 random(static_cast<unsigned>(original.size()));
  for (int round = 0; round < rounds; ++round) {
    std::vector<char> damaged(original.begin(), original.end());
    // Headers and tables sit at the ends.
    for (std::size_t edits = 1 + random() % 6; edits > 0; --edits) {
      const std::size_t at =
          random() % (random() % 2 == 0 ? damaged.size() : std::min<std::size_t>(damaged.size(), 256));
      damaged[random() % 2 == 0 ? at : damaged.size() - 1 - at] =
          static_cast<char>(random() % 3 == 0 ? 0xFF : random());
    }
    const std::size_t kept = random() % 8 == 0 ? random() % damaged.size() : damaged.size();
    ASSERT_NO_THROW(target(std::as_bytes(std::span(damaged).first(kept)))) << "round " << round;
  }
}

TEST(Property, DamagedFatbins) { feed_damaged("fatbin", fixture("kernels.fatbin"), 1000); }
TEST(Property, DamagedConcatenations) { feed_damaged("fatbin", read_file(TEST_DATA "/concat.fatbin"), 2000); }

TEST(Property, DamagedTileIr) {
  const std::string fatbin = read_file(TEST_DATA "/tiles.fatbin");
  std::vector<std::byte> storage;
  const binary::Bytes bytecode = binary::read_fatbin(binary::as_bytes(fatbin)).back().contents(storage);
  feed_damaged("fatbin", std::string(binary::as_text(bytecode)), 5000);
}

TEST(Property, DamagedCubins) { feed_damaged("cubin", fixture("other_kernels_lineinfo.cubin"), 5000); }
TEST(Property, DamagedPtx) { feed_damaged("ptx", fixture("kernels.ptx"), 1000); }

TEST(Property, DamagedDebugInfo) { feed_damaged("cubin", fixture("described.cubin"), 5000); }

TEST(Property, DamagedLineTables) {
  const std::string cubin = fixture("code/shown.cubin");
  const binary::Bytes lines = binary::Cubin(binary::as_bytes(cubin)).section(".debug_line");
  const auto start = static_cast<std::size_t>(lines.data() - binary::as_bytes(cubin).data());
  std::mt19937 random(3);
  for (int round = 0; round < 3000; ++round) {
    std::string damaged = cubin;
    for (int edit = 0; edit <= round % 4; ++edit)
      damaged[start + random() % lines.size()] = static_cast<char>(random());
    ASSERT_NO_THROW(target_named("cubin").run(binary::as_bytes(damaged))) << "round " << round;
  }
}

TEST(Property, DamagedLayouts) {
  // Digits for digits, since most other damage is refused as bad JSON before it can do harm.
  const std::string original = read_file(TEST_DATA "/../../src/decode/layouts/pytorch.json");
  std::mt19937 random(2);
  for (int round = 0; round < 20; ++round) {
    std::string damaged = original;
    for (char& c : damaged)
      c = std::isdigit(c) != 0 && random() % 20 == 0 ? static_cast<char>('1' + random() % 9) : c;
    ASSERT_NO_THROW(target_named("layouts").run(binary::as_bytes(damaged))) << "round " << round;
  }
  feed_damaged("layouts", original, 100);
}

TEST(Property, DamagedNames) {
  for (const CorpusEvent& event : read_corpus("gpt2")) {
    if (event.kind == "launch") feed_damaged("name", event.mangled, 2);
  }
  feed_damaged("name", "ns::apply<a::f<(e)1, b const*>(int)::{lambda(float)#1}, std::array<char*, 2ul> >",
               5000);
}

TEST(Property, ArbitraryEvents) {
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::vector<std::uint8_t> input = {static_cast<std::uint8_t>(random())};
    for (int event = 0; event < 200; ++event) {
      const auto words = static_cast<std::uint8_t>(random() % 32);
      input.insert(input.end(),
                   {static_cast<std::uint8_t>(random()), static_cast<std::uint8_t>(random()), words});
      // Mostly small numbers, so that ids, handles and sizes meet.
      std::generate_n(std::back_inserter(input), 8 * words,
                      [&] { return random() % 4 != 0 ? 0 : random() % (random() % 8 != 0 ? 16 : 256); });
    }
    ASSERT_NO_THROW(target_named("events").run(std::as_bytes(std::span(input)))) << "round " << round;
  }
}

// The first round of each seed leaves it as it is.
void feed_seeds(std::string_view name, int rounds) {
  const Target target = target_named(name);
  std::minstd_rand random(1);
  for (const std::string& seed : target.seeds()) {
    std::string input = seed;
    for (int round = 0; round < rounds; ++round) {
      testing::internal::CaptureStderr();
      EXPECT_NO_THROW(target.run(binary::as_bytes(input))) << "round " << round;
      testing::internal::GetCapturedStderr();
      input = seed;
      for (int edit = 0; edit < 3; ++edit) {
        if (target.vary != nullptr) {
          target.vary(input, random);
        } else {
          input[random() % input.size()] = input[random() % input.size()];
        }
      }
    }
  }
}

TEST(Property, DamagedSass) { feed_seeds("sass", 4); }
TEST(Property, DamagedPtxBodies) { feed_seeds("ptx_body", 10); }
TEST(Property, DamagedTritonValues) { feed_seeds("triton", 200); }
TEST(Property, DamagedDeclarations) { feed_seeds("declaration", 100); }
TEST(Property, DamagedHlo) { feed_seeds("hlo", 500); }
TEST(Property, DamagedEvents) { feed_seeds("events", 25); }
TEST(Property, ChecksOfDamagedLogs) { feed_seeds("check", 8); }
TEST(Property, PrintsOfDamagedLogs) { feed_seeds("print", 4); }
TEST(Property, ExportsOfDamagedLogs) { feed_seeds("export", 3); }
TEST(Property, DamagedCaptures) { feed_seeds("capture", 25); }

}  // namespace
}  // namespace kspy::test
