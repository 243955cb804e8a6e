#include "collect/kernels/declaration.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace kspy::collect {
namespace {

using Declared = std::vector<DeclaredParam>;

TEST(Declaration, GivesTypesAndNames) {
  const std::string_view source = R"(
    __device__ int k(int);  // __global__ void k(int x) {}
    extern "C" __global__ void __launch_bounds__(256) k(const float * __restrict__ u, /* out */ double *const v,
        const CArray<float16, 2, 1, 1> a, unsigned int n = 3, unsigned long, float w[]) { k(1); })";
  EXPECT_EQ(declared_params(source, "k"), (Declared{{"const float*", "u"},
                                                    {"double*", "v"},
                                                    {"const CArray<float16, 2, 1, 1>", "a"},
                                                    {"unsigned", "n"},
                                                    {"unsigned long", ""},
                                                    {}}));
}

TEST(Declaration, DoesNotGuessWhatThePreprocessorDoes) {
  EXPECT_EQ(declared_params("#define float double\n__global__ void k(float* x, int n) {}", "k"),
            (Declared{{"", "x"}, {"int", "n"}}));
  for (const std::string_view source :
       {"#if A\n__global__ void k(float* x) {}\n#else\n__global__ void k(int* x) {}\n#endif",
        "__global__ void k(\n#if A\nfloat\n#else\nint\n#endif\n* x) {}", "__global__ void k(float* x"})
    EXPECT_EQ(declared_params(source, "k"), Declared()) << source;
}

TEST(Declaration, RandomTokensGiveOnlyNamesOfTheSource) {
  constexpr auto kPieces =
      std::to_array<std::string_view>({"__global__ void k(", ")", "(", "<", ">", ",", "*", " const", " float",
                                       " x", "=", "/*", "*/", "//", "\n", "{", "]"});
  std::mt19937 random(17);
  std::size_t named = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string source(kPieces[0]);
    for (auto count = random() % 12; count > 0; --count) source += kPieces[random() % kPieces.size()];
    for (const DeclaredParam& param : declared_params(source + ")", "k")) {
      EXPECT_NE(source.find(param.name), std::string::npos) << source;
      named += param.name.empty() ? 0 : 1;
    }
  }
  EXPECT_GT(named, 0);
}

}  // namespace
}  // namespace kspy::collect
