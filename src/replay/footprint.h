// The memory that one launch can reach, as buffers with tensors in them.
#pragma once

#include <functional>

#include "record/view.h"
#include "replay/logged.h"
#include "replay/replay.h"

namespace kspy::replay {

// A tensor, or else some of the rest of its buffer. The rest may lie between the rows of a tensor too.
struct Part {
  std::string name;
  std::uint64_t offset = 0;
  record::View view;
  bool has_type = false;  // If not, it is bytes.
  bool is_rest = false;

  decode::Array gather(binary::Bytes area) const { return view.gather(area.subspan(offset)); }
};

struct Area {
  ByteRange range;
  std::string name;
  std::string symbol;            // If it is a module's variable.
  std::uint64_t idle_bytes = 0;  // Of a pool, behind the range.
  bool holds_pointers = false;   // To any of the areas.
  bool is_pointed_to = false;    // By the parameters, or by an area.
  bool is_scratch = false;       // What is left in it is no result.
  std::vector<Part> parts = {};  // They cover the range. The rest comes first.

  // The area's bytes, with zeros for the elements of its tensors.
  std::vector<std::byte> without_tensors(std::vector<std::byte> bytes) const;
};

using Images = std::vector<std::vector<std::byte>>;  // Of each area.

class Footprint {
 public:
  using Read = std::function<std::vector<std::byte>(const ByteRange&)>;

  struct Pointer {
    std::uint32_t offset = 0;  // In the parameters.
    std::size_t area = 0;
    std::int64_t distance = 0;  // From the area's start. It may lead a little outside.
  };

  // `read` gives memory as it is just before the launch. `dtypes` are those of --dtype.
  Footprint(const record::Captured& capture, const Logged& logged, const record::Step& step,
            const record::Operation& launch, Read read, const std::vector<std::string>& dtypes);

  // What the areas hold now.
  Images read() const;
  // A launch can also store pointers.
  void note_pointers_in(const Images& images);

  std::vector<Area> areas;
  std::vector<Pointer> pointers;
  Images before;

 private:
  class Finder;

  // A pointer may be one past the end.
  std::optional<std::size_t> area_of(std::uint64_t address) const;

  Read read_;
  RangeMap<std::optional<std::size_t>> area_at_;
};

// Throws std::invalid_argument if one of `dtypes` names what none of the logged launches has.
void require_known_names(const record::Captured& capture, const Logged& logged,
                         const std::vector<std::string>& dtypes);

}  // namespace kspy::replay
