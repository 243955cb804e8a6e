// The mirror: a copy of the GPU's memory on the host. The GPU hashes its pages, and only changed ones are
// read.
#pragma once

#include "log/content_store.h"
#include "log/headway.h"
#include "watch/device_reader.h"

namespace kspy::watch {

using wire::kPageBytes;

// A copy shares the pages, so it is cheap.
class MemoryMirror {
 public:
  struct Changes {
    std::vector<ByteRange> runs;  // In order. Fewer than 256 unchanged bytes in a row may be inside a run.
    std::vector<ByteRange> unreadable;
  };

  // A region starts as zeros, and replaces those that it overlaps. `id` is that of its allocation.
  void add_region(ByteRange range, std::uint64_t id) {
    erase_regions(range);
    regions_.assign(range.address, range.end(), {id, std::vector<std::uint64_t>(wire::pages_in(range.size))});
  }

  bool has_region(ByteRange range, std::uint64_t id) const {
    const Mirrored* region = regions_.find(range.address);
    return region != nullptr && region->id == id;
  }

  void remove_region(ByteRange range, std::uint64_t id) {
    if (has_region(range, id)) erase_regions(range);
  }

  bool covers(ByteRange range) { return has_all(regions_, range); }
  // Whether the last refresh() brought all of the range up to date.
  bool is_current(ByteRange range) { return has_all(current_, range); }
  std::uint64_t bytes_held() const { return pages_.size() * kPageBytes; }

  // Brings up to date the pages that these ranges touch. Throws CannotRead, as it does past `max_bytes_held`.
  Changes refresh(std::vector<ByteRange> ranges, DeviceReader& device, std::uint64_t max_bytes_held) {
    Changes changes;
    current_ = {};
    const std::vector<ByteRange> whole = whole_pages_of(std::move(ranges));
    const std::vector<std::vector<std::uint64_t>> hashes = device.hash_pages(whole);
    for (std::size_t index = 0; index < whole.size(); ++index) {
      if (hashes[index].empty()) {
        changes.unreadable.push_back(whole[index]);
      } else {
        update(whole[index], hashes[index], device, max_bytes_held, changes.runs);
      }
    }
    return changes;
  }

  // Calls `use` with the range's bytes, a piece at a time. What is in no region reads as zeros.
  void read(ByteRange range, auto use) const {
    while (range.size > 0) {
      const wire::Bytes rest = bytes_from(range.address);
      const wire::Bytes piece = rest.first(std::min(rest.size(), range.size));
      use(piece);
      ++log::Headway::of_thread()->pieces;
      range = {range.address + piece.size(), range.size - piece.size()};
    }
  }

  // Of a piece from read(). Most of a pool has no pages, and looking at each of its bytes would take minutes.
  static bool is_zeros(wire::Bytes piece) {
    return piece.data() == kZeros.data() || std::memcmp(piece.data(), kZeros.data(), piece.size()) == 0;
  }

  std::string hash_of(ByteRange range) const {
    log::ContentHasher hasher;
    read(range, [&](wire::Bytes piece) { hasher.add(piece); });
    return hasher.hash();
  }

 private:
  struct Mirrored {
    std::uint64_t id = 0;
    std::vector<std::uint64_t> hashes;  // The GPU's, of each page. That of zeros is 0.
  };

  static constexpr std::array<std::byte, kPageBytes> kZeros{};

  static bool has_all(auto& ranges, ByteRange range) {
    std::uint64_t reached = range.address;
    for (const auto& [begin, entry] : ranges.overlapping(range.address, range.end())) {
      if (begin <= reached) reached = entry.end;
    }
    return reached >= range.end();
  }

