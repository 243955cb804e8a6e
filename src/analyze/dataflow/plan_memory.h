// A run's memory as a plan sees it: addresses become buffers and offsets.
#pragma once

#include "analyze/dataflow/dataflow.h"
#include "analyze/dataflow/plan_lists.h"
#include "record/captured_memory.h"

namespace kspy::analyze::plan {

// What a plan has in the place of an address.
struct Place {
  std::size_t buffer = 0;
  std::uint64_t offset = 0;

  Json json() const { return {{"buffer", buffer}, {"offset", offset}}; }
};

// Buffers that shared memory in the run, at once or in turn, lie within one block. That keeps aliases, and
// what a kernel leaves unwritten, as they were. A buffer is listed when it is first asked for.
class Buffers {
 public:
  List listed;

  // Call these first: for each buffer of the log, and then for each region of the capture.
  void survey(const dataflow::Buffer& buffer) { merge({ByteRange(buffer), buffer}, 0); }
  // Regions that touch may be one array, mapped in parts.
  void survey(const record::Region& region) { merge({region.bytes()}, 1); }

  // Call this for each region in turn: an address can be a variable's for a time. `image` is that of the
  // variable's module, and is empty for other regions.
  void add_region(const record::Region& region, std::string_view image) {
    const ByteRange bytes = region.bytes();
    variables_.erase(bytes.address, bytes.end());
    if (!image.empty()) variables_.assign(bytes.address, bytes.end(), {bytes, std::nullopt, &region, image});
  }

  std::optional<Place> locate(std::uint64_t address) {
    const Block* block = block_at(address);
    if (block == nullptr) return std::nullopt;
    return Place{list(*block), address - block->address};
  }

  Place locate(const dataflow::Buffer& buffer, std::uint64_t address) {
    const Place start = locate(buffer.address).value();
    const std::uint64_t offset = address - buffer.address;
    if (const Block* block = block_at(buffer.address); block->only || block->variable != nullptr)
      return {start.buffer, start.offset + offset};
    const auto [entry, is_new] = listed_buffers_.try_emplace({buffer.id, buffer.address}, listed.size);
    if (is_new) list(kind_of(buffer), buffer.size, {{"log_id", buffer.id}, {"within", start.json()}});
    return {entry->second, offset};
  }

 private:
  struct Block : ByteRange {
    std::optional<dataflow::Buffer> only;  // Set if one of the log's buffers is all that the block ever held.
    const record::Region* variable = nullptr;
    std::string_view image;
  };

  static std::string_view kind_of(const dataflow::Buffer& buffer) {
    return buffer.is_tensor ? record::Buffer::kTensor : record::Buffer::kAllocation;
  }

  // An address just past a block's end counts, since that is how C++ ends an array.
  const Block* block_at(std::uint64_t address) const {
    for (const std::uint64_t byte : {address, address - 1}) {
      for (const Block* block : {variables_.find(byte), blocks_.find(byte)}) {
        if (block != nullptr) return block;
      }
    }
    return nullptr;
  }

  // Joins the block with all those that come within `reach` bytes of it.
  void merge(Block block, std::uint64_t reach) {
    const std::uint64_t first = block.address - std::min(reach, block.address);
    for (const auto& [begin, entry] : blocks_.overlapping(first, block.end() + reach)) {
      const Block& other = entry.value;
      const bool is_same = begin == block.address && other.size == block.size && block.only;
      if (is_same && other.only && other.only->id == block.only->id) return;
      const std::uint64_t start = std::min(begin, block.address);
      block = {{start, std::max(entry.end, block.end()) - start}};
    }
    blocks_.assign(block.address, block.end(), block);
  }

  void list(std::string_view kind, std::uint64_t size, const Json& more = Json::object()) {
    Json buffer = {{"id", listed.size}, {"kind", kind}, {"size", size}};
    buffer.update(more);
    listed.add(buffer);
  }

  std::size_t list(const Block& block) {
    const auto [entry, is_new] = listed_blocks_.try_emplace({block.variable, block.address}, listed.size);
    if (!is_new) return entry->second;
    if (const record::Region* variable = block.variable) {
      list("variable", block.size,
           {{"symbol", variable->symbol}, {"module", variable->module.value_or(0)}, {"image", block.image}});
    } else if (block.only) {
      list(kind_of(*block.only), block.size, {{"log_id", block.only->id}});
    } else {
      list("block", block.size);
    }
    return entry->second;
  }

  RangeMap<Block> blocks_, variables_;
  std::map<std::pair<const record::Region*, std::uint64_t>, std::size_t> listed_blocks_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::size_t> listed_buffers_;  // By id and address.
};

}  // namespace kspy::analyze::plan
