#include "check/limits.h"

#include <fmt/ranges.h>

#include "binary/cubin.h"
#include "check/report.h"
#include "check/statuses.h"

namespace kspy::check {
namespace {

using record::Dim3;

// These hold for every GPU of CUDA 12 and 13.
constexpr Dim3 kUsualMaxGrid = {INT32_MAX, 65'535, 65'535}, kUsualMaxBlock = {1024, 1024, 64};
constexpr std::uint32_t kUsualMaxThreads = 1024, kUsualMaxRegisters = 65'536, kPortableCluster = 8;
// A thread gets its registers in eights, and a block those of four warps at a time.
constexpr std::uint64_t kRegisterUnit = 8, kThreadUnit = 128;

constexpr std::string_view kAxes = "xyz";

using record::volume_of;

std::string extents_text(const Dim3& extents) { return fmt::format("({})", fmt::join(extents, ", ")); }

std::uint64_t in_units(std::uint64_t number, std::uint64_t unit) { return (number + unit - 1) / unit * unit; }

std::optional<std::uint32_t> architecture_number(const record::Module& module) {
  const auto architecture = binary::Architecture::parse(module.architecture);
  return architecture ? std::optional(architecture->number) : std::nullopt;
}

class LimitSurvey {
 public:
  std::vector<Breach> breaches;

  LimitSurvey(const record::KernelCall& launch, const record::Limits& limits)
      : launch_(launch), limits_(limits) {
    check_grid();
    check_block();
    check_shared_memory();
    check_cluster();
    check_cooperation();
  }

 private:
  void add(std::string_view limit, std::string message, std::string remedy) {
    breaches.push_back({limit, std::move(message), std::move(remedy)});
  }

  void check_grid() {
    if (volume_of(launch_.grid) == 0) {
      return add(
          kEmptyLaunch,
          fmt::format("the grid {} is empty; each dimension must be at least 1", extents_text(launch_.grid)),
          "Skip the launch when there is no work. If there was some, round up: (n + block - 1) / block");
    }
    const Dim3 most = limits_.max_grid.value_or(kUsualMaxGrid);
    for (std::size_t axis = 0; axis < most.size(); ++axis) {
      if (launch_.grid[axis] <= most[axis]) continue;
      add("grid",
          fmt::format("gridDim.{} of {} is over {}", kAxes[axis], with_commas(launch_.grid[axis]),
                      with_commas(most[axis])),
          axis == 0
              ? "Look for a size that was negative or has overflowed. Else let each block loop over more work"
              : fmt::format("Put the long dimension in x, which takes {}, or split the launch",
                            with_commas(most[0])));
    }
  }

  std::uint64_t most_threads_by_registers() const {
    if (limits_.registers.value_or(0) == 0) return UINT64_MAX;
    return max_registers_ / in_units(*limits_.registers, kRegisterUnit) / kThreadUnit * kThreadUnit;
  }

  void check_block() {
    if (threads_ == 0) {
      return add(kEmptyLaunch,
                 fmt::format("the block {} is empty; each dimension must be at least 1",
                             extents_text(launch_.block)),
                 "Skip the launch when there is no work, or give the block a fixed size");
    }
    // With a block of one thread, a kernel that has __block_size__ gets that size.
    if (limits_.required_block && launch_.block != *limits_.required_block && threads_ > 1) {
      const std::string required = extents_text(*limits_.required_block);
      return add("required block",
                 fmt::format("the block is {}, and the kernel was compiled for exactly {}",
                             extents_text(launch_.block), required),
                 fmt::format("Launch it with a block of {}, or compile it for the other size", required));
    }
    const std::uint64_t of_device = limits_.max_threads.value_or(kUsualMaxThreads);
    const std::uint64_t of_kernel =
        limits_.kernel_max_threads ? *limits_.kernel_max_threads : most_threads_by_registers();
    const std::uint64_t fitting =
        std::min({of_device, of_kernel, std::uint64_t{limits_.launch_bounds.value_or(UINT32_MAX)}});
    if (threads_ > of_device) {
      // Without the kernel's own limit, nothing can be said to fit.
      return add(
          "threads",
          fmt::format(
              "a block of {} threads is over the GPU's {}{}", with_commas(threads_), with_commas(of_device),
              fitting < of_device ? fmt::format("; at most {} threads fit", with_commas(fitting)) : ""),
          fmt::format("Launch more blocks, of at most {} threads", with_commas(fitting)));
    }
    if (threads_ > fitting) add_kernel_threads(fitting);
    const Dim3 most = limits_.max_block.value_or(kUsualMaxBlock);
    for (std::size_t axis = 0; axis < most.size(); ++axis) {
      if (launch_.block[axis] <= most[axis]) continue;
      add("block",
          fmt::format("blockDim.{} of {} is over {}", kAxes[axis], with_commas(launch_.block[axis]),
                      with_commas(most[axis])),
          fmt::format("Put the long dimension in x, which takes {}", with_commas(most[0])));
    }
  }

