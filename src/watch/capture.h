// --capture: one process's records of docs/records.md, and its memory file.
#pragma once

#include "base/messages.h"
#include "collect/status_names.h"
#include "log/disk.h"
#include "record/capture.h"
#include "watch/writes.h"

namespace kspy::watch {

inline record::Range describe(ByteRange range) { return {record::Address(range.address), range.size}; }

// The driver's name of the error, if the GPU has failed in this call. A replay has no runtime.
inline std::string fault_in(const WatchedCall& call) {
  const Launch* launch = call.launches.empty() ? nullptr : &call.launches.front();
  if (launch == nullptr || !launch->observation || launch->observation->fault_status == 0) return "";
  return collect::status_name(wire::Api::kCuLaunchKernel, launch->observation->fault_status);
}

// The members that take memory throw CannotRead once there is no room for it.
class CaptureWriter {
 public:
  CaptureWriter(TraceState& trace, MemoryMirror& mirror) : trace_(trace), mirror_(mirror) {}

  void add_texture(std::uint64_t handle) { textures_.insert(handle); }

  // The variables of the kernel's module, which become regions when they are first asked for.
  const std::vector<ByteRange>& variables_of(const collect::Kernel& kernel, DeviceReader& device) {
    const auto [entry, is_new] = variables_.try_emplace(kernel.event.image);
    auto& [held, left_to_loader] = entry->second;
    if (!is_new) return held;
    const std::vector<binary::Variable> variables = trace_.kernels.variables_of(kernel);
    std::vector<std::string> names(variables.size());
    std::ranges::transform(variables, names.begin(), &binary::Variable::name);
    const std::vector<ByteRange> places = device.find_variables(kernel.event.handle, names);
    for (std::size_t index = 0; index < names.size(); ++index) {
      const ByteRange& place = places[index];
      if (place.size == 0 || place.size > wire::kMaxRegionBytes) continue;
      if (variables[index].is_relocated &&
          has_address_outside(trace_.buffers, device.read(place.address, place.size))) {
        left_to_loader.push_back(names[index]);
        continue;
      }
      held.push_back(place);
      mirror_.add_region(place, kVariableId);
      add_region(place, kernel.event.image, names[index]);
    }
    return held;
  }

  void forget_variables() {
    for (const auto& [image, variables] : std::exchange(variables_, {})) {
      for (const ByteRange& variable : variables.held) mirror_.remove_region(variable, kVariableId);
    }
  }

  void add_region(ByteRange range, std::optional<std::uint32_t> module = {}, const std::string& symbol = {},
                  const std::string& dtype = {}) {
    add_event(record::Region{{}, describe(range), module, symbol, dtype});
  }

  void add_contents(const std::vector<ByteRange>& ranges, const MemoryMirror& source) {
    constexpr std::size_t kPiecesInARecord = 1024;
    constexpr std::uint64_t kMostAtOnce = kPiecesInARecord * wire::kPageBytes;
    record::Contents contents;
    for (std::span rest(ranges); !rest.empty();) {
      if (contents.pieces.size() >= kPiecesInARecord) add_event(std::exchange(contents, {}));
      if (std::optional<record::Piece> rows = take_rows(rest, source)) {
        contents.pieces.push_back(std::move(*rows));
        continue;
      }
      const ByteRange range = rest.front();
      rest = rest.subspan(1);
      // The cuts are at multiples, so that the pieces are whole pages whatever comes before them.
      for (std::uint64_t at = range.address, end = 0; at < range.end(); at = end) {
        end = std::min(range.end(), (at / kMostAtOnce + 1) * kMostAtOnce);
        add_pieces({at, end - at}, source, contents.pieces);
        if (contents.pieces.size() >= kPiecesInARecord) add_event(std::exchange(contents, {}));
      }
    }
    if (!contents.pieces.empty()) add_event(std::move(contents));
  }

  // Call it before the launches, because the driver answers no question once one has faulted.
  void prepare(WatchedCall& call) try {
    prepared_.reset();
    if (!call.launches.front().kernel->name.mangled.empty()) prepared_ = operations_of(call);
  } catch (const CannotRead&) {  // NOLINT(bugprone-empty-catch): the driver may yet refuse the launch.
  }

