#include "watch/code_reach.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "base/ranges.h"

namespace kspy::watch {
namespace {

using collect::PtxProgram;
using collect::PtxStep;

constexpr std::uint64_t kReachBase = 0x7000'0000'0000;

// %r1 is the thread's index in the grid, %r2 the parameter n, and %r3 the number of threads. `STORE` writes
// the byte at %r9.
struct ReachKernel {
  ReachKernel(std::string code, std::uint64_t n) : params{kReachBase, n} {
    for (std::size_t at = 0; (at = code.find("STORE")) != std::string::npos;)
      code.replace(at, 5, "cvt.s64.s32 %rd2, %r9; add.s64 %rd3, %rd1, %rd2; st.global.u8 [%rd3], 0;");
    const std::string ptx = fmt::format(
        ".entry k(.param .u64 p, .param .u32 n) {{ ld.param.u64 %rd1, [p]; ld.param.u32 %r2, [n]; "
        "mad.lo.s32 %r1, %ctaid.x, %ntid.x, %tid.x; mul.lo.s32 %r3, %nctaid.x, %ntid.x; {} END: ret; }}",
        code);
    const collect::PtxBody body = collect::read_ptx_body(ptx, "k").value();
    program = PtxProgram::of(body, binary::lay_out(body.params)).value();
  }

  std::optional<ByteRange> reach(std::uint32_t blocks, std::uint32_t threads) const {
    return reach_of_code(program, {{blocks, 1, 1}, {threads, 1, 1}}, std::as_bytes(std::span(params)),
                         std::array{0U})[0];
  }

  // By running each thread.
  ByteRange touched(std::uint32_t blocks, std::uint32_t threads) const {
    ByteRange all;
    for (std::uint32_t thread = 0; thread < blocks * threads; ++thread) {
      std::vector<std::uint64_t> values(program.registers.size());
      std::ranges::transform(program.registers, values.begin(), &collect::PtxValue::bits);
      values[PtxProgram::kThread] = thread % threads;
      values[PtxProgram::kBlock] = thread / threads;
      values[PtxProgram::kBlockSize] = threads;
      values[PtxProgram::kGridSize] = blocks;
      for (std::size_t at = 0; at < program.steps.size();) {
        const PtxStep& step = program.steps[at++];
        const auto [a, b, c] =
            std::tie(values[step.sources[0]], values[step.sources[1]], values[step.sources[2]]);
        if (((values[step.guard] & 1) != 0) == step.is_guard_negated) continue;
        if (step.op == PtxStep::kBranch) at = step.offset;
        if (step.op == PtxStep::kAccess) all = hull_of(all, {a, b});
        if (step.op == PtxStep::kLoadParam) values[step.result] = params.at(a / 8);
        if (step.op == PtxStep::kSelect) values[step.result] = (c & 1) != 0 ? a : b;
        if (step.op < PtxStep::kSelect)
          values[step.result] =
              collect::narrowed(collect::compute_step(step, a, b, c).value_or(0), step.result_bits);
      }
    }
    return all;
  }

