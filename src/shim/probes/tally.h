// What one thread of a scan does. nvcc compiles it for scan.cu, and the mock driver runs it on the host.
#pragma once

#include <type_traits>

#include "wire/scan.h"

#ifdef __CUDACC__
#define KSPY_DEVICE __device__ __forceinline__
#else
#define KSPY_DEVICE inline
#endif

namespace kspy::shim {

// The unit of work: one aligned load.
struct alignas(16) Chunk {
  std::array<std::uint64_t, 2> words;
};

KSPY_DEVICE Chunk load_chunk(std::uint64_t address) {
#ifdef __CUDA_ARCH__
  const ulonglong2 words = __ldg(reinterpret_cast<const ulonglong2*>(address));
  return {{words.x, words.y}};
#else
  return *reinterpret_cast<const Chunk*>(address);
#endif
}

// How a region is cut into chunks.
struct Rows {
  std::uint64_t count = 1;
  std::uint64_t chunks_in_each = 0;

  KSPY_DEVICE explicit Rows(const wire::ScanRegion& region) {
    std::uint64_t steps = 0;
    for (std::size_t axis = 0; axis < wire::kScanAxes; ++axis) {
      count *= region.sizes[axis];
      steps |= region.strides[axis];
    }
    const std::uint64_t lead =
        steps % sizeof(Chunk) == 0 ? region.address % sizeof(Chunk) : sizeof(Chunk) - 1;
    chunks_in_each = (lead + region.row_bytes + sizeof(Chunk) - 1) / sizeof(Chunk);
  }

  KSPY_DEVICE std::uint64_t chunks() const { return count * chunks_in_each; }
};

template <typename T>
KSPY_DEVICE void raise_to(T& greatest, T value) {
  if (value > greatest) greatest = value;
}

KSPY_DEVICE std::uint64_t mix(std::uint64_t place, std::uint64_t first, std::uint64_t second) {
  std::uint64_t hash = (first + place * 0x9E3779B97F4A7C15) * 0xD6E8FEB86659FD93;
  hash = ((hash ^ hash >> 32) + second) * 0xBF58476D1CE4E5B9;
  return hash ^ hash >> 29;
}

// Tallies floats of `Width` bytes. The loop over a chunk of finite ones decides the speed, so it needs only
// 32-bit integers for all but doubles.
template <unsigned Width>
class Tallier {
 public:
  KSPY_DEVICE Tallier(const wire::ScanRegion& region, std::uint32_t* filter, bool is_after,
                      wire::Tally& tally)
      : region_(region),
        filter_(filter),
        is_after_(is_after),
        tally_(tally),
        first_bad_(static_cast<Key>(region.least_bad >> kKeyShift)) {}

  // Takes chunk `first`, and every `step`th after it.
  KSPY_DEVICE void run(std::uint64_t first, std::uint64_t step) {
    // So many loads must be under way at once to keep the memory busy.
    constexpr unsigned kBatch = 4;
    const Rows rows(region_);
    const std::uint64_t address = region_.address;
    const std::uint64_t row_bytes = region_.row_bytes;
    for (std::uint64_t index = first; index < rows.chunks(); index += step) {
      const std::uint64_t row = rows.count == 1 ? 0 : index / rows.chunks_in_each;
      const std::uint64_t begin = row == 0 ? address : address + offset_of(static_cast<std::uint32_t>(row));
      const std::uint64_t end = begin + row_bytes;
      const std::uint64_t at = (begin / sizeof(Chunk) + index - row * rows.chunks_in_each) * sizeof(Chunk);
      const bool has_batch = at >= begin && at + ((kBatch - 1) * step + 1) * sizeof(Chunk) <= end;
      if (has_batch && add_if_finite<kBatch>(at, step * sizeof(Chunk), at - address)) {
        index += (kBatch - 1) * step;
      } else if (at < begin || at + sizeof(Chunk) > end || !add_if_finite<1>(at, 0, at - address)) {
        add_each(at, begin, end);
      }
    }
    if (least_ > greatest_) return;
    raise_to(tally_.maxima[wire::Tally::kGreatest], order_of_key(greatest_));
    raise_to(tally_.maxima[wire::Tally::kLeast], ~order_of_key(least_));
  }

 private:
  // Sorts as the float does.
  using Key = std::conditional_t<Width == 8, std::int64_t, std::int32_t>;
  using Bits = std::make_unsigned_t<Key>;
  static constexpr unsigned kKeyShift = 64 - 8 * sizeof(Key);
  static constexpr Key kMaxKey = static_cast<Key>(~Bits{0} >> 1);
  static constexpr std::uint64_t kElement = ~std::uint64_t{0} >> (64 - 8 * Width);