  // Gives a page new bytes, and adds the runs of words that have changed.
  void replace(std::uint64_t address, wire::Bytes bytes, std::vector<ByteRange>& runs) {
    // Buffers are aligned to at least this, so no run covers one that was left alone.
    constexpr std::uint64_t kBlockBytes = 256;
    constexpr std::uint64_t kWord = 4;
    auto& page = pages_[address];
    for (const ByteRange& run : changed_runs(page ? wire::Bytes(*page) : kZeros, bytes, kBlockBytes)) {
      const std::uint64_t begin = run.address / kWord * kWord;
      runs.push_back(
          {address + begin, std::min((run.end() + kWord - 1) / kWord * kWord, bytes.size()) - begin});
    }
    page = std::make_shared<std::vector<std::byte>>(bytes.begin(), bytes.end());
  }

  void erase_regions(ByteRange overlapped) {
    const auto gone = regions_.overlapping(overlapped.address, overlapped.end());
    if (gone.empty()) return;
    pages_.erase(pages_.lower_bound(gone.front().first), pages_.lower_bound(gone.back().second.end));
    regions_.erase(gone.front().first, gone.back().second.end);
  }

  // Each result lies in one region, and none overlap.
  std::vector<ByteRange> whole_pages_of(std::vector<ByteRange> ranges) {
    std::ranges::sort(ranges, {}, &ByteRange::address);
    std::vector<ByteRange> whole;
    for (const ByteRange& range : ranges) {
      for (const auto& [base, region] : regions_.overlapping(range.address, range.end())) {
        const std::uint64_t first_page = (std::max(range.address, base) - base) / kPageBytes;
        const std::uint64_t end =
            std::min(base + wire::pages_in(range.end() - base) * kPageBytes, region.end);
        std::uint64_t begin =
            std::max(base + first_page * kPageBytes, whole.empty() ? 0 : whole.back().end());
        for (; begin < end; begin = whole.back().end())
          whole.push_back({begin, std::min(end - begin, wire::kMaxHashedBytes)});
      }
    }
    return whole;
  }

  // Reads the pages whose hashes have changed. Neighbours come in one read.
  void update(ByteRange range, std::span<const std::uint64_t> hashes, DeviceReader& device,
              std::uint64_t max_bytes_held, std::vector<ByteRange>& runs) {
    const auto region = regions_.overlapping(range.address, range.end()).begin();
    const auto held =
        std::span(region->second.value.hashes).subspan((range.address - region->first) / kPageBytes);
    for (std::size_t first = 0, end = 0; first < hashes.size(); first = std::max(end, first + 1)) {
      const std::size_t limit = std::min(hashes.size(), first + wire::kBulkBytes / kPageBytes);
      for (end = first; end < limit && hashes[end] != held[end];) ++end;
      if (end == first) continue;
      if (bytes_held() > max_bytes_held) throw CannotRead("the memory in use is larger than --max-capture");
      const std::vector<std::byte> bytes = device.read(
          range.address + first * kPageBytes, std::min(end * kPageBytes, range.size) - first * kPageBytes);
      for (std::size_t index = first; index < end; ++index) {
        const std::uint64_t address = range.address + index * kPageBytes;
        const wire::Bytes rest = wire::Bytes(bytes).subspan((index - first) * kPageBytes);
        replace(address, rest.first(std::min(rest.size(), kPageBytes)), runs);
        held[index] = hashes[index];
        if (held[index] == 0) pages_.erase(address);
      }
    }
    current_.assign(range.address, range.end(), true);
  }

  // The rest of the page that holds `address`, or else zeros that end before the next page.
  wire::Bytes bytes_from(std::uint64_t address) const {
    const auto above = pages_.upper_bound(address);
    if (above != pages_.begin()) {
      const auto& [begin, page] = *std::prev(above);
      if (address - begin < page->size()) return wire::Bytes(*page).subspan(address - begin);
    }
    return wire::Bytes(kZeros).first(
        std::min(kZeros.size(), above != pages_.end() ? above->first - address : UINT64_MAX));
  }

  RangeMap<Mirrored> regions_;
  // Those that are not all zeros, by address.
  std::map<std::uint64_t, std::shared_ptr<const std::vector<std::byte>>> pages_;
  RangeMap<bool> current_;
};

}  // namespace kspy::watch
