// Draws the dataflow of some launches for Graphviz.
#include <list>
#include <set>

#include "analyze/dataflow/dataflow.h"
#include "analyze/export.h"
#include "analyze/tensor_text.h"
#include "base/messages.h"
#include "record/writer.h"

namespace kspy::analyze {
namespace dataflow {
namespace {

constexpr std::size_t kReadableLaunches = 300;
constexpr std::size_t kMaxLabelBytes = 200;
// An optimizer's kernel has hundreds of operands.
constexpr std::size_t kMaxInputsShown = 6;

constexpr std::string_view kOpening = R"(digraph dataflow {
  graph [fontname=Helvetica, ranksep=0.3, nodesep=0.25]
  node [fontname=Helvetica, fontsize=11, shape=box, style="filled,rounded", fillcolor="#dbe9f6", height=0.3]
  edge [fontname=Helvetica, fontsize=9, color="#555555", arrowsize=0.7]
)";
constexpr std::string_view kHostStyle = R"(, fillcolor="#dff0d8", fontsize=9)";
constexpr std::string_view kCopyStyle = R"(, fillcolor="#fcf3cf", fontsize=9)";
constexpr std::string_view kOutsideStyle =
    R"(, style=rounded, color="#999999", fontcolor="#777777", fontsize=9)";

// Keeps the nodes that the filter chooses. Others are traced as they come, and let go.
class FlowPart : public Flow {
 public:
  explicit FlowPart(LogFilter& filter) : filter_(filter), range_(filter.queries().seq) {}

  std::vector<Node> nodes;
  bool has_calls = false;

  void finish() override {
    std::ranges::stable_sort(chosen_, {}, &Node::order);
    for (Node& node : std::exchange(chosen_, {})) stream_->add(std::move(node));
    stream_->finish();
    stream_.reset();
    if (late_ == 0) return;
    say("{} has {} far out of order, so edges from there are unknown. Sort it by seq", log,
        counted(late_, "record", "records"));
  }

 private:
  void add_node(record::Reader& reader, const record::Call& call) override {
    has_calls = true;
    const Node outline = outline_of(call);
    const auto* launch = call.as<record::Launch>();
    const bool is_by_name = filter_.queries().select_by_name();
    const bool is_chosen =
        launch != nullptr ? filter_.takes(reader, *launch) : !is_by_name && outline.seq >= range_.first;
    // The last kernel of a GEMM or a graph replay has facts about its first, so it is read even past the end.
    const auto latest = latest_seqs_.find(outline.call());
    const bool continues_a_call =
        latest != latest_seqs_.end() && outline.seq <= latest->second + NodeStream::kMaxApart;
    if (outline.seq > range_.end && !continues_a_call) return;
    reader.read_arguments();
    Node node = read_node(call);
    node.is_chosen = is_chosen;
    if (outline.call() != CallId() && outline.seq + NodeStream::kMaxApart > range_.end)
      latest_seqs_[outline.call()] = outline.seq;
    // Filters by name choose launches all over the log, so nothing can wait for its end.
    if (outline.seq < range_.first || is_by_name) {
      late_ += stream_->add(std::move(node)) ? 0 : 1;
    } else {
      chosen_.push_back(std::move(node));
    }
  }

  void keep_if_chosen(Node& node) {
    // A copy to the host belongs to the launch before it.
    const std::uint64_t seq = node.seq - (node.kind == Kind::kDownload && node.seq > 0 ? 1 : 0);
    if (node.is_chosen && range_.contains(seq)) nodes.push_back(std::move(node));
  }

  LogFilter& filter_;
  record::SeqRange range_;
  std::uint64_t late_ = 0;
  std::optional<NodeStream> stream_{std::in_place, *this, [this](Node& node) { keep_if_chosen(node); }};
  std::vector<Node> chosen_;
  std::map<CallId, std::uint64_t> latest_seqs_;
};

// Within quotes, Graphviz still reads backslashes and HTML's entities.
std::string escaped(std::string_view text) {
  const std::string json = record::json_of(printable(text.substr(0, kMaxLabelBytes)));
  std::string result;
  for (const char c : json.substr(1, json.size() - 2)) result += c == '&' ? "&amp;" : std::string(1, c);
  return result;
}

std::string next_line(std::string_view text) { return text.empty() ? "" : "\\n" + escaped(text); }

std::string size_text(std::uint64_t bytes) {
  auto amount = static_cast<double>(bytes);
  for (const char* unit : {"B", "KiB", "MiB"}) {
    if (amount < 1024) return fmt::format("{:.{}g} {}", amount, amount < 999.5 ? 3 : 4, unit);
    amount /= 1024;
  }
  return fmt::format("{:.1f} GiB", amount);
}

std::string place_text(const Use& use) {
  const std::uint64_t offset = use.address - use.buffer.address;
  return fmt::format("buf{}", use.buffer.id) + (offset != 0 ? fmt::format("+{}", offset) : "");
}

bool has_name(const Use& use) { return use.tensor && !use.tensor->name.empty(); }

std::string label_of(const Node& node) {
  switch (node.kind) {
    case Kind::kUpload: return "from host" + (node.uses.empty() ? "" : "\\n" + place_text(node.uses.back()));
    case Kind::kDownload: return "to host";
    case Kind::kCopy: return "copy";
    case Kind::kMemset: return "memset";
    default:
      return fmt::format("{}: {}{}{}", node.seq,
                         node.op.empty() ? escaped(node.label) : escaped(node.op) + next_line(node.label),
                         next_line(node.gemm_shape), next_line(node.layer));
  }
}

struct Edge {
  std::map<std::uint64_t, std::uint64_t> sizes;  // By address, since several pointers can name one array.
  std::set<std::string> tensors;                 // What the reader takes the bytes for.
  bool is_size_a_bound = false;
  bool is_inferred = true;

