#include "collect/kernels/catalog.h"

#include <filesystem>

#include "base/messages.h"
#include "binary/line_table.h"
#include "binary/ptx.h"
#include "binary/pytorch.h"
#include "binary/reads/sass_instruction.h"
#include "collect/kernels/declaration.h"
#include "collect/kernels/ptx_access.h"
#include "collect/order/uses.h"
#include "log/secrets.h"
#include "record/writer.h"

namespace kspy::collect {
namespace {

constexpr std::size_t kMaxComplaints = 10;

// An image only adds detail here. Without the image, the arguments keep their hex.
template <typename Read>
auto or_nothing(Read read) -> decltype(read()) {
  try {
    return read();
  } catch (const std::runtime_error&) {
    return decltype(read())();
  }
}

// Null if the bytes are not a whole kKernel event.
std::shared_ptr<Kernel> read_kernel(wire::Bytes bytes) {
  const auto event = wire::take<wire::KernelEvent>(bytes);
  if (!event || std::uint64_t{event->param_count} * sizeof(wire::Param) + event->name_size > bytes.size())
    return nullptr;
  auto kernel = std::make_shared<Kernel>();
  kernel->event = *event;
  for (std::uint32_t end = 0; kernel->params.size() < event->param_count;) {
    const wire::Param param = wire::take<wire::Param>(bytes).value();
    if (param.offset < end) return nullptr;
    end = std::uint32_t{param.offset} + param.size;
    kernel->params.push_back({param.offset, param.size});
  }
  // The symbol is copied first, since the program can still write to its ring.
  const std::string symbol(binary::as_text(bytes.first(event->name_size)));
  kernel->name = binary::KernelName(symbol);
  const binary::KernelName& name = kernel->name;
  kernel->has_plain_names = !record::needs_escapes(name.label + name.name + name.demangled + name.mangled);
  return kernel;
}

// Neighbours share a range, since an array can hold hundreds of pointers.
void gather_pointers(const std::vector<decode::Field>& fields, bool decode::Pointee::* quality,
                     std::vector<record::Param>& ranges) {
  for (const decode::Field& field : fields) {
    gather_pointers(field.children, quality, ranges);
    if (!field.is_pointer() || !(field.pointee.*quality)) continue;
    if (ranges.empty() || ranges.back().offset + ranges.back().size != field.offset)
      ranges.push_back({field.offset, 0});
    ranges.back().size += field.size;
  }
}

std::vector<decode::Field> describe_declared(const Kernel& kernel, std::string_view source,
                                             const decode::TypeSources& sources) {
  std::vector<DeclaredParam> declared = declared_params(source, kernel.name.mangled);
  if (declared.size() != kernel.params.size()) declared.assign(kernel.params.size(), {});
  binary::KernelName name = kernel.name;
  std::ranges::transform(declared, std::back_inserter(name.parameter_types.emplace()), &DeclaredParam::type);
  std::vector<decode::Field> fields = decode::describe_arguments(name, kernel.params, sources);
  for (std::size_t index = 0; index < fields.size(); ++index) {
    if (fields[index].name.empty()) fields[index].name = declared[index].name;
  }
  return fields;
}

// Adds the source files that are still on disk as the compiler found them.
void add_files(const binary::LineTable& table, std::vector<Compilation::Source>& sources) {
  const bool is_from_memory = !sources.empty();
  for (const binary::SourceFile& file : table.files) {
    // A file that has the name of NVRTC's string is not that string.
    if (is_from_memory && file.size == 0) continue;
    try {
      binary::SourceOnDisk source(file.path);
      if (!source.differs_in_size(file) && !source.differs_in_time(file))
        sources.push_back({file.path, std::move(source.text)});
    } catch (const std::runtime_error&) {
      continue;  // The kernel was compiled on another machine.
    }
  }
}

// The traced program chose the name, so only a plain ending is taken from it.
std::string extension_of(const std::string& name) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
  std::string extension = std::filesystem::path(name).extension();
  const bool is_plain = extension.size() > 1 && extension.size() <= 5 &&
                        extension.find_first_not_of(kLetters, 1) == std::string::npos;
  return is_plain ? extension : ".cu";
}

}  // namespace

KernelCatalog::KernelCatalog(const TraceOptions& options, SavedFiles code)
    : options_(options), code_(std::move(code)) {
  const auto unknown = std::make_shared<Kernel>();
  unknown->name.label = "(unknown kernel)";
  unknown->layout_error = "the call named no kernel that kspy knows";
  select(*unknown);
  unknown_ = unknown;
}

