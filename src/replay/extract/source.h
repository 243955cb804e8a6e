// Writes the main.cpp of a reproducer. Whatever the traced program has named stays a string or a comment.
#pragma once

#include "replay/footprint.h"
#include "replay/opening.h"

namespace kspy::replay {

// A part of an area that has a file in `inputs`, in `expected`, or in both.
struct SavedPart {
  std::size_t area = 0;
  const Part* part = nullptr;
  std::string file;  // Without its extension.
  bool is_input = false, is_output = false;
};

struct Reproducer {
  const Operation& launch;
  const Captured::Code& code;
  const std::vector<Entry>& entries;
  const Footprint& footprint;
  std::optional<decode::Tolerance> tolerance;
  std::string fault;
  std::vector<SavedPart> parts = {};  // An area that has none is left out if it is a variable.

  std::string_view code_file() const {
    return code.image.extension() == ".ptx" ? "kernel.ptx" : "kernel.cubin";
  }
  std::string source() const;
};

}  // namespace kspy::replay