  // The step of those launches, or of all of a graph's nodes, without its results.
  record::Step step_of(WatchedCall& call) {
    Operations described = prepared_ ? *std::exchange(prepared_, {}) : operations_of(call);
    for (const std::string& obstacle : described.obstacles) add_obstacle(obstacle);
    record::Step step{.operations = std::move(described.listed), .not_held = not_held_of(call.launches)};
    std::ranges::transform(buffers_of(call.launches), std::back_inserter(step.buffers), describe);
    return step;
  }

  void add_step(record::Step step, const std::vector<ByteRange>& results = {},
                const std::vector<ByteRange>& checks = {}) {
    // Steps behind a gap could not be replayed.
    if (trace_.log.has_overflowed()) throw CannotRead("its log has run out of room");
    // A replay can do without these bytes, so they leave room for those that it needs.
    const auto has_room = [&](std::uint64_t size) {
      return file_size_ + size <= trace_.options.max_capture / 2;
    };
    for (std::span rest(results); !rest.empty();) {
      if (const auto rows = has_room(wire::kPageBytes) ? take_rows(rest, mirror_) : std::nullopt) {
        const std::string hash =
            rows->at ? rows->hash : log::content_hash(std::vector<std::byte>(rows->size));
        step.results.push_back({{rows->address, rows->size}, hash, {{*rows}}});
        continue;
      }
      const ByteRange range = rest.front();
      rest = rest.subspan(1);
      record::Result& result = step.results.emplace_back(describe(range), mirror_.hash_of(range));
      if (has_room(range.size)) add_pieces(range, mirror_, result.pieces.emplace());
    }
    for (const ByteRange& range : checks) step.checks.push_back({describe(range), mirror_.hash_of(range)});
    add_event(std::move(step));
  }

  // A launch that wrote what was there already has no results, and a replay must still write the same.
  std::vector<ByteRange> checks_of(std::span<const Launch> launches) {
    constexpr std::uint64_t kBehindEachPointer = std::uint64_t{256} << 10;
    std::set<ByteRange> ranges;
    for (const Launch& launch : launches) {
      for (const auto& [offset, buffer] : launch.bindings) {
        const std::uint64_t pointer = launch.word_at(offset);
        const ByteRange start{pointer, std::min(buffer.range().end() - pointer, kBehindEachPointer)};
        // A graph's nodes keep the buffers of their graph capture, which may have gone since.
        if (!buffer.is_freed && !buffer.is_graph_owned && mirror_.covers(start)) ranges.insert(start);
      }
    }
    return {ranges.begin(), ranges.end()};
  }

  void add_transfer(const BoundTransfer& transfer) {
    const std::optional<Buffer>& source = transfer.source_buffer;
    record::Operation operation{.kind = std::string(record::Operation::kUpload)};
    if (transfer.is_memset() || (source && !source->is_host() && !source->is_graph_owned)) {
      operation = transfer_operation(transfer);
    } else {
      std::vector<record::Piece>& pieces = operation.pieces.emplace();
      for (const ByteRange& row : rows_of(transfer)) add_pieces(row, mirror_, pieces);
    }
    add_step({.operations = {std::move(operation)}}, {transfer.range_of(transfer.destination)});
  }

  // Why the launch could not be replayed. Empty if nothing is in the way.
  std::string obstacle_of(const Launch& launch) {
    const std::string& label = launch.kernel->name.label;
    if (!device_) device_ = launch.event.call.device;
    if (is_collective(launch)) return label + " is a collective, which needs its other ranks";
    if (*device_ != launch.event.call.device) return "the process launches on more than one GPU";
    if (launch.event.arguments != wire::Arguments::kCopied)
      return "the arguments of " + label + " are not known";
    if (launch.has_flag(wire::kDeviceUpdatable)) return "the GPU may have changed the arguments of " + label;
    if (takes_texture(launch)) return label + " takes a texture or a surface";
    const bool uses_graph_memory = std::ranges::any_of(
        launch.bindings, [](const Binding& binding) { return binding.buffer.is_graph_owned; });
    return uses_graph_memory ? label + " uses memory that a graph allocates" : "";
  }

