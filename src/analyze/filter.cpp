#include "analyze/filter.h"

#include <fmt/format.h>

#include "analyze/operation.h"
#include "analyze/tensor_text.h"
#include "base/messages.h"

namespace kspy::analyze {
namespace {

// A tensor or a buffer that a launch's record mentions.
struct Mention {
  std::string_view name;
  std::optional<std::uint64_t> buffer_id;
};

std::optional<std::uint64_t> id_of(const std::optional<record::Buffer>& buffer) {
  return buffer ? std::optional(buffer->id) : std::nullopt;
}

void add_mentions(std::vector<Mention>& mentions, const std::vector<record::Argument>& arguments) {
  for (const record::Argument& each : arguments) {
    if (each.tensor || each.buffer)
      mentions.push_back({each.tensor ? each.tensor->name : std::string_view(), id_of(each.buffer)});
    if (each.members) add_mentions(mentions, *each.members);
  }
}

void add_mentions(std::vector<Mention>& mentions, const record::NamedValue& value) {
  if (value.tensor) mentions.push_back({value.tensor->name});
  if (!value.members) return;
  for (const record::NamedValue& each : *value.members) add_mentions(mentions, each);
}

std::vector<Mention> mentions_of(const record::Launch& launch) {
  std::vector<Mention> mentions;
  if (launch.args) add_mentions(mentions, *launch.args);
  for (const record::NamedValue* each : unseen_operands(launch, launch.args ? &*launch.args : nullptr))
    add_mentions(mentions, *each);
  if (launch.gemm) {
    for (const auto& [role, operand] : operands_of(*launch.gemm))
      mentions.push_back({operand->name, id_of(operand->buffer)});
  }
  if (launch.writes) {
    for (const record::Write& write : *launch.writes) mentions.push_back({{}, id_of(write.buffer)});
  }
  return mentions;
}

// The log's own spellings count, since another version of kspy may have written it.
binary::KernelName name_of_kernel(const record::Launch& launch) {
  binary::KernelName kernel(launch.mangled.empty() ? launch.label : launch.mangled);
  kernel.label = launch.label;
  if (!launch.demangled.empty()) kernel.demangled = launch.demangled;
  return kernel;
}

std::string closest_or(const SeenNames& names, std::string_view query, std::string_view if_none) {
  return names.empty() ? std::string(if_none) : "Closest in the log: " + names.closest_to(query);
}

}  // namespace

LogFilter::LogFilter(const LogQueries& queries) : queries_(queries) {
  const auto expect = [&](const auto& list) {
    for (const auto& query : list) unmatched_.insert(&query);
  };
  expect(queries.kernels);
  expect(queries.excluded);
  expect(queries.ranges);
  expect(queries.layers);
  expect(queries.tensors);
}

bool LogFilter::takes_process_of(const record::Record& record) {
  const std::string& process = queries_.process;
  if (!process.empty() && process != record.process && process != std::to_string(record.pid)) return false;
  has_found_process_ = true;
  if (queries_.ranks.empty()) return true;
  if (record.rank) ranks_.insert(*record.rank);
  return record.rank && std::ranges::count(queries_.ranks, *record.rank) > 0;
}

bool LogFilter::takes(record::Reader& reader, const record::Launch& launch) {
  if (launch.seq) seqs_.add(*launch.seq);
  bool is_taken = !launch.seq || queries_.seq.contains(*launch.seq);
  has_found_seq_ |= is_taken;
  // Each query is tried even on a launch that another has refused, so that finish() blames the right one.
  if (!queries_.kernels.empty() || !queries_.excluded.empty()) is_taken &= has_kernel(launch);
  if (!queries_.ranges.empty()) is_taken &= has_range(launch);
  if (!queries_.layers.empty()) is_taken &= has_layer(launch);
  if (!queries_.tensors.empty() && (is_taken || !unmatched_.empty())) {
    reader.read_arguments();
    is_taken &= has_tensor(launch);
  }
  ++launches_;
  taken_ += is_taken ? 1 : 0;
  return is_taken;
}

template <typename Query>
bool LogFilter::any_matches(const std::vector<Query>& queries, const auto& matches) {
  bool has_matched = false;
  for (const Query& query : queries) {
    if (!matches(query)) continue;
    has_matched = true;
    unmatched_.erase(&query);
  }
  return has_matched;
}

bool LogFilter::has_kernel(const record::Launch& launch) {
  if (launch.op && !unmatched_.empty()) labels_by_op_[std::string(*launch.op)].add(launch.label);
  kernel_key_.assign(launch.label).append(1, '\0').append(launch.mangled);
  if (const auto known = kernels_.find(kernel_key_); known != kernels_.end()) return known->second;
  labels_.add(launch.label);
  const binary::KernelName kernel = name_of_kernel(launch);
  const auto matches = [&](const binary::KernelQuery& query) { return query.matches(kernel); };
  const bool is_named = queries_.kernels.empty() || any_matches(queries_.kernels, matches);
  const bool is_excluded = any_matches(queries_.excluded, matches);
  return kernels_[kernel_key_] = is_named && !is_excluded;
}

bool LogFilter::has_range(const record::Launch& launch) {
  if (!launch.ranges) return false;
  bool has_matched = false;
  for (const std::string& range : *launch.ranges) {
    if (!unmatched_.empty()) ranges_.add(range);
    has_matched |=
        any_matches(queries_.ranges, [&](const auto& query) { return query.matches_logged(range); });
  }
  return has_matched;
}

bool LogFilter::has_layer(const record::Launch& launch) {
  const std::string_view layer = launch.layer.value_or("");
  if (!unmatched_.empty()) layers_.add(layer);
  return any_matches(queries_.layers, [&](const auto& query) { return query.matches(layer); });
}

bool LogFilter::has_tensor(const record::Launch& launch) {
  has_seen_arguments_ |= launch.args.has_value();
  bool has_matched = false;
  for (const Mention& each : mentions_of(launch)) {
    if (!unmatched_.empty()) {
      tensors_.add(each.name);
      note_if_tied(launch.layer.value_or(""), each.name);
    }
    if (each.buffer_id) buffer_ids_.add(*each.buffer_id);
    has_matched |= any_matches(queries_.tensors,
                               [&](const auto& query) { return query.matches(each.name, each.buffer_id); });
  }
  return has_matched;
}

// A log has only the first name of a tied weight. But a layer that uses another's weight gives the second
// away.
void LogFilter::note_if_tied(std::string_view layer, std::string_view name) {
  const std::size_t dot = name.rfind('.');
  if (layer.empty() || dot == std::string_view::npos || name.ends_with(".grad") ||
      name.starts_with(fmt::format("{}.", layer)))
    return;
  const std::string alias = fmt::format("{}{}", layer, name.substr(dot));
  for (const record::TensorQuery& query : queries_.tensors) {
    if (!query.matches(alias, std::nullopt) || tied_hints_.contains(&query)) continue;
    tied_hints_[&query] =
        fmt::format("A tied weight has only its first name, and layer '{}' uses '{}'", layer, name);
  }
}

void LogFilter::finish() const {
  if (!queries_.process.empty() && !has_found_process_)
    throw std::invalid_argument("no process has the id or pid " + queries_.process);
  explain_ranks();
  if (launches_ == 0) return;
  explain_names();
  if (!has_found_seq_) {
    say("no launch is within --seq. They have seq {} to {}", seqs_.least, seqs_.most);
  } else if (taken_ == 0 && unmatched_.empty()) {
    say("each filter matches some launch, but together they leave out all {}", launches_);
  }
}

void LogFilter::explain_ranks() const {
  for (const std::uint32_t rank : queries_.ranks) {
    if (ranks_.contains(rank)) continue;
    const auto distance = [&](std::uint32_t other) { return std::max(rank, other) - std::min(rank, other); };
    say("no process matches --rank {}. {}", rank,
        ranks_.empty() ? "None has a rank"
                       : fmt::format("Closest in the log: {}", std::ranges::min(ranks_, {}, distance)));
  }
}

void LogFilter::explain_names() const {
  const auto explain = [&](std::string_view option, const auto& list, const auto& hint) {
    for (const auto& query : list) {
      if (unmatched_.contains(&query))
        say("no launch matches {} '{}'. {}", option, query.text(), hint(query));
    }
  };
  const auto among = [](const SeenNames& names, std::string_view if_none) {
    return [&names, if_none](const auto& query) { return closest_or(names, query.text(), if_none); };
  };
  const auto own_hint = [&](const auto& query) { return hint_for(query); };
  explain("--kernel", queries_.kernels, own_hint);
  explain("--exclude", queries_.excluded, own_hint);
  explain("--range", queries_.ranges, among(ranges_, "None is inside an NVTX range"));
  explain("--layer", queries_.layers, among(layers_, fmt::format("None has a layer. {}", kHowToGetLayers)));
  explain("--tensor", queries_.tensors, own_hint);
}

// An operator leads the lines of `kspy print`, so it is easily taken for the kernel.
std::string LogFilter::hint_for(const binary::KernelQuery& query) const {
  const auto op = labels_by_op_.find(query.text());
  if (op == labels_by_op_.end()) return closest_or(labels_, query.text(), "None has a name");
  return "That is an operator. Among its kernels: " + op->second.closest_to("");
}

std::string LogFilter::hint_for(const record::TensorQuery& query) const {
  if (const auto tied = tied_hints_.find(&query); tied != tied_hints_.end()) return tied->second;
  if (!query.is_buffer() && !tensors_.empty()) return closest_or(tensors_, query.text(), "");
  if (!has_seen_arguments_) return "None has its arguments, as after kspy run --args none";
  if (!query.is_buffer()) return "No tensor has a name. kspy run --tensors records those of a PyTorch model";
  if (buffer_ids_.empty()) return "None points into a buffer";
  return fmt::format("Their buffers lie between buf{} and buf{}", buffer_ids_.least, buffer_ids_.most);
}

}  // namespace kspy::analyze
