// Adds up launches in groups, in memory that grows only with the groups, and shows a table or JSON.
#include "analyze/summary.h"

#include <set>

#include "analyze/launch_text.h"
#include "analyze/logs.h"
#include "base/text.h"
#include "check/report.h"
#include "record/writer.h"

namespace kspy::analyze {
namespace {

constexpr std::array<std::string_view, 7> kGroupByWords = {"label", "kernel", "caller", "op",
                                                           "rank",  "layer",  "range"};

// Counting stops here, so that memory does not grow with a log of ever new shapes.
constexpr std::size_t kMaxShapes = 1000;

// The least and the greatest of a quantity, over the launches for which it is known.
struct Spread {
  std::uint64_t known = 0, least = UINT64_MAX, most = 0;

  bool empty() const { return known == 0; }
  void add(std::uint64_t amount) {
    ++known;
    least = std::min(least, amount);
    most = std::max(most, amount);
  }

  static constexpr void fields(auto& field) {
    field("min", &Spread::least, record::kAlways);
    field("max", &Spread::most, record::kAlways);
    field("count", &Spread::known, record::kAlways);
  }
};

struct Totals {
  std::uint64_t launches = 0, failed = 0, faulted = 0, nonfinite = 0;  // All four count launches.
  std::uint64_t gpu_ns = 0;
  Spread duration_ns;

  std::uint64_t timed() const { return duration_ns.known; }
  void add(const record::Launch& launch) {
    ++launches;
    if (launch.has_failed()) ++failed;
    if (!launch.fault.empty()) ++faulted;
    if (launch.wrote_nonfinite > 0) ++nonfinite;
    if (launch.gpu_duration_ns) duration_ns.add(*launch.gpu_duration_ns);
    gpu_ns += launch.gpu_duration_ns.value_or(0);
  }
};

struct Group : Totals {
  std::string key;               // Empty for the launches that have none.
  std::string label, demangled;  // These and `rank` are those of its first launch.
  std::optional<std::uint32_t> rank;
  bool has_namesakes = false;  // Other groups have the same key.
  std::set<std::pair<record::Dim3, record::Dim3>> shapes;
  bool has_more_shapes = false;
  Spread registers, total_shared_bytes, dynamic_shared_bytes;

  void add(const record::Launch& launch, const record::Kernel& kernel) {
    Totals::add(launch);
    if (shapes.size() < kMaxShapes) shapes.insert({launch.grid, launch.block});
    if (shapes.size() == kMaxShapes && !shapes.contains({launch.grid, launch.block})) has_more_shapes = true;
    if (kernel.registers) registers.add(*kernel.registers);
    if (kernel.static_shared_bytes)
      total_shared_bytes.add(std::uint64_t{*kernel.static_shared_bytes} + launch.shared_bytes);
    dynamic_shared_bytes.add(launch.shared_bytes);
  }
};

// What tells kernels of one label apart. Nothing for PyTorch's loops, which are labelled by their operator.
std::string_view signature_of(const record::Launch& launch) {
  const std::string_view name = launch.name;
  const bool is_loop =
      name.starts_with("at::") && !launch.label.starts_with(name.substr(name.rfind(':') + 1));
  return is_loop ? "" : launch.demangled;
}

std::string name_of_launch(const record::Launch& launch) {
  return fmt::format("launch {} ({}; {})", launch.seq.value_or(0), launch.label, name_of_process(launch));
}

class Tally {
 public:
  const GroupBy by;
  Totals whole;
  std::vector<const Group*> groups;  // Ranks in their order. Otherwise by GPU time, and then by launches.

  Tally(const std::vector<std::string>& paths, const LogQueries& queries, GroupBy key, bool is_quiet)
      : by(key) {
    LogFilter filter(queries);
    const bool needs_arguments = !queries.tensors.empty();
    for_each_log(
        paths,
        {.skips_arguments = !needs_arguments, .defers_arguments = needs_arguments, .is_quiet = is_quiet},
        [&](record::Reader& reader, const std::string&) { read(reader, filter); });
    filter.finish();
    unchosen_ = filter.launches_left_out();
    for (auto& [name, namesakes] : by_key_) {
      for (auto& [signature, group] : namesakes) {
        group.has_namesakes = namesakes.size() > 1;
        groups.push_back(&group);
      }
    }
    std::ranges::stable_sort(groups, [&](const Group* a, const Group* b) {
      if (by == GroupBy::kRank) return std::pair(!a->rank, a->rank) < std::pair(!b->rank, b->rank);
      return std::pair(a->gpu_ns, a->launches) > std::pair(b->gpu_ns, b->launches);
    });
  }

