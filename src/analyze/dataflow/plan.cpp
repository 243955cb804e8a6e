// Puts a plan together: the log says what each step means, and a capture adds what it takes to run it.
// docs/records.md says what each field means.
#include <deque>
#include <list>
#include <set>

#include "analyze/dataflow/plan_memory.h"
#include "analyze/export.h"

namespace kspy::analyze {
namespace plan {
namespace {

namespace fs = std::filesystem;
using dataflow::Access;
using dataflow::Kind;
using dataflow::Node;
using dataflow::Source;
using dataflow::Use;
using Pieces = std::vector<record::Piece>;

// A table writes null for each field that a record lacked. Only these are null in kspy's own logs too.
constexpr std::array<std::string_view, 3> kMayBeNull = {"device", "stream", "args"};

void drop_nulls(Json& json, std::span<const std::string_view> kept = {}) {
  if (!json.is_structured()) return;
  for (auto item = json.begin(); item != json.end();) {
    drop_nulls(*item);
    const bool is_padding = json.is_object() && item->is_null() && std::ranges::count(kept, item.key()) == 0;
    item = is_padding ? json.erase(item) : std::next(item);
  }
}

Json parse_record(std::string_view text) {
  Json record = Json::parse(text);
  if (text.find(":null") != std::string_view::npos) drop_nulls(record, kMayBeNull);
  return record;
}

bool is_true(const Json& object, const char* key) { return object.contains(key) && object[key] == true; }

// Moves the keys that `from` has.
void pass_on(Json& from, std::initializer_list<const char*> keys, Json& to) {
  for (const char* key : keys) {
    if (from.contains(key)) to[key] = std::move(from[key]);
  }
}

Json describe_piece(Json place, const record::Piece& piece) {
  place["size"] = piece.size;
  if (piece.at) place["at"] = *piece.at;
  return place;
}

// Keeps all the nodes of one process, as compressed records.
class WholeFlow : public dataflow::Flow {
 public:
  bool has_launches = false;
  Buffers buffers;
  std::set<std::uint64_t> array_starts;
  std::map<std::uint32_t, Json> code;  // What a step says of its kernel, by the kernel's id.

  void take(record::Reader& reader, const record::Record& record) override {
    Flow::take(reader, record);
    const auto* kernel = record.as<record::Kernel>();
    if (kernel == nullptr) return;
    Json logged = parse_record(reader.json());
    Json& listed = code[kernel->id] = Json::object();
    const std::string& image = kernel->cubin.empty() ? kernel->ptx : kernel->cubin;
    if (!image.empty()) listed["image"] = image;
    pass_on(logged, {"architecture"}, listed);
    if (image.empty()) pass_on(logged, {"library"}, listed);
  }

  void finish() override { std::ranges::stable_sort(entries_, {}, &Entry::order); }

  // Traces the nodes in order.
  void for_each_node(const dataflow::VisitNode& visit) {
    dataflow::NodeStream stream(*this, visit);
    record::Parser parser;
    const auto add = [&](auto call, const Entry& entry) {
      parser.read(records_.at(entry.position), call);
      stream.add(read_node(call));
    };
    for (const Entry& entry : entries_) {
      const auto [seq, is_launch] = entry.order;
      is_launch ? add(record::Launch(), entry) : add(record::Copy(), entry);  // A memset has a copy's fields.
    }
    stream.finish();
  }

  Json record_of(const Node& node) { return parse_record(records_.at(entries_[node.index].position)); }

 private:
  struct Entry {
    dataflow::Order order;
    PackedTexts::Position position;
  };

  // No buffer has its place in the plan until all are known, so each node is read here too.
  void add_node(record::Reader& reader, const record::Call& call) override {
    reader.read_arguments();
    const Node node = read_node(call);
    has_launches |= node.kind == Kind::kLaunch;
    entries_.push_back({node.order(), records_.add(reader.json())});
    survey(node.uses);
    if (!node.has_failed) survey(node.operands);
  }

