#include "watch/reach.h"

#include <bit>

#include "collect/order/uses.h"
#include "watch/code_reach.h"

namespace kspy::watch {
namespace {

constexpr std::uint64_t kReachId = UINT64_MAX;  // No allocation has it.

std::optional<Lead> lead_to(const record::Tensor& tensor, std::uint64_t address, const Buffer& buffer) {
  // A replay takes each piece by itself, so narrow gaps are saved as long as they add little.
  constexpr std::uint64_t kNarrowGap = 512, kLittle = std::uint64_t{64} << 10;
  if (tensor.inferred || !buffer.range().overlaps({address, 1})) return std::nullopt;
  const std::optional<View> view = View::of(tensor, buffer.range().end() - address);
  if (!view || view->span_bytes() == 0) return std::nullopt;
  Lead lead{buffer,
            {address, view->span_bytes()},
            {},
            std::min(view->dense_bytes(), view->span_bytes()),
            !view->type.is_floating()};
  Pieces pieces(*view, kNarrowGap);
  if (pieces.size * pieces.offsets.size() > lead.tensor_bytes + kLittle) pieces = Pieces(*view, 0);
  for (const std::uint64_t offset : pieces.offsets) lead.used.push_back({address + offset, pieces.size});
  return lead;
}

// Its first `bytes` may be used. Nothing tells how large a workspace is.
Lead lead_to_workspace(std::uint64_t address, const Buffer& buffer, std::uint64_t bytes) {
  constexpr std::uint64_t kLargest = std::uint64_t{64} << 20;
  const ByteRange span{address, std::min(buffer.range().end() - address, kLargest)};
  return {buffer, span, {{address, std::min(span.size, bytes)}}};
}

// What a GEMM's earlier kernels may have left for this one. cuBLAS does not document the first parameter of
// its split-K reduction, so it is trusted only where its numbers agree.
std::uint64_t bytes_left_for(const Launch& launch) {
  // Alpha and beta come before it.
  struct SplitK {
    std::uint32_t rows, columns;
    std::array<std::uint32_t, 4> leading;
    std::uint32_t batch, elements, splits;
    std::array<std::uint32_t, 4> rest;
  };
  const collect::Kernel& kernel = *launch.kernel;
  if (kernel.name.name != "cublasLt::splitKreduce_kernel" || kernel.params.empty() ||
      kernel.params[0].size < sizeof(SplitK) + 2 * sizeof(float))
    return UINT64_MAX;
  const std::uint64_t scalar_bytes = std::bit_floor((kernel.params[0].size - sizeof(SplitK)) / 2);
  const auto split = decode::load<SplitK>(&launch.params[2 * scalar_bytes]);
  if (split.batch != 1 || split.elements != std::uint64_t{split.leading[0]} * split.columns)
    return UINT64_MAX;
  return kPageBytes + scalar_bytes * split.elements * split.splits;
}

bool has_plain_operands(const Gemm& gemm) {
  return gemm.why_no_sizes.empty() && std::ranges::all_of(gemm.operands, [&](const Operand& each) {
           return !gemm.tensor(each).strides.empty() && !gemm.tensor(each).pointer_array;
         });
}

}  // namespace

Reach::~Reach() {
  for (const ByteRange& region : regions()) mirror_.remove_region(region, kReachId);
}

std::vector<ByteRange> Reach::regions() {
  std::vector<ByteRange> all;
  for (const auto& [begin, entry] : regions_.overlapping(0, UINT64_MAX))
    all.push_back({begin, entry.end - begin});
  return all;
}

void Reach::add(Lead lead) {
  const ByteRange whole = lead.buffer.range();
  if (lead.buffer.is_graph_owned || !buffers_.is_mapped(whole)) return;
  if (whole.size > wire::kMaxRegionBytes) throw CannotRead("an allocation is larger than 1 TiB");
  for (const auto& [piece, has_region] : regions_.pieces(whole)) {
    if (has_region) continue;
    regions_.assign(piece.address, piece.end(), true);
    mirror_.add_region(piece, kReachId);
  }
  leads_.push_back(std::move(lead));
}

// A program that maps memory itself can lay one array over several mappings.
void Reach::add_whole(const Buffer& buffer, bool is_stored) {
  for (const Buffer* next = &buffer; next != nullptr && whole_.insert(next->id).second;) {
    add(Lead{.buffer = *next, .is_stored = is_stored});
    next = buffer.reservation != 0 ? buffers_.find(next->range().end()) : nullptr;
    if (next != nullptr && (next->reservation == 0 || next->is_freed)) return;
  }
}

// What the kernel's PTX shows that it touches through a pointer, which may be nothing.
std::optional<ByteRange> Reach::range_by_code(const Launch& launch, std::uint64_t pointer) {
  if (!launch.has_arguments() || !launch.kernel->uses || !launch.kernel->uses->sampler) return std::nullopt;
  std::vector<std::uint32_t> offsets;
  std::ranges::transform(launch.bindings, std::back_inserter(offsets), &Binding::offset);
  if (!by_code_)
    by_code_ =
        reach_of_code(launch.kernel->uses->sampler->program(), launch.event.shape, launch.params, offsets);
  std::optional<ByteRange> all;
  for (std::size_t index = 0; index < offsets.size(); ++index) {
    if (launch.word_at(offsets[index]) != pointer) continue;
    const std::optional<ByteRange>& range = (*by_code_)[index];
    if (!range) return std::nullopt;
    all = hull_of(all.value_or(ByteRange()), *range);
  }
  return all;
}

// A pool or an arena is much larger than what one pointer uses. In XLA's, that is no more than its
// operation's largest array.
void Reach::add_shapeless(const Launch& launch, std::uint64_t pointer, const Buffer& buffer, bool is_stored) {
  constexpr std::uint64_t kSlack = std::uint64_t{256} << 10, kStart = 256;
  const collect::HloOperation* hlo = launch.origin.hlo.get();
  const ByteRange whole = buffer.range();
  const std::optional<ByteRange> range = whole.size < kSlack ? std::nullopt
                                         : hlo != nullptr && hlo->largest_bytes > 0
                                             ? ByteRange{pointer, hlo->largest_bytes}
                                             : range_by_code(launch, pointer);
  if (!range || range->size > whole.size - kSlack / 2 ||
      (range->size > 0 && !whole.overlaps({range->address, 1})))
    return add_whole(buffer, is_stored);
  if (buffer.reservation != 0 && range->end() > whole.end()) return add_whole(buffer, is_stored);
  // The pointer itself must lead to memory, even if the kernel begins far from it.
  std::vector<ByteRange> used =
      cut_down(united({{pointer, kStart}, range->size > 0 ? *range : ByteRange{pointer, 1}}), {whole});
  if (used.empty()) return add_whole(buffer, is_stored);
  const ByteRange span = hull_of(used.front(), used.back());
  add(Lead{.buffer = buffer,
           .span = span,
           .used = std::move(used),
           .may_hold_pointers = hlo == nullptr || hlo->is_custom_call,
           .is_stored = is_stored});
}

// Returns whether the pointer is into any.
bool Reach::add_operands(const Gemm& gemm, std::uint64_t pointer, const Buffer& buffer) {
  bool is_found = false;
  for (const Operand& each : gemm.operands) {
    const record::Operand& operand = gemm.tensor(each);
    auto lead = lead_to({operand.dtype, operand.shape, operand.strides}, operand.address(), buffer);
    if (lead && lead->span.overlaps({pointer, 1})) {
      add(std::move(*lead));
    } else if (operand.address() == pointer) {
      add_whole(buffer, false);
    } else {
      continue;
    }
    is_found = true;
  }
  return is_found;
}

void Reach::add(const Launch& launch, bool begins_gemm) {
  by_code_.reset();
  // A kernel that --kernel leaves out is not decoded, so any word may be a pointer.
  if (!launch.has_arguments()) {
    wire::Bytes bytes = launch.params;
    while (const auto word = wire::take<std::uint64_t>(bytes)) {
      if (const Buffer* buffer = buffers_.find(*word)) add_shapeless(launch, *word, *buffer, true);
    }
    return;
  }
  std::vector<collect::PointerTensor> known = tensors_of(launch);
  known.resize(launch.bindings.size());
  const Gemm* gemm = launch.gemm && has_plain_operands(*launch.gemm) ? launch.gemm.get() : nullptr;
  for (std::size_t index = 0; index < known.size(); ++index) {
    const auto& [offset, buffer] = launch.bindings[index];
    const std::uint64_t pointer = launch.word_at(offset);
    if (gemm != nullptr && add_operands(*gemm, pointer, buffer)) continue;
    if ((launch.gemm && known[index].is_workspace) || (gemm != nullptr && !buffer.is_tensor)) {
      // Its start may hold counters.
      add(lead_to_workspace(pointer, buffer, begins_gemm ? kPageBytes : bytes_left_for(launch)));
    } else if (auto lead = lead_to(known[index].tensor.value_or(record::Tensor()), pointer, buffer)) {
      add(std::move(*lead));
    } else {
      add_shapeless(launch, pointer, buffer, false);
    }
  }
  add_untyped(launch);
}

// An address can also come as an integer, or among bytes.
void Reach::add_untyped(const Launch& launch) {
  constexpr std::uint32_t kWord = decode::kAddressSize;
  launch.for_each_leaf([&](const decode::Field& field) {
    const std::uint32_t step = field.kind == decode::Field::Kind::kNumeric ? field.numeric.size() : 1;
    const std::uint64_t end = field.offset + step * field.used.within(field.size / step, launch.arguments());
    for (std::uint32_t at = (field.offset + kWord - 1) / kWord * kWord; at + kWord <= end; at += kWord) {
      const Buffer* buffer = std::ranges::count(launch.bindings, at, &Binding::offset) > 0
                                 ? nullptr
                                 : buffers_.find(launch.word_at(at));
      if (buffer != nullptr && (!buffer->is_freed || field.size == kWord))
        add_shapeless(launch, launch.word_at(at), *buffer, true);
    }
  });
}

void Reach::add(const BoundTransfer& transfer) {
  if (transfer.is_empty()) return;
  const auto add_side = [&](const wire::TransferSide& side, const std::optional<Buffer>& buffer) {
    if (!buffer) return;
    Lead lead{*buffer, transfer.range_of(side)};
    lead.buffer.size = std::max(buffer->size, lead.span.end() - buffer->address);
    add(std::move(lead));
  };
  add_side(transfer.source, transfer.source_buffer);
  add_side(transfer.destination, transfer.destination_buffer);
}

void Reach::add_pointers_in(const std::vector<ByteRange>& ranges) {
  constexpr std::uint64_t kWord = decode::kAddressSize;
  // They are added after the reading, since add_whole() changes the mirror.
  std::map<std::uint64_t, const Buffer*> found;
  for (const ByteRange& range : ranges) {
    std::uint64_t address = range.address;
    mirror_.read(range, [&](wire::Bytes bytes) {
      const std::uint64_t size = MemoryMirror::is_zeros(bytes) ? 0 : bytes.size();
      for (std::uint64_t at = -address % kWord; at + kWord <= size; at += kWord) {
        const Buffer* buffer = buffers_.find(decode::load<std::uint64_t>(&bytes[at]));
        if (buffer != nullptr && !buffer->is_freed) found.emplace(buffer->id, buffer);
      }
      address += bytes.size();
    });
  }
  for (const auto& [id, buffer] : found) add_whole(*buffer, true);
}

void Reach::follow(DeviceReader& device, std::uint64_t max_bytes_held) {
  // Each round reads what the one before has found.
  for (std::size_t first = 0; first < leads_.size();) {
    const std::size_t end = leads_.size();
    std::vector<ByteRange> ranges, searched;
    for (const Lead& lead : std::span(leads_).subspan(first)) {
      if (lead.is_read_whole() || lead.used.size() == 1) {
        ranges.push_back(lead.is_read_whole() ? lead.buffer.range() : lead.span);
      } else {
        ranges.insert(ranges.end(), lead.used.begin(), lead.used.end());
      }
      if (lead.may_hold_pointers) searched.insert(searched.end(), lead.used.begin(), lead.used.end());
    }
    ranges = united(std::move(ranges));
    mirrored_.insert(mirrored_.end(), ranges.begin(), ranges.end());
    for (const ByteRange& range : mirror_.refresh(ranges, device, max_bytes_held).unreadable) {
      std::ranges::copy_if(leads_, std::back_inserter(unreadable_),
                           [&](const Lead& lead) { return lead.span.overlaps(range); });
    }
    add_pointers_in(united(std::move(searched)));
    first = end;
  }
  std::erase_if(leads_, [this](const Lead& lead) {
    return std::ranges::count(unreadable_, lead.span, &Lead::span) > 0;
  });

  std::vector<ByteRange> large;
  for (const Lead& lead : leads_) {
    if (!lead.is_read_whole()) large.push_back(lead.buffer.range());
  }
  for (const ByteRange& range : united(std::move(large))) {
    for (std::uint64_t at = range.address; at < range.end(); at += wire::kMaxHashedBytes)
      only_hashed_.push_back({at, std::min(range.end() - at, wire::kMaxHashedBytes)});
  }
  hashes_ = device.hash_pages(only_hashed_);
}

std::optional<std::uint64_t> Reach::find_change_outside(DeviceReader& device) {
  const std::vector<std::vector<std::uint64_t>> now = device.hash_pages(only_hashed_);
  for (std::size_t index = 0; index < now.size(); ++index) {
    for (std::size_t page = 0; page < std::min(now[index].size(), hashes_[index].size()); ++page) {
      const std::uint64_t address = only_hashed_[index].address + page * kPageBytes;
      const ByteRange range{address, std::min(only_hashed_[index].end() - address, kPageBytes)};
      if (now[index][page] != hashes_[index][page] && !mirror_.is_current(range)) return address;
    }
  }
  return std::nullopt;
}

}  // namespace kspy::watch