  // What the table cannot show or know, and why.
  std::vector<std::string> notes() const {
    const std::string why = printable(why_untimed_);
    std::vector<std::string> notes;
    if (!is_error_by_finding_.empty()) {
      const auto errors =
          std::ranges::count_if(is_error_by_finding_, [](const auto& each) { return each.second; });
      notes.push_back(fmt::format("Findings: {}. kspy check explains them.",
                                  check::count_text(errors, is_error_by_finding_.size() - errors)));
    }
    if (whole.faulted > 0) notes.push_back(printable(first_fault_));
    if (whole.nonfinite > 0) notes.push_back(printable(first_nonfinite_));
    if (whole.timed() == 0 && whole.launches > 0) {
      notes.push_back(why.empty() ? "SHARE is of launches. For GPU time, trace with --time."
                                  : fmt::format("SHARE is of launches, since none has a GPU time: {}.", why));
    } else if (const std::uint64_t untimed = whole.launches - whole.timed(); untimed > 0) {
      notes.push_back(fmt::format("Times leave out {}{}.",
                                  counted(untimed, "untimed launch", "untimed launches"),
                                  why.empty() ? "" : ". The first reason given: " + why));
    }
    if (lacks_resources_)
      notes.emplace_back("? marks registers or static shared memory that no kernel record gives.");
    if (unchosen_ > 0)
      notes.push_back(
          fmt::format("The table has {} of {}.", whole.launches,
                      counted(whole.launches + unchosen_, "recorded launch", "recorded launches")));
    if (filtered_ > 0)
      notes.push_back(
          fmt::format("Filters or a pause left out {}.", counted(filtered_, "launch", "launches")));
    if (lost_ > 0)
      notes.push_back(fmt::format("The counts lack {}.", counted(lost_, "lost launch", "lost launches")));
    return notes;
  }

 private:
  template <typename Value>
  using ByText = std::map<std::string, Value, std::less<>>;

  void read(record::Reader& reader, LogFilter& filter) {
    KernelRecords kernels;
    while (const record::Record* record = reader.next()) {
      if (!filter.takes_process_of(*record)) continue;
      if (const auto* launch = record->as<record::Launch>()) {
        if (filter.takes(reader, *launch)) add(*launch, kernels.of(*launch));
        continue;
      }
      if (const auto* end = record->as<record::End>()) filtered_ += end->filtered;
      if (const auto* finding = record->as<record::Finding>())
        is_error_by_finding_[{std::string(finding->process), finding->id}] = finding->is_error();
      kernels.take(*record);
    }
    lost_ += reader.health().lost;
  }

  void add(const record::Launch& launch, const record::Kernel& kernel) {
    group_of(launch).add(launch, kernel);
    whole.add(launch);
    lacks_resources_ |= !kernel.registers || !kernel.static_shared_bytes;
    if (!launch.untimed.empty() && why_untimed_.empty()) why_untimed_ = launch.untimed;
    if (!launch.fault.empty() && first_fault_.empty()) {
      first_fault_ =
          fmt::format("The first fault was in {}{}.",
                      launch.fault == "graph" ? "the graph replay that has " : "", name_of_launch(launch));
    }
    if (launch.wrote_nonfinite > 0 && first_nonfinite_.empty()) {
      first_nonfinite_ = fmt::format("The first seen to write NaN or inf was {}, {}.", name_of_launch(launch),
                                     describe_inputs(launch));
    }
  }