  // Each message is written and said once.
  void add_obstacle(const std::string& message) {
    constexpr std::size_t kMaxObstacles = 20;
    if (obstacles_.size() == kMaxObstacles || !obstacles_.insert(message).second) return;
    add(record::Obstacle{.message = message});
    say("the capture cannot be replayed: {}", message);
  }

  void cut(const std::string& reason) {
    add(record::CaptureCut{{.message = reason}});
    say("the capture ends here: {}. The trace goes on", reason);
  }

  void finish() {
    if (is_opened_) add(record::CaptureEnd{.count = events_});
  }

 private:
  struct Variables {
    std::vector<ByteRange> held;
    std::vector<std::string> left_to_loader;
  };

  struct Operations {
    std::vector<record::Operation> listed;
    std::vector<std::string> obstacles;
  };

  static constexpr std::uint64_t kVariableId = 0;  // No allocation has it.

  static record::Operation transfer_operation(const BoundTransfer& transfer) {
    return {transfer.describe(), std::string(transfer.kind())};
  }

  // The address of code or of a variable is different in each process.
  static bool has_address_outside(const BufferMap& buffers, wire::Bytes bytes) {
    while (const auto word = wire::take<std::uint64_t>(bytes)) {
      if (record::could_be_address(*word) && buffers.find(*word) == nullptr) return true;
    }
    return false;
  }

  static std::vector<ByteRange> rows_of(const wire::Transfer& transfer) {
    const wire::TransferSide& side = transfer.destination;
    std::vector<ByteRange> rows;
    for (std::uint64_t index = 0; index < transfer.rows * transfer.slices; ++index) {
      const std::uint64_t address =
          side.address + index / transfer.rows * side.slice_pitch + index % transfer.rows * side.pitch;
      if (rows.empty() || rows.back().end() != address) rows.push_back({address, 0});
      rows.back().size += transfer.size;
    }
    return rows;
  }

