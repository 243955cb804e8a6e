// The memory that some launches can reach: by their arguments, and by the pointers that are stored there.
#pragma once

#include <set>

#include "base/ranges.h"
#include "watch/memory_mirror.h"
#include "watch/part.h"

namespace kspy::watch {

// What one pointer leads to.
struct Lead {
  Buffer buffer;
  ByteRange span = buffer.range();       // A replay has memory for this.
  std::vector<ByteRange> used = {span};  // The launch is taken to read only these.
  std::uint64_t tensor_bytes = 0;        // 0 unless its tensor is known for sure.
  bool may_hold_pointers = true;
  bool is_stored = false;  // The pointer is in memory or has no type, so it may be stale.

  // A buffer that is not much larger is read whole, so that a write beside the tensor can be captured too.
  bool is_read_whole() const {
    return buffer.size <= (used.size() > 1 ? 4 * tensor_bytes : span.size) + (std::uint64_t{16} << 20);
  }
};

// It gives the mirror those buffers for as long as it lives. The members throw CannotRead.
class Reach {
 public:
  Reach(const BufferMap& buffers, MemoryMirror& mirror) : buffers_(buffers), mirror_(mirror) {}
  Reach(const Reach&) = delete;
  Reach& operator=(const Reach&) = delete;
  ~Reach();

  // A GEMM's first kernel finds only what earlier work has left in its workspace.
  void add(const Launch& launch, bool begins_gemm);
  void add(const BoundTransfer& transfer);

  // Adds what the words of these ranges point to. The mirror must have them.
  void add_pointers_in(const std::vector<ByteRange>& ranges);

  // Reads all that has been added into the mirror, and all that it points to.
  void follow(DeviceReader& device, std::uint64_t max_bytes_held);

  const std::vector<Lead>& leads() const { return leads_; }
  const std::vector<ByteRange>& mirrored() const { return mirrored_; }
  std::vector<ByteRange> regions();  // All of their buffers, in order.
  // Those that the GPU cannot read. They are not among leads().
  const std::vector<Lead>& unreadable() const { return unreadable_; }

  // The first page that has changed since follow(), in those parts of the buffers that the mirror lacks.
  std::optional<std::uint64_t> find_change_outside(DeviceReader& device);

 private:
  void add(Lead lead);
  void add_whole(const Buffer& buffer, bool is_stored);
  std::optional<ByteRange> range_by_code(const Launch& launch, std::uint64_t pointer);
  void add_shapeless(const Launch& launch, std::uint64_t pointer, const Buffer& buffer, bool is_stored);
  void add_untyped(const Launch& launch);
  bool add_operands(const Gemm& gemm, std::uint64_t pointer, const Buffer& buffer);

  const BufferMap& buffers_;
  MemoryMirror& mirror_;
  std::vector<Lead> leads_, unreadable_;
  std::set<std::uint64_t> whole_;  // The ids of the buffers that are used whole.
  RangeMap<bool> regions_;         // Of the mirror.
  // For each pointer of the launch that is being added, once one has needed it.
  std::optional<std::vector<std::optional<ByteRange>>> by_code_;
  std::vector<ByteRange> mirrored_, only_hashed_;
  std::vector<std::vector<std::uint64_t>> hashes_;  // Of only_hashed_.
};

}  // namespace kspy::watch
