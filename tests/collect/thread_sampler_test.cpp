#include "collect/order/thread_sampler.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <fstream>
#include <random>

namespace kspy::collect {
namespace {

constexpr std::uint64_t kSampledBase = 0x7000'0000'0000;

// The kernel's first parameter is its one pointer. Ranges count from there.
std::string sampled(std::string_view ptx, std::string_view kernel, std::vector<std::uint64_t> values,
                    wire::Shape shape) {
  const std::optional<PtxBody> body = read_ptx_body(ptx, kernel);
  const std::vector<binary::Param> params =
      body ? binary::lay_out(body->params) : std::vector<binary::Param>();
  std::optional<PtxProgram> program = body ? PtxProgram::of(*body, params) : std::nullopt;
  if (!program || params.empty()) return "unreadable";
  values.insert(values.begin(), kSampledBase);
  values.resize(params.size());
  std::vector<std::byte> bytes(params.back().offset + params.back().size);
  for (std::size_t index = 0; index < params.size(); ++index)
    std::memcpy(bytes.data() + params[index].offset, &values[index], std::min(params[index].size, 8U));
  ThreadSampler sampler(std::move(*program));
  const Touches& touches = sampler.touches(shape, bytes, std::array{0U}).by_pointer[0];
  std::string text = touches.escapes ? "escapes; " : "";
  for (const auto& [access, extent, range] : touches.known) {
    text += fmt::format("{} {}", access, extent);
    text +=
        range ? fmt::format(" {}+{}; ", static_cast<std::int64_t>(range->address - kSampledBase), range->size)
              : "; ";
  }
  return text;
}

std::string streams_ptx() {
  std::ifstream file(TEST_PROGRAMS "/streams.ptx");
  return {std::istreambuf_iterator<char>(file), {}};
}

constexpr wire::Shape kFourBlocks{{4, 1, 1}, {32, 1, 1}};

TEST(ThreadSampler, FindsWhatNvccsKernelsTouch) {
  const std::string ptx = streams_ptx();
  EXPECT_EQ(sampled(ptx, "_Z7producePfi", {128}, kFourBlocks), "write all 0+512; ");
  EXPECT_EQ(sampled(ptx, "_Z7producePfi", {100}, kFourBlocks), "write all 0+400; write maybe 400+112; ");
  EXPECT_EQ(sampled(ptx, "_Z7producePfi", {0}, kFourBlocks), "");
  EXPECT_EQ(sampled(ptx, "_Z7add_onePfi", {1000}, kFourBlocks), "read all 4000+512; write all 4000+512; ");
  EXPECT_EQ(sampled(ptx, "_Z14produce_slowlyPfi", {128}, kFourBlocks), "write all 0+512; write maybe; ");
  EXPECT_EQ(sampled(ptx, "_Z12fill_columnsPfii", {64, 32}, kFourBlocks),
            "write all 128+4; write all 1020+4; write maybe; ");
  // How far that is known depends on how nvcc has unrolled the loop.
  const std::string in_strides = sampled(ptx, "_Z18produce_in_stridesPfi", {1000}, kFourBlocks);
  EXPECT_TRUE(in_strides.starts_with("write all 0+") && in_strides.ends_with("write maybe; ")) << in_strides;
  EXPECT_EQ(sampled(ptx, "_Z7scatterPfPKi", {}, kFourBlocks), "write some; ");
  EXPECT_EQ(sampled(ptx, "_Z5tallyPj", {}, kFourBlocks), "atomic all 0+4; atomic maybe; ");
  EXPECT_EQ(sampled(ptx, "_Z12ignore_firstPfS_", {}, kFourBlocks), "");
}

// One thread computes %r1 from %r2, and stores a byte at that offset.
std::string stored_by(std::string_view code, std::uint64_t input) {
  return sampled(
      fmt::format(
          ".entry k(.param .u64 p, .param .u32 n) {{ ld.param.u64 %rd1, [p]; ld.param.u32 %r2, [n]; {} "
          "cvt.s64.s32 %rd2, %r1; add.s64 %rd3, %rd1, %rd2; st.global.u8 [%rd3], 0; ret; }}",
          code),
      "k", {input}, {{1, 1, 1}, {1, 1, 1}});
}

TEST(ThreadSampler, ComputesAsPtxDoes) {
  const auto at = [](int offset) { return fmt::format("write all {}+1; ", offset); };
  EXPECT_EQ(stored_by("shr.s32 %r1, %r2, 1;", -8), at(-4));
  EXPECT_EQ(stored_by("shr.u32 %r1, %r2, 28;", -8), at(15));
  EXPECT_EQ(stored_by("shl.b32 %r1, %r2, 40;", 1), at(0));
  EXPECT_EQ(stored_by("mul.hi.s32 %r1, %r2, 1431655766;", 30), at(10));
  EXPECT_EQ(stored_by("mad.lo.s32 %r1, %r2, -3, 0x10;", 2), at(10));
  EXPECT_EQ(stored_by("div.s32 %r3, %r2, 2; rem.s32 %r1, %r3, 3;", -9), at(-1));
  EXPECT_EQ(stored_by("bfe.s32 %r1, %r2, 2, 2;", 12), at(-1));
  EXPECT_EQ(stored_by("neg.s32 %r3, %r2; not.b32 %r4, %r3; max.s32 %r1, %r4, 2;", 8), at(7));
  EXPECT_EQ(stored_by("setp.lt.u32 %p1, %r2, 5; selp.b32 %r1, 1, 2, %p1;", -1), at(2));
  EXPECT_EQ(stored_by("mov.u32 %r1, 1; setp.eq.s32 %p1, %r2, 0; @!%p1 bra L; mov.u32 %r1, 2; L:", 0), at(2));
}

TEST(ThreadSampler, ClaimsNoAddressThatDependsOnWhatItCannotKnow) {
  const std::string_view unknown = "mov.u32 %r9, %clock; setp.eq.s32 %p1, %r9, 0; ";
  EXPECT_EQ(stored_by("div.s32 %r1, %r2, 0;", 1), "write some; ");
  EXPECT_EQ(stored_by("mov.u32 %r1, 0; popc.b32 %r1, %r2;", 1), "write some; ");
  EXPECT_EQ(stored_by(fmt::format("{} mov.u32 %r1, 1; @%p1 mov.u32 %r1, 2;", unknown), 0), "write some; ");
  EXPECT_EQ(stored_by(fmt::format("{} @%p1 bra A; mov.u32 %r1, 1; bra B; A: mov.u32 %r1, 2; B:", unknown), 0),
            "write some; ");
  EXPECT_EQ(stored_by("mov.u32 %r1, 0; L: add.s32 %r1, %r1, 1; setp.lt.s32 %p1, %r1, %r2; @%p1 bra L;", 9),
            "write some; ");
  EXPECT_EQ(stored_by(fmt::format("{} mov.u32 %r1, 4; @%p1 ret;", unknown), 0),
            "write some 4+1; write maybe; ");
  EXPECT_EQ(stored_by("mov.u32 %r1, 0; st.param.b64 [param0+0], %rd1; call.uni f, (param0);", 0),
            "escapes; write all 0+1; ");
}

TEST(ThreadSampler, FollowsTheMaskOfAnAsynchronousCopy) {
  const auto read_by = [](std::string_view rest, std::uint64_t input) {
    return sampled(fmt::format(".entry k(.param .u64 p, .param .u32 n) {{ ld.param.u64 %rd1, [p]; "
                               "ld.param.u32 %r2, [n]; cp.async.cg.shared.global [%r1], [%rd1+32], 16{}; }}",
                               rest),
                   "k", {input}, {{1, 1, 1}, {1, 1, 1}});
  };
  EXPECT_EQ(read_by("", 0), "read all 32+16; ");
  EXPECT_EQ(read_by(", %r2", 8), "read all 32+8; ");
  EXPECT_EQ(read_by(", %r2", 0), "");
  EXPECT_EQ(read_by(", %p1", 0), "read some; ");
}

TEST(ThreadSampler, SurvivesDamagedCode) {
  const std::string ptx = streams_ptx();
  const std::vector<std::string_view> kernels = binary::ptx_kernels(ptx);
  std::mt19937 random(7);
  int read = 0;
  for (int round = 0; round < 300; ++round) {
    std::string damaged = ptx;
    for (int change = 0; change < 60; ++change) {
      const std::string piece = ptx.substr(random() % ptx.size(), random() % 24);
      damaged.replace(random() % damaged.size(), random() % 12, piece);
    }
    try {
      read += sampled(damaged, kernels[random() % kernels.size()], {random(), random()}, kFourBlocks) !=
                      "unreadable"
                  ? 1
                  : 0;
    } catch (const binary::FormatError&) {
      continue;
    }
  }
  EXPECT_GT(read, 30);
}

}  // namespace
}  // namespace kspy::collect
