#include "watch/bounds/guards.h"

#include "base/ranges.h"
#include "watch/finite/plan.h"
#include "watch/launch_data.h"
#include "watch/part.h"

namespace kspy::watch {
namespace {

using collect::PointerTensor, collect::SeenTensor, record::Argument;

constexpr std::uint64_t kLongestGuard = std::uint64_t{128} << 10;
constexpr std::uint64_t kBehindPerBefore = 4;  // Most kernels that go wrong run on past the end.
constexpr std::uint64_t kTableBytes = 4096;
constexpr std::string_view kMayBePool = "a pointer is to the middle of an allocation, which may be a pool";

std::uint64_t rounded_end(const Buffer& allocation) {
  return round_up(allocation.range().end(), wire::kAllocationGrain);
}

bool holds(ByteRange range, std::uint64_t address) { return address - range.address < range.size; }

ByteRange between(std::uint64_t begin, std::uint64_t end) { return {begin, end - begin}; }

// The host writes its memory at any time, and a graph's exists only while the graph says so.
bool can_be_guarded(const Buffer* buffer) {
  return buffer != nullptr && !buffer->is_freed && !buffer->is_host() && !buffer->is_graph_owned;
}

// Mapped memory beside any other belongs to a library such as NCCL, whose peers write it.
bool continues(const Buffer* next, const Buffer& allocation) {
  return can_be_guarded(next) && (next->reservation != 0) == (allocation.reservation != 0);
}

// The part of `wanted` that can be read with no gap from the allocation on.
ByteRange mapped_part(const BufferMap& buffers, const Buffer& allocation, ByteRange wanted) {
  std::uint64_t begin = allocation.address, end = rounded_end(allocation);
  for (const Buffer* next = nullptr;
       end < wanted.end() && continues(next = buffers.find_allocation(end), allocation);)
    end = rounded_end(*next);
  for (const Buffer* next = nullptr;
       begin > wanted.address &&
       continues(next = buffers.find_allocation(begin - wire::kAllocationGrain), allocation) &&
       rounded_end(*next) >= begin;)
    begin = next->address;
  return between(std::max(begin, wanted.address), std::min(end, wanted.end()));
}

bool may_hold_pointers(const Region& region, const std::optional<record::Tensor>& tensor) {
  const auto is_too_plain = [](decode::ElementType type) {
    return type.is_floating() || type.scalar.size == 2 || type.scalar.size == 4;
  };
  if (const auto type = tensor && tensor->shape ? element_type_named(tensor->dtype) : std::nullopt)
    return !is_too_plain(*type);
  return !region.is_output &&
         (!region.is_typed || region.is_inferred || region.may_be_floats || !is_too_plain(region.type));
}

wire::ScanRegion row_of(wire::ScanKind kind, ByteRange range) {
  return {.address = range.address,
          .row_bytes = range.size,
          .sizes = {1, 1, 1, 1},
          .is_scanned_before = true,
          .is_scanned_after = kind == wire::ScanKind::kGuard,
          .kind = kind};
}

class GuardPlanner {
 public:
  GuardPlanner(const Launch& launch, const BufferMap& buffers) : launch_(launch), buffers_(buffers) {
    const collect::TensorScope* scope = launch.origin.tensors.get();
    if (scope != nullptr && !scope->passed.empty()) {
      given_ = scope->passed;
    } else if (const collect::OperatorCall* call = operator_of(launch)) {
      given_ = call->tensors;
      is_atens_ = launch.origin.op && launch.origin.op->name.starts_with("aten::");
    }
    // ATen resizes an `out` within its storage, and Inductor's kernels take a storage by any of its views.
    keeps_to_views_ = !is_atens_ && !launch.gemm && !launch.kernel->name.name.starts_with("triton_");
  }

  Guards plan(std::uint64_t budget) {
    add_pointers();
    add_other_words();
    add_operands();
    add_guards(budget);
    return std::move(guards_);
  }

 private:
  void add_pointers() {
    const LaunchData data = data_of(launch_, buffers_);
    std::vector<PointerTensor> tensors = tensors_of(launch_);
    tensors.resize(launch_.bindings.size());
    // An operator says itself what it writes, and the structs of libraries are full of stale addresses.
    if (!data.outputs_in_no_buffer.empty() && operator_of(launch_) == nullptr) {
      guards_.may_write_anywhere = true;
      guards_.why_partial = "a pointer is in no buffer that kspy knows";
    }
    launch_.for_each_binding([&](std::size_t index, const decode::Field& field) {
      const Region& region = data.regions[index];
      if (may_hold_pointers(region, tensors[index].tensor)) add_table(region);
      const auto by_code = launch_.kernel->access_by_offset.find(region.offset);
      if (by_code != launch_.kernel->access_by_offset.end() && by_code->second == Argument::kRead)
        return read_pointers_.push_back(region.address);
      if (region.is_const && !is_atens_ && !launch_.gemm) {
        guards_.const_pointers.push_back(region.address);
        return read_pointers_.push_back(region.address);
      }
      const ByteRange own = add_own(region.address, region.buffer);
      const bool is_input = region.is_const || (is_atens_ && tensors[index].access == Argument::kRead);
      if (!is_input) add_anchor({field.name, index, region.address, region.buffer, own});
    });
  }

