// Which frame of a stack is the user's own code.
#include <fmt/format.h>

#include <filesystem>

#include "collect/origin/origins.h"

namespace kspy::collect {
namespace {

// The best of a stack's frames is the innermost of the first of these kinds.
enum class Owner : std::uint8_t { kUser, kPackage, kFramework };

using record::Frame;
using Texts = std::initializer_list<std::string_view>;

bool has_any(std::string_view text, Texts parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

bool starts_with_any(std::string_view text, Texts starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return text.starts_with(start); });
}

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

std::string_view without_parameters(std::string_view function) {
  int depth = 0;
  for (std::size_t at = function.rfind(')'); at < function.size(); --at) {
    depth += function[at] == ')' ? 1 : function[at] == '(' ? -1 : 0;
    if (depth == 0) return function.substr(0, at);
  }
  return function;
}

bool consists_of(std::string_view text, std::string_view alphabet) {
  return text.find_first_not_of(alphabet) == std::string_view::npos;
}

// The folder that holds a file, without its parents.
std::string_view folder_name(std::string_view path) {
  return base_name(path.substr(0, path.size() - std::min(path.size(), base_name(path).size() + 1)));
}

// A cache can be anywhere, so its files are told by their names. Inductor's are `c` and a hash, in a folder
// of the hash's first two characters. Triton's are in a folder that a hash names. Both hashes are in base 32.
bool is_in_cache(std::string_view path, std::span<const std::string> cache_folders) {
  constexpr std::size_t kHashSize = 52;
  const std::string_view name = base_name(path);
  const std::string_view stem = name.substr(0, name.find('.'));
  const std::string_view folder = folder_name(path);
  const bool is_named_by_hash =
      (stem.size() == kHashSize && stem[0] == 'c' && consists_of(stem, "abcdefghijklmnopqrstuvwxyz234567")) ||
      (folder.size() == kHashSize && consists_of(folder, "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"));
  if (is_named_by_hash || stem == "__triton_launcher") return true;
  // Other releases may have other hashes. But a cache's folder, such as /scratch, can hold the user's code
  // too.
  const bool is_below_cache = has_any(path, {"/torchinductor_", "/.triton/cache/"}) ||
                              std::ranges::any_of(cache_folders, [&](const std::string& cache) {
                                return path.starts_with(cache) && path.size() > cache.size() + name.size();
                              });
  const bool has_hash_as_folder =
      folder.size() >= 32 || consists_of(folder, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789");
  return is_below_cache && (has_hash_as_folder || (folder.size() == 2 && stem.starts_with('c')));
}

// Source that was never a file has a name such as `<eval_with_key>.3`. Some of it was typed by the user.
bool is_generated_source(std::string_view file, std::string_view outermost_file) {
  if (file.empty() || file.starts_with("fx_generated_") || has_any(file, {".py:codegen("})) return true;
  return file.starts_with('<') && (file != outermost_file || file != "<string>") &&
         !starts_with_any(file, {"<stdin", "<console>", "<input>", "<python-input", "<ipython-input",
                                 "<timed ", "<magic-", "<command-", "<doctest "});
}

Owner owner_of_python(std::string_view file, std::string_view outermost_file) {
  constexpr std::string_view kPackages = "-packages/";
  if (has_any(file, {"/site-packages/", "/dist-packages/"})) {
    const std::string_view package = file.substr(file.rfind(kPackages) + kPackages.size());
    return starts_with_any(package, {"torch/", "triton/", "jax/", "jaxlib/", "cupy/", "cupyx/", "numba/",
                                     "numba_cuda/", "cuda/", "tensorflow/", "kspy/"})
               ? Owner::kFramework
               : Owner::kPackage;
  }
  // vLLM and TORCH_COMPILE_DEBUG save FX graphs under plain names.
  const bool is_generated = is_generated_source(file, outermost_file) ||
                            has_any(file, {"/torch_compile_cache/", "/torch_compile_debug/"});
  // The code that runs generated code. Built from source, it is in no site-packages.
  const bool is_compiler =
      has_any(file, {"/torch/_inductor/", "/torch/_dynamo/", "/torch/_functorch/", "/torch/fx/",
                     "/torch/nn/modules/", "/triton/runtime/", "/triton/backends/"});
  // What pip puts on the PATH for a package's command.
  const bool is_launcher = has_any(file, {"/bin/"}) && !file.ends_with(".py");
  return is_generated || is_compiler || is_launcher || has_any(file, {"/lib/python3", "/lib64/python3"})
             ? Owner::kFramework
             : Owner::kUser;
}

Owner owner_of_native(const Frame& frame, const binary::KernelName& kernel) {
  const std::string_view library = base_name(frame.path);
  const std::string& function = frame.function;
  const bool is_system = frame.path.empty() || starts_with_any(library, {"libc.so", "libc-2", "libpthread",
                                                                         "libstdc++", "ld-", "libffi"});
  const bool is_framework =
      starts_with_any(library, {"libcuda.", "libcudart.", "libcublas", "libcudnn", "libcufft", "libcurand",
                                "libcusolver", "libcusparse", "libnccl", "libtorch", "libc10"});
  // A template's name follows the type that it returns.
  const std::string_view head = std::string_view(function).substr(0, function.find_first_of("<("));
  const std::string_view name = head.substr(head.rfind(' ') + 1);
  // A static runtime, and the host function of the kernel's own name that nvcc writes, with its helpers.
  const bool is_glue =
      has_any(function, {"__device_stub_", "cudaLaunch", "cudaGraphLaunch"}) ||
      starts_with_any(name, {"__cudart", "libcudart_static_", "_start", "cudaDevice", "cudaEvent", "cudaFree",
                             "cudaMalloc", "cudaMem", "cudaStream"}) ||
      (!function.empty() && (function == kernel.demangled || function == kernel.name));
  if (is_system || is_framework || is_glue) return Owner::kFramework;
  const bool is_installed =
      has_any(frame.path, {"/site-packages/", "/dist-packages/"}) || frame.path.starts_with("/usr/lib") ||
      has_any(frame.file, {"/include/c++/", "/include/cccl/", "/include/cub/", "/include/thrust/"}) ||
      starts_with_any(name, {"cub::", "thrust::", "cuda::std::", "cuda::__", "std::"}) || head == "decltype ";
  return is_installed || function.empty() ? Owner::kPackage : Owner::kUser;
}

// Where a process has told Inductor and Triton to keep the code that they generate. Each ends with a slash.
std::vector<std::string> cache_folders_of(const Environment& environment) {
  std::vector<std::string> folders;
  for (const char* name : {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}) {
    const std::filesystem::path folder = environment.find(name).value_or("");
    if (folder.is_absolute()) folders.push_back((folder / "").lexically_normal());
  }
  return folders;
}

}  // namespace

std::string caller_of(std::span<const Frame> frames, const binary::KernelName& kernel,
                      const Environment& environment) {
  const std::vector<std::string> cache_folders = cache_folders_of(environment);
  const auto best = std::ranges::min_element(frames, {}, [&](const Frame& frame) {
    const bool is_python = frame.offset == 0;
    if (is_in_cache(is_python ? frame.file : frame.path, cache_folders)) return Owner::kFramework;
    return is_python ? owner_of_python(frame.file, frames.back().file) : owner_of_native(frame, kernel);
  });
  if (best == frames.end()) return "";
  const auto& [function, file, path, line, offset] = *best;
  if (line != 0) return fmt::format("{}:{}", base_name(file), line);
  return !function.empty() ? std::string(without_parameters(function))
                           : fmt::format("{}+{:#x}", base_name(path), offset);
}

}  // namespace kspy::collect
