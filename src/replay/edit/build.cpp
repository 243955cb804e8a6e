// Pairs the captured kernels with those of the file, and their parameters with each other.
#include "replay/edit/build.h"

#include <fmt/format.h>

#include "base/messages.h"
#include "base/text.h"
#include "binary/kernel_query.h"
#include "replay/edit/compilers.h"

namespace kspy::replay {
namespace {

using binary::KernelName;

constexpr std::size_t kScratchPointers = 2;

// A captured kernel, with its selected launches.
struct Original {
  const record::Kernel& kernel;
  const std::vector<Entry>& entries;
  KernelName name{kernel.symbol};
  std::vector<std::string> params = {};

  const Entry* whole(std::size_t position) const {
    const auto found = std::ranges::find(entries, std::optional(position), &Entry::position);
    return found != entries.end() ? &*found : nullptr;
  }
};

// The kernels of a cubin, PTX or fatbin that the device can run, each in the form that the driver would take.
struct Offer {
  Offer(std::string bytes, const std::string& file, std::uint32_t device) : contents(std::move(bytes)) {
    binary::FoundCode found = binary::find_code(binary::as_bytes(contents));
    binary::read_kernels(found.images);
    std::set<std::string> others;
    for (const binary::FoundImage& image : found.images) {
      found.damage.insert(found.damage.end(), image.damage.begin(), image.damage.end());
      for (const binary::Variant& each : image.kernels) {
        if (each.architecture.runs_on(device) && !each.architecture.is_tile_ir) {
          add(each);
        } else {
          others.insert(each.architecture.name());
        }
      }
    }
    if (!kernels.empty()) return;
    if (!others.empty())
      throw std::runtime_error(fmt::format("{} is for {}, and the capture was made on sm_{}", file,
                                           fmt::join(others, " and "), device));
    if (!found.damage.empty())
      throw std::runtime_error(fmt::format("{} is damaged: {}", file, found.damage[0]));
    if (found.images.empty())
      throw std::runtime_error(file + " is no cubin or PTX, and its name does not end in .cu or .py");
  }
  Offer(const Offer&) = delete;

  void add(const binary::Variant& variant) {
    const auto rank = [](const binary::Variant& each) {
      return std::pair(!each.architecture.is_ptx, each.architecture.rank());
    };
    const auto [known, is_new] = kernels.try_emplace(variant.symbol, variant);
    if (is_new) names.emplace_back(variant.symbol);
    if (rank(variant) > rank(known->second)) known->second = variant;
  }

  std::string contents;
  std::map<std::string, binary::Variant> kernels;
  std::vector<KernelName> names;
};

enum class Sort : std::uint8_t { kUnknown, kPointer, kFloat, kInteger };

Sort sort_of(std::optional<decode::Scalar> scalar) {
  if (!scalar) return Sort::kUnknown;
  if (scalar->encoding == decode::Encoding::kPointer) return Sort::kPointer;
  return decode::ElementType{*scalar}.is_floating() ? Sort::kFloat : Sort::kInteger;
}

// By the symbol, or else by the PTX, which cannot tell a pointer from an integer.
std::vector<Sort> sorts_of(const Build& build) {
  std::vector<Sort> sorts;
  if (const auto types = KernelName(build.symbol).parameter_types) {
    for (const std::string& spelling : *types) {
      const std::optional<decode::NumericType> type = decode::numeric_type(spelling);
      sorts.push_back(sort_of(type && !type->is_vector ? std::optional(type->element) : std::nullopt));
    }
  } else if (const auto params = binary::read_ptx_params(build.ptx(), build.symbol)) {
    for (const binary::PtxParam& param : *params) {
      const bool is_integer = param.type == binary::PtxType::kInteger && param.size == sizeof(int);
      sorts.push_back(param.type == binary::PtxType::kFloat ? Sort::kFloat
                      : is_integer                          ? Sort::kInteger
                                                            : Sort::kUnknown);
    }
  }
  // A pack of template arguments is one type in a symbol.
  return sorts.size() == build.params.size() ? sorts : std::vector<Sort>(build.params.size());
}

bool is_cuda_source(const std::string& file) { return file.ends_with(".cu") || file.ends_with(".cuh"); }

bool lacks_name_or_type(const ReplayOptions& options, const std::vector<Entry>& entries) {
  bool has_default_type = false;
  std::vector<std::string> names;
  names.reserve(options.changes.arguments.size() + options.dtypes.size());
  for (const std::string& each : options.changes.arguments) names.push_back(each.substr(0, each.find('=')));
  for (const std::string& each : options.dtypes) {
    const std::string name = parse_dtype(each).first;
    name.empty() ? void(has_default_type = true) : names.push_back(name);
  }
  const auto is_unknown = [&](const std::string& name) {
    return std::ranges::none_of(entries, [&](const Entry& entry) { return entry.is_called(name); });
  };
  return std::ranges::any_of(names, is_unknown) || std::ranges::any_of(entries, [&](const Entry& entry) {
           return !has_default_type && entry.buffer && !entry.has_name() &&
                  !entry.element_type(entry.tensor ? &*entry.tensor : nullptr);
         });
}

class Builder {
 public:
  Builder(const Changes& changes, const Logged& logged, const std::vector<Operation>& launches)
      : changes_(changes) {
    for (const Operation& launch : launches) {
      const Original original{logged.kernels.at(*launch.kernel_id), logged.launches.at(*launch.seq).entries};
      originals_.try_emplace(*launch.kernel_id, original).first->second.params.push_back(*launch.hex);
    }
    const auto architecture = binary::Architecture::parse(originals_.begin()->second.kernel.architecture);
    if (!architecture) throw std::runtime_error("the capture does not say on which architecture it was made");
    device_ = architecture->number;
  }

