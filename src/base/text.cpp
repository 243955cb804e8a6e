#include "base/text.h"

#include <emmintrin.h>
#include <sys/ioctl.h>

#include <array>
#include <bit>

#include "base/messages.h"
#include "base/system.h"

namespace kspy {
namespace {

constexpr std::size_t kUsualColumns = 80;

// A character's columns go to its first byte. All the double-width ones have three bytes or four.
std::size_t columns_of_byte(char c) {
  const auto byte = static_cast<unsigned char>(c);
  return byte >= 0xE0 ? 2 : (byte & 0xC0) == 0x80 ? 0 : 1;
}

// With std::to_chars, integers and addresses take a sixth of the collector's time.
constexpr std::uint64_t kAsciiZeros = 0x3030303030303030;
constexpr std::uint32_t kFourDigits = 10'000, kEightDigits = kFourDigits * kFourDigits;

// The digits of each number below 10,000, a byte for each, with the first in the lowest.
constexpr auto kDigitsOf = [] {
  std::array<std::uint32_t, kFourDigits> table{};
  for (std::uint32_t number = 1; number < kFourDigits; ++number)
    table[number] = table[number / 10] >> 8 | number % 10 << 24;
  return table;
}();

// Stores up to eight digits in eight bytes, and returns how many count. It may leave out leading zeros.
std::size_t put_decimal(char* out, std::uint64_t number, bool is_leading) {
  const auto eight = static_cast<std::uint32_t>(number);
  const std::uint64_t high = kDigitsOf[eight / kFourDigits], low = kDigitsOf[eight % kFourDigits];
  const std::uint64_t digits = high | low << 32;
  const int zeros = is_leading ? std::countr_zero(digits | std::uint64_t{1} << 56) / 8 : 0;
  const std::uint64_t text = (digits | kAsciiZeros) >> 8 * zeros;
  std::memcpy(out, &text, sizeof text);
  return sizeof text - static_cast<std::size_t>(zeros);
}

// Kept apart, so that shorter numbers do not pay for its registers.
[[gnu::noinline]] std::size_t put_long_decimal(char* out, std::uint64_t number) {
  const std::uint64_t high = number / kEightDigits;
  const std::size_t size = high < kEightDigits ? put_decimal(out, high, true) : put_long_decimal(out, high);
  return size + put_decimal(out + size, number % kEightDigits, false);
}

// Stores all 16 digits.
void put_hex(char* out, std::uint64_t number) {
  const __m128i bytes = _mm_cvtsi64_si128(static_cast<std::int64_t>(__builtin_bswap64(number)));
  const __m128i halves = _mm_unpacklo_epi8(_mm_srli_epi64(bytes, 4), bytes) & _mm_set1_epi8(15);
  const __m128i to_letters = _mm_cmpgt_epi8(halves, _mm_set1_epi8(9)) & _mm_set1_epi8('a' - '0' - 10);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), (halves | _mm_set1_epi8('0')) + to_letters);
}

}  // namespace

Text& Text::decimal(std::uint64_t number) {
  char* const start = room(20);
  size_ += number < kEightDigits ? put_decimal(start, number, true) : put_long_decimal(start, number);
  return *this;
}

void Text::pointer(std::uint64_t address) {
  const int zeros = std::countl_zero(address | 1) / 4;
  char* const start = room(20);
  put_hex(std::copy_n("\"0x", 3, start), address << 4 * zeros);
  start[19 - zeros] = '"';
  size_ += static_cast<std::size_t>(20 - zeros);
}

std::string printable(std::string_view text) {
  std::string safe;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    const bool is_c1 =
        byte == 0xC2 && at + 1 < text.size() && (static_cast<unsigned char>(text[at + 1]) & 0xE0) == 0x80;
    if (byte >= ' ' && byte != 0x7F && !is_c1) {
      safe += text[at];
    } else {
      safe += fmt::format("\\x{:02x}", is_c1 ? static_cast<unsigned char>(text[++at]) : byte);
    }
  }
  return safe;
}

void Text::hex(std::span<const std::byte> bytes) {
  // With arithmetic and no table, the compiler does 16 bytes at a time.
  const auto digit = [](std::uint8_t half) { return static_cast<char>(half + (half < 10 ? '0' : 'a' - 10)); };
  char* __restrict out = room(2 * bytes.size());
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    const auto byte = std::to_integer<std::uint8_t>(bytes[index]);
    out[2 * index] = digit(byte >> 4);
    out[2 * index + 1] = digit(byte & 15);
  }
  size_ += 2 * bytes.size();
}

void Text::grow(std::size_t size) { storage_.resize(2 * (size_ + size) + 256); }

std::string counted(std::uint64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string duration_text(std::uint64_t nanoseconds) {
  if (nanoseconds < 1000) return fmt::format("{}ns", nanoseconds);
  auto amount = static_cast<double>(nanoseconds);
  std::string_view unit;
  for (const std::string_view larger : {"us", "ms", "s"}) {
    if (amount < 999.5) break;
    amount /= 1000;
    unit = larger;
  }
  return fmt::format("{:.{}f}{}", amount, amount < 9.995 ? 2 : amount < 99.95 ? 1 : 0, unit);
}

Terminal Terminal::of(int fd) {
  winsize size{};
  if (ioctl(fd, TIOCGWINSZ, &size) != 0) return {};
  return {size.ws_col > 0 ? size.ws_col : kUsualColumns,
          getenv_or("NO_COLOR").empty() && getenv_or("TERM") != "dumb"};
}

std::size_t columns_of(std::string_view text) {
  std::size_t columns = 0;
  for (const char c : text) columns += columns_of_byte(c);
  return columns;
}

std::string cut_to(std::string_view text, std::size_t columns) {
  if (columns_of(text) <= columns) return std::string(text);
  const std::string dots(std::min<std::size_t>(columns, 3), '.');
  std::size_t size = 0;
  for (std::size_t used = dots.size(); used + columns_of_byte(text[size]) <= columns; ++size)
    used += columns_of_byte(text[size]);
  return std::string(text.substr(0, size)) + dots;
}

std::string wrapped(std::string_view text, std::size_t room) {
  std::string lines;
  while (text.size() > room) {
    const std::size_t space = std::min(text.rfind(' ', room), text.find(' ', room));
    if (space == std::string_view::npos) break;
    lines.append(text.substr(0, space)).push_back('\n');
    text.remove_prefix(space + 1);
  }
  return lines.append(text) + '\n';
}

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    lines.push_back(line.substr(0, line.size() - (line.ends_with('\r') ? 1 : 0)));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

std::string printable_line(std::string_view line) {
  std::string safe;
  for (std::size_t tab = line.find('\t'); tab != std::string_view::npos; tab = line.find('\t')) {
    safe += printable(line.substr(0, tab)) + '\t';
    line.remove_prefix(tab + 1);
  }
  return safe + printable(line);
}

void write_lines(std::string_view text) {
  for (const std::string_view line : split_lines(text)) write_out(printable_line(line) + '\n');
}

}  // namespace kspy
