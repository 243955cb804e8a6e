// The commands that a build folder records.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kspy::analyze {

// For a compile_commands.json, a build.ninja or a CMakeCache.txt, or a folder that has one.
std::optional<std::filesystem::path> as_build_folder(const std::filesystem::path& path);

// Its paths are absolute.
struct Compilation {
  std::filesystem::path folder;  // Where the command runs.
  std::filesystem::path source;
  std::filesystem::path object;  // Empty if the command does not say.
  std::string command;           // For a shell.
};

// All that compile one source, which has one for each of its targets. `name` is a path, or the end of one, of
// the source or of an object file. Throws binary::Ambiguity if it fits several sources, and
// std::runtime_error if it fits none.
std::vector<Compilation> find_compilations(const std::filesystem::path& build, const std::string& name);

}  // namespace kspy::analyze