  std::map<std::uint32_t, Build> build() {
    const bool is_triton = changes_.file.ends_with(".py"), is_cuda = is_cuda_source(changes_.file);
    std::string contents(binary::as_text(binary::MappedFile(changes_.file).bytes()));
    if (!is_triton && !changes_.constants.empty())
      throw std::invalid_argument("--constant is for a Triton .py file");
    if (!is_cuda && !changes_.nvcc_flags.empty())
      throw std::invalid_argument("--nvcc-flag is for a .cu file");
    std::vector<KernelName> wanted;
    for (const auto& [id, original] : originals_) {
      if (std::ranges::count(wanted, original.name.mangled, &KernelName::mangled) == 0)
        wanted.push_back(original.name);
    }
    if (!changes_.kernel.empty() && wanted.size() > 1)
      throw std::invalid_argument("--as needs one captured kernel. Choose it with --kernel or --seq");

    if (is_triton) {
      add_triton(contents);
    } else {
      if (is_cuda)
        contents =
            compile_cuda(changes_, device_, originals_.begin()->second.kernel, wanted, Purpose::kToRun);
      add_code(Offer(std::move(contents), changes_.file, device_), wanted);
    }
    if (!builds_.empty()) return std::move(builds_);
    constexpr std::size_t kMaxListed = 5;
    offered_.resize(std::min(offered_.size(), kMaxListed));
    throw std::runtime_error(fmt::format(
        "{} has no kernel {}{}", changes_.file,
        wanted.size() > 1         ? "of the capture's"
        : changes_.kernel.empty() ? wanted[0].label
                                  : changes_.kernel,
        offered_.empty() ? ""
                         : fmt::format(". Name the one to take with --as: {}", fmt::join(offered_, ", "))));
  }

 private:
  [[noreturn]] void refuse(const Original& original, const std::string& how) const {
    throw std::runtime_error(fmt::format("the parameters of {} in {} do not fit the captured ones: {}",
                                         original.name.label, changes_.file, how));
  }

  static Build build_of(const binary::Variant& variant, const Original& original, const TritonFacts& facts) {
    std::vector<std::byte> storage;
    Build build{std::string(binary::as_text(variant.entry.contents(storage))), variant.symbol};
    if (variant.params) {
      build.params = *variant.params;
    } else {
      // The place of an over-aligned parameter is not in PTX. If the sizes fit, it is as captured.
      const std::vector<record::Param> captured =
          original.kernel.params.value_or(std::vector<record::Param>());
      const auto declared = binary::read_ptx_params(build.ptx(), build.symbol);
      for (const binary::PtxParam& param : declared.value()) {
        const std::size_t index = build.params.size();
        build.params.push_back({index < captured.size() ? captured[index].offset : 0, param.size});
      }
    }
    if (facts.name != build.symbol) return build;
    build.shared_bytes = facts.shared;
    build.cluster_blocks = facts.num_ctas;
    build.scratch_bytes = facts.global_scratch_size;
    return build;
  }