void KernelCatalog::select(Kernel& kernel) const {
  const auto matches = [&](const binary::KernelQuery& query) { return query.matches(kernel.name); };
  kernel.is_selected = (options_.kernels.empty() || std::ranges::any_of(options_.kernels, matches)) &&
                       std::ranges::none_of(options_.excluded, matches);
}

std::vector<binary::Param> KernelCatalog::read_layout(const Kernel& kernel) {
  auto layout = images_.open(kernel.event.image).params(kernel.name.mangled, kernel.event.architecture);
  if (!layout.empty() && layout.back().offset + layout.back().size > wire::kMaxParamBytes)
    throw binary::FormatError("the image declares more parameter bytes than CUDA allows");
  return layout;
}

void KernelCatalog::answer_request(Kernel& kernel, Channel& channel) try {
  kernel.params = read_layout(kernel);
  std::vector<wire::Param> answer;
  answer.reserve(kernel.params.size());
  for (const auto& [offset, size] : kernel.params)
    answer.push_back({static_cast<std::uint16_t>(offset), static_cast<std::uint16_t>(size)});
  channel.reply(kernel.event.request, std::as_bytes(std::span(answer)));
} catch (const std::runtime_error& error) {
  kernel.layout_error = error.what();
  channel.reply(kernel.event.request, std::nullopt);
}

void KernelCatalog::apply_triton(const Kernel& kernel, const std::optional<TritonKernel>& triton,
                                 std::vector<decode::Field>& fields) {
  // That is how Inductor names its kernels.
  if (!triton && !kernel.name.mangled.starts_with("triton_")) return;
  if (triton && triton->describe(fields)) return;
  if (std::exchange(has_met_unnamed_triton_, true)) return;
  triton_notice_ = fmt::format(
      "some Triton kernels have no names or types for their parameters. kspy reads those as Triton 3.0 to "
      "3.9 "
      "or Inductor loads a kernel from CPython, and not under AOTInductor or cpp_wrapper. The first: {}",
      kernel.name.label);
}

// Triton compiles with -lineinfo, which keeps the PTX in the cubin.
void KernelCatalog::read_access(Kernel& kernel) {
  const std::string& symbol = kernel.name.mangled;
  const binary::Cubin* cubin = images_.open(kernel.event.image).cubin_with(symbol, kernel.event.architecture);
  if (cubin == nullptr) return;
  for (const std::string_view ptx : cubin->kept_ptx()) {
    const std::vector<std::string_view> access = access_in_ptx(ptx, symbol);
    if (access.size() != kernel.params.size()) continue;
    for (std::size_t index = 0; index < access.size(); ++index) {
      if (!access[index].empty()) kernel.access_by_offset[kernel.params[index].offset] = access[index];
    }
  }
}

void KernelCatalog::read_uses(const Kernel& kernel) {
  // NCCL's PTX takes seconds to inflate.
  constexpr std::uint64_t kLargestRead = std::uint64_t{32} << 20;
  const std::string& symbol = kernel.name.mangled;
  KernelUses& uses = *(kernel.uses = std::make_shared<KernelUses>());
  const auto take = [&](std::string_view ptx) {
    const std::optional<PtxBody> body = uses.sampler ? std::nullopt : read_ptx_body(ptx, symbol);
    if (std::optional<PtxProgram> program = body ? PtxProgram::of(*body, kernel.params) : std::nullopt)
      uses.sampler.emplace(std::move(*program));
  };
  const auto cubin_of = [&] {
    return images_.open(kernel.event.image).cubin_with(symbol, kernel.event.architecture);
  };
  bool has_read_sass = false;
  or_nothing([&] {
    const auto is_large = [](const binary::FatbinEntry& entry) { return entry.inflated_size > kLargestRead; };
    if (std::ranges::any_of(binary::read_entries(images_.bytes(kernel.event.image)), is_large)) return;
    if (const auto compilation = compilations_.source_of(kernel.event.image)) take(compilation->ptx);
    if (const binary::Cubin* cubin = cubin_of()) {
      has_read_sass = true;
      uses.sass = binary::sass::habits_of(binary::SassKernel::in(*cubin, symbol).code, cubin->architecture());
      std::ranges::for_each(cubin->kept_ptx(), take);
    }
    if (!uses.sampler) take(binary::as_text(code_of(kernel, binary::CodeKind::kPtx)));
  });
  if (uses.sampler || !has_read_sass) return;
  // An image keeps one entry inflated, so the search for PTX may have dropped the cubin.
  or_nothing([&] {
    const auto sass = binary::SassKernel::in(*cubin_of(), symbol);
    if (sass.params == kernel.params) uses.sass_reads = binary::find_reads(sass);
  });
}

