// Text for people and for JSON: a quick buffer, numbers in words, and what makes a program's text safe to
// print.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kspy {

// For a terminal: control characters become \xNN, so that a program's text cannot act as commands.
std::string printable(std::string_view text);

class Text {
 public:
  std::string_view view() const { return {storage_.data(), size_}; }
  std::size_t size() const { return size_; }
  void clear(std::size_t from = 0) { size_ = from; }

  // Inlined, so that the length of a key is a constant.
  [[gnu::always_inline]] Text& operator<<(std::string_view text) {
    std::char_traits<char>::copy(room(text.size()), text.data(), text.size());
    size_ += text.size();
    return *this;
  }

  template <std::size_t Size>
  Text& operator<<(const char (&literal)[Size]) {  // NOLINT(modernize-avoid-c-arrays): to know the length.
    return *this << std::string_view(literal, Size - 1);
  }

  [[gnu::always_inline]] Text& operator<<(char c) {
    *room(1) = c;
    ++size_;
    return *this;
  }

  template <std::integral Integer>
  Text& operator<<(Integer number) {
    // Most of a launch's numbers have one digit.
    if (std::cmp_greater_equal(+number, 0) && std::cmp_less(+number, 10))
      return *this << static_cast<char>('0' + number);
    const auto bits = static_cast<std::uint64_t>(+number);
    return std::cmp_less(+number, 0) ? (*this << '-').decimal(0 - bits) : decimal(bits);
  }

  // An integer that a double cannot hold becomes a string, since jq and JavaScript would round it.
  template <std::integral Integer>
  void integer(Integer number) {
    constexpr std::int64_t kExact = std::int64_t{1} << 53;
    if (std::cmp_less_equal(number, kExact) && std::cmp_greater_equal(number, -kExact)) {
      *this << number;
    } else {
      *this << '"' << number << '"';
    }
  }

  // The shortest digits that read back as the same value of that type.
  template <std::floating_point Real>
  void real(Real number) {
    if (std::isnan(number)) {
      *this << "\"NaN\"";
    } else if (std::isinf(number)) {
      *this << std::string_view(number < 0 ? "\"-Infinity\"" : "\"Infinity\"");
    } else if (number == 0 && std::signbit(number)) {
      *this << "-0.0";  // Python would read -0 as the integer 0.
    } else if (std::abs(number) >= Real{0x1p53}) {
      digits(number, std::chars_format::scientific);  // Or it would look like an inexact integer.
    } else {
      digits(number);
    }
  }

  // Appends `,"name":`. Inlined, so that the name's length is a constant.
  [[gnu::always_inline]] void key(char separator, std::string_view name) {
    char* start = room(name.size() + 4);
    start[0] = separator;
    start[1] = '"';
    std::copy_n("\":", 2, std::copy_n(name.data(), name.size(), start + 2));
    size_ += name.size() + 4;
  }

  // Appends `text` in quotes, as it is. Returns where it went: 16 bytes can be read behind it.
  const char* quoted(std::string_view text) {
    char* start = room(text.size() + 18);
    *start = *std::copy_n(text.data(), text.size(), start + 1) = '"';
    size_ += text.size() + 2;
    return start + 1;
  }

  void pointer(std::uint64_t address);
  void hex(std::span<const std::byte> bytes);

 private:
  Text& decimal(std::uint64_t number);

  template <typename... Arguments>
  Text& digits(Arguments... arguments) {
    constexpr std::size_t kLongestNumber = 32;
    char* start = room(kLongestNumber);
    size_ += static_cast<std::size_t>(std::to_chars(start, start + kLongestNumber, arguments...).ptr - start);
    return *this;
  }

  [[gnu::always_inline]] char* room(std::size_t size) {
    if (storage_.size() - size_ <= size) [[unlikely]]
      grow(size);
    return storage_.data() + size_;
  }
  void grow(std::size_t size);

  std::vector<char> storage_;
  std::size_t size_ = 0;
};

// "1 launch", "2 launches".
std::string counted(std::uint64_t count, std::string_view one, std::string_view many);

// To three digits: "832ns", "12.3us", "1.50s".
std::string duration_text(std::uint64_t nanoseconds);

// The default is a pipe or a file, where nothing is cut or coloured.
struct Terminal {
  std::optional<std::size_t> columns;
  bool has_colour = false;

  static Terminal of(int fd);
};

// Of printable UTF-8. It errs on the wide side.
std::size_t columns_of(std::string_view text);

// The start of `text`, with "..." in place of what does not fit.
std::string cut_to(std::string_view text, std::size_t columns);

// Breaks lines at spaces, where it can.
std::string wrapped(std::string_view text, std::size_t room);

// Without their LF or CRLF.
std::vector<std::string_view> split_lines(std::string_view text);

// As printable, but tabs stay.
std::string printable_line(std::string_view line);

// Lines end in LF.
void write_lines(std::string_view text);

}  // namespace kspy
