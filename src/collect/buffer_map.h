// Which buffer an address is in: a framework's tensor if one is known there, else the driver's allocation.
#pragma once

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <span>

#include "base/ranges.h"
#include "record/records.h"
#include "wire/events.h"

namespace kspy::collect {

// Pinned memory is counted apart, because data loaders pin it on a thread whose timing varies from run to
// run.
constexpr std::uint64_t kHostIdsFrom = 1'000'000'000'000;

struct Stack;

// Under --check, what all copies of a Buffer learn together. A graph's outlives the map's.
struct Lifetime {
  std::shared_ptr<Stack> allocated_by, freed_by;
  bool is_stream_ordered = false;
};

struct Buffer {
  std::uint64_t id = 0;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  bool is_tensor = false;
  bool is_freed = false;
  bool is_graph_owned = false;
  std::uint32_t reservation = 0;  // Mappings share one if each took the place of the last. 0 if not mapped.
  // The `seq` of the first launch that was given a pointer into the buffer, outside a graph.
  mutable std::uint64_t first_use = UINT64_MAX;
  // Under --check-bounds, as far as the tensors reach that it was allocated for.
  mutable std::uint64_t made_bytes = 0;
  mutable bool is_exported = false;  // Another process may write the allocation.
  std::shared_ptr<Lifetime> lifetime = nullptr;

  bool is_host() const { return id > kHostIdsFrom; }

  ByteRange range() const { return {address, size}; }
  // The `buffer` field of a pointer into this buffer.
  record::Buffer describe(std::uint64_t pointer) const {
    return {id, is_tensor ? record::Buffer::kTensor : record::Buffer::kAllocation, pointer - address, size,
            is_freed};
  }
};

class BufferMap {
 public:
  BufferMap() = default;
  BufferMap(const BufferMap&) = delete;
  BufferMap& operator=(const BufferMap&) = delete;

  // `lifetime` is for the buffer that the event makes.
  void apply(const wire::MemoryEvent& event, std::shared_ptr<Lifetime> lifetime = nullptr);

  // A freed buffer is found until its memory is given out again. Valid until the next change. It updates a
  // cache, so two threads must not call it at once.
  const Buffer* find(std::uint64_t address) const {
    // Most words that a scan tries are nowhere near.
    return address >= lowest_ && address < highest_ ? look_up(address) : nullptr;
  }

  // The driver's allocation, even where it has tensors.
  const Buffer* find_allocation(std::uint64_t address) const { return allocations_.find(address); }
  // From the first byte that any buffer has had to the last.
  ByteRange extent() const { return {lowest_, highest_ - lowest_}; }

  // PyTorch's allocator has given the buffer out, and has not had it back. A graph's pool does not count.
  bool is_allocated_tensor(const Buffer& buffer) const {
    const Buffer* present = tensors_.find(buffer.address);
    return present != nullptr && present->id == buffer.id && !present->is_freed;
  }

  // False if the driver is known to have no memory for some of the range, as a tensor can outlast it.
  bool is_mapped(ByteRange range) const;

  // What has become of the buffer that a graph's pointer had when the graph was built.
  Buffer revisit(const Buffer& captured, std::uint64_t pointer) const;

  // Changes whenever revisit() may answer differently for a buffer that existed at the last note_graph().
  std::uint64_t graph_epoch() const { return graph_epoch_; }
  void note_graph();

  // A graph that does not free its own memory allocates it again, at the same address, at each launch.
  void keep_with_graph(const Buffer& buffer) { kept_with_graphs_.insert(buffer.id); }
  void allocate_again(const Buffer& buffer);

  // The next address at which find() may give another answer.
  std::uint64_t boundary_after(std::uint64_t address) const {
    return std::min(tensors_.boundary_after(address), allocations_.boundary_after(address));
  }
  std::vector<Buffer> live_allocations() const { return allocations_.live(); }
  // The buffers that the last event made, freed or brought back.
  std::span<const Buffer> changed() const { return changed_; }

 private:
  // Ranges that do not overlap. A freed buffer keeps those of its bytes that have not been reused.
  class Level {
   public:
    explicit Level(std::vector<Buffer>& changed) : changed_(changed) { recent_.fill(ranges_.end()); }

