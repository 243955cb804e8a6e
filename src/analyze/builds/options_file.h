// The files that nvcc's --options-file names.
#pragma once

#include <filesystem>

#include "analyze/builds/shell.h"

namespace kspy::analyze {

// The words that would mean the same on nvcc's command line. Throws std::runtime_error.
Words read_options_file(const std::filesystem::path& path);

}  // namespace kspy::analyze
