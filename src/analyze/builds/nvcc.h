// Takes a build's nvcc command apart, so that it can run again and write nothing where it did.
#pragma once

#include <filesystem>

#include "base/shell.h"

namespace kspy::analyze {

// One step of a build. Its paths are absolute.
struct Compilation {
  std::filesystem::path folder;  // Where the command runs.
  std::filesystem::path source;
  std::filesystem::path object;  // Empty if the command does not say.
  std::string command;           // For a shell.

  bool runs_nvcc() const;

  // The command behind a `cd`, with its secrets masked.
  std::string shell_line() const;

  // A shell comment for each file that nvcc takes more options from, however indirectly.
  std::vector<std::string> describe_options_files() const;
};

// Compiles one source again, given all the steps that compile it. An empty `architecture` means the newest.
std::string compile_to_ptx(std::vector<Compilation> compilations, const std::filesystem::path& build,
                           const std::string& architecture);

}  // namespace kspy::analyze
