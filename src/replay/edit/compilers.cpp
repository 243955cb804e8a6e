#include "replay/edit/compilers.h"

#include <fmt/format.h>

#include "base/messages.h"
#include "base/subprocess.h"
#include "binary/mapped_file.h"
#include "record/reader.h"
#include "record/writer.h"

namespace kspy::replay {
namespace {

constexpr std::string_view kTritonScript =
#include "compile_triton.py.inc"
    ;

struct TritonRequest {
  std::string file, name;
  std::uint32_t architecture = 0;
  std::vector<record::NamedValue> constants;
  std::vector<std::string> given, params;
  std::vector<Entry> entries;

  static constexpr void fields(auto& field) {
    field("file", &TritonRequest::file, record::kAlways);
    field("name", &TritonRequest::name, record::kAlways);
    field("architecture", &TritonRequest::architecture, record::kAlways);
    field("constants", &TritonRequest::constants, record::kAlways);
    field("given", &TritonRequest::given, record::kAlways);
    field("params", &TritonRequest::params, record::kAlways);
    field("entries", &TritonRequest::entries, record::kAlways);
  }
};

std::string text_of_file(const std::string& path) {
  return std::string(binary::as_text(binary::MappedFile(path).bytes()));
}

bool is_made_of_words_and(std::string_view marks, std::string_view text) {
  return std::ranges::all_of(
      text, [&](char c) { return binary::is_word(c) || marks.find(c) != std::string_view::npos; });
}

// Those that decide its results. nvcc passes its options through a shell, so only plain ones are taken.
std::vector<std::string> options_from_nvrtc(const record::Kernel& kernel) {
  std::vector<std::string> taken;
  for (const std::string& option : kernel.nvrtc ? kernel.nvrtc->options : std::vector<std::string>()) {
    const std::string_view name =
        std::string_view(option).substr(std::min(option.find_first_not_of('-'), option.size()));
    const bool is_wanted =
        (option.starts_with("-D") && option.size() > 2) || name == "use_fast_math" ||
        (binary::has_text(name, "=") &&
         binary::is_among(name.substr(0, name.find('=')), {"fmad", "ftz", "prec-div", "prec-sqrt"}));
    if (is_wanted && option.starts_with('-') && is_made_of_words_and("-=.", option)) taken.push_back(option);
  }
  return taken;
}

// Taking a kernel's address instantiates it. Empty if its name cannot be written in a program.
std::string instantiation_of(const binary::KernelName& kernel, std::size_t number) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  std::string name = kernel.instance;
  for (std::size_t at = 0; (at = name.find(kAnonymous)) != std::string::npos;)
    name.erase(at, kAnonymous.size());
  return is_made_of_words_and(":<>,*& ()-", name) ? fmt::format("auto kspy_instance{} = &{};\n", number, name)
                                                  : "";
}

}  // namespace

std::string compile_cuda(const Changes& changes, std::uint32_t architecture, const record::Kernel& captured,
                         const std::vector<binary::KernelName>& wanted, Purpose purpose) {
  const ScratchFolder scratch;
  const std::string file = std::filesystem::absolute(changes.file), cubin = scratch.path() / "kernel.cubin";
  // From sm_90 on, the suffix allows all that the device has.
  const std::string target = fmt::format("-arch=sm_{}{}", architecture, architecture >= 90 ? "a" : "");
  Subprocess nvcc{
      {"nvcc", "-cubin", purpose == Purpose::kToRun ? "-lineinfo" : "-G", target, "-o", cubin, "-x", "cu"}};
  try {
    nvcc.arguments[0] = find_cuda_tool("nvcc");
  } catch (const CannotRun&) {
    throw std::runtime_error(
        changes.file + " needs nvcc, which is not on the PATH, in $CUDA_HOME/bin or in /usr/local/cuda/bin");
  }
  std::ranges::copy(options_from_nvrtc(captured), std::back_inserter(nvcc.arguments));
  std::ranges::copy(changes.nvcc_flags, std::back_inserter(nvcc.arguments));
  // nvcc would hand the file's name to a shell, so it gets one that includes the file.
  if (file.find_first_of("\"\n\r") != std::string::npos)
    throw std::invalid_argument(file +
                                " cannot be compiled, since its path has a double quote or a line break");
  nvcc.arguments.push_back(scratch.path() / "edited.cu");
  const auto compile = [&](const std::string& instances) {
    write_file(nvcc.arguments.back(), fmt::format("#include \"{}\"\n{}", file, instances));
    try {
      const Fd dropped(open("/dev/null", O_WRONLY | O_CLOEXEC));
      const int messages = purpose == Purpose::kToRun ? STDERR_FILENO : dropped.get();
      nvcc.run(messages, messages);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(fmt::format("{} does not compile: {}", changes.file, error.what()));
    }
    return text_of_file(cubin);
  };
  std::string code = compile("");

  const binary::Cubin compiled(binary::as_bytes(code));
  const std::vector<binary::KernelName> present(compiled.kernels().begin(), compiled.kernels().end());
  const std::string source = text_of_file(file);
  std::string instances;
  for (const binary::KernelName& kernel : wanted) {
    const bool is_named = kernel.instance != kernel.name &&
                          binary::has_text(source, binary::split_name(kernel.name).back().identifier);
    if (is_named && std::ranges::count(present, kernel.name, &binary::KernelName::name) == 0)
      instances += instantiation_of(kernel, instances.size());
  }
  return instances.empty() || !changes.kernel.empty() ? code : compile(instances);
}

TritonAnswer compile_triton(const Changes& changes, std::uint32_t architecture,
                            const record::Kernel& captured, const std::vector<Entry>& entries,
                            const std::vector<std::string>& params) {
  const ScratchFolder scratch;
  const TritonRequest request{std::filesystem::absolute(changes.file),
                              changes.kernel.empty() ? captured.symbol : changes.kernel,
                              architecture,
                              captured.constants,
                              changes.constants,
                              params,
                              entries};
  write_file(scratch.path() / "request.json", record::json_of(request));
  write_file(scratch.path() / "compile_triton.py", kTritonScript);
  Subprocess{{changes.python, scratch.path() / "compile_triton.py", scratch.path()}}.run(STDERR_FILENO);
  TritonAnswer answer;
  record::Parser().read(text_of_file(scratch.path() / "answer.json"), answer);
  if (!answer.error.empty()) throw std::runtime_error(fmt::format("{}: {}", changes.file, answer.error));
  if (!answer.name.empty()) answer.cubin = text_of_file(scratch.path() / "kernel.cubin");
  return answer;
}

TritonFacts triton_facts_beside(const std::filesystem::path& code) {
  TritonFacts facts;
  const std::filesystem::path path = std::filesystem::path(code).replace_extension(".json");
  if (std::filesystem::is_regular_file(path)) record::Parser().read(text_of_file(path), facts);
  return facts;
}

}  // namespace kspy::replay