  void add_kernel_threads(std::uint64_t fitting) {
    const std::string threads = with_commas(threads_), most = with_commas(fitting);
    if (limits_.launch_bounds == fitting) {
      add("launch bounds",
          fmt::format("a block of {} threads is over the kernel's __launch_bounds__ of {}", threads, most),
          fmt::format("Launch at most {} threads a block, or declare __launch_bounds__({})", most, threads_));
    } else if (threads_ > most_threads_by_registers()) {
      const bool is_by_rounding = *limits_.registers * threads_ <= max_registers_;
      add("registers",
          fmt::format("{} registers x {} threads is over {}{}; at most {} threads fit", *limits_.registers,
                      threads, with_commas(max_registers_),
                      is_by_rounding ? " once the GPU has rounded both up" : "", most),
          fmt::format("Launch at most {} threads a block. Or hold the kernel to {} registers with "
                      "__launch_bounds__({}), which may make it spill",
                      most, max_registers_ / in_units(threads_, kThreadUnit) / kRegisterUnit * kRegisterUnit,
                      threads_));
    } else {
      add("kernel threads",
          fmt::format("a block of {} threads is over the kernel's limit of {}", threads, most),
          fmt::format("Launch at most {} threads a block, or look at the kernel's __launch_bounds__", most));
    }
  }

  void check_shared_memory() {
    const std::uint64_t dynamic = launch_.shared_bytes, fixed = limits_.static_shared_bytes.value_or(0);
    const std::uint64_t of_device = limits_.max_shared_bytes.value_or(0);
    const std::string room = with_commas(of_device - std::min(of_device, fixed));
    if (of_device > 0 && dynamic + fixed > of_device) {
      add("shared memory",
          fmt::format("{} bytes of dynamic shared memory{} is over the GPU's {}", with_commas(dynamic),
                      fixed > 0 ? fmt::format(" + {} static", with_commas(fixed)) : "",
                      with_commas(of_device)),
          fmt::format("Ask for at most {} bytes, with smaller tiles or fewer stages", room));
    } else if (limits_.max_dynamic_shared_bytes && dynamic > *limits_.max_dynamic_shared_bytes) {
      add("dynamic shared memory",
          fmt::format("{} bytes of dynamic shared memory is over the kernel's present limit of {}{}",
                      with_commas(dynamic), with_commas(*limits_.max_dynamic_shared_bytes),
                      of_device > 0 ? fmt::format("; the GPU allows {}", room) : ""),
          fmt::format("Before the launch, call cudaFuncSetAttribute(kernel, "
                      "cudaFuncAttributeMaxDynamicSharedMemorySize, {}) on each device",
                      dynamic));
    }
  }

  void check_cluster() {
    const std::optional<Dim3> cluster = launch_.cluster ? launch_.cluster : limits_.required_cluster;
    if (!cluster) {
      if (!limits_.needs_cluster) return;
      return add("no cluster", "the kernel must be given a cluster size, and the launch has none",
                 "Launch it by cudaLaunchKernelEx, with cudaLaunchAttributeClusterDimension");
    }
    const std::string given = extents_text(*cluster);
    if (architecture_number(limits_.module).value_or(UINT32_MAX) < 90) {
      return add("clusters",
                 fmt::format("clusters need an sm_90, and this GPU is an {}", limits_.module.architecture),
                 "Launch it without a cluster");
    }
    if (limits_.required_cluster && cluster != limits_.required_cluster) {
      const std::string required = extents_text(*limits_.required_cluster);
      return add("required cluster",
                 fmt::format("the cluster is {}, and the kernel takes only {}", given, required),
                 fmt::format("Launch it with a cluster of {}, or change its __cluster_dims__", required));
    }
    if (volume_of(*cluster) == 0) {
      return add(kEmptyLaunch,
                 fmt::format("the cluster {} is empty; each dimension must be at least 1", given),
                 "Give the unused dimensions a 1");
    }
    if (!std::ranges::equal(launch_.grid, *cluster,
                            [](auto blocks, auto each) { return blocks % each == 0; })) {
      add("whole clusters",
          fmt::format("the grid {} is no multiple of the cluster {}", extents_text(launch_.grid), given),
          "Round each dimension of the grid up to whole clusters");
    }
    check_cluster_size(volume_of(*cluster));
  }