void KernelCatalog::describe(Kernel& kernel, const std::optional<TritonKernel>& triton) {
  // Never destroyed, since kspy may exit while a thread still serves a process.
  static const decode::Layouts& built_in = *new decode::Layouts(decode::Layouts::built_in());
  if (!layouts_ && !options_.layout_files.empty()) {
    layouts_ = built_in;
    for (const std::string& file : options_.layout_files) layouts_->add(file);
  }
  const wire::KernelEvent& event = kernel.event;
  const std::string& symbol = kernel.name.mangled;
  const auto read_ptx_params = [&]() -> std::optional<std::vector<binary::PtxParam>> {
    if (const auto compiled = compilations_.source_of(event.image))
      return binary::read_ptx_params(compiled->ptx, symbol);
    return images_.open(event.image).ptx_params(symbol, event.architecture);
  };
  const decode::TypeSources sources{
      layouts_ ? *layouts_ : built_in,
      or_nothing([&] { return images_.open(event.image).debug_params(symbol, event.architecture); }),
      [&] { return or_nothing(read_ptx_params); },
      [this](const std::string& complaint) {
        if (complaints_.size() < kMaxComplaints && complaints_.insert(complaint).second) say("{}", complaint);
      },
      [this](const std::string& misfit) {
        if (std::exchange(has_met_misfit_, true)) return;
        misfit_ = fmt::format(
            "some ATen kernels do not fit kspy's layouts, which are those of PyTorch {} to {}, so more of "
            "their arguments stay hex or untyped. The first: {}",
            binary::kOldestPyTorch.text(), binary::kNewestPyTorch.text(), misfit);
      }};
  // Only these checks turn CuPy's cache off. Otherwise a first run would have types that later ones lack.
  const std::optional<Compilation> compilation = options_.checks_data() && !kernel.name.parameter_types
                                                     ? compilations_.source_of(event.image)
                                                     : std::nullopt;
  std::vector<decode::Field> fields =
      compilation && !compilation->sources.empty()
          ? describe_declared(kernel, compilation->sources.front().text, sources)
          : decode::describe_arguments(kernel.name, kernel.params, sources);
  apply_triton(kernel, triton, fields);
  if (triton && options_.tensors) or_nothing([&] { read_access(kernel); });
  kernel.arguments.emplace(std::move(fields), options_.arguments);
  if (options_.arguments != ArgumentDetail::kNone) {
    KernelCode& code = kernel.code.emplace(kernel.arguments->fields());
    or_nothing([&] { code.read(images_, event.image, symbol, event.architecture); });
  }

  // Only a device link, by nvcc or at run time, lets a kernel launch others. So no other cubin is inflated.
  constexpr std::uint64_t kLargestSearched = std::uint64_t{32} << 20;
  if (event.device_linked == 0 && !images_.is_copy(event.image)) return;
  const binary::Cubin* cubin = or_nothing(
      [&] { return images_.open(event.image).cubin_with(symbol, event.architecture, kLargestSearched); });
  kernel.may_launch_from_device = cubin != nullptr && cubin->launches_from_device();
}

std::optional<record::LayoutCheck> KernelCatalog::define(wire::Bytes bytes, Channel& channel) {
  const std::shared_ptr<Kernel> kernel = read_kernel(bytes);
  if (!kernel) return std::nullopt;
  wire::KernelEvent& event = kernel->event;
  const std::string& symbol = kernel->name.mangled;
  if (event.source == wire::LayoutSource::kRequested) {
    answer_request(*kernel, channel);
  } else if (event.source != wire::LayoutSource::kDriver) {
    kernel->layout_error = "the kernel's first launch had not reached the driver";
  } else if (symbol.starts_with("_Z")) {
    // The driver does not say where a graph node's function came from, so the image of the same C++ kernel
    // serves. An unmangled name can mean different kernels in different images.
    std::uint32_t& known = image_by_symbol_[symbol];
    known = event.image = event.image != wire::kUnknownImage ? event.image : known;
  }
  select(*kernel);
  const std::optional<TritonKernel> triton(images_.triton_values_of(event.image));
  if (triton)
    kernel->constants =
        triton->constants(options_.arguments == ArgumentDetail::kFull ? SIZE_MAX : kShortList);
  // --locate and --check name a launch that the filters leave out, with its arguments.
  if (kernel->layout_error.empty() && (kernel->is_selected || options_.locate || options_.check))
    describe(*kernel, triton);
  kernels_[event.id] = kernel;

  if (!options_.check_layouts || event.source != wire::LayoutSource::kDriver) return std::nullopt;
  try {
    return record::LayoutCheck{.mangled = symbol, .agrees = read_layout(*kernel) == kernel->params};
  } catch (const std::runtime_error& failure) {
    return record::LayoutCheck{.mangled = symbol, .message = failure.what()};
  }
}

