#include "collect/kernels/ptx_access.h"

#include <gtest/gtest.h>

#include <random>

#include "binary/bytes.h"

namespace kspy::collect {
namespace {

// In the forms that Triton writes for sm_90.
constexpr std::string_view kTiledPtx = R"(
.visible .entry tiled(.param .align 64 .b8 source[128], .param .align 64 .b8 target[128],
                      .param .align 64 .b8 sum[128], .param .u64 described, .param .u64 compared)
.reqntid 128
{
  .reg .b64 %rd<9>;
  .loc 1 5 0
  mov.b64 %rd1, source;
$L__tmp0:
  cvta.param.u64 %rd2, %rd1;
  mov.b64 %rd3, target;
  mov.b64 %rd4, sum;
  ld.param.b64 %rd5, [described];
  ld.param.b64 %rd6, [compared];
  prefetch.tensormap [%rd3];
  { .reg .pred done; wait: @!done bra.uni wait; }
  @%p2 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%r2], [%rd2, {%r3, %r4}], [%r1];
  @!%p3 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd3, {%r3, %r4}], [%r2];
  cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%rd4, {%r3, %r4}], [%r2];
  tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%rd7], %rd5;
  ld.global.b32 { %r5 }, [ %rd5 + 0 ];
  setp.eq.b64 %p4, %rd6, 0;
  selp.b32 %r3, 0, 64, %p4;
  ret;
})";

TEST(PtxAccess, FollowsDescriptorsAndGivesUpOnAPointerThatEscapes) {
  const std::vector<std::string_view> expected = {"read", "write", "read_write", "", ""};
  EXPECT_EQ(access_in_ptx(kTiledPtx, "tiled"), expected);
  EXPECT_TRUE(access_in_ptx(kTiledPtx, "tile").empty());
}

TEST(PtxAccess, TextThatIsCutSaysNothing) {
  std::mt19937 random(16);
  for (int round = 0; round < 300; ++round) {
    std::string ptx(kTiledPtx.substr(0, random() % kTiledPtx.size()));
    const bool is_damaged = round % 2 == 1 && !ptx.empty();
    if (is_damaged) ptx[random() % ptx.size()] = "[]{},;:@"[random() % 8];
    try {
      EXPECT_TRUE(access_in_ptx(ptx, "tiled").empty() || is_damaged) << ptx;
    } catch (const binary::FormatError&) {
      continue;
    }
  }
}

}  // namespace
}  // namespace kspy::collect