  // The capture opens with its first record, so a process that launches nothing leaves nothing.
  void add(auto record) {
    if (!std::exchange(is_opened_, true)) {
      const std::string path = trace_.options.capture + "/" + file_name_;
      file_ = Fd(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
      trace_.add(
          record::Capture{.format = may_pack_rows() ? record::kCaptureFormat : record::kFirstCaptureFormat,
                          .file = file_name_});
    }
    trace_.add(std::move(record));
  }

  void add_event(auto record) {
    ++events_;
    add(std::move(record));
  }

  std::uint64_t store(wire::Bytes bytes, const std::string& hash) {
    if (const auto known = place_by_hash_.find(hash); known != place_by_hash_.end()) return known->second;
    if (file_size_ + bytes.size() > trace_.options.max_capture)
      throw CannotRead(fmt::format("it has reached --max-capture ({} bytes)", trace_.options.max_capture));
    if (!file_) throw CannotRead("cannot create " + file_name_);
    if (!log::take_disk_room(file_.get(), bytes.size(), log::data_use(trace_.options.is_max_capture_given)))
      throw CannotRead(log::short_of_space(trace_.options.capture));
    errno = ENOSPC;  // What a short write means.
    if (write(file_.get(), bytes.data(), bytes.size()) != static_cast<ssize_t>(bytes.size()))
      throw CannotRead(system_failure("cannot write " + file_name_).what());
    return place_by_hash_[hash] = std::exchange(file_size_, file_size_ + bytes.size());
  }

  void add_pieces(ByteRange range, const MemoryMirror& source, std::vector<record::Piece>& pieces) {
    ByteRange zeros{range.address, 0};
    source.read(range, [&](wire::Bytes bytes) {
      if (MemoryMirror::is_zeros(bytes)) {
        zeros.size += bytes.size();
        return;
      }
      if (zeros.size > 0) pieces.push_back({describe(zeros)});
      const std::string hash = log::content_hash(bytes);
      const std::uint64_t place = store(bytes, hash);
      pieces.push_back({describe({zeros.end(), bytes.size()}), place, hash});
      zeros = {zeros.end() + bytes.size(), 0};
    });
    if (zeros.size > 0) pieces.push_back({describe(zeros)});
  }

  bool may_pack_rows() const { return trace_.options.has_small_capture(); }

  // Takes the first ranges as one piece, if they are short and alike. The records of a strided view's rows
  // would otherwise outweigh their bytes.
  std::optional<record::Piece> take_rows(std::span<const ByteRange>& ranges, const MemoryMirror& source) {
    constexpr std::size_t kLeastRows = 3;
    if (!may_pack_rows() || ranges.size() < kLeastRows || ranges[0].size == 0) return std::nullopt;
    const auto [first, size] = ranges[0];
    const std::uint64_t pitch = ranges[1].address - first;
    const std::uint64_t most =
        std::min({ranges.size(), wire::kPageBytes / size, record::kMaxPackedRows - packed_rows_});
    std::size_t rows = 0;
    while (rows < most && ranges[rows] == ByteRange{first + rows * pitch, size}) ++rows;
    if (rows < kLeastRows || pitch <= size || pitch > UINT32_MAX) return std::nullopt;
    std::vector<std::byte> bytes;
    for (const ByteRange& row : ranges.first(rows))
      source.read(row, [&](wire::Bytes part) { bytes.insert(bytes.end(), part.begin(), part.end()); });
    ranges = ranges.subspan(rows);
    packed_rows_ += rows;
    record::Piece piece{describe({first, bytes.size()}), {}, {}, rows, pitch};
    if (MemoryMirror::is_zeros(bytes)) return piece;
    piece.hash = log::content_hash(bytes);
    piece.at = store(bytes, piece.hash);
    return piece;
  }

  std::vector<std::string> not_held_of(std::span<const Launch> launches) {
    constexpr std::size_t kMaxNamed = 3;
    std::set<std::string> names;
    for (const Launch& launch : launches) {
      for (const std::string& name : variables_[launch.kernel->event.image].left_to_loader) {
        if (names.size() < kMaxNamed) names.insert(name);
      }
    }
    std::vector<std::string> lacking;
    lacking.reserve(names.size() + 1);
    for (const std::string& name : names)
      lacking.push_back("the variable " + name + ", which has the address of code or of another variable");
    if (!textures_.empty()) lacking.emplace_back("a texture or a surface whose handle is in memory");
    return lacking;
  }

  // A handle is a small number, so only a word that could have a handle's type counts.
  bool takes_texture(const Launch& launch) const {
    constexpr std::uint32_t kWord = decode::kAddressSize;
    if (textures_.empty() || !launch.has_arguments()) return false;
    bool is_found = false;
    launch.for_each_leaf([&](const decode::Field& field) {
      const bool is_untyped = field.kind == decode::Field::Kind::kOpaque ||
                              field.numeric.element.encoding == decode::Encoding::kSignless;
      if (!is_untyped && field.type != "unsigned long long") return;
      for (std::uint32_t at = (field.offset + kWord - 1) / kWord * kWord;
           at + kWord <= field.offset + field.size; at += kWord)
        is_found = is_found || textures_.contains(launch.word_at(at));
    });
    return is_found;
  }

  // Names the first whole parameter that points to a device function, or to memory that the GPU can read and
  // the mirror lacks. A struct's words are not judged, because its padding holds stale addresses.
  std::string obstacle_of_pointers(const Launch& launch, DeviceReader& device) {
    if (!launch.has_arguments()) return "";
    const std::string& label = launch.kernel->name.label;
    for (const decode::Field& field : launch.kernel->arguments->fields()) {
      if (field.size != sizeof(std::uint64_t)) continue;
      const auto word = launch.word_at(field.offset);
      // A pair of small 32-bit numbers can look like a low address.
      if (!record::could_be_address(word) || (!field.is_pointer() && word >> 40 == 0)) continue;
      // A pointer may be one past the end.
      if (mirror_.covers({word, 1}) || mirror_.covers({word - 1, 1})) continue;
      // Without a device link, a function's address is a small offset that any process may use.
      if (field.type.find("(*)(") != std::string::npos)
        return label + " takes the address of a device function";
      if (device.locate(word).is_readable != 0) {
        return label +
               " takes a pointer to memory that the program did not allocate, such as CUDA IPC memory, "
               "graphics memory or another module's variable";
      }
    }
    return "";
  }

  static std::string_view obstacle_of_node(const collect::GraphNode& node) {
    switch (node.kind()) {
      case wire::NodeKind::kConditional: return "a graph has a conditional node";
      case wire::NodeKind::kUnreadable: return "the driver did not describe a graph's node";
      case wire::NodeKind::kOfUnknownType: return "a graph has a node of a type that kspy does not know";
      case wire::NodeKind::kForeign:
        return "a graph has a node that calls the host, allocates memory or copies a batch";
      case wire::NodeKind::kTransfer:
        if (node.transfer.has_array()) return "a graph copies a CUDA array";
        return !node.transfer.is_memset() && node.transfer.source.is_host != 0 && !node.transfer.source_buffer
                   ? "a graph copies from pageable memory"
                   : "";
      default: return "";
    }
  }

  record::Operation launch_operation(const Launch& launch, DeviceReader& device,
                                     std::vector<std::string>& obstacles) {
    const collect::Kernel& kernel = *launch.kernel;
    trace_.prepare_records(launch);
    trace_.log.define(kernel.definition, launch.kernel);
    std::string obstacle = obstacle_of(launch);
    if (obstacle.empty()) obstacle = obstacle_of_pointers(launch, device);
    if (!obstacle.empty()) obstacles.push_back(obstacle);

    // The gaps between parameters hold whatever was in the ring.
    std::vector<std::byte> params(launch.params.size());
    for (const auto& [offset, size] : kernel.params) {
      if (offset + size <= params.size())
        std::copy_n(launch.params.data() + offset, size, params.data() + offset);
    }
    Text hex;
    hex.hex(params);
    const wire::FunctionAttributes values = device.attributes_of(kernel.event.handle);
    record::FunctionAttributes attributes;
    record::FunctionAttributes::for_each(
        [&](int id, std::string_view /*name*/, auto member) { attributes.*member = values[id]; });
    const wire::Shape& shape = launch.event.shape;
    return {.kind = std::string(record::Operation::kLaunch),
            .seq = launch.seq,
            .kernel_id = kernel.definition.id,
            .module = kernel.event.image,
            .shared_bytes = shape.shared_bytes,
            .grid = shape.grid,
            .block = shape.block,
            .cluster = shape.cluster[0] != 0 ? std::optional(shape.cluster) : std::nullopt,
            .cooperative = launch.has_flag(wire::kCooperative),
            .launch_attributes = launch.attributes,
            .attributes = attributes,
            .hex = std::string(hex.view())};
  }

  Operations operations_of(WatchedCall& call) {
    auto launch = call.launches.begin();
    Operations all;
    auto& [operations, obstacles] = all;
    if (call.graph == nullptr) {
      operations.push_back(launch_operation(*launch, call.device, obstacles));
      return all;
    }
    for (const collect::GraphNode& node : call.graph->nodes) {
      const BoundTransfer& transfer = node.transfer;
      if (!node.is_enabled) continue;
      if (const std::string obstacle(obstacle_of_node(node)); !obstacle.empty()) {
        obstacles.push_back(obstacle);
      } else if (node.kind() == wire::NodeKind::kKernel && launch != call.launches.end()) {
        operations.push_back(launch_operation(*launch++, call.device, obstacles));
      } else if (!transfer.is_empty() &&
                 (transfer.destination_buffer ||
                  mirror_.has_region(transfer.range_of(transfer.destination), kVariableId))) {
        operations.push_back(transfer_operation(transfer));
      }
    }
    return all;
  }

  TraceState& trace_;
  MemoryMirror& mirror_;
  std::string file_name_ = "memory-" + trace_.process.id + ".bin";
  bool is_opened_ = false;
  std::uint64_t events_ = 0;
  Fd file_;
  std::uint64_t file_size_ = 0, packed_rows_ = 0;
  std::unordered_map<std::string, std::uint64_t> place_by_hash_;
  std::set<std::string> obstacles_;
  std::set<std::uint64_t> textures_;
  std::optional<int> device_;
  std::optional<Operations> prepared_;
  std::map<std::uint32_t, Variables> variables_;  // By image.
};

}  // namespace kspy::watch