  KSPY_DEVICE static Key key_of(std::uint64_t element) {
    const auto bits = static_cast<Key>(static_cast<Bits>(element) << 8 * (sizeof(Key) - Width));
    return bits ^ (bits >> (8 * sizeof(Key) - 1) & kMaxKey);
  }

  KSPY_DEVICE static std::uint64_t order_of_key(Key key) {
    return static_cast<std::uint64_t>(key) << kKeyShift ^ std::uint64_t{1} << 63;
  }

  KSPY_DEVICE std::uint64_t offset_of(std::uint32_t row) const {
    std::uint64_t offset = 0;
    for (std::size_t axis = 0; axis < wire::kScanAxes && row != 0; row /= region_.sizes[axis++])
      offset += row % region_.sizes[axis] * region_.strides[axis];
    return offset;
  }

  template <unsigned Count>
  KSPY_DEVICE bool add_if_finite(std::uint64_t at, std::uint64_t stride, std::uint64_t place) {
    std::array<Chunk, Count> chunks;
    for (unsigned index = 0; index < Count; ++index) chunks[index] = load_chunk(at + index * stride);
    Key least = least_;
    Key greatest = greatest_;
    std::uint64_t checksum = 0;
    for (const Chunk& chunk : chunks) {
      for (unsigned byte = 0; byte < sizeof(Chunk); byte += Width) {
        const Key key = key_of(chunk.words[byte / 8] >> 8 * (byte % 8));
        if (key < least) least = key;
        raise_to(greatest, key);
      }
      checksum += mix(place, chunk.words[0], chunk.words[1]);
      place += stride;
    }
    if (greatest >= first_bad_ || least <= ~first_bad_) return false;
    least_ = least;
    greatest_ = greatest;
    tally_.sums[wire::Tally::kChecksum] += checksum;
    return true;
  }

  // For the elements of the chunk `at` that are within the row.
  KSPY_DEVICE void add_each(std::uint64_t at, std::uint64_t begin, std::uint64_t end) {
    if (at >= end) return;
    const Chunk chunk = load_chunk(at);  // Its other bytes are in the same page.
    const std::uint64_t chunk_end = at + sizeof(Chunk) < end ? at + sizeof(Chunk) : end;
    for (std::uint64_t address = at > begin ? at : begin; address < chunk_end; address += Width) {
      const std::uint64_t word = address - at < 8 ? chunk.words[0] : chunk.words[1];
      const std::uint64_t element = word >> 8 * (address % 8) & kElement;
      const std::uint64_t place = address - region_.address;
      const std::uint64_t hash = mix(place, element, 0);
      const Key key = key_of(element);
      tally_.sums[wire::Tally::kChecksum] += hash;
      if (key >= first_bad_ || key <= ~first_bad_) {
        tally_.sums[wire::Tally::kBadChecksum] += hash;
        add_bad(element << (64 - 8 * Width), place);
      } else {
        if (key < least_) least_ = key;
        raise_to(greatest_, key);
      }
    }
  }

  KSPY_DEVICE void add_bad(std::uint64_t bits, std::uint64_t place) {
    using wire::Tally;
    constexpr std::uint64_t kComputedNan = kElement >> 1 << (64 - 8 * Width);
    const bool is_nan = bits << 1 >> 1 >= region_.least_nan;
    const unsigned own_class =
        is_nan ? (bits == kComputedNan ? 0 : 1) : 2 + static_cast<unsigned>(bits >> 63);
    const unsigned absent = filter_ != nullptr ? consult_filter(place / Width, own_class) : 0;
    const bool is_new = (absent >> own_class & 1) != 0;
    raise_to(tally_.maxima[Tally::kEndOfBad], place + Width);
    // Constant indices keep the tally in registers.
    if (is_nan) {
      count<Tally::kNans, Tally::kFirstNan>(place);
      if ((absent & 3) == 3) {
        count<Tally::kNewNans, Tally::kFirstNewNan>(place);
      } else if (is_new) {
        count<Tally::kReplacedNans, Tally::kFirstNewNan>(place);
      }
    } else {
      count<Tally::kInfinities, Tally::kFirstInfinity>(place);
      tally_.sums[Tally::kNegativeInfinities] += bits >> 63;
      if (is_new) count<Tally::kNewInfinities, Tally::kFirstNewInfinity>(place);
    }
  }

  template <wire::Tally::Sum Count, wire::Tally::Maximum First>
  KSPY_DEVICE void count(std::uint64_t place) {
    ++tally_.sums[Count];
    raise_to(tally_.maxima[First], ~place);
  }