  void survey(const std::vector<Use>& uses) {
    for (const Use& use : uses) {
      buffers.survey(use.buffer);
      array_starts.insert(use.address);
    }
  }

  PackedTexts records_;
  std::vector<Entry> entries_;
};

const Use* find_use(const Node& node, const auto& wanted, auto member) {
  const auto found = std::ranges::find(node.uses, wanted, member);
  return found != node.uses.end() ? &*found : nullptr;
}

// Says what the log knows of each step: its names, its arguments and where their contents came from.
class LogPlan {
 public:
  LogPlan(WholeFlow& flow, const record::Captured& capture, const std::string& folder)
      : head_(
            {{"format", 1}, {"process", flow.process}, {"folder", folder}, {"obstacles", capture.obstacles}}),
        flow_(flow),
        memory_(capture) {}

  void add_nodes() {
    head_["obstacles"].push_back(
        "it comes from a log, which lacks the memory's contents. Make a capture with kspy run --capture");
    flow_.for_each_node([&](const Node& node) { steps_.add(describe(node)); });
  }

  void print() {
    const std::string opening = text_of(head_);
    write_out(opening.substr(0, opening.size() - 1));
    flow_.buffers.listed.print("buffers");
    inputs_.print("inputs");
    steps_.print("steps");
    write_out("}\n");
    flush_out();
  }

 protected:
  // `bytes` are what an upload copied, if a capture has them.
  Json describe(const Node& node, const Pieces& bytes = {}) {
    constexpr std::array kKindWords = {"launch", "upload", "download", "copy", "memset"};
    is_described_.resize(std::max(is_described_.size(), node.index + 1));
    is_described_[node.index] = true;
    Json record = flow_.record_of(node);
    Json step = {{"id", node.index}, {"kind", kKindWords[static_cast<std::size_t>(node.kind)]}};
    node.kind == Kind::kLaunch ? describe_launch(node, record, step) : describe_transfer(node, record, step);
    if (node.kind == Kind::kUpload && !node.uses.empty()) {
      const Use& destination = node.uses.back();
      step["input"] = inputs_by_upload_[node.index] =
          add_input(flow_.buffers.locate(destination.buffer, destination.address), destination.size, bytes);
    }
    return step;
  }

  // A capture may begin after the log does, so a writer need not be a step of the plan.
  bool is_step(const Source& source) const {
    return source.writer && source.writer->index < is_described_.size() &&
           is_described_[source.writer->index];
  }

  // Lists an input, and returns its id.
  std::size_t add_input(Place place, std::uint64_t size, const Pieces& bytes) {
    Json input = {{"id", inputs_.size}, {"buffer", place.buffer}, {"offset", place.offset}, {"size", size}};
    if (const std::string hash = bytes.empty() ? "" : memory_.hash(bytes); !hash.empty())
      input["hash"] = hash;
    for (const record::Piece& piece : bytes) {
      const std::uint64_t offset = place.offset + piece.bytes().address - bytes[0].bytes().address;
      input["pieces"].push_back(describe_piece({{"offset", offset}}, piece));
    }
    inputs_.add(input);
    return inputs_.size - 1;
  }

  Json head_;
  WholeFlow& flow_;
  record::CapturedMemory memory_;
  List steps_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::size_t> inputs_by_place_;  // By buffer and address.
  bool has_pointer_array_ = false;

 private:
  std::size_t input_of(const Use& use, const Source& source) {
    const auto [listed, is_new] = inputs_by_place_.try_emplace({use.buffer.id, source.address});
    if (!is_new) return listed->second;
    std::uint64_t size = source.size;
    if (const auto next = flow_.array_starts.upper_bound(source.address);
        source.is_size_a_bound && next != flow_.array_starts.end())
      size = std::min(size, *next - source.address);
    return listed->second = add_input(flow_.buffers.locate(use.buffer, source.address), size,
                                      memory_.pieces_of({source.address, size}));
  }