  void add(const Source& source) {
    sizes[source.address] = std::max(sizes[source.address], source.size);
    is_size_a_bound = is_size_a_bound || source.is_size_a_bound;
    is_inferred = is_inferred && source.is_inferred;
  }

  std::string attributes() const {
    std::uint64_t total = 0;
    std::uint64_t covered = 0;
    for (const auto& [address, size] : sizes) {
      total += std::max(address + size, covered) - std::max(address, covered);
      covered = std::max(covered, address + size);
    }
    return fmt::format(R"(label=" {}{}{}"{})", tensors.size() == 1 ? escaped(*tensors.begin()) + "\\n " : "",
                       is_size_a_bound ? "≤ " : "", size_text(total), is_inferred ? ", style=dashed" : "");
  }
};

class Picture {
 public:
  explicit Picture(std::size_t number) : prefix_(number > 0 ? fmt::format("p{}_", number) : "") {}

  // Returns how many launches it drew.
  std::size_t print(const std::vector<Node>& nodes) {
    std::size_t launches = 0;
    for (const Node& node : nodes) {
      if (node.has_failed) continue;
      if (node.kind == Kind::kLaunch) {
        declare(node);
        ++launches;
      }
      print_edges(node);
    }
    return launches;
  }

 private:
  std::string declare(const std::string& name, const std::string& label, std::string_view style) {
    if (declared_.insert(name).second)
      write_out(fmt::format("  {}{} [label=\"{}\"{}]\n", prefix_, name, label, style));
    return prefix_ + name;
  }

  std::string declare(const Node& node) {
    std::string_view style = node.kind == Kind::kLaunch ? "" : kCopyStyle;
    if (!node.is_chosen) style = kOutsideStyle;
    if (node.kind == Kind::kUpload || node.kind == Kind::kDownload) style = kHostStyle;
    return declare(fmt::format("n{}", node.index), label_of(node), style);
  }

  std::string declare_source(std::size_t reader, const Use& use, const Source& source, bool is_crowded) {
    if (source.is_unknown)
      return declare(fmt::format("unknown{}", reader), "launches not\\nin the log", kOutsideStyle);
    if (is_crowded && is_from_outside(source))
      return declare(fmt::format("inputs{}", reader), "inputs", kHostStyle);
    if (is_named_input(use, source) && source.writer) {
      return declare(fmt::format("n{}", source.writer->index), "from host" + next_line(use.tensor->name),
                     kHostStyle);
    }
    if (source.writer) return declare(*source.writer);
    return declare(fmt::format("input{}_{}", use.buffer.id, use.address - use.buffer.address),
                   "input" + next_line(has_name(use) ? use.tensor->name : place_text(use)), kHostStyle);
  }

  // Its box has the tensor's name. An upload may have filled many tensors, so it must be just these bytes.
  static bool is_named_input(const Use& use, const Source& source) {
    if (!has_name(use) || !is_from_outside(source)) return false;
    const Use* filled = source.writer && !source.writer->uses.empty() ? &source.writer->uses.back() : nullptr;
    return filled == nullptr || (filled->address == use.address && filled->size == source.size);
  }

  static bool is_from_outside(const Source& source) {
    return source.writer ? source.writer->kind == Kind::kUpload : !source.is_unknown;
  }

  void print_edges(const Node& node) {
    std::set<std::uint64_t> inputs;
    for (const Use& use : node.uses) {
      for (const Source& source : use.sources) {
        if (is_from_outside(source)) inputs.insert(source.address);
      }
    }
    std::map<std::string, Edge> edges;
    for (const Use& use : node.uses) {
      for (const Source& source : use.sources) {
        Edge& edge = edges[declare_source(node.index, use, source, inputs.size() > kMaxInputsShown)];
        edge.add(source);
        if (!use.tensor) continue;
        const bool is_in_box = is_named_input(use, source) && inputs.size() <= kMaxInputsShown;
        edge.tensors.insert(is_in_box ? type_text(*use.tensor) : tensor_text(*use.tensor));
      }
    }
    for (const auto& [tail, edge] : edges)
      write_out(fmt::format("  {} -> {} [{}]\n", tail, declare(node), edge.attributes()));
  }

  std::string prefix_;
  std::set<std::string> declared_;
};

}  // namespace
}  // namespace dataflow

void print_dot(const std::vector<std::string>& logs, const LogQueries& queries) {
  using namespace dataflow;
  std::list<FlowPart> flows;
  LogFilter filter(queries);
  read_flows(logs, filter, [&]() -> Flow& { return flows.emplace_back(filter); });
  flows.remove_if([](const FlowPart& flow) { return !flow.has_calls; });
  std::size_t launches = 0;
  write_out(kOpening);
  for (std::size_t index = 0; const FlowPart& flow : flows) {
    if (flows.size() > 1)
      write_out(fmt::format("subgraph cluster{} {{\n  label=\"{}\"\n", index, escaped(flow.name)));
    launches += Picture(index++).print(flow.nodes);
    if (flows.size() > 1) write_out("}\n");
  }
  write_out("}\n");
  flush_out();
  if (launches == 0) say("the picture has no launches: there is none in that range, or none that ran");
  if (launches > kReadableLaunches) say("the picture has {} launches. --seq A:B draws a part", launches);
}

}  // namespace kspy::analyze
