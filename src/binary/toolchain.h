// What code records about the tools that made it. Every function throws FormatError.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "binary/architecture.h"
#include "binary/cubin.h"

namespace kspy::binary {

struct ToolRun {
  std::string_view tool;  // ptxas or nvlink, never nvcc.
  std::string_view version;
  std::string_view arguments;
};

// None in the older ABI. A linked cubin has nvlink's, and then one for each object.
std::vector<ToolRun> tool_runs(const Cubin& cubin);

// 124 for CUDA 12.4. Older cubins have this too.
std::optional<std::uint32_t> toolkit_version(const Cubin& cubin, std::string_view kernel);

// With its suffix.
Architecture architecture_of(const Cubin& cubin);

struct PtxHeading {
  std::vector<std::string_view> comments;  // In which compilers name themselves.
  std::string version;
  Architecture target;
  bool is_debug = false;
};

PtxHeading read_ptx_heading(std::string_view ptx);

}  // namespace kspy::binary
