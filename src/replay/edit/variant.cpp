#include "replay/edit/variant.h"

#include "base/text.h"
#include "binary/block_bounds.h"
#include "binary/mapped_file.h"

namespace kspy::replay {
namespace {

std::string hex_of(binary::Bytes bytes) {
  Text text;
  text.hex(bytes);
  return std::string(text.view());
}

template <typename Number>
std::optional<Number> all_as(std::string_view text, auto... base) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base...);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// A narrow format has so few values that all can be tried. A tie goes to the even one.
std::uint64_t nearest_bits(double wanted, decode::Scalar scalar) {
  std::uint64_t best = 0;
  double least = INFINITY;
  for (std::uint64_t bits = 0; bits >> (8 * scalar.size) == 0; ++bits) {
    const double value = decode::load_float(reinterpret_cast<const std::byte*>(&bits), scalar);
    if (value == wanted || (std::isnan(value) && std::isnan(wanted))) return bits;
    const double error = std::abs(value - wanted);
    if (error < least || (error == least && bits % 2 == 0)) std::tie(best, least) = std::tie(bits, error);
  }
  return best;
}

// Nothing unless the text is a value of that type.
std::optional<std::uint64_t> bits_for(std::string_view text, decode::Scalar scalar) {
  using enum decode::Encoding;
  if (decode::ElementType{scalar}.is_floating()) {
    const std::optional<double> real = all_as<double>(text);
    if (!real) return std::nullopt;
    if (scalar.size == sizeof(double)) return std::bit_cast<std::uint64_t>(*real);
    const std::uint64_t bits = scalar.size == sizeof(float)
                                   ? std::bit_cast<std::uint32_t>(static_cast<float>(*real))
                                   : nearest_bits(*real, scalar);
    // No format rounds by as much.
    const double error =
        std::abs(decode::load_float(reinterpret_cast<const std::byte*>(&bits), scalar) - *real);
    return error > std::max(std::abs(*real) / 4, 1.0) ? std::nullopt : std::optional(bits);
  }
  if (scalar.encoding == kBool && binary::is_among(text, {"true", "false"})) return text == "true" ? 1 : 0;
  const std::uint32_t unused_bits = 64 - 8 * scalar.size;
  if (text.starts_with('-')) {
    const std::optional<std::int64_t> number = all_as<std::int64_t>(text);
    const bool fits = number && *number >= INT64_MIN >> unused_bits &&
                      (scalar.encoding == kSigned || scalar.encoding == kSignless);
    return fits ? std::optional(static_cast<std::uint64_t>(*number)) : std::nullopt;
  }
  const auto number =
      text.starts_with("0x") ? all_as<std::uint64_t>(text.substr(2), 16) : all_as<std::uint64_t>(text);
  const std::uint64_t most =
      scalar.encoding == kBool ? 1 : UINT64_MAX >> unused_bits >> (scalar.encoding == kSigned ? 1 : 0);
  return number <= most ? number : std::nullopt;
}

Entry entry_called(const std::string& name, const std::vector<Entry>& entries, std::size_t param_bytes) {
  const auto offset = name.starts_with("args+") ? all_as<std::uint32_t>(name.substr(5)) : std::nullopt;
  if (offset && *offset + sizeof(float) <= param_bytes) return {name, "", *offset, sizeof(float)};
  std::vector<const Entry*> found;
  std::vector<std::string> names;
  for (const Entry& entry : entries) {
    if (entry.name == name) return entry;
    if (entry.is_called(name)) found.push_back(&entry);
    constexpr std::size_t kMaxListed = 20;
    if (!entry.buffer && !entry.type.ends_with('*') && names.size() < kMaxListed)
      names.push_back(entry.type.empty() ? entry.name : fmt::format("{} ({})", entry.name, entry.type));
  }
  if (found.size() == 1) return *found[0];
  throw std::invalid_argument(
      fmt::format("--arg: the launch has {} argument called {}. Its scalars are: {}. A struct's member needs "
                  "--with its .cu, -G, a layout, or its offset among all {} bytes, as in args+24=2.0",
                  found.empty() ? "no" : "more than one", name,
                  names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")), param_bytes));
}

std::string bytes_of_variable(CUmodule module, const std::string& name, CUdeviceptr* place = nullptr) {
  CUdeviceptr own = 0;
  std::size_t size = 0;
  KSPY_CUDA(cuModuleGetGlobal, &own, &size, module, name.c_str());
  std::string bytes(size, '\0');
  KSPY_CUDA(cuMemcpyDtoH, bytes.data(), own, size);
  if (place != nullptr) *place = own;
  return bytes;
}

CUmodule load_code(const std::string& code, const std::string& file) {
  std::array<char, 4096> log{};
  std::array options = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values = {log.data(), reinterpret_cast<void*>(log.size() - 1)};
  CUmodule module = nullptr;
  try {
    KSPY_CUDA(cuModuleLoadDataEx, &module, code.c_str(), options.size(), options.data(), values.data());
  } catch (const DriverError& error) {
    if (log[0] != '\0') fmt::print(stderr, "{}\n", log.data());
    throw std::runtime_error(fmt::format("the driver cannot load {}: {}", file, error.what()));
  }
  return module;
}

bool has_same_code(const Build& build, const Captured::Code& captured) {
  if (!build.is_cubin() || captured.image.extension() != ".cubin") return false;
  const binary::MappedFile file(captured.image);
  const binary::Cubin ours(binary::as_bytes(build.code)), theirs(file.bytes());
  return std::ranges::equal(ours.section(".text." + build.symbol),
                            theirs.section(".text." + captured.symbol)) &&
         std::ranges::equal(ours.dependencies(build.symbol), theirs.dependencies(captured.symbol),
                            std::ranges::equal);
}

}  // namespace

Operation with_arguments(Operation launch, const std::vector<Entry>& entries,
                         const std::vector<std::string>& arguments) {
  std::vector<std::byte> params = params_of(launch);
  for (const std::string& argument : arguments) {
    const std::size_t sign = argument.find('=');
    const Entry entry = entry_called(argument.substr(0, sign), entries, params.size());
    const std::string text = argument.substr(sign + 1);
    std::optional<decode::Scalar> scalar = entry.is_guess ? std::nullopt : entry.scalar();
    // Where the code gives no type, the value's spelling does.
    if (!scalar && entry.size <= sizeof(double) && std::has_single_bit(entry.size)) {
      const bool is_real = !text.starts_with("0x") &&
                           text.find_first_not_of("-0123456789") != std::string::npos && entry.size > 1;
      scalar = {is_real ? decode::Encoding::kFloat : decode::Encoding::kSignless, entry.size};
    }
    if (!scalar || entry.buffer || scalar->encoding == decode::Encoding::kPointer)
      throw std::invalid_argument(fmt::format("--arg: {} is not a scalar", entry.name));
    const std::optional<std::uint64_t> bits = bits_for(text, *scalar);
    if (!bits)
      throw std::invalid_argument(
          fmt::format("--arg: '{}' does not fit {}, of type {}", text, entry.name,
                      entry.type.empty() ? decode::ElementType{*scalar}.name() : entry.type));
    std::memcpy(&params[entry.offset], &*bits, entry.size);
  }
  launch.hex = hex_of(params);
  return launch;
}

Operation with_shared_bytes(Operation launch, std::uint32_t bytes) {
  launch.shared_bytes = bytes;
  launch.attributes->max_dynamic_shared_bytes = static_cast<std::int32_t>(bytes);
  return launch;
}

Operation with_shape(Operation launch, const Changes& changes) {
  if (changes.grid) launch.grid = changes.grid;
  if (changes.block) launch.block = changes.block;
  return changes.shared_bytes ? with_shared_bytes(std::move(launch), *changes.shared_bytes) : launch;
}

LoadedBuild::LoadedBuild(Build build, const std::string& file, const Captured& capture,
                         const Operation& launch, Machine& machine)
    : build_(std::move(build)), machine_(machine) {
  CUmodule module = load_code(build_.code, file);
  CUfunction function = nullptr;
  KSPY_CUDA(cuModuleGetFunction, &function, module, build_.symbol.c_str());
  kernel_id_ = machine.add_kernel(function);
  pair_variables(module, capture, launch);
  if (has_same_code(build_, capture.kernels.at(*launch.kernel_id)))
    notes_.emplace_back("its machine code is the same as the captured kernel's");
}

void LoadedBuild::pair_variables(CUmodule module, const Captured& capture, const Operation& launch) {
  // By their C++ names, since the symbol of one in an anonymous namespace has a hash of its file.
  std::map<std::string, std::string> own;
  for (const binary::Variable& variable : build_.is_cubin()
                                              ? binary::Cubin(binary::as_bytes(build_.code)).variables()
                                              : binary::ptx_variables(build_.ptx())) {
    if (!variable.is_relocated) own[binary::demangle(variable.name)] = variable.name;
  }
  CUmodule fresh = nullptr;
  std::set<std::string> seen;
  for (const record::Region* region : capture.all<record::Region>()) {
    const std::string& name = region->symbol;
    const auto twin_name = region->module == launch.module ? own.find(binary::demangle(name)) : own.end();
    if (twin_name == own.end() || !seen.insert(name).second) continue;
    if (fresh == nullptr)
      KSPY_CUDA(cuModuleLoad, &fresh, capture.kernels.at(*launch.kernel_id).image.c_str());
    Machine::Twin twin{region->bytes()};
    const std::string initial = bytes_of_variable(module, twin_name->second, &twin.place),
                      captured = bytes_of_variable(fresh, name);
    if (initial.size() != region->size) {
      notes_.push_back(fmt::format("its variable {} has another size, so it keeps its initial value", name));
      continue;
    }
    if (initial != captured) std::tie(twin.own_value, twin.captured_value) = std::tie(initial, captured);
    variables_.push_back(std::move(twin));
  }
}

void LoadedBuild::choose_block(Variant& variant, const Changes& changes) const {
  const binary::BlockBounds bounds =
      build_.is_cubin() ? block_bounds(binary::Cubin(binary::as_bytes(build_.code)), build_.symbol)
                        : binary::block_bounds(build_.ptx(), build_.symbol);
  record::Dim3& block = *variant.launch.block;
  if (bounds.required && block != bounds.required) {
    const std::string required = fmt::format("requires a block of ({})", fmt::join(*bounds.required, ", "));
    if (changes.block)
      throw std::invalid_argument(fmt::format("--block does not fit {}, which {}", changes.file, required));
    block = *bounds.required;
    variant.notes.push_back("it " + required + ", and gets that");
  }
  if (bounds.most && volume_of(block) > volume_of(*bounds.most)) {
    throw std::invalid_argument(fmt::format(
        "{} allows {} threads in a block, and the launch has {}. Give --block, and perhaps --grid",
        changes.file, volume_of(*bounds.most), volume_of(block)));
  }
}

void LoadedBuild::choose_shared_bytes(Variant& variant, const Operation& captured,
                                      const Changes& changes) const {
  std::uint32_t bytes = changes.shared_bytes.value_or(build_.shared_bytes.value_or(*captured.shared_bytes));
  if (bytes < build_.shared_bytes)
    throw std::invalid_argument(fmt::format("--shared is too small for {}, which needs {} bytes",
                                            changes.file, *build_.shared_bytes));
  variant.may_lack_shared = !changes.shared_bytes && !build_.shared_bytes &&
                            (bytes > 0 || binary::has_text(build_.ptx(), ".extern .shared"));
  // What is this small is most likely a slot for each warp or thread, and more of it costs nothing.
  constexpr std::uint64_t kSmall = 8192;
  const std::uint64_t scaled =
      bytes * volume_of(*variant.launch.block) / std::max<std::uint64_t>(volume_of(*captured.block), 1);
  if (variant.may_lack_shared && scaled > bytes && scaled <= kSmall) {
    variant.notes.push_back(
        fmt::format("with more threads it may need more shared memory than the captured {} bytes, so it gets "
                    "{}. --shared sets that",
                    bytes, scaled));
    bytes = static_cast<std::uint32_t>(scaled);
  } else if (!changes.shared_bytes && bytes > captured.shared_bytes) {
    variant.notes.push_back(
        fmt::format("it needs {} bytes of shared memory, more than the captured {}, and gets them", bytes,
                    *captured.shared_bytes));
  }
  variant.launch = with_shared_bytes(std::move(variant.launch), bytes);
}

void LoadedBuild::pack_params(Operation& launch) {
  const std::vector<std::byte> captured = params_of(launch);
  std::vector<std::byte> params(
      build_.params.empty() ? 0 : build_.params.back().offset + build_.params.back().size);
  const auto put = [&](std::size_t index, const void* bytes) {
    const auto [offset, size] = build_.params[index];
    binary::slice(params, offset, size, "a parameter");
    std::memcpy(&params[offset], bytes, size);
  };
  for (std::size_t index = 0; index < build_.sources.size(); ++index)
    put(index, &captured[build_.sources[index]]);
  const std::uint64_t scratch_bytes = build_.scratch_bytes.value_or(0) * volume_of(*launch.grid);
  if (scratch_bytes > 0 && build_.sources.size() < build_.params.size()) {
    if (scratch_bytes > scratch_.size) scratch_ = {Machine::allocate(scratch_bytes), scratch_bytes};
    put(build_.sources.size(), &scratch_.address);
  }
  launch.hex = hex_of(params);
}

LoadedBuild::Variant LoadedBuild::variant_of(const Operation& launch, const Changes& changes) {
  Variant variant{with_shape(launch, changes), variables_, notes_};
  Operation& changed = variant.launch;
  changed.kernel_id = kernel_id_;
  // Triton launches a cluster for each of its programs.
  const std::uint32_t was = std::max(launch.cluster.value_or(record::Dim3{})[0], 1U),
                      is = build_.cluster_blocks.value_or(was);
  if (is != was) {
    if (!changes.grid) changed.grid->front() = changed.grid->front() / was * is;
    changed.cluster = is > 1 ? std::optional(record::Dim3{is, 1, 1}) : std::nullopt;
  }
  record::FunctionAttributes& attributes = *changed.attributes;
  if (is != was || machine_.attribute_of(changed, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH) != 0)
    attributes.cluster_width = attributes.cluster_height = attributes.cluster_depth = std::nullopt;
  choose_block(variant, changes);
  choose_shared_bytes(variant, launch, changes);
  pack_params(changed);
  return variant;
}

}  // namespace kspy::replay
