// Whether bytes that have no type differ in a way that counts. They can be numbers, addresses or stale
// memory.
#include <fmt/format.h>

#include <bit>
#include <map>

#include "analyze/diff/facts.h"
#include "decode/scalar.h"

namespace kspy::analyze::diff {
namespace {

constexpr std::uint64_t kWordBytes = 8;
constexpr std::uint64_t kLowHalf = UINT32_MAX;
constexpr std::uint64_t kAllBits = UINT64_MAX;

constexpr int kRegionBits = 40;

// Eight aligned bytes. Each mask has the bits of the bytes that it applies to.
struct Word {
  std::uint64_t value = 0, present = 0, loaded = 0, unknown = 0;
  bool is_address = false;  // It may be one.
  bool is_near_memory = false;
  std::optional<std::uint64_t> in_buffer;
  std::array<const UndecodedBytes*, kWordBytes> sources{};
};

using Words = std::map<std::uint64_t, Word>;  // By offset.

Words words_of(const std::vector<UndecodedBytes>& list, const AddressSpace& space) {
  Words words;
  for (const UndecodedBytes& bytes : list) {
    if (bytes.hex.empty()) words[bytes.offset].in_buffer = bytes.in_buffer;
    for (std::size_t index = 0; index < bytes.hex.size() / 2; ++index) {
      std::uint8_t byte = 0;
      std::from_chars(&bytes.hex[2 * index], &bytes.hex[2 * index] + 2, byte, 16);
      const std::uint64_t place = (bytes.offset + index) % kWordBytes;
      const std::uint64_t mask = std::uint64_t{0xFF} << (8 * place);
      Word& word = words[bytes.offset + index - place];
      word.value = (word.value & ~mask) | std::uint64_t{byte} << (8 * place);
      word.present |= mask;
      if (bytes.use == Use::kLoaded) word.loaded |= mask;
      if (bytes.use == Use::kUnknown) word.unknown |= mask;
      word.sources[place] = &bytes;
    }
  }
  for (auto& [offset, word] : words) {
    word.is_address = word.present == kAllBits && space.may_hold(word.value);
    word.is_near_memory = space.is_near(word.value);
  }
  return words;
}

bool has_small_low_half(const Word& word) { return (word.value & kLowHalf) < (1U << 24); }

// The heap of an executable that is not position-independent, as Python often is, lies below 2 GiB.
bool may_be_low_address(const Word& word) {
  return word.present == kAllBits && word.value >= 0x400000 && word.value < 0x80000000 &&
         word.value % 8 == 0 && word.value % 0x1000 != 0;
}

template <typename Real>
bool is_everyday(Real number) {
  return std::abs(number) > Real{1e-20F} && std::abs(number) < Real{1e20F};
}

bool is_everyday_number(std::uint32_t bits) {
  constexpr std::int64_t kLargestCount = 1 << 22;
  return std::abs(std::int64_t{static_cast<std::int32_t>(bits)}) < kLargestCount ||
         is_everyday(std::bit_cast<float>(bits));
}

bool holds_numbers(const Word& word) {
  return is_everyday(std::bit_cast<double>(word.value)) ||
         (is_everyday_number(static_cast<std::uint32_t>(word.value)) &&
          is_everyday_number(static_cast<std::uint32_t>(word.value >> 32)));
}

// Memory that nobody initialised is full of addresses.
bool may_be_stale_address(const Word& word) {
  return word.is_address && word.value != kPointerMark && !has_small_low_half(word);
}

bool is_stale_address(const Word& word) { return word.loaded != word.present && may_be_stale_address(word); }

bool is_stale_low_address(const Word& word) {
  return word.loaded != word.present && may_be_low_address(word);
}

// Linux puts the main stack in the last 16 GiB on x86, and in the last GiB on Arm.
bool is_on_stack(const Word& word) {
  return word.value >> 34 == 0x7FFF'FFFF'FFFF >> 34 || word.value >> 30 == 0xFFFF'FFFF'FFFF >> 30;
}

bool have_one_low_half(const Word& a, const Word& b) { return ((a.value ^ b.value) & kLowHalf) == 0; }
bool have_one_high_half(const Word& a, const Word& b) { return a.value >> 32 == b.value >> 32; }
bool are_near_memory(const Word& a, const Word& b) { return a.is_near_memory && b.is_near_memory; }

// As people choose numbers, and address randomisation seldom does.
bool are_round(const Word& a, const Word& b) {
  const auto is_round = [](std::uint64_t value) {
    return value % 10'000 == 0 || (value > kLowHalf && (value >> 32) % 16 == 0);
  };
  return is_round(a.value) && is_round(b.value);
}

// A count, or a float with few bits or few digits.
bool has_round_low_half(const Word& word) {
  constexpr std::size_t kFewCharacters = 6;
  const auto real = std::bit_cast<float>(static_cast<std::uint32_t>(word.value));
  return has_small_low_half(word) || word.value % 0x10000 == 0 ||
         (!std::isnan(real) && fmt::formatted_size("{}", real) <= kFewCharacters);
}

// Two 32-bit numbers can look like an address too.
bool may_be_numbers(const Word& a, const Word& b) {
  if (!are_near_memory(a, b) && holds_numbers(a) && holds_numbers(b) &&
      (have_one_high_half(a, b) || are_round(a, b)))
    return true;
  if (have_one_high_half(a, b)) return has_round_low_half(a) && has_round_low_half(b);
  // If only the high half differs, it may be a number's padding, which often holds that half of an address.
  return !have_one_low_half(a, b) && has_small_low_half(a) && has_small_low_half(b);
}

bool may_be_moved_low_address(const Word& a, const Word& b) {
  return may_be_low_address(a) && may_be_low_address(b) && a.value % 16 == b.value % 16;
}

// A compiler may hoist the loads of all slots out of a loop, before the test that only some are in use.
bool loads_stale_slots(const Words& words) {
  constexpr std::ptrdiff_t kMostHostPointers = 3;
  return std::ranges::count_if(words, [](const auto& entry) {
           return entry.second.loaded == kAllBits && may_be_stale_address(entry.second);
         }) > kMostHostPointers;
}

enum class Outcome : std::uint8_t { kNoise, kDoubt, kLikelyChange, kChange };

// Padding that shares four bytes with a flag or a short leaves the first of them as it is.
bool differ_as_numbers(const Word& a, const Word& b) {
  const auto is_whole = [&](std::uint32_t half) {
    const auto bits = static_cast<std::uint32_t>(a.value >> half);
    const auto other = static_cast<std::uint32_t>(b.value >> half);
    return bits == other || ((bits ^ other) & 0xFF) != 0 || (bits & 0xFF) == 0;
  };
  return holds_numbers(a) && holds_numbers(b) && is_whole(0) && is_whole(32);
}

// What the two processes and the rest of the launch say about a word.
struct Setting {
  std::uint64_t pointer_a = 0, pointer_b = 0;  // The highest of each process.
  bool is_initialised = true;
  bool is_stale = false;  // One word shows stale memory, so that the others need only look like addresses.
  bool loads_stale_slots = false;
};

std::uint64_t distance(std::uint64_t a, std::uint64_t b) { return std::max(a, b) - std::min(a, b); }

// Whether address randomisation would have made the change. It keeps the alignment, and moves the heap and
// the stack each by itself. All else moves with the GPU's memory, but for what the runs map in another order.
bool is_moved_address(const Word& a, const Word& b, const Setting& setting) {
  constexpr std::uint64_t kLeastMove = 1ULL << 26;
  constexpr std::uint64_t kMostDrift = 1ULL << 36;  // Equal runs of a small model drift by 2 GiB.
  if (a.value % kWordBytes != b.value % kWordBytes) return false;
  // A stack stays in one place only if randomisation is off, and is then in the last 16 MiB.
  if (is_on_stack(a) && distance(a.value, b.value) < 1U << 20) return (a.value >> 24) % 0x10000 == 0xFFFF;
  if (may_be_numbers(a, b)) return false;
  const bool are_aligned = a.value % kWordBytes == 0;
  const bool fit_a_changed_number = have_one_high_half(a, b) && holds_numbers(a) && holds_numbers(b);
  // A float that has doubled keeps its low bits.
  if (is_on_stack(a) && is_on_stack(b))
    return !fit_a_changed_number || (are_aligned && (a.value ^ b.value) % 0x10000 != 0);

  const std::uint64_t move = distance(setting.pointer_a, setting.pointer_b);
  const std::uint64_t farthest =
      std::max(distance(a.value, setting.pointer_a), distance(b.value, setting.pointer_b));
  if (farthest >> kRegionBits == 0 && move >= kLeastMove) {
    const std::uint64_t drift = distance(a.value + setting.pointer_b, b.value + setting.pointer_a);
    if (drift >= kMostDrift) return false;
    if (drift < move / 2) return true;
  }
  const bool look_random = are_aligned && !have_one_low_half(a, b) && !are_round(a, b);
  return !fit_a_changed_number && distance(a.value, b.value) >= kLeastMove &&
         (are_near_memory(a, b) || look_random);
}

Setting setting_of(const Words& a, const AddressSpace& space_a, const Words& b, const AddressSpace& space_b) {
  Setting setting{space_a.highest_pointer(), space_b.highest_pointer()};
  setting.loads_stale_slots = loads_stale_slots(a) && loads_stale_slots(b);
  setting.is_stale = setting.loads_stale_slots;
  for (const auto& [offset, word] : a) {
    const auto other = b.find(offset);
    if (other == b.end()) continue;
    const Word& partner = other->second;
    setting.is_initialised &= !is_stale_address(word) && !is_stale_address(partner) &&
                              !is_stale_low_address(word) && !is_stale_low_address(partner);
    setting.is_stale |=
        is_stale_address(word) && is_stale_address(partner) && is_moved_address(word, partner, setting);
  }
  return setting;
}

bool are_two_addresses(const Word& a, const Word& b, const Setting& setting) {
  if (!a.is_address || !b.is_address) return false;
  if (a.value == kPointerMark || b.value == kPointerMark) return true;
  return setting.is_stale ? !may_be_numbers(a, b) : is_moved_address(a, b, setting);
}

Outcome judge_loaded_addresses(const Word& a, const Word& b, const Setting& setting) {
  if (a.value == kPointerMark || b.value == kPointerMark) return Outcome::kNoise;
  if (a.value % kWordBytes != b.value % kWordBytes) return Outcome::kChange;
  if (have_one_high_half(a, b)) {
    if (!are_near_memory(a, b) && a.value % kWordBytes != 0) return Outcome::kChange;
    // Code seldom loads an address on the host's stack, and 32767 is a common number.
    if (is_on_stack(a) && !setting.is_stale && holds_numbers(a) && holds_numbers(b)) return Outcome::kDoubt;
  } else if (has_small_low_half(a) && has_small_low_half(b) && ((a.value | b.value) & kLowHalf) != 0) {
    return Outcome::kChange;
  }
  return are_two_addresses(a, b, setting) ? Outcome::kNoise : Outcome::kDoubt;
}

Outcome judge_word(const Word& a, const Word& b, const Setting& setting) {
  const std::uint64_t differing = (a.value ^ b.value) & a.present & b.present;
  const std::uint64_t loaded = a.loaded & b.loaded;
  // Code may test only a pointer's low half. But a number also points into a buffer now and then, if its
  // padding holds the high half of a stale address.
  if (a.in_buffer && b.in_buffer) return a.in_buffer == b.in_buffer ? Outcome::kNoise : Outcome::kDoubt;
  if (loaded == kAllBits && a.is_address && b.is_address) return judge_loaded_addresses(a, b, setting);
  const bool may_be_unused_slot = loaded == kAllBits && setting.loads_stale_slots;
  if ((differing & loaded) != 0 && !may_be_unused_slot) return Outcome::kChange;
  // With no code to ask, what looks like an address may be a number with half of one as its padding.
  if ((differing & (a.unknown | b.unknown)) != 0) return Outcome::kDoubt;
  // Words that fit a low heap may as well be numbers in the millions, however many there are.
  if (are_two_addresses(a, b, setting) || (setting.is_stale && may_be_moved_low_address(a, b)))
    return Outcome::kNoise;
  return (setting.is_initialised || may_be_unused_slot) && differ_as_numbers(a, b) ? Outcome::kLikelyChange
                                                                                   : Outcome::kDoubt;
}

// The bytes as the log has them, after the number that they most likely are.
std::string text_of(const Word& word, std::uint64_t first, std::uint64_t count) {
  if (word.value == kPointerMark) return "an address";
  const std::uint64_t bits = word.value >> (8 * first);
  std::string hex;
  for (std::uint64_t index = 0; index < count; ++index)
    hex += fmt::format("{:02x}", (bits >> (8 * index)) & 0xFF);
  const auto with_number = [&](auto real, auto integer) {
    return is_everyday(real) ? fmt::format("{} ({})", hex, real) : fmt::format("{} ({})", hex, integer);
  };
  const auto half = static_cast<std::int32_t>(bits);
  if (count == 4) return with_number(std::bit_cast<float>(half), half);
  return count == kWordBytes ? with_number(std::bit_cast<double>(bits), static_cast<std::int64_t>(bits))
                             : hex;
}

// The smallest half or whole that holds the difference, within the bytes that both sides have.
Change describe(std::uint64_t offset, const Word& a, const Word& b) {
  const std::uint64_t common = a.present & b.present;
  const std::uint64_t differing = (a.value ^ b.value) & common;
  const UndecodedBytes& source = *a.sources[static_cast<std::size_t>(std::countr_zero(differing) / 8)];
  if (source.is_integer) return {std::string(source.path), fmt::to_string(a.value), fmt::to_string(b.value)};
  const std::uint64_t shown = common & (((differing & kLowHalf) != 0 ? kLowHalf : 0) |
                                        ((differing & ~kLowHalf) != 0 ? ~kLowHalf : 0));
  const auto first = static_cast<std::uint64_t>(std::countr_zero(shown) / 8);
  const auto count = kWordBytes - static_cast<std::uint64_t>(std::countl_zero(shown) / 8) - first;
  const std::uint64_t from = std::max(offset + first, source.entry_offset) - source.entry_offset;
  return {fmt::format("{}, bytes from {}", source.path, from), text_of(a, first, count),
          text_of(b, first, count)};
}

}  // namespace

// Where Linux usually puts programs and their heaps, and mappings and stacks.
AddressSpace::AddressSpace() {
  for (const std::size_t region : {0x55U, 0x56U, 0x7EU, 0x7FU}) regions_.set(region);
}

void AddressSpace::add(std::uint64_t pointer) {
  if (!decode::looks_like_an_address(pointer)) return;
  highest_pointer_ = std::max(highest_pointer_, pointer);
  const std::size_t region = pointer >> kRegionBits;
  regions_.set(region - 1).set(region).set(std::min(region + 1, regions_.size() - 1));
}

bool AddressSpace::is_near(std::uint64_t word) const {
  return decode::looks_like_an_address(word) && regions_[word >> kRegionBits];
}

// With more random bits, Linux spreads memory over all of the first range. The second is Arm's.
bool AddressSpace::may_hold(std::uint64_t word) const {
  const std::uint64_t region = word >> kRegionBits;
  return is_near(word) || (region >= 0x55 && region < 0x80) || (region >= 0xAA && region < regions_.size());
}

Findings compare_undecoded(std::string_view packed_a, const AddressSpace& space_a, std::string_view packed_b,
                           const AddressSpace& space_b) {
  const auto bytes_a = unpack<UndecodedBytes>(packed_a);
  const auto bytes_b = unpack<UndecodedBytes>(packed_b);
  const Words a = words_of(bytes_a, space_a);
  const Words b = words_of(bytes_b, space_b);
  const Setting setting = setting_of(a, space_a, b, space_b);
  Findings found{.is_lopsided = a.size() != b.size()};
  bool are_all_likely = true;
  for (const auto& [offset, word] : a) {
    const auto other = b.find(offset);
    found.is_lopsided |= other == b.end() || other->second.present != word.present;
    if (other == b.end() || ((word.value ^ other->second.value) & word.present & other->second.present) == 0)
      continue;
    const Outcome outcome = judge_word(word, other->second, setting);
    if (outcome == Outcome::kNoise) continue;
    (outcome == Outcome::kChange ? found.changes : found.doubts)
        .push_back(describe(offset, word, other->second));
    are_all_likely &= outcome != Outcome::kDoubt;
  }
  // Some stale words look like numbers by chance, but not all that differ in a launch.
  if (are_all_likely) std::ranges::move(std::exchange(found.doubts, {}), std::back_inserter(found.changes));
  return found;
}

}  // namespace kspy::analyze::diff
