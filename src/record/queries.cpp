#include "record/queries.h"

#include "binary/bytes.h"

namespace kspy::record {

TensorQuery::TensorQuery(std::string_view text) : path_(text) {
  constexpr std::string_view kPrefix = "buf";
  if (text.starts_with(kPrefix))
    buffer_id_ = binary::whole_number<std::uint64_t>(text.substr(0, text.find('+')).substr(kPrefix.size()));
}

bool TensorQuery::matches(std::string_view name, std::optional<std::uint64_t> buffer_id) const {
  if (buffer_id_ && buffer_id == buffer_id_) return true;
  const bool may_find_gradients = path_.is_regex() || text() == "grad" || text().ends_with(".grad");
  return (may_find_gradients || !name.ends_with(".grad")) && path_.matches(name);
}

SeqRange SeqRange::parse(std::string_view text) {
  const auto read = [](std::string_view digits, std::uint64_t& number) {
    const auto found = digits.empty() ? number : binary::whole_number<std::uint64_t>(digits);
    number = found.value_or(0);
    return found.has_value();
  };
  SeqRange range;
  const std::size_t colon = text.find(':');
  bool is_read = !text.empty() && read(text.substr(0, colon), range.first);
  if (colon == std::string_view::npos) {
    range.end = range.first + 1;
  } else {
    is_read = is_read && read(text.substr(colon + 1), range.end);
  }
  if (!is_read || range.first >= range.end) {
    throw std::invalid_argument("'" + std::string(text) +
                                "' is neither one launch's seq nor A:B with A below B. B itself is left out");
  }
  return range;
}

}  // namespace kspy::record
