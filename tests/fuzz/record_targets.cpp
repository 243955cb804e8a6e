// The targets for logs and captures: the record reader, and the commands that it feeds.
#include <sys/mman.h>

#include "analyze/diff/numbers/outputs.h"
#include "analyze/export.h"
#include "analyze/launch_text.h"
#include "analyze/print.h"
#include "analyze/summary.h"
#include "base/files.h"
#include "check/verdict.h"
#include "fuzz/targets.h"
#include "log/line_reader.h"
#include "record/ordering.h"
#include "support/files.h"

namespace kspy::test {
namespace {

class MemoryFile {
 public:
  explicit MemoryFile(binary::Bytes contents = {}) { write_all(fd_.get(), binary::as_text(contents)); }

  int fd() const { return fd_.get(); }
  std::string path() const { return "/proc/self/fd/" + std::to_string(fd()); }

 private:
  Fd fd_{memfd_create("fuzz", MFD_CLOEXEC)};
};

// What a command prints. Nothing if it refuses its input.
std::string output_of(const std::function<void()>& command) {
  const MemoryFile output;
  flush_out();
  const Fd original(dup(STDOUT_FILENO));
  dup2(output.fd(), STDOUT_FILENO);
  std::exception_ptr error;
  try {
    command();
  } catch (...) {
    error = std::current_exception();
  }
  flush_out();
  dup2(original.get(), STDOUT_FILENO);
  try {
    if (error) std::rethrow_exception(error);
  } catch (const std::runtime_error&) {
    return "";
  }
  return read_file(output.path());
}

// It must be safe on a terminal.
std::string text_of(const std::function<void()>& command) {
  std::string text = output_of(command);
  for (const char control : {'\0', '\a', '\b', '\r', '\x1B'}) {
    if (text.find(control) != std::string::npos) std::abort();
  }
  return text;
}

void require_json(std::string_view text) {
  record::Repeat any;
  if (!text.empty() && !record::Parser().read(text, any)) std::abort();
}

void require_json_lines(std::string_view text) { std::ranges::for_each(split_lines(text), require_json); }

void fuzz_check(binary::Bytes input) {
  const MemoryFile log(input);
  const bool as_json = input.size() % 2 == 0;
  const std::string text =
      text_of([&] { check::print_verdict({log.path()}, as_json, analyze::launch_text); });
  if (as_json) require_json_lines(text);
}

void fuzz_print(binary::Bytes input) {
  const MemoryFile log(input);
  const bool is_even = input.size() % 2 == 0;
  text_of([&] { analyze::print_launches({log.path()}, {}, is_even); });
  const auto by = static_cast<analyze::GroupBy>(input.size() % 7);
  const std::string summary = text_of([&] { analyze::print_summary({log.path()}, {}, by, is_even); });
  if (is_even) require_json_lines(summary);
}

void fuzz_export(binary::Bytes input) {
  const MemoryFile log(input);
  output_of([&] { analyze::print_timeline({log.path()}, {}); });
  text_of([&] { analyze::print_dot({log.path()}, {}); });
  require_json(text_of([&] { analyze::print_plan({log.path()}, {}); }));
}

// A capture may rightly name terabytes of zeros, which are not worth making.
constexpr std::uint64_t kMostLoaded = 1 << 20;

// Replay trusts what has been read, so nothing here may throw.
void follow_capture(const record::Captured& capture) {
  record::CapturedMemory memory(capture);
  for (const record::Captured::Event& event : capture.events) {
    memory.apply(event);
    const auto* step = std::get_if<record::Step>(&event);
    if (step == nullptr) continue;
    for (const record::Operation& operation : step->operations) {
      if (operation.is_launch()) record::params_of(operation);
      if (operation.is_launch() || operation.is_upload()) continue;
      const ByteRange extent = record::extent_of(operation, *operation.destination);
      if (extent.end() < extent.address) std::abort();
    }
    for (const record::Result& result : step->results) {
      if (result.size > kMostLoaded) continue;
      memory.hash(memory.pieces_of(result.bytes()));
      if (const auto bytes = memory.read(result.bytes()); bytes && bytes->size() != result.size) std::abort();
    }
  }
}

// The input is the log, beside the files of the sample captures.
void fuzz_capture(binary::Bytes input) {
  static const test::ScratchFolder scratch;
  static const std::string folder = [] {
    using enum std::filesystem::copy_options;
    for (const char* sample : {TEST_DATA "/capture1", TEST_DATA "/capture2"})
      std::filesystem::copy(sample, scratch / "capture", recursive | skip_existing);
    std::filesystem::resize_file(scratch / "capture/memory-1f5f4289d83a.bin", 1 << 17);
    return scratch / "capture";
  }();
  write_file(folder + "/log.jsonl", binary::as_text(input));
  std::optional<record::Captured> capture;
  std::optional<analyze::numbers::Side> side;
  try {
    capture = record::Captured::read(folder);
    side.emplace(folder);
  } catch (const std::runtime_error&) {
    if (!capture) return;
  }
  follow_capture(*capture);
  if (!side) return;
  for (const analyze::numbers::Process& process : side->processes) {
    for (const analyze::numbers::Output& output : process.outputs) {
      if (std::max(output.view.span_bytes(), output.view.dense_bytes()) > kMostLoaded) continue;
      side->load(process, output, output.before);
      side->load(process, output, output.after);
    }
  }
}

// Each process of the log, without the launches that do not fit.
void add_processes(Seeds& seeds, const std::string& path) {
  constexpr std::size_t kRoom = 24'000;
  log::LineReader lines(path);
  while (const std::optional<std::string_view> line = lines.next()) {
    if (line->starts_with(R"({"type":"process")")) seeds.emplace_back();
    if (seeds.back().size() < kRoom || !line->starts_with(R"({"type":"launch")"))
      seeds.back().append(*line) += '\n';
  }
}

Seeds log_seeds() {
  Seeds seeds;
  for (const char* name : {"findings.jsonl.zst", "format1-origins.jsonl", "capture1"})
    add_processes(seeds, TEST_DATA "/" + std::string(name));
  for (const std::string name : {"graph_fault", "statistics", "stray_write"})
    add_processes(seeds, TEST_DATA "/../golden/logs/" + name + ".jsonl.zst");
  return seeds;
}

Seeds capture_seeds() {
  Seeds seeds = log_seeds();
  std::erase_if(seeds, [](const std::string& log) { return !binary::has_text(log, R"("type":"capture")"); });
  add_processes(seeds, TEST_DATA "/capture2");
  return seeds;
}

// `"key":value`, as parts of a text.
struct JsonField {
  std::string_view key, value;  // The first has its quotes and its colon.
};

// The first at or after `from`.
std::optional<JsonField> field_in(std::string_view text, std::size_t from) {
  const std::size_t colon = text.find("\":", from);
  const std::size_t quote = colon != std::string_view::npos && colon > 0 ? text.rfind('"', colon - 1) : colon;
  if (quote == std::string_view::npos) return std::nullopt;
  std::size_t end = colon + 2;
  int depth = 0;
  for (bool is_in_string = false; end < text.size(); ++end) {
    const char c = text[end];
    if (c == '"' && text[end - 1] != '\\') is_in_string = !is_in_string;
    if (is_in_string) continue;
    if (depth == 0 && (c == ',' || c == '}' || c == ']')) break;
    depth += c == '{' || c == '[' ? 1 : c == '}' || c == ']' ? -1 : 0;
  }
  return JsonField{text.substr(quote, colon + 2 - quote), text.substr(colon + 2, end - colon - 2)};
}

std::string_view line_around(std::string_view text, std::size_t at) {
  const std::size_t start = text.rfind('\n', at) + 1;
  return text.substr(start, text.find('\n', start) + 1 - start);
}

// At the edges of the types that hold numbers, and of the limits on them.
std::string edge_number(std::minstd_rand& random, bool is_address) {
  constexpr std::array kBits = {0, 1, 6, 8, 16, 31, 32, 40, 53, 57, 60, 62, 63, 63, 63};
  const std::uint64_t number = (std::uint64_t{1} << kBits[random() % kBits.size()]) - random() % 2;
  const std::uint64_t bits = random() % 4 == 0 ? 0 - number : number;
  return is_address ? fmt::format("\"{:#x}\"", bits) : std::to_string(static_cast<std::int64_t>(bits));
}

std::string other_value(const JsonField& field, std::string_view text, std::minstd_rand& random) {
  constexpr std::array kOdd = {"null", "true", "[]",    "{}",       R"("")",
                               "[{}]", "-0.5", "1e308", R"("NaN")", R"("\u001b\u0000\"\\{}")"};
  const std::string value(field.value);
  const std::size_t digit = value.find_first_of("0123456789", random() % (value.size() + 1) * (random() % 2));
  const auto choice = random() % 8;
  if (choice < 4 && value.starts_with("\"0x")) return edge_number(random, true);
  if (choice < 4 && digit != std::string::npos) {
    const std::size_t start = value.find_last_not_of('-', digit - 1) + 1;
    return value.substr(0, std::min(start, digit)) + edge_number(random, false) +
           value.substr(std::min(value.find_first_not_of("0123456789", digit), value.size()));
  }
  if (choice == 4 && value.size() > 2 && value.starts_with('['))
    return value.substr(0, value.size() - 1) + ',' + value.substr(1);
  const auto namesake = field_in(text, text.find(field.key, random() % text.size()));
  return namesake && choice < 7 ? std::string(namesake->value) : kOdd[random() % kOdd.size()];
}

}  // namespace

void vary_json(std::string& text, std::minstd_rand& random) {
  if (text.empty()) return;
  const auto anywhere = [&] { return random() % text.size(); };
  const auto replace = [&](std::string_view part, const std::string& with) {
    text.replace(static_cast<std::size_t>(part.data() - text.data()), part.size(), with);
  };
  const auto choice = random() % 16;
  if (choice < 2) {
    const std::string_view line = line_around(text, anywhere());
    return replace(line, choice == 0 ? "" : std::string(line_around(text, anywhere())).append(line));
  }
  const std::optional<JsonField> field = field_in(text, anywhere()), other = field_in(text, anywhere());
  if (!field || !other) return;
  const std::string key(field->key), value = other_value(*field, text, random);
  if (choice == 2) return replace(field->key, std::string(other->key).append(other->value) + ',' + key);
  if (choice > 4) return replace(field->value, value);
  // Many faults take two records that agree.
  for (auto each = field_in(text, text.find(key)); each;) {
    const auto at = static_cast<std::size_t>(each->value.data() - text.data());
    replace(each->value, value);
    each = field_in(text, text.find(key, at + value.size()));
    if (text.size() > (1 << 17)) break;
  }
}

std::vector<Target> record_targets() {
  return {{"check", fuzz_check, log_seeds, vary_json},
          {"print", fuzz_print, log_seeds, vary_json},
          {"export", fuzz_export, log_seeds, vary_json},
          {"capture", fuzz_capture, capture_seeds, vary_json}};
}

}  // namespace kspy::test
