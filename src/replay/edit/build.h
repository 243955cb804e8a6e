// The kernels of the file that `--with` names, compiled where they need to be.
#pragma once

#include "binary/code_file.h"
#include "replay/logged.h"
#include "replay/opening.h"

namespace kspy::replay {

// Another build of one captured kernel.
struct Build {
  std::string code;  // A cubin or PTX.
  std::string symbol;
  std::vector<binary::Param> params;
  // Where the captured launch has each of the first parameters. Any others are Triton's scratch pointers.
  std::vector<std::uint32_t> sources;
  // What only Triton's compiler can tell.
  std::optional<std::uint32_t> shared_bytes, cluster_blocks;
  std::optional<std::uint64_t> scratch_bytes;  // For each block.

  bool is_cubin() const { return code.starts_with(ELFMAG); }
  // The PTX that it is, or that it keeps. Empty if there is none.
  std::string_view ptx() const;
};

// By kernel id, for those kernels of `launches` that the file has. Throws if it has none, if it does not
// compile, or if its architecture or its parameters do not fit.
std::map<std::uint32_t, Build> build_kernels(const Changes& changes, const Logged& logged,
                                             const std::vector<Operation>& launches);

// The captured code may lack names and types that an edited .cu has. If the options need those, this compiles
// the file once more, and gives them to the entries of `launches`.
void take_types_from_source(const ReplayOptions& options, const std::map<std::uint32_t, Build>& builds,
                            const std::vector<const Operation*>& launches, Logged& logged);

}  // namespace kspy::replay
