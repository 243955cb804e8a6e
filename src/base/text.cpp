#include "base/text.h"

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

// With std::to_chars, integers and addresses take a sixth of the collector's time. These two give eight
// digits at once, each in a byte, with the first in the lowest.
constexpr std::uint64_t kEightDigits = 100'000'000, kEachByte = 0x0101010101010101;

std::uint64_t decimal_digits(std::uint64_t number) {
  const std::uint64_t fours = number / 10'000 | number % 10'000 << 32;
  const std::uint64_t hundreds = fours * 10'486 >> 20 & 0x0000007F0000007F;
  const std::uint64_t twos = hundreds | (fours - 100 * hundreds) << 16;
  const std::uint64_t tens = twos * 103 >> 10 & 0x000F000F000F000F;
  return tens | (twos - 10 * tens) << 8;
}

std::uint64_t hex_digits(std::uint32_t number) {
  std::uint64_t halves = number;
  halves = (halves | halves << 16) & 0x0000FFFF0000FFFF;
  halves = (halves | halves << 8) & 0x00FF00FF00FF00FF;
  return __builtin_bswap64((halves | halves << 4) & 15 * kEachByte);
}

// Stores eight bytes, and returns how many count. It may leave out leading zeros, but keeps one digit.
std::size_t put_digits(char* out, std::uint64_t digits, bool is_leading) {
  const int zeros = is_leading ? std::countr_zero(digits | std::uint64_t{1} << 56) / 8 : 0;
  const std::uint64_t letters = (digits + 6 * kEachByte) >> 4 & kEachByte;
  const std::uint64_t text = (digits + '0' * kEachByte + ('a' - '0' - 10) * letters) >> 8 * zeros;
  std::memcpy(out, &text, sizeof text);
  return sizeof text - static_cast<std::size_t>(zeros);
}

}  // namespace

Text& Text::decimal(std::uint64_t number) {
  const bool is_short = number < kEightDigits;
  if (!is_short) decimal(number / kEightDigits);
  size_ += put_digits(room(8), decimal_digits(is_short ? number : number % kEightDigits), is_short);
  return *this;
}

void Text::pointer(std::uint64_t address) {
  const auto high = static_cast<std::uint32_t>(address >> 32);
  *this << "\"0x";
  if (high != 0) size_ += put_digits(room(8), hex_digits(high), true);
  size_ += put_digits(room(8), hex_digits(static_cast<std::uint32_t>(address)), high == 0);
  *this << '"';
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