  Group& group_of(const record::Launch& launch) {
    const std::string rank = by == GroupBy::kRank && launch.rank ? std::to_string(*launch.rank) : "";
    const std::string_view range =
        launch.ranges && !launch.ranges->empty() ? launch.ranges->back() : std::string_view();
    const std::array<std::string_view, kGroupByWords.size()> keys = {launch.label,
                                                                     launch.mangled,
                                                                     launch.caller.value_or(""),
                                                                     launch.op.value_or(""),
                                                                     rank,
                                                                     launch.layer.value_or(""),
                                                                     range};
    const std::string_view key = keys[static_cast<std::size_t>(by)];
    const auto entry = by_key_.find(key);
    ByText<Group>& namesakes = entry != by_key_.end() ? entry->second : by_key_[std::string(key)];
    const std::string_view signature = by == GroupBy::kLabel ? signature_of(launch) : "";
    if (const auto found = namesakes.find(signature); found != namesakes.end()) return found->second;
    const Group group{
        {}, std::string(key), std::string(launch.label), std::string(launch.demangled), launch.rank};
    return namesakes[std::string(signature)] = group;
  }

  ByText<ByText<Group>> by_key_;                                               // And then by signature.
  std::uint64_t filtered_ = 0, lost_ = 0;                                      // In the run.
  std::uint64_t unchosen_ = 0;                                                 // By this command's filters.
  std::map<std::pair<std::string, std::uint64_t>, bool> is_error_by_finding_;  // By process and id.
  bool lacks_resources_ = false;
  std::string why_untimed_, first_fault_, first_nonfinite_;
};

// A line of `--json`. The field that the launches are grouped by is null for those that lack it.
struct JsonRow : Group {
  std::optional<record::Scalar> by_mangled, by_label, by_caller, by_op, by_rank, by_layer, by_range;
  std::optional<std::string_view> signature;
  std::size_t shape_count = 0;
  std::optional<std::uint64_t> gpu_time_ns;
  std::optional<double> gpu_share;

  JsonRow(const Group& group, GroupBy by, const Totals& whole) : Group(group), shape_count(shapes.size()) {
    record::Scalar& value = std::array{&by_label, &by_mangled, &by_caller, &by_op,
                                       &by_rank,  &by_layer,   &by_range}[static_cast<std::size_t>(by)]
                                ->emplace();
    if (timed() > 0) gpu_time_ns = gpu_ns;
    if (timed() > 0 && whole.gpu_ns > 0)
      gpu_share = static_cast<double>(gpu_ns) / static_cast<double>(whole.gpu_ns);
    if (key.empty()) return;
    value = by == GroupBy::kRank ? record::Scalar(std::int64_t{rank.value_or(0)}) : std::string_view(key);
    if (by == GroupBy::kKernel) by_label = std::string_view(label);
    if (by == GroupBy::kKernel || has_namesakes) signature = demangled;
  }