binary::Bytes KernelCatalog::code_of(const Kernel& kernel, binary::CodeKind kind) {
  return images_.open(kernel.event.image).code_with(kind, kernel.name.mangled, kernel.event.architecture);
}

std::vector<binary::Variable> KernelCatalog::variables_of(const Kernel& kernel) {
  std::vector<binary::Variable> variables = or_nothing([&] {
    const binary::Cubin* cubin =
        images_.open(kernel.event.image).cubin_with(kernel.name.mangled, kernel.event.architecture);
    return cubin != nullptr ? cubin->variables()
                            : binary::ptx_variables(binary::as_text(code_of(kernel, binary::CodeKind::kPtx)));
  });
  // The compiler's own variables, such as string literals, never change.
  std::erase_if(variables, [](const binary::Variable& variable) {
    const std::string& name = variable.name;
    return name.empty() || name[0] == '$' || name[0] == '.' || name.starts_with("__unnamed");
  });
  return variables;
}

void KernelCatalog::save_code(const Kernel& kernel, const std::optional<Compilation>& compilation,
                              record::Kernel& record) {
  const auto save = [this](binary::Bytes bytes, std::string_view extension) {
    const std::optional<std::string> file = code_.save(bytes, extension);
    return file ? *file : throw std::runtime_error(code_.stop_reason());
  };
  const std::string& symbol = kernel.name.mangled;
  std::vector<Compilation::Source> sources;
  if (compilation) sources = compilation->sources;
  if (const binary::Bytes cubin = code_of(kernel, binary::CodeKind::kCubin); !cubin.empty()) {
    record.cubin = save(cubin, ".cubin");
    binary::Image& image = images_.open(kernel.event.image);
    add_files(binary::read_line_table(*image.cubin_with(symbol, kernel.event.architecture), symbol), sources);
  }
  const binary::Bytes ptx =
      compilation ? binary::as_bytes(compilation->ptx) : code_of(kernel, binary::CodeKind::kPtx);
  if (!ptx.empty()) record.ptx = save(ptx, ".ptx");
  std::vector<record::Kernel::Source> saved;
  saved.reserve(sources.size());
  for (const auto& [name, text] : sources)
    saved.push_back({name, save(binary::as_bytes(text), extension_of(name))});
  record.sources = std::move(saved);
  if (record.cubin.empty() && ptx.empty())
    throw std::runtime_error("the image has no cubin or PTX of this kernel");
}

void KernelCatalog::prepare_record(const Launch& launch, const Author& author) {
  const Kernel& kernel = *launch.kernel;
  const wire::KernelEvent& event = kernel.event;
  record::Kernel record{.id = ++last_record_id_, .symbol = kernel.name.mangled};
  if (event.architecture != 0) record.architecture = fmt::format("sm_{}", event.architecture);
  if (event.resources.registers != 0) {
    record.registers = event.resources.registers;
    record.static_shared_bytes = event.resources.static_shared_bytes;
    record.local_bytes = event.resources.local_bytes;
  }
  if (kernel.layout_error.empty()) {
    std::vector<record::Param>& params = record.params.emplace();
    for (const auto& [offset, size] : kernel.params) params.push_back({offset, size});
  }
  if (kernel.arguments) {
    gather_pointers(kernel.arguments->fields(), &decode::Pointee::is_const, record.read_only);
    gather_pointers(kernel.arguments->fields(), &decode::Pointee::is_output, record.write_only);
  }
  record.constants = kernel.constants;
  if (const ImageFile* file = images_.file_of(event.image))
    record.library = {file->path, file->offset, file->identity.size, file->identity.modified_ns / 1000};
  const std::optional<Compilation> compilation = compilations_.source_of(event.image);
  if (compilation) {
    record.nvrtc = {
        compilation->version, {}, log::mask_secrets(compilation->options), compilation->added_options};
    if (!compilation->sources.empty()) record.nvrtc->name = compilation->sources.front().name;
  }
  try {
    // cuBLAS unpacks some of its images before it loads them. The hash lets a reader find such an image
    // again.
    const ImageFile* loader = compilation ? nullptr : images_.loader_of(event.image);
    const binary::Bytes cubin =
        loader != nullptr ? code_of(kernel, binary::CodeKind::kCubin) : binary::Bytes();
    if (!cubin.empty()) {
      record.loaded_by = loader->path;
      record.cubin_hash = log::content_hash(cubin);
    }
    if (code_.is_wanted()) save_code(kernel, compilation, record);
  } catch (const std::runtime_error& error) {
    record.code_error = error.what();
  }
  kernel.definition = {last_record_id_, author.share(std::move(record), launch.time_us)};
}

}  // namespace kspy::collect
