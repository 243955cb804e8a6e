#include "collect/buffer_map.h"

#include <algorithm>

namespace kspy::collect {
namespace {

// Freed buffers are forgotten when this many have gathered, so that memory does not grow with the run.
constexpr std::size_t kMaxFreed = 100'000;

}  // namespace

void Buffer::write(log::Text& text, std::uint64_t pointer) const {
  text << R"(,"buffer":{"id":)" << id;
  is_tensor ? text << R"(,"kind":"tensor","offset":)" : text << R"(,"kind":"allocation","offset":)";
  text << pointer - address << R"(,"size":)" << size;
  is_freed ? text << R"(,"freed":true})" : text << '}';
}

const Buffer* BufferMap::Level::find(std::uint64_t address) const {
  const auto above = ranges_.upper_bound(address);
  if (above == ranges_.begin()) return nullptr;
  const Range& range = std::prev(above)->second;
  return address < range.end ? &range.buffer : nullptr;
}

std::uint64_t BufferMap::Level::boundary_after(std::uint64_t address) const {
  const auto above = ranges_.upper_bound(address);
  if (above != ranges_.begin() && address < std::prev(above)->second.end) return std::prev(above)->second.end;
  return above != ranges_.end() ? above->first : UINT64_MAX;
}

std::vector<Buffer> BufferMap::Level::live() const {
  std::vector<Buffer> buffers;
  for (const auto& [begin, range] : ranges_) {
    if (!range.buffer.is_freed) buffers.push_back(range.buffer);
  }
  return buffers;
}

void BufferMap::Level::set_freed(Range& range, bool is_freed) {
  if (std::exchange(range.buffer.is_freed, is_freed) != is_freed) changed_.push_back(range.buffer);
}

void BufferMap::Level::clear(std::uint64_t begin, std::uint64_t end) {
  auto range = ranges_.upper_bound(begin);
  if (range != ranges_.begin() && std::prev(range)->second.end > begin) --range;
  while (range != ranges_.end() && range->first < end) {
    // A live buffer in the way has gone unseen, with its context.
    set_freed(range->second, true);
    if (range->second.end > end) ranges_.emplace_hint(std::next(range), end, range->second);
    range->second.end = begin;
    range = range->first < begin ? std::next(range) : ranges_.erase(range);
  }
}

void BufferMap::Level::add(const Buffer& buffer, std::uint64_t context) {
  const Range added{buffer.address + buffer.size, buffer, context};
  // An allocator mostly gives out the very block that it got back.
  if (const auto same = ranges_.find(buffer.address);
      same != ranges_.end() && same->second.end == added.end) {
    same->second = added;
    return;
  }
  clear(buffer.address, added.end);
  ranges_.emplace(buffer.address, added);
  if (ranges_.size() < sweep_at_ + kMaxFreed) return;
  std::erase_if(ranges_, [](const auto& range) { return range.second.buffer.is_freed; });
  sweep_at_ = ranges_.size();
}

void BufferMap::Level::free(std::uint64_t begin, std::uint64_t end) {
  for (auto range = ranges_.lower_bound(begin); range != ranges_.end() && range->first < end; ++range) {
    range->second.was_live = !range->second.buffer.is_freed;
    set_freed(range->second, true);
  }
}

void BufferMap::Level::undo_free(std::uint64_t begin, std::uint64_t end) {
  for (auto range = ranges_.lower_bound(begin); range != ranges_.end() && range->first < end; ++range) {
    set_freed(range->second, !range->second.was_live);
  }
}

void BufferMap::Level::free_all_of(std::uint64_t context, Level& inner) {
  for (auto& [begin, range] : ranges_) {
    if (context == 0 || range.context != context) continue;
    set_freed(range, true);
    inner.free(begin, range.end);
  }
}

void BufferMap::apply(const wire::MemoryEvent& event) {
  using enum wire::MemoryChange;
  changed_.clear();
  const std::uint64_t end = event.address + event.size;
  if (event.change == kFreed) return allocations_.free(event.address, event.address + 1);
  if (event.change == kTensorFreed) return tensors_.free(event.address, event.address + 1);
  if (event.change == kFreeRefused)
    return allocations_.undo_free(event.address, std::max(end, event.address + 1));
  if (event.change == kContextGone) return allocations_.free_all_of(event.context, tensors_);
  if (event.address == 0 || end <= event.address) return;
  if (event.change == kUnmapped) return allocations_.free(event.address, end);

  lowest_ = std::min(lowest_, event.address);
  highest_ = std::max(highest_, end);
  const bool is_tensor = event.change == kTensorAllocated;
  const Buffer buffer{++(event.change == kHostAllocated ? last_host_id_ : last_device_id_),
                      event.address,
                      event.size,
                      is_tensor,
                      false,
                      event.change == kGraphAllocated};
  if (!is_tensor) tensors_.clear(event.address, end);
  (is_tensor ? tensors_ : allocations_).add(buffer, event.context);
  changed_.push_back(buffer);
}

const Buffer* BufferMap::look_up(std::uint64_t address) const {
  const Buffer* tensor = tensors_.find(address);
  return tensor != nullptr ? tensor : allocations_.find(address);
}

}  // namespace kspy::collect