  void check_parameters(const Original& original, const Build& build) const {
    const std::vector<record::Param>& captured = original.kernel.params.value();
    const std::vector<Sort> sorts = sorts_of(build);
    const auto is_pointer = [](const binary::Param& param) { return param.size == decode::kAddressSize; };
    const std::size_t taken = build.sources.size(),
                      spare = original.kernel.constants.empty() ? 0 : kScratchPointers;
    if (taken > build.params.size() || build.params.size() > taken + spare ||
        !std::ranges::all_of(std::span(build.params).subspan(taken), is_pointer))
      refuse(original, fmt::format("it has {}, and not {}", build.params.size(), captured.size()));
    for (std::size_t index = 0; index < taken; ++index) {
      const auto source = std::ranges::find(captured, build.sources[index], &record::Param::offset);
      if (source == captured.end()) refuse(original, fmt::format("parameter {} is not among them", index));
      const Entry* entry = original.whole(static_cast<std::size_t>(source - captured.begin()));
      const std::string name = fmt::format(
          "parameter {}{}", index, entry == nullptr || !entry->has_name() ? "" : " (" + entry->name + ")");
      if (source->size != build.params[index].size)
        refuse(original,
               fmt::format("{} has {} bytes, and not {}", name, build.params[index].size, source->size));
      const std::optional<decode::Scalar> scalar =
          entry != nullptr && !entry->is_guess ? entry->scalar() : std::nullopt;
      const Sort was = sort_of(scalar), is = sorts[index];
      constexpr std::array kWords = {"", "a pointer", "a floating-point number", "an integer"};
      // PTX declares a pointer as an integer.
      const bool may_be_pointer =
          is == Sort::kPointer && scalar && scalar->encoding == decode::Encoding::kSignless;
      if (was != is && was != Sort::kUnknown && is != Sort::kUnknown && !may_be_pointer)
        refuse(original, fmt::format("{} is {}, and not {}", name, kWords[static_cast<int>(is)],
                                     kWords[static_cast<int>(was)]));
    }
  }

  void add(std::uint32_t id, const Original& original, Build build) {
    if (!original.kernel.params) refuse(original, "the capture does not say what those are");
    check_parameters(original, build);
    builds_[id] = std::move(build);
  }

  void add_triton(const std::string& source) {
    for (const auto& [id, original] : originals_) {
      if (changes_.kernel.empty() && originals_.size() > 1 &&
          !binary::has_text(source, original.kernel.symbol))
        continue;
      if (original.kernel.constants.empty() && originals_.size() > 1) continue;
      if (original.kernel.constants.empty())
        throw std::runtime_error(fmt::format(
            "the capture has no Triton signature for {}. Give --with a cubin", original.name.label));
      TritonAnswer answer =
          compile_triton(changes_, device_, original.kernel, original.entries, original.params);
      offered_ = answer.kernels;
      if (answer.cubin.empty()) continue;
      const Offer offer(std::move(answer.cubin), changes_.file, device_);
      Build build = build_of(offer.kernels.at(answer.name), original, answer);
      build.sources = answer.offsets;
      add(id, original, std::move(build));
    }
  }

  // An edit can change a symbol through the parameters' types, and through the template's arguments.
  std::string symbol_for(const KernelName& name, const Offer& offer,
                         const std::vector<KernelName>& wanted) const {
    std::vector<std::string_view> symbols;
    if (!changes_.kernel.empty()) {
      for (const KernelName& each : offer.names) symbols.push_back(each.mangled);
      return binary::KernelQuery(changes_.kernel).choose(symbols, changes_.file);
    }
    std::vector<std::string KernelName::*> looser = {&KernelName::mangled, &KernelName::instance,
                                                     &KernelName::name};
    for (const auto part : looser) {
      if (std::ranges::count(wanted, name.*part, part) > 1) break;
      std::vector<std::string> choices;
      for (const KernelName& each : offer.names) {
        if (each.*part == name.*part) choices.push_back(each.mangled);
      }
      if (choices.size() == 1) return choices[0];
      for (std::string& choice : choices) choice = binary::demangle(choice);
      if (!choices.empty())
        throw binary::Ambiguity(fmt::format("{} kernels of {} could stand for {}. Name one with --as:",
                                            choices.size(), changes_.file, name.label),
                                choices);
    }
    return "";
  }

