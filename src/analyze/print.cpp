#include "analyze/print.h"

#include "analyze/output.h"
#include "log/log_reader.h"
#include "log/text.h"

namespace kspy::analyze {
namespace {

using log::find;
using log::JsonObject;
using log::JsonValue;
using simdjson::dom::array;

void write_value(log::Text& line, JsonValue value) {
  switch (value.type()) {
    case simdjson::dom::element_type::STRING: line << log::printable(std::string_view(value)); break;
    case simdjson::dom::element_type::DOUBLE: line.real(static_cast<double>(value)); break;
    default: line << simdjson::minify(value);
  }
}

template <typename Write>
void write_list(log::Text& line, array items, Write write) {
  std::string_view separator;
  for (const JsonValue item : items) write(line << std::exchange(separator, ", "), item);
}

void write_buffer(log::Text& line, JsonObject buffer) {
  line << "buf" << find<std::uint64_t>(buffer, "id").value_or(0);
  if (const std::uint64_t offset = find<std::uint64_t>(buffer, "offset").value_or(0)) line << '+' << offset;
  if (find<bool>(buffer, "freed").value_or(false)) line << "(freed)";
}

// Only so many of a list's items, so that a line stays short.
template <typename Write>
void write_braced(log::Text& line, array items, bool is_partial, Write write) {
  constexpr std::size_t kShown = 8;
  std::size_t count = 0;
  line << '{';
  for (auto item = items.begin(); item != items.end() && count < kShown; ++item)
    write(count++ > 0 ? line << ", " : line, *item);
  (is_partial || count < items.size() ? line << ", ..." : line) << '}';
}

void write_argument(log::Text& line, JsonValue argument) {
  JsonObject entry;
  if (argument.get(entry) != simdjson::SUCCESS) {
    line << '?';
    return;
  }
  const auto hex = find<std::string_view>(entry, "hex");
  if (const auto buffer = find<JsonObject>(entry, "buffer")) {
    write_buffer(line, *buffer);
  } else if (const auto value = find<JsonValue>(entry, "value")) {
    write_value(line, *value);
  } else if (const auto values = find<array>(entry, "values")) {
    write_braced(line, *values, false, write_value);
  } else if (const auto fields = find<array>(entry, "fields")) {
    write_braced(line, *fields, hex.has_value(), write_argument);
  } else if (hex && hex->size() <= 16) {
    line << '<' << log::printable(*hex) << '>';
  } else {
    line << '<' << find<std::uint64_t>(entry, "size").value_or(0) << " bytes>";
  }
  if (find<bool>(entry, "inferred").value_or(false)) line << '?';
}

void write_gemm(log::Text& line, JsonObject gemm) {
  const auto number = [&](std::string_view key) { return find<std::int64_t>(gemm, key).value_or(0); };
  line << " gemm ";
  if (number("batch") > 1) line << number("batch") << " of ";
  line << number("m") << 'x' << number("k") << " @ " << number("k") << 'x' << number("n");
}

// 256 for (256, 1, 1), as one would write it in a launch.
void write_dimensions(log::Text& line, array dimensions) {
  std::vector<JsonValue> shown(dimensions.begin(), dimensions.end());
  while (shown.size() > 1 && shown.back().is_int64() && static_cast<std::int64_t>(shown.back()) == 1)
    shown.pop_back();
  if (shown.size() > 1) line << '(';
  std::string_view separator;
  for (const JsonValue extent : shown) write_value(line << std::exchange(separator, ", "), extent);
  if (shown.size() > 1) line << ')';
}

void write_launch(log::Text& line, const log::LogReader& reader, JsonObject launch) {
  line << log::printable(reader.need<std::string_view>(launch, "label")) << "<<<";
  write_dimensions(line, reader.need<array>(launch, "grid"));
  write_dimensions(line << ", ", reader.need<array>(launch, "block"));
  if (const auto shared = find<std::uint64_t>(launch, "shared_bytes").value_or(0)) line << ", " << shared;
  line << ">>>(";
  if (const auto arguments = find<array>(launch, "args")) {
    write_list(line, *arguments, write_argument);
  } else {
    line << "...";
  }
  line << ')';
  if (const auto gemm = find<JsonObject>(launch, "gemm")) write_gemm(line, *gemm);
  if (const auto status = find<std::string_view>(launch, "status").value_or("ok"); status != "ok") {
    line << " = " << log::printable(status);
  }
  line << '\n';
}

}  // namespace

void print_launches(const std::string& path) {
  log::LogReader reader(path, flush_out);
  log::Text line;
  std::optional<std::string> first_process;
  while (const std::optional<log::ReadRecord> record = reader.next()) {
    if (record->type == "blind_spot") {
      log::say("not in the log: {}", find<std::string_view>(record->fields, "message").value_or("unknown"));
    }
    if (record->type != "launch" && record->type != "mark") continue;
    line.clear();
    const std::string_view process = find<std::string_view>(record->fields, "process").value_or("");
    if (!first_process) first_process = process;
    if (process != *first_process)
      line << "[pid " << find<std::int64_t>(record->fields, "pid").value_or(0) << "] ";
    if (record->type == "mark") {
      line << "// " << log::printable(reader.need<std::string_view>(record->fields, "name")) << '\n';
    } else {
      write_launch(line, reader, record->fields);
    }
    write_out(line.view());
  }
  flush_out();
}

}  // namespace kspy::analyze
