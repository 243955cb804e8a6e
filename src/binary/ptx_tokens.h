// Splits PTX text into words and single punctuation marks.
#pragma once

#include <string_view>

namespace kspy::binary {

// A dot starts a new word, so `.ptr.global` is two. Lines may end in NUL, as they do inside a cubin.
class PtxTokens {
 public:
  explicit PtxTokens(std::string_view text) : rest_(text) {}

  // Empty at the end.
  std::string_view next();
  std::string_view peek() const { return PtxTokens(*this).next(); }

  // The same as calling next() until it gives `word`, at the speed of a search. False if it never does.
  bool skip_past(std::string_view word);

  // The text after the last token.
  std::string_view rest() const { return rest_; }

 private:
  void skip_blanks_and_comments();

  std::string_view rest_;
};

// Not a directive, a number, a string or a mark.
bool is_ptx_name(std::string_view token);

}  // namespace kspy::binary