  Json describe_source(const Use& use, const Source& source) {
    Json producer;
    if (is_step(source)) {
      producer["step"] = source.writer->index;
      if (const auto upload = inputs_by_upload_.find(source.writer->index); upload != inputs_by_upload_.end())
        producer["input"] = upload->second;
      producer["offset"] = flow_.buffers.locate(use.buffer, source.address).offset;
      if (!source.is_size_a_bound) producer["size"] = source.size;
    } else {
      producer["input"] = input_of(use, source);
    }
    if (source.is_unknown) producer["unknown"] = true;
    if (source.is_inferred) producer["inferred"] = true;
    return producer;
  }

  // A small capture has no copies in its log, so only its bytes tell that an array was filled before it was
  // written.
  std::vector<Source> sources_of(const Use& use) {
    if (!use.sources.empty() || flow_.has_copies || use.access == Access::kWrite ||
        use.access == Access::kScratch)
      return use.sources;
    const ByteRange range{use.address, use.size != 0 ? use.size : use.buffer.end() - use.address};
    const auto has_data = [](const record::Piece& piece) { return piece.at.has_value(); };
    if (std::ranges::none_of(memory_.pieces_of(range), has_data)) return {};
    return {{range, nullptr, use.size == 0 && !use.buffer.is_tensor, true}};
  }

  // Puts a place and its producers where the log has an address. `use` is null if it is in no live buffer.
  void rewrite_pointer(Json& pointer, const Use* use) {
    for (const char* key : {"buffer", "hash", "data", "file"}) pointer.erase(key);
    if (use == nullptr) return;
    pointer.erase("value");
    pointer.update(flow_.buffers.locate(use->buffer, use->address).json());
    const std::vector<Source> sources = sources_of(*use);
    const char* access = sources.empty() ? "unknown" : "read";
    if (use->is_written) access = sources.empty() ? "write" : "read_write";
    pointer["access"] = use->access == Access::kScratch ? "scratch" : access;
    for (const Source& source : sources) pointer["from"].push_back(describe_source(*use, source));
  }

  // `offset` is needed for the place in a buffer, so the place in the parameters becomes `param`.
  void rewrite_arguments(const Node& node, Json& arguments) {
    for (Json& argument : arguments) {
      if (!argument.is_object()) continue;
      if (argument.contains("fields")) rewrite_arguments(node, argument["fields"]);
      const Json param = argument["offset"];
      argument.erase("offset");
      if (!param.is_null()) argument["param"] = param;
      if (!argument.contains("buffer")) continue;
      if (!param.is_number() || param < 0 || param > UINT32_MAX)
        throw std::runtime_error(fmt::format("a pointer of launch {} has no valid \"offset\"", node.seq));
      rewrite_pointer(argument, find_use(node, param.get<std::uint64_t>(), &Use::param));
    }
  }

  void describe_launch(const Node& node, Json& record, Json& step) {
    pass_on(record, {"seq", "label"}, step);
    if (record.contains("mangled")) step["symbol"] = std::move(record["mangled"]);
    if (flow_.code.contains(node.kernel_id)) step.update(flow_.code[node.kernel_id]);
    if (node.has_failed) pass_on(record, {"status"}, step);
    pass_on(record,
            {"grid", "block", "shared_bytes", "cluster", "cooperative", "launch_attributes", "device",
             "stream", "graph", "gemm", "args"},
            step);
    if (node.has_arguments) rewrite_arguments(node, step["args"]);
    if (!step.contains("gemm")) return;
    for (const auto& item : step["gemm"].items()) {
      Json& operand = item.value();
      if (!operand.is_object()) continue;
      has_pointer_array_ |= is_true(operand, "pointer_array");
      operand.erase("value");
      rewrite_pointer(operand, find_use(node, std::string_view(item.key()), &Use::operand));
    }
  }

