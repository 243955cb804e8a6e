#include "collect/kernels/refusals.h"

#include <fmt/format.h>

#include "binary/block_bounds.h"
#include "collect/status_names.h"
#include "wire/settings.h"

namespace kspy::collect {
namespace {

std::string describe_entry(const binary::FatbinEntry& entry) {
  std::vector<std::byte> storage;
  if (entry.kind == binary::CodeKind::kPtx) {
    const binary::PtxHeading heading = binary::read_ptx_heading(binary::as_text(entry.contents(storage)));
    return fmt::format("PTX {} for {}", heading.version,
                       binary::Architecture{heading.target.number, heading.target.suffix, true}.name());
  }
  if (entry.kind != binary::CodeKind::kCubin) return entry.kind_name();
  return entry.architecture != 0 ? binary::Architecture{entry.architecture, entry.suffix()}.name()
                                 : binary::architecture_of(binary::Cubin(entry.contents(storage))).name();
}

bool has_image(const ImageStore& images, std::uint32_t image) {
  return images.file_of(image) != nullptr || images.is_copy(image);
}

record::Module module_of(const ImageStore& images, std::uint32_t image, int architecture) {
  record::Module module;
  if (const ImageFile* file = images.file_of(image)) {
    module.path = file->path;
  } else if (const ImageFile* loader = images.loader_of(image)) {
    module.loaded_by = loader->path;
  }
  if (architecture != 0) module.architecture = fmt::format("sm_{}", architecture);
  return module;
}

void add_failure(record::Module& module, int status, int driver_version, ImageStore& images,
                 std::uint32_t image) try {
  module.status = status_name(wire::Api::kCuLaunchKernel, static_cast<std::uint16_t>(status));
  module.cuda = wire::cuda_version_name(driver_version);
  if (!has_image(images, image)) return;
  std::vector<std::string> targets;
  for (const binary::FatbinEntry& entry : binary::read_entries(images.bytes(image))) {
    if (std::string target = describe_entry(entry); std::ranges::count(targets, target) == 0)
      targets.push_back(std::move(target));
  }
  module.architectures = std::move(targets);
} catch (const std::exception& error) {
  module.code_error = error.what();
}

// The part that takes a look at the image.
record::Limits limits_in_code(const wire::LimitsEvent& event, const Kernel& kernel, ImageStore& images) {
  const std::uint32_t image = kernel.event.image;
  record::Limits limits{.module = module_of(images, image, event.architecture)};
  if (wire::is_load_failure(event.status)) {
    limits.module.label = kernel.name.label;
    add_failure(limits.module, event.status, event.driver_version, images, image);
  } else if (has_image(images, image)) {
    try {
      const auto [most, required] =
          binary::block_bounds(images.open(image), kernel.name.mangled, event.architecture);
      if (most) limits.launch_bounds = (*most)[0] * (*most)[1] * (*most)[2];
      limits.required_block = required;
    } catch (const std::runtime_error&) {
      return limits;  // The driver's limit on the kernel's threads then has no known cause.
    }
  }
  return limits;
}

std::optional<std::uint32_t> if_told(int value, int least = 1) {
  return value >= least ? std::optional<std::uint32_t>(value) : std::nullopt;
}

std::optional<record::Dim3> if_told(const wire::LimitsEvent::Three& extents) {
  if (std::ranges::min(extents) < 1) return std::nullopt;
  return record::Dim3{*if_told(extents[0]), *if_told(extents[1]), *if_told(extents[2])};
}

}  // namespace

std::shared_ptr<const record::Limits> read_limits(const wire::LimitsEvent& event, const Kernel& kernel,
                                                  ImageStore& images) {
  const bool is_known =
      kernel.last_limits && kernel.last_limits->module.status.empty() != wire::is_load_failure(event.status);
  record::Limits limits = is_known ? *kernel.last_limits : limits_in_code(event, kernel, images);
  limits.max_grid = if_told(event.max_grid);
  limits.max_block = if_told(event.max_block);
  limits.max_threads = if_told(event.max_threads);
  limits.max_registers = if_told(event.max_registers);
  limits.max_shared_bytes = if_told(event.max_shared_bytes);
  limits.multiprocessors = if_told(event.multiprocessors);
  limits.registers = if_told(event.registers);
  limits.static_shared_bytes = if_told(event.static_shared_bytes, 0);
  limits.kernel_max_threads = if_told(event.kernel_max_threads);
  limits.max_dynamic_shared_bytes = if_told(event.max_dynamic_shared_bytes, 0);
  limits.required_cluster = if_told(event.required_cluster);
  limits.needs_cluster = event.needs_cluster > 0;
  limits.non_portable_cluster = event.non_portable_cluster > 0;
  limits.max_cluster_blocks = if_told(event.max_cluster_blocks);
  limits.blocks_per_multiprocessor = if_told(event.blocks_per_multiprocessor);
  return kernel.last_limits = std::make_shared<record::Limits>(std::move(limits));
}

std::optional<record::Module> read_load_failure(wire::Bytes bytes, ImageStore& images) {
  const auto event = wire::take<wire::LoadFailureEvent>(bytes).value_or(wire::LoadFailureEvent());
  const std::string_view symbol = binary::as_text(bytes).substr(0, event.symbol_size);
  const std::string_view path = binary::as_text(bytes).substr(symbol.size(), event.path_size);
  // NCCL asks after each of its symmetric-memory kernels as it starts, and does without those it lacks.
  if (symbol.find("ncclSym") != std::string_view::npos) return std::nullopt;
  record::Module module = module_of(images, event.image, event.architecture);
  if (module.path.empty()) module.path = path;
  if (!symbol.empty()) module.label = binary::KernelName(symbol).label;
  add_failure(module, event.status, event.driver_version, images, event.image);
  return module;
}

}  // namespace kspy::collect