  void add_table(const Region& pointer) {
    const ByteRange table{pointer.address,
                          std::min(kTableBytes, pointer.buffer.range().end() - pointer.address) / 8 * 8};
    if (table.address % 8 != 0 || table.size == 0 || pointer.buffer.is_freed || !buffers_.is_mapped(table) ||
        std::ranges::count(guards_.regions, table.address, &wire::ScanRegion::address) > 0)
      return;
    wire::ScanRegion& region = guards_.regions.emplace_back(row_of(wire::ScanKind::kPointers, table));
    region.least_bad = buffers_.extent().address;
    region.least_nan = buffers_.extent().end();
  }

  // An integer or a packed struct's member may be a pointer too.
  void add_other_words() {
    auto binding = launch_.bindings.begin();
    for (std::uint32_t offset = 0; offset + sizeof(std::uint64_t) <= launch_.params.size(); offset += 4) {
      while (binding != launch_.bindings.end() && binding->offset < offset) ++binding;
      if (binding != launch_.bindings.end() && binding->offset == offset) continue;
      const std::uint64_t word = launch_.word_at(offset);
      if (const Buffer* buffer = buffers_.find(word)) add_own(word, *buffer);
    }
  }

  // A library may reach these through its workspace.
  void add_operands() {
    for (const SeenTensor& seen : given_) {
      const auto is_within = [&](std::uint64_t pointer) { return holds(seen.range, pointer); };
      const Buffer* buffer = buffers_.find(seen.range.address);
      if (buffer != nullptr && buffer->id == seen.buffer_id &&
          std::ranges::none_of(read_pointers_, is_within))
        add_own(seen.range.address, *buffer);
    }
    if (!launch_.gemm) return;
    for (const Operand& operand : launch_.gemm->operands) {
      if (operand.buffer) add_own(launch_.gemm->tensor(operand).address(), *operand.buffer);
    }
  }

  // The views that the pointer lies in, or else its whole buffer.
  ByteRange extent_of(std::uint64_t pointer, const Buffer& buffer) const {
    const ByteRange padding = padding_of(buffer);
    std::uint64_t begin = pointer, end = pointer;
    for (const SeenTensor& seen : given_) {
      if (!holds(seen.range, pointer)) continue;
      begin = std::min(begin, seen.range.address);
      end = std::max(end, seen.range.end());
    }
    // A tensor may claim more than its storage has. But in a graph's pool, kspy's buffer may be an earlier
    // one.
    const bool is_exact = buffer.is_tensor ? buffers_.is_allocated_tensor(buffer) : buffer.reservation == 0;
    if (is_exact) end = std::min(end, buffer.range().end());
    if (keeps_to_views_ && end > pointer) return between(begin, end);
    return between(std::min(begin, buffer.address),
                   std::max(end, pointer < padding.address ? padding.address : buffer.range().end()));
  }

  ByteRange add_own(std::uint64_t pointer, const Buffer& buffer) {
    const ByteRange extent = extent_of(pointer, buffer);
    own_.push_back(extent);
    if (!buffer.is_tensor) own_allocations_.push_back(extent);
    guards_.reach.push_back(buffer.range());
    if (extent.end() > buffer.range().end()) guards_.reach.push_back(extent);
    // A pointer can lie just outside its array: behind it to go backwards, or before it to count from 1.
    const Buffer* meant = nullptr;
    if (pointer == buffer.address &&
        launch_.kernel->name.mangled.find("reverse_iterator") != std::string::npos) {
      meant = buffers_.find(pointer - 1);
    } else if (pointer != buffer.address && buffer.range().end() - pointer <= kWidestElement &&
               given_.empty()) {
      meant = buffers_.find(buffer.range().end());
    }
    if (meant != nullptr) guards_.reach.push_back(own_.emplace_back(meant->range()));
    return extent;
  }

