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
    const Area* next = index + 1 < areas.size() ? areas[index + 1] : nullptr;
    covered = std::min(own.end() + kBehind, next != nullptr ? next->range.address : UINT64_MAX);
    for (const ByteRange& range :
         cut_down({{begin, own.address - begin}, {own.end(), covered - own.end()}}, space.mapped)) {
      if (range.size == 0) continue;
      margins_.push_back(range.address < own.address ? Margin{range, nullptr, areas[index]}
                                                     : Margin{range, areas[index], next});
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
    const auto& [range, below, above] = margins_[index];
    std::uint64_t first = UINT64_MAX, end = 0;
    for (std::uint64_t at = 0; at < range.size; ++at) {
      if (changed[index][at] == marked_[index][at] || captured[index][at] != marked_[index][at]) continue;
      first = std::min(first, range.address + at);
      end = range.address + at + 1;
    }
    if (end == 0) continue;
    const bool is_before =
        below == nullptr || (above != nullptr && above->range.address - end < first - below->range.end());
    found.push_back(fmt::format(
        "it writes {} {} of the buffer of {}, and the captured kernel does not",
        counted(is_before ? above->range.address - first : end - below->range.end(), "byte", "bytes"),
        is_before ? "before the start" : "past the end", (is_before ? above : below)->name));
  }
  return found;
}

}  // namespace kspy::replay