  void describe_transfer(const Node& node, Json& record, Json& step) {
    for (const auto& [side, access] : {std::pair("destination", Access::kWrite), {"source", Access::kRead}}) {
      if (!record[side].is_object() || is_true(record[side], "on_host")) continue;
      pass_on(record, {side}, step);
      rewrite_pointer(step[side], find_use(node, access, &Use::access));
    }
    pass_on(record, {"size", "rows", "slices", "value", "element_size", "device", "stream", "graph"}, step);
  }

  std::vector<bool> is_described_;  // By node.
  List inputs_;
  std::map<std::size_t, std::size_t> inputs_by_upload_;
};

// A capture leaves out copies to the host, except a graph's to pinned memory.
bool is_plain_download(const Node& node) {
  return node.kind == Kind::kDownload && (node.graph_replay.first == 0 || node.uses.size() < 2);
}

// Makes a step of each of a capture's operations, with what the log knows of the same call.
class CapturePlan : public LogPlan {
 public:
  CapturePlan(WholeFlow& flow, const record::Captured& capture, const fs::path& folder)
      : LogPlan(flow, capture, folder), capture_(capture), folder_(folder) {
    head_["memory_file"] = fs::relative(capture.memory_file, folder).string();
    if (!capture.cut.empty()) head_["cut"] = capture.cut;
    for (const record::Region* region : capture.all<record::Region>()) flow.buffers.survey(*region);
    flow.for_each_node([&](Node& node) {
      if (node.kind == Kind::kLaunch) launches_[node.seq].push_back(node.index);
      if (node.kind != Kind::kLaunch && !is_plain_download(node))
        transfers_[node.destination].push_back(node.index);
      nodes_.push_back(std::move(node));
    });
    for (const auto& [id, kernel] : capture.kernels) {
      if (!kernel.image.empty()) images_[id] = fs::relative(kernel.image, folder);
    }
    for (const record::Operation* launch : capture.launches()) {
      if (images_.contains(*launch->kernel_id))
        module_images_.try_emplace(*launch->module, images_[*launch->kernel_id]);
    }
  }

  void add_events() {
    for (const record::Captured::Event& event : capture_.events)
      std::visit([&](const auto& each) { add(each); }, event);
    add_downloads_before(nodes_.size());
    if (has_pointer_array_) {
      head_["obstacles"].push_back(
          "a batched product reads addresses from memory, and they hold only where the program had its "
          "buffers");
    }
    for (const Json& obstacle : head_["obstacles"])
      say("the plan cannot be run: {}", obstacle.get<std::string>());
    if (!capture_.cut.empty()) say("the plan ends early: {}", capture_.cut);
  }

 private:
  Place locate(std::uint64_t address) {
    if (const std::optional<Place> place = flow_.buffers.locate(address)) return *place;
    throw std::runtime_error(fmt::format("{} is damaged: {:#x} is in none of its regions", folder_, address));
  }

  // Downloads show which buffers are the outputs. One is left out unless steps of the plan wrote all it
  // reads.
  void add_downloads_before(std::size_t end) {
    const auto reads_steps = [&](const Use& use) {
      return std::ranges::all_of(use.sources, [&](const Source& source) { return is_step(source); });
    };
    for (; next_node_ < end; ++next_node_) {
      const Node& node = nodes_[next_node_];
      if (is_plain_download(node) && std::ranges::all_of(node.uses, reads_steps)) steps_.add(describe(node));
    }
  }

