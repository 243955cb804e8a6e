// What is compared of a launch, and how. Each aspect is a list, packed so that equal lists are equal bytes.
#pragma once

#include <bitset>
#include <tuple>

#include "base/text.h"
#include "record/fields.h"

namespace kspy::analyze::diff {

// The first three are lists of Fact. The others are lists of UndecodedBytes, of Write and of Pointer.
enum Aspect : std::uint8_t { kShape, kArguments, kStatus, kUndecoded, kContents, kPointers, kAspectCount };

// A log has millions of these, so they are packed tightly. A struct lists its `members()`.
template <typename T>
void pack(Text& packed, T item) {
  if constexpr (requires { item.members(); }) {
    std::apply([&](auto... members) { (pack(packed, members), ...); }, item.members());
  } else if constexpr (std::same_as<T, std::string_view>) {
    pack(packed, item.size());
    packed << item;
  } else {
    auto number = static_cast<std::uint64_t>(item);
    for (; number >= 0x80; number >>= 7) packed << static_cast<char>(number | 0x80);
    packed << static_cast<char>(number);
  }
}

template <typename T>
void take(std::string_view& packed, T& item) {
  if constexpr (requires { item.members(); }) {
    std::apply([&](auto&... members) { (take(packed, members), ...); }, item.members());
  } else if constexpr (std::same_as<T, std::string_view>) {
    std::size_t size = 0;
    take(packed, size);
    item = std::exchange(packed, packed.substr(size)).substr(0, size);
  } else {
    std::uint64_t number = 0;
    for (std::uint64_t byte = 0x80, shift = 0; byte >= 0x80; shift += 7, packed.remove_prefix(1)) {
      byte = static_cast<std::uint8_t>(packed.front());
      number |= (byte & 0x7F) << shift;
    }
    item = static_cast<T>(number);
  }
}

// The items' text points into `packed`.
template <typename T>
std::vector<T> unpack(std::string_view packed) {
  std::vector<T> items;
  while (!packed.empty()) take(packed, items.emplace_back());
  return items;
}

struct Change {
  std::string path, a, b;

  static constexpr void fields(auto& field) {
    field("path", &Change::path, record::kAlways);
    field("in_a", &Change::a, record::kAlways);
    field("in_b", &Change::b, record::kAlways);
  }
};

struct Findings {
  std::vector<Change> changes;
  std::vector<Change> doubts;  // Equal runs can differ so, and so can unequal ones.
  bool is_lopsided = false;    // One side has something that the other has nothing to compare with.
};

// A named value, as the report shows it.
struct Fact {
  // Facts about the same bytes are compared only if they have the same role. The last two are lists, with a
  // line for each element.
  enum Role : std::uint8_t { kScalar, kPointer, kRest, kArray, kWords };

  std::uint32_t slot = 0,
                size = 0;  // The same in its counterpart, which another layout may give another path.
  Role role = kScalar;
  std::string_view path, value;
  bool is_truncated = false;

  auto members() { return std::tie(slot, size, role, path, value, is_truncated); }
};

// The changes come in the order of A.
Findings compare_facts(std::string_view packed_a, std::string_view packed_b);

// What the kernel's code does with some bytes, as the log says.
enum class Use : std::uint8_t { kNone, kUnknown, kReachable, kLoaded };

// Bytes of one entry of `args` that have no type. The offsets count from the first parameter.
struct UndecodedBytes {
  std::uint64_t offset = 0;
  std::string_view hex;
  Use use = Use::kNone;
  std::string_view path;
  std::uint64_t entry_offset = 0;
  bool is_integer = false;  // The bytes are a 64-bit integer that looks like an address.
  // Without `hex`: the word points this far into a buffer, but the code uses only a part of it.
  std::uint64_t in_buffer = 0;

  auto members() { return std::tie(offset, hex, use, path, entry_offset, is_integer, in_buffer); }
};

// In undecoded bytes, this stands for any pointer into a buffer. No process has memory at the last address.
constexpr std::uint64_t kPointerMark = 0xFFFF'FFFF'FFF8;

// Where a process has its memory. One whose stack is unlimited has it far below the usual places.
class AddressSpace {
 public:
  AddressSpace();

  void add(std::uint64_t pointer);
  bool is_near(std::uint64_t word) const;
  bool may_hold(std::uint64_t word) const;
  std::uint64_t highest_pointer() const { return highest_pointer_; }

 private:
  std::bitset<256> regions_;
  std::uint64_t highest_pointer_ = 0;
};

Findings compare_undecoded(std::string_view packed_a, const AddressSpace& space_a, std::string_view packed_b,
                           const AddressSpace& space_b);

// What a launch wrote. With no `hash`, it only describes the buffer behind one of the launch's pointers.
struct Write {
  // These stand for `param` in a write that has none.
  static constexpr std::uint64_t kMaybeAnothers = 1ULL << 32, kOfGraph = kMaybeAnothers + 1,
                                 kStray = kMaybeAnothers + 2;

  std::uint64_t param = 0;
  std::string_view hash, buffer_hash;  // A large buffer has no hash.
  std::string_view path;
  bool may_be_stray = false;  // It is a stray write, unless a collective or other running work made it.

  auto members() { return std::tie(param, hash, buffer_hash, path, may_be_stray); }
};

// Under `is_strict`, a write that the other launch has nothing to compare with is a change too.
Findings compare_contents(std::string_view packed_a, std::string_view packed_b, bool is_strict);

// A pointer into a buffer.
struct Pointer {
  enum Memory : std::uint8_t { kTensor, kAllocation, kPinned };

  std::uint32_t slot = 0;  // Its offset in the parameters, or beyond them for an operand of `gemm`.
  std::string_view path;
  std::uint64_t buffer = 0, offset = 0, size = 0;
  Memory memory = kTensor;
  bool is_certain = true;  // It is not a word that may be stale.
  bool has_first_use = false;
  std::uint64_t first_use = 0;  // The `seq` of the first launch that was given its buffer.

  auto members() {
    return std::tie(slot, path, buffer, offset, size, memory, is_certain, has_first_use, first_use);
  }
};

}  // namespace kspy::analyze::diff