  void add_anchor(const Anchor& anchor) {
    const Buffer& buffer = anchor.buffer;
    if (launch_.origin.hlo) {
      guards_.why_partial = "kspy sees no tensors in XLA's pool";
    } else if (!can_be_guarded(&buffer) || !buffers_.is_mapped(buffer.range())) {
      guards_.why_partial = buffer.is_host()
                                ? "a pointer is to the host's memory"
                                : "a pointer is to memory that has been freed, or is a graph's own";
    } else if (!buffer.is_tensor && buffer.reservation != 0) {
      guards_.why_partial = "a pointer is to mapped memory, in which kspy sees no tensors";
    } else {
      guards_.anchors.push_back(anchor);
      if (!buffer.is_tensor && anchor.own == buffer.range() && anchor.pointer != buffer.address &&
          !launch_.gemm)
        guards_.why_partial = kMayBePool;
    }
  }

  void add_guards(std::uint64_t budget) {
    std::vector<Anchor>& anchors = guards_.anchors;
    std::ranges::stable_sort(anchors, {}, &Anchor::own);
    anchors.erase(std::ranges::unique(anchors, {}, &Anchor::own).begin(), anchors.end());
    if (anchors.empty()) return;
    for (const ByteRange& allocation : own_allocations_) {
      const auto is_within = [&](const Anchor& anchor) {
        return anchor.buffer.is_tensor && holds(allocation, anchor.pointer);
      };
      if (std::ranges::any_of(anchors, is_within)) guards_.why_partial = kMayBePool;
    }
    const std::uint64_t behind =
        std::clamp(budget / anchors.size() * kBehindPerBefore / (kBehindPerBefore + 1),
                   wire::kAllocationGrain, kLongestGuard);
    const std::vector<ByteRange> blocks = united(own_, Neighbours::kJoin);
    auto anchor = anchors.begin();
    std::uint64_t covered = 0;
    for (auto block = blocks.begin(); block != blocks.end() && anchor != anchors.end(); ++block) {
      if (anchor->own.address < block->end()) {
        const std::uint64_t next = block + 1 != blocks.end() ? block[1].address : UINT64_MAX;
        add_guard(between(std::max(covered, block->address - behind / kBehindPerBefore), block->address),
                  block->address);
        covered = add_guard(between(block->end(), std::min(next, block->end() + behind)), block->end() - 1);
      }
      covered = std::max(covered, block->end());
      while (anchor != anchors.end() && anchor->own.address < block->end()) ++anchor;
    }
  }

  // `edge` is the launch's own byte next to it. Returns where the guard ends.
  std::uint64_t add_guard(ByteRange wanted, std::uint64_t edge) {
    const Buffer* home = buffers_.find_allocation(edge);
    if (home == nullptr) {
      guards_.why_partial = "kspy does not know the allocation that a tensor lies in";
      home = buffers_.find(edge);
    }
    if (!can_be_guarded(home) || wanted.size == 0) return 0;
    ByteRange guard = mapped_part(buffers_, *home, wanted);
    if (home->is_tensor)
      guard = between(std::max(wanted.address, home->address), std::min(wanted.end(), home->range().end()));
    if (guard.size > 0) guards_.regions.push_back(row_of(wire::ScanKind::kGuard, guard));
    return guard.end();
  }

  const Launch& launch_;
  const BufferMap& buffers_;
  std::span<const SeenTensor> given_;  // To Triton's launcher, or else to the operator.
  bool is_atens_ = false, keeps_to_views_ = false;
  std::vector<ByteRange> own_, own_allocations_;
  std::vector<std::uint64_t> read_pointers_;
  Guards guards_;
};

}  // namespace

ByteRange padding_of(const Buffer& buffer) {
  // PyTorch splits a large block only if more than this would be left.
  constexpr std::uint64_t kUnsplit = std::uint64_t{1} << 20;
  if (!buffer.is_tensor) return between(buffer.range().end(), rounded_end(buffer));
  const std::uint64_t spare = buffer.size - buffer.made_bytes;
  const bool is_rounding = spare < wire::kAllocationGrain + (buffer.made_bytes > kUnsplit ? kUnsplit : 0);
  return buffer.made_bytes > 0 && is_rounding ? ByteRange{buffer.address + buffer.made_bytes, spare}
                                              : ByteRange{buffer.range().end(), 0};
}

Guards plan_guards(const Launch& launch, const BufferMap& buffers, std::uint64_t budget) {
  if (is_collective(launch))
    return {.may_write_anywhere = true, .why_partial = "a collective finds its buffers on the GPU"};
  if (!launch.has_arguments())
    return {.may_write_anywhere = true, .why_partial = "its arguments are not known"};
  return GuardPlanner(launch, buffers).plan(budget);
}

}  // namespace kspy::watch
