// Which launch, copy or memset last wrote each byte, so that a bad value can be traced to where it began.
#pragma once

#include "watch/device_reader.h"
#include "watch/scans.h"

namespace kspy::watch {

struct Source;

// Whatever wrote bad values, or may have.
struct Writer {
  std::string_view kind;  // The type of its record.
  std::uint64_t seq = 0;  // Of the launch, or of the next one.
  std::string_view what;  // For a copy or a memset, in words.
  std::shared_ptr<const Launch> launch;
  std::string why_unchecked;
  BySort<std::shared_ptr<Source>> sources;
  bool is_awaiting_reader = false;  // See Source::unread.
  bool has_garbage = false;         // They are most likely what torch.empty left.

  // Orders launches, and the copies between them.
  std::uint64_t step() const { return 2 * seq + (launch ? 1 : 0); }
  bool has_source() const { return sources[kNan] || sources[kInfinity]; }
};

struct Write {
  std::shared_ptr<Writer> writer;  // If null and certain, something has written only good values.
  bool is_certain = false;         // Otherwise the writer was only given these bytes.

  bool is_clean() const { return !writer && is_certain; }
};

class LastWriters {
 public:
  void add(ByteRange range, const Write& write) {
    // In a loop, most launches write good values over good ones.
    const auto earlier = writes_.overlapping(range.address, range.end());
    if (const auto first = earlier.begin();
        write.is_clean() && first != earlier.end() && first->first <= range.address &&
        first->second.end >= range.end() && first->second.value.is_clean())
      return;
    writes_.assign(range.address, range.end(), write);
  }

  void add(const BoundTransfer& transfer, std::uint64_t next_seq) {
    if (!transfer.destination_buffer || transfer.is_empty()) return;
    const bool is_on_device = transfer.source_buffer && !transfer.source_buffer->is_host();
    const ByteRange target = transfer.range_of(transfer.destination);
    const bool is_dense = target.size == transfer.size * transfer.rows * transfer.slices;
    if (transfer.is_memset() && transfer.value == 0) return is_dense ? add(target, {nullptr, true}) : void();
    const std::string_view what = transfer.is_memset() ? "a memset"
                                  : is_on_device       ? "a copy on the GPU"
                                                       : "a copy from the host";
    // A copy makes no values, so its source's writers are the ones to name.
    if (is_on_device && target.size == transfer.size) {
      for (const auto& [piece, write] : writes_.pieces({transfer.source.address, transfer.size}))
        add({target.address + (piece.address - transfer.source.address), piece.size}, write);
      return;
    }
    const auto writer = std::make_shared<Writer>(Writer{transfer.kind(), next_seq, what});
    // What is offloaded to pinned memory comes back with its sources, as when Inductor tunes a kernel.
    if (transfer.source_buffer) {
      const Write source = find(transfer.range_of(transfer.source));
      if (source.writer) writer->sources = source.writer->sources;
    }
    add(target, {writer, is_dense && !writer->has_source()});
  }

  // Gives the write to those pieces of the range for whose present write `yields` holds.
  void add_where(ByteRange range, const Write& write, bool (*yields)(const Write&)) {
    for (const auto& [piece, present] : writes_.pieces(range)) {
      if (yields(present)) add(piece, write);
    }
  }

  // A scan has found only good values there.
  void clear(ByteRange range) {
    const auto has_writer = [](const auto& entry) { return entry.second.value.writer != nullptr; };
    if (std::ranges::any_of(writes_.overlapping(range.address, range.end()), has_writer))
      add_where(range, {nullptr, true}, [](const Write& write) { return write.writer != nullptr; });
  }

  // Nothing has written a new buffer's bytes yet.
  void add_buffer(const Buffer& buffer) {
    writes_.erase(buffer.address, buffer.address + buffer.size);
    if (buffer.is_tensor) last_tensor_id_ = std::max(last_tensor_id_, buffer.id);
  }

  // That launch may have written anywhere.
  void add_unwatched(std::uint64_t seq) {
    unwatched_id_ = last_tensor_id_;
    unwatched_step_ = std::max(unwatched_step_, 2 * seq + 1);
  }

  bool is_sure(const Write& write) const {
    return write.writer && write.is_certain && unwatched_step_ <= write.writer->step();
  }

  // Whether the buffer's bytes that have no writer still hold what the allocator left there. The host can
  // write memory of other kinds unseen.
  bool has_seen_all_writes(const Buffer& buffer) const {
    return buffer.is_tensor && buffer.id > unwatched_id_;
  }

  bool is_clean(ByteRange range) {
    return std::ranges::all_of(writes_.pieces(range),
                               [](const auto& piece) { return piece.second.is_clean(); });
  }

  // The range's first write that has a source, or else that of its first byte.
  Write find(ByteRange range) {
    for (const auto& [begin, entry] : writes_.overlapping(range.address, range.end())) {
      if (entry.value.writer && entry.value.writer->has_source()) return entry.value;
    }
    const Write* first = writes_.find(range.address);
    return first != nullptr ? *first : Write();
  }

  // Those that surely left a bad value in the range. What a launch has surely written starts with one.
  std::vector<std::shared_ptr<Writer>> starting_in(ByteRange range) {
    std::vector<std::shared_ptr<Writer>> found;
    for (const auto& [begin, entry] : writes_.overlapping(range.address, range.end())) {
      if (begin >= range.address && entry.value.writer && entry.value.is_certain)
        found.push_back(entry.value.writer);
    }
    return found;
  }

 private:
  RangeMap<Write> writes_;
  std::uint64_t last_tensor_id_ = 0;
  std::uint64_t unwatched_id_ = 0;
  std::uint64_t unwatched_step_ = 0;
};

}  // namespace kspy::watch
