// The reader on NVIDIA's own libraries, where the toolkit has them.
#include <gtest/gtest.h>

#include <iostream>

#include "binary/code_file.h"
#include "binary/image.h"
#include "binary/kernel_name.h"
#include "support/files.h"

namespace kspy::binary {
namespace {

struct Tally {
  std::size_t fatbins = 0;
  std::size_t entries = 0;
  std::size_t kernels = 0;
};

void read_ptx(std::string_view ptx, Tally& tally) {
  constexpr std::string_view kEntry = ".entry ";
  for (std::size_t at = 0; (at = ptx.find(kEntry, at)) != std::string_view::npos;
       at += kEntry.size(), ++tally.kernels) {
    const std::size_t start = at + kEntry.size();
    const std::string_view kernel = ptx.substr(start, ptx.find_first_of("( \n", start) - start);
    ASSERT_TRUE(read_ptx_params(ptx.substr(at), kernel)) << kernel;
  }
}

void read_cubin(const Cubin& cubin, Tally& tally) {
  for (const std::string_view kernel : cubin.kernels()) {
    const std::size_t count = cubin.params(kernel).size();
    ++tally.kernels;
    if (cubin.architecture() != 90 || !kernel.starts_with("_Z")) continue;
    const KernelName name(kernel);
    ASSERT_TRUE(name.parameter_types) << kernel;
    ASSERT_EQ(name.parameter_types->size(), count) << name.demangled;
    ASSERT_EQ(name.name.find_first_of("<>"), std::string::npos) << name.demangled;
  }
}

void read_library(const std::string& path, Tally& tally) {
  const MappedFile file(path);
  std::vector<std::byte> storage;
  for (const FoundImage& image : find_code(file.bytes()).images) {
    ++tally.fatbins;
    for (const FatbinEntry& entry : image.entries) {
      ++tally.entries;
      if (entry.kind == CodeKind::kPtx) read_ptx(as_text(entry.contents(storage)), tally);
      if (entry.kind != CodeKind::kCubin) continue;
      const Cubin cubin(entry.contents(storage));
      ASSERT_EQ(cubin.architecture(), entry.architecture);
      read_cubin(cubin, tally);
    }
  }
}

class Toolkit : public testing::TestWithParam<std::string> {};

TEST_P(Toolkit, EveryFatbinIsRead) {
  Tally tally;
  bool is_installed = false;
  std::error_code no_folder;
  for (const auto& file : std::filesystem::directory_iterator(CUDA_ROOT "/lib64", no_folder)) {
    if (file.is_symlink() || !file.path().filename().string().starts_with("lib" + GetParam())) continue;
    is_installed = true;
    if (file.path().extension() != ".a") read_library(file.path(), tally);
  }
  if (!is_installed) GTEST_SKIP() << "this toolkit has no " << GetParam();
  std::cout << GetParam() << ": " << tally.fatbins << " fatbins, " << tally.entries << " entries, "
            << tally.kernels << " kernels\n";
  EXPECT_GT(tally.kernels, 0);
}

INSTANTIATE_TEST_SUITE_P(Libraries, Toolkit, testing::Values("cublasLt", "cudnn", "cufft", "nccl"));

}  // namespace
}  // namespace kspy::binary