  void add_code(const Offer& offer, const std::vector<KernelName>& wanted) {
    for (const KernelName& each : offer.names) offered_.push_back(each.label);
    for (const auto& [id, original] : originals_) {
      const std::string symbol = symbol_for(original.name, offer, wanted);
      if (symbol.empty()) continue;
      Build build = build_of(offer.kernels.at(symbol), original, triton_facts_beside(changes_.file));
      // A kernel that is written in CUDA, or by another Triton, need not take the scratch pointers.
      for (std::size_t index = 0;
           const record::Param& param : original.kernel.params.value_or(std::vector<record::Param>())) {
        const Entry* entry = original.whole(index++);
        const bool is_left_out =
            entry != nullptr && entry->is_scratch() && (index > build.params.size() || build.scratch_bytes);
        if (!is_left_out) build.sources.push_back(param.offset);
      }
      add(id, original, std::move(build));
    }
  }

  const Changes& changes_;
  std::map<std::uint32_t, Original> originals_;  // By kernel id.
  std::uint32_t device_ = 0;
  std::map<std::uint32_t, Build> builds_;
  std::vector<std::string> offered_;  // The names of the file's kernels.
};

}  // namespace

std::string_view Build::ptx() const {
  if (!is_cubin()) return binary::c_string(binary::as_bytes(code), 0, "the PTX");
  const std::vector<std::string_view> kept = binary::Cubin(binary::as_bytes(code)).kept_ptx();
  return kept.size() == 1 ? kept[0] : "";
}

std::map<std::uint32_t, Build> build_kernels(const Changes& changes, const Logged& logged,
                                             const std::vector<Operation>& launches) {
  return Builder(changes, logged, launches).build();
}

void take_types_from_source(const ReplayOptions& options, const std::map<std::uint32_t, Build>& builds,
                            const std::vector<const Operation*>& launches, Logged& logged) {
  const auto entries_of = [&](const Operation* launch) -> auto& {
    return logged.launches.at(*launch->seq).entries;
  };
  const auto is_lacking = [&](const Operation* launch) {
    return lacks_name_or_type(options, entries_of(launch));
  };
  if (!is_cuda_source(options.changes.file) || std::ranges::none_of(launches, is_lacking)) return;
  std::vector<KernelName> wanted;
  wanted.reserve(builds.size());
  for (const auto& [id, build] : builds) wanted.emplace_back(build.symbol);
  const record::Kernel& captured = logged.kernels.at(builds.begin()->first);
  std::string cubin;
  try {
    cubin = compile_cuda(options.changes, binary::Architecture::parse(captured.architecture).value().number,
                         captured, wanted, Purpose::kForTypes);
  } catch (const std::runtime_error&) {
    return say("{} does not compile with -G, so its names and types are not known", options.changes.file);
  }
  std::map<std::uint32_t, std::vector<binary::DebugValue>> params;
  for (const auto& [id, build] : builds) {
    auto declared = binary::read_debug_params(binary::as_bytes(cubin), build.symbol);
    if (declared &&
        std::ranges::equal(*declared, build.params, {}, &binary::DebugValue::size, &binary::Param::size))
      params[id] = std::move(*declared);
  }
  for (const Operation* launch : launches) {
    const std::vector<std::uint32_t>& sources = builds.at(*launch->kernel_id).sources;
    const std::vector<binary::DebugValue>& declared = params[*launch->kernel_id];
    for (std::size_t index = 0; index < std::min(sources.size(), declared.size()); ++index)
      describe_by_source(entries_of(launch), declared[index], sources[index]);
  }
}

}  // namespace kspy::replay