  static constexpr void fields(auto& field) {
    using enum record::Presence;
    field("mangled", &JsonRow::by_mangled, kIfSet);
    field("label", &JsonRow::by_label, kIfSet);
    field("caller", &JsonRow::by_caller, kIfSet);
    field("op", &JsonRow::by_op, kIfSet);
    field("rank", &JsonRow::by_rank, kIfSet);
    field("layer", &JsonRow::by_layer, kIfSet);
    field("range", &JsonRow::by_range, kIfSet);
    field("demangled", &JsonRow::signature, kIfSet);
    field("count", &JsonRow::launches, kAlways);
    field("failed", &JsonRow::failed, kAlways);
    field("shapes", &JsonRow::shape_count, kAlways);
    field("more_shapes", &JsonRow::has_more_shapes, kIfSet);
    field("faulted", &JsonRow::faulted, kIfSet);
    field("nonfinite_launches", &JsonRow::nonfinite, kIfSet);
    field("gpu_time_ns", &JsonRow::gpu_time_ns, kIfSet);
    field("gpu_share", &JsonRow::gpu_share, kIfSet);
    field("duration_ns", &JsonRow::duration_ns, kIfSet);
    field("registers_per_thread", &JsonRow::registers, kIfSet);
    field("total_shared_bytes", &JsonRow::total_shared_bytes, kIfSet);
    field("dynamic_shared_bytes", &JsonRow::dynamic_shared_bytes, kIfSet);
  }
};

constexpr std::size_t kColumnGap = 2;
constexpr std::size_t kLeastNameColumns = 24;

// One of the table's columns before the name.
struct Column {
  int importance = 0;  // A narrow terminal loses the least telling columns, and then names are cut.
  std::vector<std::string> cells;
  std::size_t width = 0;
};

std::string number_text(std::uint64_t number) { return std::to_string(number); }

std::string bytes_text(std::uint64_t bytes) {
  if (bytes < 1024) return number_text(bytes);
  return fmt::format("{:.{}f}K", static_cast<double>(bytes) / 1024, bytes % 1024 == 0 ? 0 : 1);
}

std::string spread_text(const Spread& spread, std::uint64_t launches, std::string (*text)(std::uint64_t)) {
  if (spread.empty()) return "?";
  const std::string least = text(spread.least), most = text(spread.most);
  return (least == most ? least : least + '-' + most) + (spread.known < launches ? "?" : "");
}

std::string share_text(const Totals& part, const Totals& whole) {
  if (whole.timed() > 0 && (part.timed() == 0 || whole.gpu_ns == 0)) return "-";
  const auto amount = whole.timed() > 0 ? &Totals::gpu_ns : &Totals::launches;
  return fmt::format("{:.1f}%",
                     100.0 * static_cast<double>(part.*amount) / static_cast<double>(whole.*amount));
}

std::string name_of_row(const Group& group, GroupBy by) {
  if (group.key.empty()) return "(none)";
  if (by != GroupBy::kKernel && !group.has_namesakes) return group.key;
  // A terminal has room for little of a signature, and those of generic kernels all start alike.
  const std::string& signature = group.demangled.empty() ? group.key : group.demangled;
  return signature == group.label ? signature : group.label + "  " + signature;
}

std::string shared_text(const Group& group) {
  if (group.total_shared_bytes.empty() && group.dynamic_shared_bytes.most > 0)
    return spread_text(group.dynamic_shared_bytes, group.launches, bytes_text) + "+?";
  return spread_text(group.total_shared_bytes, group.launches, bytes_text);
}

// Each has its heading, a cell for each group, and a total, which is blank if the text needs a Group.
std::vector<Column> make_columns(std::span<const Group* const> groups, const Totals& whole) {
  std::vector<Column> columns;
  const auto add = [&](const char* heading, int importance, const auto& text_of) {
    Column column{importance, {heading}};
    for (const Group* group : groups) column.cells.push_back(text_of(*group));
    column.cells.emplace_back();
    if constexpr (std::invocable<decltype(text_of), Totals>) column.cells.back() = text_of(whole);
    for (const std::string& cell : column.cells) column.width = std::max(column.width, cell.size());
    columns.push_back(std::move(column));
  };
  const auto time_text = [](const Totals& row, std::uint64_t parts) {
    return row.timed() > 0 ? duration_text(row.gpu_ns / parts) : "-";
  };
  const bool is_timed = whole.timed() > 0;
  add("LAUNCHES", 10, [](const Totals& row) { return number_text(row.launches); });
  if (is_timed) add("GPU TIME", 7, [&](const Totals& row) { return time_text(row, 1); });
  add("SHARE", 4, [&](const Group& row) { return share_text(row, whole); });
  if (is_timed) add("MEAN", 0, [&](const Totals& row) { return time_text(row, row.timed()); });
  if (is_timed && whole.timed() < whole.launches)
    add("UNTIMED", 6, [](const Totals& row) { return number_text(row.launches - row.timed()); });
  if (whole.failed > 0) add("FAILED", 5, [](const Totals& row) { return number_text(row.failed); });
  if (whole.faulted > 0) add("FAULTED", 9, [](const Totals& row) { return number_text(row.faulted); });
  if (whole.nonfinite > 0) add("NAN/INF", 8, [](const Totals& row) { return number_text(row.nonfinite); });
  add("SHAPES", 3,
      [](const Group& row) { return number_text(row.shapes.size()) + (row.has_more_shapes ? "+" : ""); });
  add("REGS", 2, [](const Group& row) { return spread_text(row.registers, row.launches, number_text); });
  add("SHARED", 1, shared_text);
  return columns;
}

// A cut keeps the ":41" of a caller, which is all that tells the rows of one file apart.
std::string with_name(const std::string& cells, const std::string& name, std::size_t room) {
  const std::size_t colon = name.find_last_not_of("0123456789");
  std::string kept = colon != std::string::npos && name[colon] == ':' ? name.substr(colon) : "";
  if (cells.size() + kept.size() >= room) kept = "";
  return cut_to(cells + name.substr(0, name.size() - kept.size()), room - kept.size()) + kept;
}

// The paths of a model's layers all start alike, so a cut takes their first parts.
std::string with_layer(const std::string& cells, const std::string& layer, std::size_t room) {
  std::string line = cells + layer;
  for (std::size_t dot = layer.find('.'); dot != std::string::npos && columns_of(line) > room;
       dot = layer.find('.', dot + 1))
    line = cells + ".." + layer.substr(dot);
  return cut_to(line, room);
}

// The heading, up to `max_rows` groups, and the total of all.
std::vector<std::string> table_lines(const Tally& tally, std::size_t room, std::size_t max_rows = SIZE_MAX) {
  const std::span shown = std::span(tally.groups).first(std::min(tally.groups.size(), max_rows));
  const std::size_t more = tally.groups.size() - shown.size();
  std::vector<std::string> lines(1);  // At first they have only the names.
  for (const char c : kGroupByWords[static_cast<std::size_t>(tally.by)])
    lines[0] += static_cast<char>(std::toupper(c));
  for (const Group* group : shown) lines.push_back(printable(name_of_row(*group, tally.by)));
  lines.push_back(more > 0 ? fmt::format("total, with {} more", more) : "total");

  std::vector<Column> columns = make_columns(shown, tally.whole);
  const bool is_by_layer = tally.by == GroupBy::kLayer;
  std::size_t needed = 0;
  for (const std::string& name : lines) needed = std::max(needed, columns_of(name));
  needed = std::min(needed, is_by_layer ? room / 2 : kLeastNameColumns);
  for (const Column& column : columns) needed += column.width + kColumnGap;
  while (needed > room && columns.size() > 1) {
    const auto least = std::ranges::min_element(columns, {}, &Column::importance);
    needed -= least->width + kColumnGap;
    columns.erase(least);
  }
  for (std::size_t row = 0; row < lines.size(); ++row) {
    std::string cells;
    for (const Column& column : columns)
      cells += fmt::format("{:>{}}", column.cells[row], column.width).append(kColumnGap, ' ');
    lines[row] = is_by_layer ? with_layer(cells, lines[row], room) : with_name(cells, lines[row], room);
  }
  return lines;
}

void print_table(const Tally& tally) {
  const Terminal terminal = Terminal::of(STDOUT_FILENO);
  const std::size_t room = terminal.columns.value_or(SIZE_MAX);
  std::vector<std::string> lines = table_lines(tally, room);
  if (terminal.has_colour) {
    for (std::string* line : {&lines.front(), &lines.back()}) *line = "\x1b[1m" + *line + "\x1b[0m";
  }
  for (const std::string& line : lines) write_out(line + '\n');
  const std::vector<std::string> notes = tally.notes();
  if (!notes.empty()) write_out("\n");
  for (const std::string& note : notes) write_out(wrapped(note, room));
}

}  // namespace

GroupBy group_by(std::string_view word) {
  const auto* found = std::ranges::find(kGroupByWords, word);
  if (found == kGroupByWords.end())
    throw std::invalid_argument(
        fmt::format("--by: '{}' is not label, kernel, caller, op, rank, layer or range", word));
  return static_cast<GroupBy>(found - kGroupByWords.begin());
}

void print_summary(const std::vector<std::string>& paths, const LogQueries& queries, GroupBy by,
                   bool as_json) {
  const Tally tally(paths, queries, by, false);
  if (tally.groups.size() == 1 && tally.groups[0]->key.empty()) {
    if (by == GroupBy::kCaller) say("no launch has a caller. kspy run --stack records it");
    if (by == GroupBy::kOp) say("no launch has an op. kspy run --ops records PyTorch's");
    if (by == GroupBy::kLayer) say("no launch has a layer. {}", kHowToGetLayers);
    if (by == GroupBy::kRange) say("no launch is inside an NVTX range");
  }
  if (as_json) {
    for (const Group* group : tally.groups)
      write_out(record::json_of(JsonRow(*group, by, tally.whole)) + '\n');
  } else {
    print_table(tally);
  }
  flush_out();
}

std::vector<std::string> short_summary(const std::vector<std::string>& paths, std::size_t rows) {
  const Progress hidden;
  const Tally tally(paths, LogQueries(), GroupBy::kLabel, true);
  const std::size_t room = Terminal::of(STDERR_FILENO).columns.value_or(SIZE_MAX);
  return table_lines(tally, room - std::min(room, std::string_view("kspy: ").size()), rows);
}

}  // namespace kspy::analyze