  void check_cluster_size(std::uint64_t blocks) {
    const bool is_portable = limits_.kernel_max_threads && !limits_.non_portable_cluster;
    const std::uint64_t most = std::min(limits_.max_cluster_blocks.value_or(UINT32_MAX),
                                        is_portable ? kPortableCluster : UINT32_MAX);
    if (blocks <= most) return;
    add("cluster",
        fmt::format("a cluster of {} blocks is over the kernel's limit of {}", with_commas(blocks), most),
        fmt::format("Use at most {} blocks a cluster{}", most,
                    is_portable && most == kPortableCluster
                        ? ". Some GPUs take more after cudaFuncSetAttribute(kernel, "
                          "cudaFuncAttributeNonPortableClusterSizeAllowed, 1)"
                        : ""));
  }

  void check_cooperation() {
    if (!launch_.cooperative || !limits_.blocks_per_multiprocessor || !limits_.multiprocessors) return;
    const std::uint64_t most = std::uint64_t{*limits_.blocks_per_multiprocessor} * *limits_.multiprocessors;
    if (volume_of(launch_.grid) <= most) return;
    add("cooperative",
        fmt::format("a cooperative launch of {} blocks is over the {} that can run at once: {} on each of {} "
                    "multiprocessors",
                    with_commas(volume_of(launch_.grid)), with_commas(most),
                    *limits_.blocks_per_multiprocessor, *limits_.multiprocessors),
        fmt::format("Launch at most {} blocks, and let each loop over more work. "
                    "cudaOccupancyMaxActiveBlocksPerMultiprocessor gives the number for any GPU",
                    with_commas(most)));
  }

  const record::KernelCall& launch_;
  const record::Limits& limits_;
  const std::uint64_t threads_ = volume_of(launch_.block);
  const std::uint64_t max_registers_ = limits_.max_registers.value_or(kUsualMaxRegisters);
};

bool is_too_new(const record::Module& module) { return error_word(module.status) == "unsupportedptxversion"; }

std::string place_of_module(const record::Module& module) {
  if (!module.path.empty()) return "in " + module.path;
  return module.loaded_by.empty() ? "that was loaded from memory"
                                  : "that " + module.loaded_by + " loaded from memory";
}

std::string why_not_loaded(const record::Module& module) {
  if (is_too_new(module)) return "is too new for the driver, which is for CUDA " + module.cuda;
  if (!lacks_code_for_gpu(module.status)) return "cannot be loaded";
  return "has no code for this GPU" + (module.architecture.empty() ? "" : ", an " + module.architecture);
}

std::string contents_of_module(const record::Module& module) {
  if (!module.code_error.empty()) return ". kspy cannot read it either: " + module.code_error;
  if (!module.architectures) return "";
  return module.architectures->empty() ? ". It has no code"
                                       : fmt::format(". It has {}", fmt::join(*module.architectures, ", "));
}

}  // namespace

std::vector<Breach> breaches_of(const record::KernelCall& launch, const record::Limits& limits) {
  return LimitSurvey(launch, limits).breaches;
}

bool lacks_code_for_gpu(std::string_view status) {
  const std::string word = error_word(status);
  return word == "nobinaryforgpu" || word == "nokernelimagefordevice";
}

std::string describe_load_failure(const record::Module& module) {
  return fmt::format("the module {}{} {} ({}){}", module.label.empty() ? "" : "of " + module.label + " ",
                     place_of_module(module), why_not_loaded(module), module.status,
                     contents_of_module(module));
}

std::string remedy_for(const record::Module& module) {
  const std::optional<std::uint32_t> number = architecture_number(module);
  const std::string option =
      number ? fmt::format("-gencode arch=compute_{0},code=sm_{0}", number.value_or(0)) : "-arch=native";
  if (is_too_new(module))
    return fmt::format("Upgrade the driver, or build it with a toolkit of at most CUDA {}, or with {}",
                       module.cuda, option);
  if (!lacks_code_for_gpu(module.status)) return "";
  if (!number) return "Build it again with " + option;
  return fmt::format(
      "Build it again with {}. For CMake, add {} to CMAKE_CUDA_ARCHITECTURES, and for a PyTorch "
      "extension {}.{} to TORCH_CUDA_ARCH_LIST",
      option, *number, *number / 10, *number % 10);
}

}  // namespace kspy::check
