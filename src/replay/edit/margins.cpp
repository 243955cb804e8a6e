#include "replay/edit/margins.h"

#include "base/text.h"

namespace kspy::replay {

Margins::Margins(const Footprint& footprint, const AddressSpace& space) {
  constexpr std::uint64_t kBefore = std::uint64_t{32} << 10, kBehind = std::uint64_t{128} << 10;
  std::vector<const Area*> areas;
  for (const Area& area : footprint.areas) {
    if (area.symbol.empty()) areas.push_back(&area);
  }
  std::ranges::sort(areas, {}, &Area::range);
  std::uint64_t covered = 0;
  for (std::size_t index = 0; index < areas.size(); ++index) {
    const ByteRange own = areas[index]->range;
    const std::uint64_t begin = std::max(covered, own.address - std::min(own.address, kBefore));
    covered = std::min(own.end() + kBehind,
                       index + 1 < areas.size() ? areas[index + 1]->range.address : UINT64_MAX);
    for (const ByteRange& range :
         cut_down({{begin, own.address - begin}, {own.end(), covered - own.end()}}, space.mapped)) {
      if (range.size > 0) margins_.push_back({range, areas[index]});
    }
  }

  // Most stray writes are of zeros. But a kernel may have found a way to read what the capture holds.
  constexpr std::byte kMark{0xA5};
  found_ = read();
  for (std::size_t index = 0; index < margins_.size(); ++index) {
    const ByteRange range = margins_[index].range;
    std::vector<std::byte>& marked = marked_.emplace_back(range.size, kMark);
    for (const auto& [address, size] : cut_down({range}, space.held))
      std::copy_n(&found_[index][address - range.address], size, &marked[address - range.address]);
  }
}

Images Margins::read() const {
  Images images;
  for (const Margin& margin : margins_)
    KSPY_CUDA(cuMemcpyDtoH, images.emplace_back(margin.range.size).data(), margin.range.address,
              margin.range.size);
  return images;
}

void Margins::write(const Images& images) const {
  for (std::size_t index = 0; index < margins_.size(); ++index)
    KSPY_CUDA(cuMemcpyHtoD, margins_[index].range.address, images[index].data(), images[index].size());
}

Images Margins::after(const std::function<void()>& launch) const {
  write(marked_);
  launch();
  Images images = read();
  write(found_);
  return images;
}

std::vector<std::string> Margins::overruns(const Images& changed, const Images& captured) const {
  std::vector<std::string> found;
  for (std::size_t index = 0; index < margins_.size(); ++index) {
    const auto& [range, area] = margins_[index];
    const bool is_before = range.address < area->range.address;
    std::uint64_t distance = 0;
    for (std::uint64_t at = 0; at < range.size; ++at) {
      if (changed[index][at] == marked_[index][at] || captured[index][at] != marked_[index][at]) continue;
      const std::uint64_t address = range.address + at;
      distance =
          std::max(distance, is_before ? area->range.address - address : address + 1 - area->range.end());
    }
    if (distance > 0) {
      found.push_back(fmt::format("it writes {} {} of the buffer of {}, and the captured kernel does not",
                                  counted(distance, "byte", "bytes"),
                                  is_before ? "before the start" : "past the end", area->name));
    }
  }
  return found;
}

}  // namespace kspy::replay