    const Buffer* find(std::uint64_t address) const;
    std::uint64_t boundary_after(std::uint64_t address) const;
    std::vector<Buffer> live() const;
    void add(const Buffer& buffer, std::uint64_t context);
    void clear(std::uint64_t begin, std::uint64_t end);
    void free(std::uint64_t begin, std::uint64_t end);
    void undo_free(std::uint64_t begin, std::uint64_t end);
    // Tensors count as freed while their memory is unmapped.
    void set_unmapped(std::uint64_t begin, std::uint64_t end, bool is_unmapped);
    void forget_freed(std::uint64_t begin, std::uint64_t end);
    void forget_reservation(std::uint64_t begin, std::uint64_t end);
    // The reservation of a buffer in the range, or 0.
    std::uint32_t reservation_in(std::uint64_t begin, std::uint64_t end) const;
    // Frees the context's buffers, and what `inner` has within them.
    void free_all_of(std::uint64_t context, Level& inner);

   private:
    struct Range {
      std::uint64_t end;
      Buffer buffer;
      std::uint64_t context;
      bool was_live = false;  // Before the latest attempt to free it.
      bool is_unmapped = false;
    };

    using Ranges = std::map<std::uint64_t, Range>;  // By their starts.
    static constexpr int kRecentBits = 11;

    // The range that has the address, or else the next one.
    Ranges::iterator first_to_reach(std::uint64_t address) const;
    auto starting_in(std::uint64_t begin, std::uint64_t end) {
      auto first = first_to_reach(begin);
      if (first != ranges_.end() && first->first < begin) ++first;
      return std::ranges::subrange(first, ranges_.end()) |
             std::views::take_while([end](const auto& range) { return range.first < end; });
    }
    Ranges::iterator& recent_at(std::uint64_t start) const {
      return recent_[start * 0x9E3779B97F4A7C15 >> (64 - kRecentBits)];
    }
    Ranges::iterator erase(Ranges::iterator range);
    // `range` is the first to reach `begin`. Returns the one behind the cleared bytes.
    Ranges::iterator clear_from(Ranges::iterator range, std::uint64_t begin, std::uint64_t end);
    void set_freed(Range& range, bool is_freed);

    std::vector<Buffer>& changed_;
    mutable Ranges ranges_;  // So that one search serves const and other members.
    // Most pointers are to the start of a range, and searching would take a tenth of the collector's time.
    mutable std::array<Ranges::iterator, 1 << kRecentBits> recent_;
    std::size_t sweep_at_ = 0;
  };

  const Buffer* look_up(std::uint64_t address) const;
  void change(const wire::MemoryEvent& event);
  void add_tensor(const wire::MemoryEvent& event);
  void add_allocation(const wire::MemoryEvent& event);
  void add_to_graph_pool(const Buffer& tensor);
  void end_graph_capture(const wire::MemoryEvent& event);
  void follow_executable(const wire::MemoryEvent& event);

  std::shared_ptr<Lifetime> next_lifetime_;
  std::vector<Buffer> changed_;
  Level tensors_{changed_};
  Level allocations_{changed_};
  // The memory of PyTorch's graph pools, which graphs go on using after the allocator has freed it. Each
  // range has its latest tensor, or nothing if tensors of different extents have had it.
  RangeMap<std::optional<Buffer>> graph_pools_;
  std::set<std::uint64_t> pool_streams_;
  bool has_compiled_graphs_ = false;
  // The ids of the tensors that a capture allocated: the open one, each CUgraph's, and each executable's.
  ByteRange ids_of_graph_capture_;
  std::map<std::uint64_t, ByteRange> ids_by_graph_;
  std::map<std::uint64_t, ByteRange> ids_by_executable_;
  RangeMap<bool> orphans_;  // Ids whose graph has been destroyed, and so holds their memory no longer.
  std::set<std::uint64_t> kept_with_graphs_;  // Ids.
  std::uint64_t graph_epoch_ = 0;
  std::uint64_t last_id_in_graphs_ = 0;
  std::uint32_t last_reservation_ = 0;
  std::uint64_t lowest_ = UINT64_MAX;
  std::uint64_t highest_ = 0;
  std::uint64_t last_device_id_ = 0;
  std::uint64_t last_host_id_ = kHostIdsFrom;
};

// A copy or a memset, with the buffers that it had when it was made, or when its graph was.
struct BoundTransfer : wire::Transfer {
  BoundTransfer() = default;
  BoundTransfer(const wire::Transfer& transfer, const BufferMap& buffers);

  std::string_view kind() const { return is_memset() ? record::Memset::kType : record::Copy::kType; }
  ByteRange range_of(const wire::TransferSide& side) const { return {side.address, extent(side)}; }
  record::Transfer describe() const;

  std::optional<Buffer> destination_buffer;
  std::optional<Buffer> source_buffer;
};

}  // namespace kspy::collect
