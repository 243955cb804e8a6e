// Reads one process's capture from its folder, and checks it. docs/records.md gives its form.
#pragma once

#include <filesystem>
#include <map>

#include "record/capture.h"

namespace kspy::record {

// Every operation has the fields of its kind, so their optionals can be used unchecked. A copy or a memset
// also has `rows`, `slices`, `element_size` and each side's pitches, which a capture may leave out. A piece
// or a result that had `rows` has become one for each row.
struct Captured {
  struct Code {
    std::string symbol, architecture;
    std::filesystem::path image;  // The cubin, or else the PTX. Empty if neither could be saved.
  };
  using Event = std::variant<Region, Contents, Step>;

  // `process` is a process's id or pid, and may be empty if only one launched. Throws std::runtime_error if
  // the folder is no capture, or is damaged, or names a file outside itself. The data's hashes are not
  // checked.
  static Captured read(const std::filesystem::path& folder, const std::string& process = "");

  // The events of one kind, in order.
  template <typename Kind>
  std::vector<const Kind*> all() const {
    std::vector<const Kind*> found;
    for (const Event& event : events) {
      if (const auto* each = std::get_if<Kind>(&event)) found.push_back(each);
    }
    return found;
  }
  std::vector<const Operation*> launches() const;
  // The data that the events before `end` put into memory, the steps' results included.
  std::vector<const Piece*> pieces(const Step* end = nullptr) const;

  std::filesystem::path memory_file;
  std::map<std::uint32_t, Code> kernels;  // By id.
  std::vector<Event> events;              // In the order in which to carry them out.
  std::vector<std::string> obstacles;     // Why the capture cannot be replayed.
  std::optional<std::uint64_t> blamed;    // The launch to which the log charges a fault.
  std::string cut;                        // Why the capture ends early, if it does.
  std::vector<std::string> missing;       // Launches that the program made, or may have, and that it lacks.
};

// A launch's parameters.
std::vector<std::byte> params_of(const Operation& launch);

// From the first byte to the last that a copy or a memset touches on that side.
ByteRange extent_of(const Operation& transfer, const Side& side);

}  // namespace kspy::record