  // A capture begins at its first launch. The uploads just before that, a model's weights, are in its
  // starting state.
  void add_uploads_before(std::size_t first) {
    RangeMap<bool> overwritten;
    std::deque<std::pair<std::size_t, Pieces>> uploads;
    for (std::size_t index = first; index-- > 0;) {
      const Node& node = nodes_[index];
      if (node.seq != nodes_[first].seq) break;
      if (node.uses.empty() || !node.uses.back().is_written) continue;
      const ByteRange& range = node.uses.back();
      if (node.kind == Kind::kUpload && !node.has_rows &&
          overwritten.overlapping(range.address, range.end()).empty())
        uploads.emplace_front(index, memory_.pieces_of(range));
      overwritten.assign(range.address, range.end(), true);
    }
    for (const auto& [index, bytes] : uploads) {
      if (!bytes.empty()) steps_.add(describe(nodes_[index], bytes));
    }
  }

  // The log's account of an operation. Its node is the first of `nodes` that the plan has not passed.
  Json describe_next(std::deque<std::size_t>& nodes, const Pieces& bytes = {}) {
    while (nodes.size() > 1 && nodes.front() < next_node_) nodes.pop_front();
    if (nodes.empty()) return Json::object();
    const std::size_t node = nodes.front();
    nodes.pop_front();
    if (!std::exchange(has_begun_, true)) add_uploads_before(node);
    add_downloads_before(node);
    return describe(nodes_[node], bytes);
  }

  void add_load(const Pieces& pieces) {
    Json step = {{"kind", "load"}};
    for (const record::Piece& piece : pieces)
      step["pieces"].push_back(describe_piece(locate(piece.bytes().address).json(), piece));
    if (!pieces.empty()) steps_.add(step);
  }

  void add(const record::Region& region) {
    const auto image = module_images_.find(region.module.value_or(0));
    const bool is_variable = !region.symbol.empty() && image != module_images_.end();
    const Pieces zeros = {record::Piece{record::Range(region)}};
    const ByteRange bytes = region.bytes();
    flow_.buffers.add_region(region, is_variable ? std::string_view(image->second) : "");
    memory_.put(zeros);
    if (is_variable || !regions_.overlapping(bytes.address, bytes.end()).empty()) add_load(zeros);
    regions_.assign(bytes.address, bytes.end(), true);
  }

  // Memory was filled behind the log's back, so an input at a known place is a new input.
  void add(const record::Contents& contents) {
    memory_.put(contents.pieces);
    inputs_by_place_.clear();
    add_load(contents.pieces);
  }

  // The last step of a call has the call's results.
  void add(const record::Step& call) {
    for (const record::Operation& operation : call.operations) {
      if (operation.is_upload() && operation.pieces->empty()) continue;
      Json step = operation.is_launch()   ? launch_step(operation)
                  : operation.is_upload() ? upload_step(*operation.pieces)
                                          : transfer_step(operation);
      if (&operation == &call.operations.back()) add_results(call, step);
      steps_.add(step);
    }
  }

  void add_results(const record::Step& call, Json& step) {
    for (const record::Result& result : call.results) {
      Json& listed = step["results"].emplace_back(locate(result.bytes().address).json());
      listed.update({{"size", result.size}, {"hash", result.hash}});
      memory_.forget(result.bytes());
    }
  }

  Json launch_step(const record::Operation& launch) {
    Json step = describe_next(launches_[*launch.seq]);
    step.update({{"kind", launch.kind},
                 {"seq", *launch.seq},
                 {"symbol", capture_.kernels.at(*launch.kernel_id).symbol},
                 {"module", *launch.module},
                 {"grid", *launch.grid},
                 {"block", *launch.block},
                 {"shared_bytes", *launch.shared_bytes},
                 {"attributes", Json::array()}});
    step.erase("image");  // The log's path has not been checked to stay in the folder.
    if (images_.contains(*launch.kernel_id)) step["image"] = images_[*launch.kernel_id];
    if (launch.cluster) step["cluster"] = *launch.cluster;
    if (launch.cooperative) step["cooperative"] = true;
    for (const auto& [id, name, value] : launch.attributes->settings())
      step["attributes"].push_back({{"id", id}, {"name", name}, {"value", value}});
    step["params"] = *launch.hex;
    // Every word that is an address is patched, whether or not the log knew it for one.
    Json& patches = step["patches"] = Json::array();
    const std::vector<std::byte> params = record::params_of(launch);
    for (std::uint64_t param = 0, word = 0; param + sizeof word <= params.size(); param += sizeof word) {
      std::memcpy(&word, &params[param], sizeof word);
      if (const std::optional<Place> place = flow_.buffers.locate(word))
        patches.push_back({{"param", param}, {"buffer", place->buffer}, {"offset", place->offset}});
    }
    return step;
  }