  // Sets the class's bit before the kernel. After it, returns a bit for each class that the element was not
  // in.
  KSPY_DEVICE unsigned consult_filter(std::uint64_t element, unsigned own_class) const {
    const std::uint64_t index = element * wire::kFilterClasses;
    std::uint32_t& word = filter_[(index & (region_.filter_bits - 1)) / 32];
    if (is_after_) return ~word >> index % 32;
    const std::uint32_t bit = 1U << (index % 32 + own_class);
    // A filter that is folded has most of its bits set early, and atomics on them would queue up.
    if ((word & bit) != 0) return 0;
#ifdef __CUDA_ARCH__
    atomicOr(&word, bit);
#else
    word |= bit;
#endif
    return 0;
  }

  const wire::ScanRegion& region_;
  std::uint32_t* filter_;
  bool is_after_;
  wire::Tally& tally_;
  Key first_bad_;
  Key least_ = kMaxKey;
  Key greatest_ = -kMaxKey - 1;
};

// Before the kernel this copies the guard's chunks, and after it compares them.
KSPY_DEVICE void tally_guard(const wire::ScanRegion& region, Chunk* copies, bool is_after,
                             std::uint64_t first, std::uint64_t step, wire::Tally& tally) {
  const std::uint64_t start = region.address / sizeof(Chunk) * sizeof(Chunk);
  const std::uint64_t chunks = region.copied_bytes() / sizeof(Chunk);
  for (std::uint64_t index = first; index < chunks; index += step) {
    const Chunk chunk = load_chunk(start + index * sizeof(Chunk));
    if (!is_after) {
      copies[index] = chunk;
      continue;
    }
    const Chunk copy = copies[index];
    const std::uint64_t low = chunk.words[0] ^ copy.words[0], high = chunk.words[1] ^ copy.words[1];
    for (unsigned byte = 0; (low | high) != 0 && byte < sizeof(Chunk); ++byte) {
      // A byte before the region wraps around.
      const std::uint64_t place = start + index * sizeof(Chunk) + byte - region.address;
      if (place >= region.row_bytes || ((byte < 8 ? low : high) >> 8 * (byte % 8) & 0xFF) == 0) continue;
      ++tally.sums[wire::Tally::kChangedBytes];
      raise_to(tally.maxima[wire::Tally::kFirstChange], ~place);
      raise_to(tally.maxima[wire::Tally::kEndOfChanges], place + 1);
    }
  }
}

KSPY_DEVICE void tally_pointers(const wire::ScanRegion& region, std::uint64_t first, std::uint64_t step,
                                wire::Tally& tally) {
  const std::uint64_t start = region.address / sizeof(Chunk) * sizeof(Chunk);
  for (std::uint64_t index = first; index < Rows(region).chunks(); index += step) {
    const Chunk chunk = load_chunk(start + index * sizeof(Chunk));
    for (const std::uint64_t word : chunk.words) {
      if (word < region.least_bad || word >= region.least_nan) continue;
      raise_to(tally.maxima[wire::Tally::kGreatest], word);
      raise_to(tally.maxima[wire::Tally::kLeast], ~word);
    }
  }
}

// The regions of one step of a job, on the GPU.
struct Step {
  wire::ScanRegion* begin;
  wire::ScanRegion* end;

  KSPY_DEVICE Step(wire::ScanJob* job, std::uint32_t step) {
    const auto* firsts = reinterpret_cast<const std::uint32_t*>(job + 1);
    auto* regions = reinterpret_cast<wire::ScanRegion*>(reinterpret_cast<std::byte*>(job) +
                                                        wire::ScanJob::regions_offset(job->steps));
    begin = regions + firsts[step];
    end = regions + firsts[step + 1];
  }
};

KSPY_DEVICE bool is_due(const wire::ScanRegion& region, bool is_after) {
  return !region.is_unreadable && (is_after ? region.is_scanned_after : region.is_scanned_before);
}

KSPY_DEVICE void tally_region(wire::ScanJob* job, const wire::ScanRegion& region, bool is_after,
                              std::uint64_t first, std::uint64_t step, wire::Tally& tally) {
  std::byte* room = reinterpret_cast<std::byte*>(job) + region.filter_offset;
  if (region.kind == wire::ScanKind::kGuard)
    return tally_guard(region, reinterpret_cast<Chunk*>(room), is_after, first, step, tally);
  if (region.kind == wire::ScanKind::kPointers) return tally_pointers(region, first, step, tally);
  auto* filter = region.filter_bits == 0 ? nullptr : reinterpret_cast<std::uint32_t*>(room);
  switch (region.width) {
    case 1: return Tallier<1>(region, filter, is_after, tally).run(first, step);
    case 2: return Tallier<2>(region, filter, is_after, tally).run(first, step);
    case 4: return Tallier<4>(region, filter, is_after, tally).run(first, step);
    default: return Tallier<8>(region, filter, is_after, tally).run(first, step);
  }
}

}  // namespace kspy::shim
