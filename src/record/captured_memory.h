// Follows a capture's events, to know which bytes the memory held at each point, as far as it saved them.
#pragma once

#include "binary/mapped_file.h"
#include "record/captured.h"

namespace kspy::record {

class CapturedMemory {
 public:
  explicit CapturedMemory(const Captured& capture) {
    if (!capture.memory_file.empty()) file_.emplace(capture.memory_file);
  }

  // Give it each event in turn. After a step, the results whose bytes were not saved are unknown.
  void apply(const Captured::Event& event);

  void put(const std::vector<Piece>& pieces);
  void forget(const ByteRange& range) { pieces_.erase(range.address, range.end()); }

  // Cut to the range. Empty unless they cover it.
  std::vector<Piece> pieces_of(const ByteRange& range);
  // Nothing unless all of the range is known.
  std::optional<std::vector<std::byte>> read(const ByteRange& range);

  // These two take pieces of any point in the capture, one after another.
  std::vector<std::byte> bytes_of(const std::vector<Piece>& pieces) const;
  // Empty if that is more than 4 GiB of zeros, as an idle pool would be.
  std::string hash(const std::vector<Piece>& pieces) const;

 private:
  binary::Bytes saved(const Piece& piece) const {
    return binary::slice(file_->bytes(), *piece.at, piece.size, "a piece of the memory file");
  }

  std::optional<binary::MappedFile> file_;
  RangeMap<Piece> pieces_;
};

}  // namespace kspy::record