  Json transfer_step(const record::Operation& transfer) {
    // A graph's copy from pinned memory is an input too.
    Json step =
        describe_next(transfers_[transfer.destination->address()],
                      transfer.source ? memory_.pieces_of(extent_of(transfer, *transfer.source)) : Pieces());
    step.update({{"kind", transfer.kind},
                 {"size", *transfer.size},
                 {"rows", *transfer.rows},
                 {"slices", *transfer.slices}});
    if (!transfer.source) step.update({{"value", *transfer.value}, {"element_size", *transfer.element_size}});
    const auto add_side = [&](Json& side, const record::Side& captured) {
      if (!side.contains("buffer")) side = locate(captured.address()).json();
      side.update({{"pitch", *captured.pitch}, {"slice_pitch", *captured.slice_pitch}});
    };
    add_side(step["destination"], *transfer.destination);
    if (transfer.source) add_side(step["source"], *transfer.source);
    memory_.forget(extent_of(transfer, *transfer.destination));
    return step;
  }

  Json upload_step(const Pieces& pieces) {
    const std::uint64_t address = pieces.front().bytes().address;
    Json step = describe_next(transfers_[address], pieces);
    step["kind"] = record::Operation::kUpload;
    if (!step.contains("input")) {
      step["destination"] = locate(address).json();
      step["input"] = add_input(locate(address), pieces.back().bytes().end() - address, pieces);
    }
    memory_.put(pieces);
    return step;
  }

  const record::Captured& capture_;
  std::string folder_;
  std::vector<Node> nodes_;  // All are kept, since the steps look ahead and back.
  std::map<std::uint64_t, std::string> images_, module_images_;  // By kernel, and by module.
  std::map<std::uint64_t, std::deque<std::size_t>> launches_;    // The nodes still to be met, by seq.
  std::map<std::uint64_t, std::deque<std::size_t>> transfers_;   // Likewise, by destination.
  RangeMap<bool> regions_;
  std::size_t next_node_ = 0;
  bool has_begun_ = false;
};

WholeFlow& only_one_that_launched(std::list<WholeFlow>& flows) {
  flows.remove_if([](const WholeFlow& flow) { return !flow.has_launches; });
  if (flows.empty()) throw std::runtime_error("there is no launch to make a plan of");
  if (flows.size() == 1) return flows.front();
  std::string names;
  for (const WholeFlow& flow : flows)
    names += fmt::format("{}{} ({})", names.empty() ? "" : ", ", flow.process, flow.name);
  throw std::runtime_error("a plan is of one process. Choose with --process: " + names);
}

}  // namespace
}  // namespace plan

void print_plan(const std::vector<std::string>& logs, const LogQueries& queries) {
  using namespace plan;
  std::list<WholeFlow> flows;
  LogFilter filter(queries);
  dataflow::read_flows(logs, filter, [&]() -> dataflow::Flow& { return flows.emplace_back(); });
  WholeFlow& flow = only_one_that_launched(flows);
  const fs::path path = fs::weakly_canonical(fs::absolute(flow.log));
  if (flow.log != "-" && fs::is_directory(flow.log)) {
    const record::Captured capture = record::Captured::read(flow.log, flow.process);
    CapturePlan plan(flow, capture, path);
    plan.add_events();
    plan.print();
  } else {
    LogPlan plan(flow, {}, path.parent_path());
    plan.add_nodes();
    plan.print();
  }
}

}  // namespace kspy::analyze
