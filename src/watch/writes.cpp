#include "watch/writes.h"

#include <set>

namespace kspy::watch {
namespace {

// Tables of pointers and descriptors are small, and would differ between any two runs.
std::string hash_without_addresses(ByteRange range, const BufferMap& buffers, const MemoryMirror& mirror) {
  if (range.size > wire::kPageBytes) return mirror.hash_of(range);
  std::vector<std::byte> bytes;
  mirror.read(range, [&](wire::Bytes piece) { bytes.insert(bytes.end(), piece.begin(), piece.end()); });
  for (std::uint64_t at = -range.address % decode::kAddressSize; at + decode::kAddressSize <= bytes.size();
       at += decode::kAddressSize) {
    const auto word = decode::load<std::uint64_t>(&bytes[at]);
    if (const Buffer* buffer = buffers.find(word))
      std::ranges::copy(wire::bytes_of(word - buffer->address), &bytes[at]);
  }
  return log::content_hash(bytes);
}

// The offset of the launch's pointer into that buffer that `address` is nearest behind.
std::optional<std::uint32_t> pointer_before(std::uint64_t address, const Buffer& buffer,
                                            const Launch& launch) {
  std::optional<std::uint32_t> nearest;
  for (const Binding& binding : launch.bindings) {
    const std::uint64_t pointer = launch.word_at(binding.offset);
    if (binding.buffer.id != buffer.id || pointer > address) continue;
    if (!nearest || pointer > launch.word_at(*nearest)) nearest = binding.offset;
  }
  return nearest;
}

}  // namespace

bool any_overlaps(const std::vector<ByteRange>& ranges, ByteRange other) {
  return std::ranges::any_of(ranges, [&](const ByteRange& range) { return range.overlaps(other); });
}

std::vector<std::uint64_t> pointers_of(std::span<const Launch> launches) {
  std::vector<std::uint64_t> pointers;
  for (const Launch& launch : launches) {
    for (const Binding& binding : launch.bindings) pointers.push_back(launch.word_at(binding.offset));
  }
  return pointers;
}

std::vector<ByteRange> buffers_of(std::span<const Launch> launches) {
  std::set<ByteRange> ranges;
  for (const Launch& launch : launches) {
    for (const Binding& binding : launch.bindings) ranges.insert(binding.buffer.range());
  }
  return {ranges.begin(), ranges.end()};
}

std::vector<ByteRange> own_ranges(const WatchedCall& call) {
  std::vector<ByteRange> ranges = buffers_of(call.launches);
  if (call.graph == nullptr) return ranges;
  for (const collect::GraphNode& node : call.graph->nodes) {
    const BoundTransfer& transfer = node.transfer;
    if (transfer.source_buffer) ranges.push_back(transfer.range_of(transfer.source));
    if (transfer.destination_buffer) ranges.push_back(transfer.range_of(transfer.destination));
  }
  return ranges;
}

std::vector<ByteRange> join_runs(const std::vector<ByteRange>& runs, const BufferMap& buffers,
                                 std::vector<std::uint64_t> pointers) {
  constexpr std::uint64_t kMaxGap = std::uint64_t{1} << 20;
  std::ranges::sort(pointers);
  std::vector<ByteRange> joined;
  std::uint64_t limit = 0;  // Where the last range must end.
  for (const ByteRange& run : runs) {
    for (std::uint64_t at = run.address; at < run.end(); at = joined.back().end()) {
      // Memory in no buffer is a module's variable, and what lies between two of those is not ours.
      const std::uint64_t max_gap = buffers.find(at) != nullptr ? kMaxGap : 1;
      if (at >= limit || at - joined.back().end() >= max_gap) {
        const auto pointer = std::ranges::upper_bound(pointers, at);
        limit = std::min(buffers.boundary_after(at), pointer != pointers.end() ? *pointer : UINT64_MAX);
        joined.push_back({at, 0});
      }
      joined.back().size = std::min(run.end(), limit) - joined.back().address;
    }
  }
  return joined;
}

void describe_writes(const std::vector<ByteRange>& changed, const WatchedCall& call, const BufferMap& buffers,
                     MemoryMirror& mirror, bool has_unwatched_work) {
  constexpr std::uint64_t kMaxHashedBuffer = std::uint64_t{256} << 20;
  std::map<std::uint64_t, std::string> hash_by_buffer;
  const auto hash_of = [&](const Buffer& buffer) -> std::string {
    if (buffer.size > kMaxHashedBuffer || !mirror.is_current(buffer.range())) return "";
    std::string& hash = hash_by_buffer[buffer.id];
    if (hash.empty()) hash = hash_without_addresses(buffer.range(), buffers, mirror);
    return hash;
  };
  Launch& launch =
      *std::ranges::find(call.launches.rbegin(), call.launches.rend(), true, &Launch::is_selected);
  collect::Observation& seen = launch.observe();
  const std::vector<ByteRange> own = own_ranges(call);
  std::vector<record::Write>& writes = seen.writes.emplace();
  for (const ByteRange& range : changed) {
    record::Write& write = writes.emplace_back(record::Write{{record::Address(range.address)}, range.size});
    write.hash = hash_without_addresses(range, buffers, mirror);
    const Buffer* buffer = buffers.find(range.address);
    if (buffer != nullptr) {
      write.buffer = buffer->describe(range.address);
      write.buffer_hash = hash_of(*buffer);
      if (call.graph == nullptr) write.param = pointer_before(range.address, *buffer, launch);
    }
    if (write.param) continue;
    write.indirect = !any_overlaps(own, range);
    write.inferred = (buffer != nullptr && buffer->is_host()) || (write.indirect && has_unwatched_work);
  }
  if (call.graph != nullptr) {
    seen.writes_of = "graph";
    return;
  }
  for (const auto& [offset, buffer] : launch.bindings) {
    if (!buffer.is_freed) seen.pointers[offset].hash = hash_of(buffer);
  }
}

void mark_unhashed(std::span<Launch> launches, const std::string& reason) {
  for (Launch& launch : launches) {
    record::Observation& seen = launch.observe();
    if (std::exchange(seen.unhashed, true) || seen.skipped.ends_with(reason)) continue;
    seen.skipped += (seen.skipped.empty() ? "" : "; ") + ("writes were not seen: " + reason);
  }
}

}  // namespace kspy::watch
