// `kspy show BUILD_DIR FILE`: how a build compiles one source, and the PTX that it makes of it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "analyze/builds/database.h"
#include "binary/kernel_query.h"

namespace kspy::analyze {

// In both, `source` is a path or the end of one, of a source or of its object file. They write nothing to
// the build folder, and throw binary::Ambiguity or std::runtime_error.

// Prints each command that compiles it, for a shell.
void show_build_flags(const std::filesystem::path& folder, const std::string& source);

// Compiles it once more, and prints the PTX with the source's lines in it. The commands go to stderr.
// `architecture` is such as "sm_90", or empty for the build's newest.
void show_build_ptx(const std::filesystem::path& folder, const std::string& source,
                    const std::optional<binary::KernelQuery>& kernel, const std::string& architecture);

}  // namespace kspy::analyze