  std::array<std::uint64_t, 2> params;
  PtxProgram program;
};

void expect_reach(const std::string& code, std::uint64_t n, std::uint64_t size, std::uint32_t blocks = 1024) {
  const std::optional<ByteRange> range = ReachKernel(code, n).reach(blocks, 256);
  ASSERT_TRUE(range) << code;
  EXPECT_EQ(range->address, kReachBase) << code;
  EXPECT_GE(range->size, size) << code;
  EXPECT_LE(range->size, size + size / 32 + 256) << code;
}

TEST(CodeReach, BoundsLoopsAndSpecialCases) {
  const std::string strides =
      "mov.u32 %r9, %r1; LOOP: setp.ge.s32 %p1, %r9, %r2; @%p1 bra END; STORE add.s32 %r9, %r9, %r3; bra "
      "LOOP;";
  expect_reach(strides, 1000, 1000);
  expect_reach(strides, 100'000'003, 100'000'003);
  expect_reach(
      "mul.lo.s32 %r9, %r1, %r2; mov.u32 %r4, 0; LOOP: STORE add.s32 %r9, %r9, 1; add.s32 %r4, %r4, 1; "
      "setp.ne.s32 %p1, %r4, %r2; @%p1 bra LOOP;",
      100, 100 * 1024 * 256);
  expect_reach("setp.eq.s32 %p1, %r1, 77777; selp.b32 %r9, %r2, 0, %p1; STORE", 5'000'000, 5'000'001);
  EXPECT_EQ(ReachKernel(strides, 0).reach(4, 32), ByteRange());
}

TEST(CodeReach, TakesBothWaysWhereTheDataDecides) {
  const std::string load = "ld.global.u32 %r5, [%rd1]; setp.eq.s32 %p2, %r5, 0; ";
  expect_reach(load + "mov.u32 %r9, 0; @%p2 bra SKIP; mov.u32 %r9, %r2; SKIP: STORE", 9000, 9001);
  expect_reach(
      "mov.u32 %r6, 0; SPIN: add.s32 %r6, %r6, 1; " + load + "@%p2 bra SPIN; mov.u32 %r9, %r1; STORE", 0,
      1024 * 256);
  expect_reach(load + "and.b32 %r9, %r5, 4095; STORE", 0, 4096);
}

TEST(CodeReach, GivesNoBoundThatItCannotShow) {
  for (const char* code : {
           "ld.global.u64 %rd4, [%rd1]; add.s64 %rd5, %rd1, %rd4; st.global.u8 [%rd5], 0;",
           "mov.u64 %rd4, %rd1; L: ld.global.u32 %r5, [%rd4]; add.s64 %rd4, %rd4, 4; setp.ne.s32 %p1, %r5, "
           "0; @%p1 bra L;",
           "st.local.u64 [%rd7], %rd1;",
           "st.global.u64 [%rd1], %rd1; ld.global.u64 %rd4, [%rd1]; ld.global.u8 %r5, [%rd4+9999];",
           "ld.param.u32 %r5, [p]; st.local.u32 [%rd7], %r5; st.global.u8 [%rd1], 0;",
           "st.local.f64 [%rd7], %rd1; ld.local.u64 %rd4, [%rd7]; st.global.u8 [%rd4], 0;",
           "ld.global.u64 %rd4, [%rd8]; setp.eq.s32 %p1, %r1, 9; @%p1 mov.u64 %rd4, %rd1; st.global.u8 "
           "[%rd4+9999], 0;",
       })
    EXPECT_EQ(ReachKernel(code, 0).reach(4, 32), std::nullopt) << code;
}

TEST(CodeReach, HasAllThatAnyThreadOfARandomKernelTouches) {
  constexpr std::array kOperations = {"add.s32", "sub.s32", "mul.lo.s32", "mul.hi.u32", "mul.hi.s32",
                                      "div.s32", "div.u32", "rem.s32",    "rem.u32",    "shl.b32",
                                      "shr.s32", "shr.u32", "and.b32",    "and.b32",    "or.b32",
                                      "xor.b32", "min.s32", "max.u32",    "bfe.u32",    "bfe.s32"};
  constexpr std::array kRelations = {"lt.s32", "ge.u32", "eq.s32", "ne.s32", "gt.s32"};
  constexpr std::array kLiterals = {1, 2, 3, 5, 7, 8, 31, 100, 255, 4096, -1, -4, -32, 715827883};
  std::mt19937 random(19);
  const auto pick = [&](const auto& all) { return all[random() % all.size()]; };
  const auto any_register = [&] { return fmt::format("%r{}", 1 + random() % 6); };
  const auto operand = [&] { return random() % 2 == 0 ? any_register() : std::to_string(pick(kLiterals)); };
  int bounded = 0;
  for (int round = 0; round < 600; ++round) {
    std::string code = "mov.u32 %r4, %tid.x; mov.u32 %r5, %ctaid.x; mov.u32 %r6, %r1; mov.u32 %r7, 0; LOOP: ";
    for (int line = 0; line < 4; ++line) {
      const std::string operation = pick(kOperations);
      code += fmt::format("setp.{} %p1, {}, {}; ", pick(kRelations), any_register(), operand());
      code +=
          fmt::format("{}{} %r{}, {}, {}{}; ", random() % 4 == 0 ? "@%p1 " : "", operation, 4 + random() % 3,
                      any_register(), operand(), operation.starts_with("bfe") ? ", 4" : "");
    }
    code += fmt::format(
        "@%p1 bra NEXT; mad.lo.s32 %r9, %r{}, 300, %r5; STORE NEXT: add.s32 %r7, %r7, 1; "
        "setp.lt.s32 %p2, %r7, 2; @%p2 bra LOOP;",
        4 + random() % 3);
    const ReachKernel kernel(code, random() % 200);
    const std::optional<ByteRange> range = kernel.reach(5, 24);
    if (!range) continue;
    ++bounded;
    ASSERT_EQ(hull_of(*range, kernel.touched(5, 24)), *range) << code;
  }
  EXPECT_GT(bounded, 550);
}

}  // namespace
}  // namespace kspy::watch
