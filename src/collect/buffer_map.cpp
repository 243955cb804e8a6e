#include "collect/buffer_map.h"

#include <utility>

namespace kspy::collect {
namespace {

// Freed buffers are forgotten when this many have gathered, so that memory does not grow with the run.
constexpr std::size_t kMaxFreed = 100'000;

}  // namespace

BufferMap::Level::Ranges::iterator BufferMap::Level::first_to_reach(std::uint64_t address) const {
  if (const auto recent = recent_at(address); recent != ranges_.end() && recent->first == address)
    return recent;
  const auto above = ranges_.upper_bound(address);
  if (above == ranges_.begin()) return above;
  const auto below = std::prev(above);
  return address < below->second.end ? recent_at(below->first) = below : above;
}

BufferMap::Level::Ranges::iterator BufferMap::Level::erase(Ranges::iterator range) {
  recent_at(range->first) = ranges_.end();
  return ranges_.erase(range);
}

const Buffer* BufferMap::Level::find(std::uint64_t address) const {
  const auto range = first_to_reach(address);
  return range != ranges_.end() && range->first <= address ? &range->second.buffer : nullptr;
}

std::uint64_t BufferMap::Level::boundary_after(std::uint64_t address) const {
  const auto range = first_to_reach(address);
  if (range == ranges_.end()) return UINT64_MAX;
  return range->first <= address ? range->second.end : range->first;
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
  clear_from(first_to_reach(begin), begin, end);
}

BufferMap::Level::Ranges::iterator BufferMap::Level::clear_from(Ranges::iterator range, std::uint64_t begin,
                                                                std::uint64_t end) {
  while (range != ranges_.end() && range->first < end) {
    // A live buffer in the way has gone unseen, with its context.
    set_freed(range->second, true);
    if (range->second.end > end) ranges_.emplace_hint(std::next(range), end, range->second);
    range->second.end = begin;
    range = range->first < begin ? std::next(range) : erase(range);
  }
  return range;
}

void BufferMap::Level::add(const Buffer& buffer, std::uint64_t context) {
  const Range added{buffer.address + buffer.size, buffer, context};
  const auto first = first_to_reach(buffer.address);
  // An allocator mostly gives out the very block that it got back.
  if (first != ranges_.end() && first->first == buffer.address && first->second.end == added.end) {
    first->second = added;
    return;
  }
  recent_at(buffer.address) =
      ranges_.emplace_hint(clear_from(first, buffer.address, added.end), buffer.address, added);
  if (ranges_.size() < sweep_at_ + kMaxFreed) return;
  std::erase_if(ranges_, [](const auto& entry) {
    const Range& range = entry.second;
    return range.buffer.is_freed && range.buffer.reservation == 0 && !range.is_unmapped;
  });
  recent_.fill(ranges_.end());
  sweep_at_ = ranges_.size();
}

void BufferMap::Level::free(std::uint64_t begin, std::uint64_t end) {
  for (auto& [start, range] : starting_in(begin, end)) {
    range.was_live = !range.buffer.is_freed;
    range.is_unmapped = false;
    set_freed(range, true);
  }
}

void BufferMap::Level::undo_free(std::uint64_t begin, std::uint64_t end) {
  for (auto& [start, range] : starting_in(begin, end)) set_freed(range, !range.was_live);
}

void BufferMap::Level::set_unmapped(std::uint64_t begin, std::uint64_t end, bool is_unmapped) {
  for (auto& [start, range] : starting_in(begin, end)) {
    if (is_unmapped ? range.buffer.is_freed : !range.is_unmapped) continue;
    range.is_unmapped = is_unmapped;
    set_freed(range, is_unmapped);
  }
}

void BufferMap::Level::forget_freed(std::uint64_t begin, std::uint64_t end) {
  for (auto range = first_to_reach(begin); range != ranges_.end() && range->first < end;)
    range = range->second.buffer.is_freed ? erase(range) : std::next(range);
}

void BufferMap::Level::forget_reservation(std::uint64_t begin, std::uint64_t end) {
  for (auto& [start, range] : starting_in(begin, end)) range.buffer.reservation = 0;
}

std::uint32_t BufferMap::Level::reservation_in(std::uint64_t begin, std::uint64_t end) const {
  const Buffer* buffer = find(begin);
  if (const std::uint64_t next = boundary_after(begin); buffer == nullptr && next < end) buffer = find(next);
  return buffer != nullptr ? buffer->reservation : 0;
}

void BufferMap::Level::free_all_of(std::uint64_t context, Level& inner) {
  for (auto& [begin, range] : ranges_) {
    if (context == 0 || range.context != context) continue;
    set_freed(range, true);
    inner.free(begin, range.end);
  }
}

void BufferMap::add_to_graph_pool(const Buffer& tensor) {
  const std::uint64_t end = tensor.address + tensor.size;
  const bool is_alone =
      std::ranges::all_of(graph_pools_.overlapping(tensor.address, end), [&](const auto& entry) {
        const std::optional<Buffer>& earlier = entry.second.value;
        return earlier && earlier->address == tensor.address && earlier->size == tensor.size;
      });
  // What is left of an earlier tensor on either side is still its own.
  graph_pools_.assign(tensor.address, end, is_alone ? std::optional(tensor) : std::nullopt);
}

void BufferMap::add_tensor(const wire::MemoryEvent& event) {
  const Buffer tensor{.id = ++last_device_id_,
                      .address = event.address,
                      .size = event.size,
                      .is_tensor = true,
                      .lifetime = std::move(next_lifetime_)};
  const std::uint64_t end = tensor.address + tensor.size;
  const bool is_captured = event.change == wire::MemoryChange::kTensorCaptured;
  if (is_captured) {
    if (ids_of_graph_capture_.size == 0) ids_of_graph_capture_.address = tensor.id;
    ids_of_graph_capture_.size = tensor.id + 1 - ids_of_graph_capture_.address;
  }
  if (is_captured || pool_streams_.contains(event.context)) {
    add_to_graph_pool(tensor);
  } else if (!has_compiled_graphs_ && !graph_pools_.overlapping(tensor.address, end).empty()) {
    // The memory has left its pool. Not so under torch.compile, which restores a pool by allocating all of
    // it, on whatever stream.
    graph_pools_.erase(tensor.address, end);
    ++graph_epoch_;
  }
  tensors_.add(tensor, 0);
  changed_.push_back(tensor);
}

// torch.compile starts its pool with an empty capture, which holds the pool for all its later graphs, and it
// keeps that stream for what it puts into the pool.
void BufferMap::end_graph_capture(const wire::MemoryEvent& event) {
  const ByteRange ids = std::exchange(ids_of_graph_capture_, {});
  ids_by_graph_.erase(event.address);
  if (pool_streams_.contains(event.context)) {
    has_compiled_graphs_ = true;
  } else if (event.size == 0 && event.context != 0) {
    pool_streams_.insert(event.context);
  } else if (event.address != 0 && ids.size > 0) {
    ids_by_graph_[event.address] = ids;
  }
}

void BufferMap::follow_executable(const wire::MemoryEvent& event) {
  if (const auto gone = ids_by_executable_.extract(event.context)) {
    const ByteRange ids = gone.mapped();
    if (std::ranges::none_of(ids_by_executable_, [&](const auto& other) { return other.second == ids; }))
      orphans_.assign(ids.address, ids.end(), true);
  }
  if (const auto graph = ids_by_graph_.find(event.address); graph != ids_by_graph_.end()) {
    ids_by_executable_[event.context] = graph->second;
    orphans_.erase(graph->second.address, graph->second.end());
  }
}

void BufferMap::add_allocation(const wire::MemoryEvent& event) {
  using enum wire::MemoryChange;
  const std::uint64_t end = event.address + event.size;
  Buffer buffer{.id = ++(event.change == kHostAllocated ? last_host_id_ : last_device_id_),
                .address = event.address,
                .size = event.size,
                .is_graph_owned = event.change == kGraphAllocated,
                .reservation = event.change == kMapped ? allocations_.reservation_in(event.address, end) : 0,
                .lifetime = std::move(next_lifetime_)};
  const bool is_mapped_again = buffer.reservation != 0;
  if (!is_mapped_again) {
    if (event.change == kMapped) buffer.reservation = ++last_reservation_;
    tensors_.clear(event.address, end);
    graph_pools_.erase(event.address, end);
  }
  allocations_.add(buffer, event.context);
  changed_.push_back(buffer);
  if (is_mapped_again) tensors_.set_unmapped(event.address, end, false);
}

void BufferMap::change(const wire::MemoryEvent& event) {
  using enum wire::MemoryChange;
  const std::uint64_t end = event.address + event.size;
  switch (event.change) {
    case kFreed: return allocations_.free(event.address, event.address + 1);
    case kTensorFreed: return tensors_.free(event.address, event.address + 1);
    case kContextGone: return allocations_.free_all_of(event.context, tensors_);
    case kReservationFreed: return allocations_.forget_reservation(event.address, end);
    case kUnmapped:
      tensors_.set_unmapped(event.address, end, true);
      return allocations_.free(event.address, end);
    case kFreeRefused:
      allocations_.undo_free(event.address, std::max(end, event.address + 1));
      return tensors_.set_unmapped(event.address, end, false);
    case kForeign:
      tensors_.forget_freed(event.address, end);
      return allocations_.forget_freed(event.address, end);
    case kCaptureEnded: return end_graph_capture(event);
    case kInstantiated:
    case kExecutableGone: return follow_executable(event);
    default: break;
  }
  if (event.address == 0 || end <= event.address) return;
  lowest_ = std::min(lowest_, event.address);
  highest_ = std::max(highest_, end);
  event.change == kTensorAllocated || event.change == kTensorCaptured ? add_tensor(event)
                                                                      : add_allocation(event);
}

void BufferMap::apply(const wire::MemoryEvent& event, std::shared_ptr<Lifetime> lifetime) {
  next_lifetime_ = std::move(lifetime);
  changed_.clear();
  change(event);
  const auto may_be_in_graph = [&](const Buffer& buffer) {
    return !buffer.is_tensor || buffer.id <= last_id_in_graphs_;
  };
  if (std::ranges::any_of(changed_, may_be_in_graph)) ++graph_epoch_;
}

const Buffer* BufferMap::look_up(std::uint64_t address) const {
  const Buffer* tensor = tensors_.find(address);
  if (tensor == nullptr) return allocations_.find(address);
  const std::optional<Buffer>* pooled = tensor->is_freed ? graph_pools_.find(address) : nullptr;
  if (pooled == nullptr || orphans_.find(tensor->id) != nullptr) return tensor;
  // torch.compile makes tensors of this memory without its allocator, so they are live while the pool is.
  const Buffer* segment = allocations_.find(address);
  if (segment == nullptr || segment->is_freed) return tensor;
  return *pooled ? &**pooled : segment;
}

bool BufferMap::is_mapped(ByteRange range) const {
  for (std::uint64_t at = range.address; at < range.end(); at = allocations_.boundary_after(at)) {
    const Buffer* allocation = allocations_.find(at);
    // An allocator may get its memory in a way that kspy does not see.
    if (allocation == nullptr) return at == range.address;
    if (allocation->is_freed) return false;
  }
  return true;
}

Buffer BufferMap::revisit(const Buffer& captured, std::uint64_t pointer) const {
  if (captured.is_graph_owned) return captured;
  const Buffer* allocation = allocations_.find(pointer);
  const bool has_memory = allocation != nullptr && !allocation->is_freed;
  if (has_memory && captured.reservation != 0 && captured.reservation == allocation->reservation)
    return *allocation;
  const Buffer* present = captured.is_tensor ? tensors_.find(pointer) : allocation;
  const bool is_same = present != nullptr && present->id == captured.id && !present->is_freed;
  const bool is_pooled = captured.is_tensor && has_memory && graph_pools_.find(pointer) != nullptr &&
                         orphans_.find(captured.id) == nullptr;
  Buffer buffer = captured;
  buffer.is_freed = !is_pooled && (!is_same || (allocation != nullptr && !has_memory));
  return buffer;
}

void BufferMap::note_graph() {
  last_id_in_graphs_ = last_device_id_;
  ++graph_epoch_;
}

void BufferMap::allocate_again(const Buffer& buffer) {
  const Buffer* present = allocations_.find(buffer.address);
  if (kept_with_graphs_.contains(buffer.id) && (present == nullptr || present->is_freed))
    allocations_.add(buffer, 0);
}

BoundTransfer::BoundTransfer(const wire::Transfer& transfer, const BufferMap& buffers)
    : wire::Transfer(transfer) {
  // Pageable memory can be where a freed buffer was.
  const auto bind = [&](const wire::TransferSide& side) {
    const Buffer* buffer = buffers.find(side.address);
    return buffer != nullptr && (!buffer->is_freed || side.is_host == 0) ? std::optional(*buffer)
                                                                         : std::nullopt;
  };
  destination_buffer = bind(destination);
  if (!is_memset()) source_buffer = bind(source);
}

record::Transfer BoundTransfer::describe() const {
  const auto describe_side = [this](const wire::TransferSide& side, const std::optional<Buffer>& buffer) {
    record::Side described;
    described.value = record::Address(side.address);
    if (buffer) described.buffer = buffer->describe(side.address);
    described.on_host = side.is_host != 0 || (buffer && buffer->is_host());
    if (side.array != 0) described.cuda_array = record::Address(side.array);
    if (side.array == 0 && rows > 1) described.pitch = side.pitch;
    if (side.array == 0 && slices > 1) described.slice_pitch = side.slice_pitch;
    return described;
  };
  record::Transfer transfer{.destination = describe_side(destination, destination_buffer), .size = size};
  if (rows > 1) transfer.rows = rows;
  if (slices > 1) transfer.slices = slices;
  if (is_memset()) {
    transfer.value = value;
    transfer.element_size = element_size;
  } else {
    transfer.source = describe_side(source, source_buffer);
  }
  return transfer;
}

}  // namespace kspy::collect
