#include "analyze/builds/nvcc.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>
#include <sstream>

#include "analyze/builds/options_file.h"

namespace kspy::analyze {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxOptionsFiles = 64;

enum class Role : std::uint8_t { kKept, kDropped, kArchitecture, kOptionsFile, kRelocatable, kNoCode };

struct KnownOption {
  std::string_view short_name;
  std::string_view long_name;
  bool has_value;
  Role role;
};

// Any other word is kept as it is.
constexpr auto kKnownOptions = std::to_array<KnownOption>({
    {"-gencode", "--generate-code", true, Role::kArchitecture},
    {"-arch", "--gpu-architecture", true, Role::kArchitecture},
    {"-code", "--gpu-code", true, Role::kArchitecture},
    {"-optf", "--options-file", true, Role::kOptionsFile},
    {"-dc", "--device-c", false, Role::kRelocatable},
    {"-dlto", "--dlink-time-opt", false, Role::kRelocatable},
    {"-lto", "--lto", false, Role::kRelocatable},
    // A step may run nvcc for one of these before it compiles.
    {"-M", "--generate-dependencies", false, Role::kNoCode},
    {"-MM", "--generate-nonsystem-dependencies", false, Role::kNoCode},
    {"-E", "--preprocess", false, Role::kNoCode},
    {"-V", "--version", false, Role::kNoCode},
    // What to make.
    {"-c", "--compile", false, Role::kDropped},
    {"-dw", "--device-w", false, Role::kDropped},
    {"-ptx", "--ptx", false, Role::kDropped},
    {"-cubin", "--cubin", false, Role::kDropped},
    {"-fatbin", "--fatbin", false, Role::kDropped},
    {"-ltoir", "--ltoir", false, Role::kDropped},
    {"-gen-opt-lto", "--gen-opt-lto", false, Role::kDropped},
    {"-optix-ir", "--optix-ir", false, Role::kDropped},
    {"-lib", "--lib", false, Role::kDropped},
    {"-link", "--link", false, Role::kDropped},
    {"-run", "--run", false, Role::kDropped},
    {"-t", "--threads", true, Role::kDropped},
    // Files to write.
    {"-o", "--output-file", true, Role::kDropped},
    {"-odir", "--output-directory", true, Role::kDropped},
    {"-MD", "--generate-dependencies-with-compile", false, Role::kDropped},
    {"-MMD", "--generate-nonsystem-dependencies-with-compile", false, Role::kDropped},
    {"-MP", "--generate-dependency-targets", false, Role::kDropped},
    {"-MF", "--dependency-output", true, Role::kDropped},
    {"-MT", "--dependency-target-name", true, Role::kDropped},
    {"-keep", "--keep", false, Role::kDropped},
    {"-keep-dir", "--keep-dir", true, Role::kDropped},
    {"-save-temps", "--save-temps", false, Role::kDropped},
    {"-objtemp", "--objdir-as-tempdir", false, Role::kDropped},
    {"-time", "--time", true, Role::kDropped},
    {"-fdevice-time-trace", "--fdevice-time-trace", true, Role::kDropped},
    // Their values can look like nvcc's options, or like sources, as a folder named llama.cpp does.
    {"-Xcompiler", "--compiler-options", true, Role::kKept},
    {"-Xlinker", "--linker-options", true, Role::kKept},
    {"-Xptxas", "--ptxas-options", true, Role::kKept},
    {"-Xnvlink", "--nvlink-options", true, Role::kKept},
    {"-Xfatbin", "--fatbin-options", true, Role::kKept},
    {"-Xcudafe", "--cudafe-options", true, Role::kKept},
    {"-Xcicc", "--cicc-options", true, Role::kKept},
    {"-include", "--pre-include", true, Role::kKept},
    {"-D", "--define-macro", true, Role::kKept},
    {"-I", "--include-path", true, Role::kKept},
    {"-isystem", "--system-include", true, Role::kKept},
    {"-L", "--library-path", true, Role::kKept},
});

struct Option {
  Role role = Role::kKept;
  Words words;  // One, or two if its value stands apart.
  std::string value;
};

std::vector<Option> parse_options(const Words& words) {
  std::vector<Option> options;
  for (auto word = words.begin(); word != words.end(); ++word) {
    Option& option = options.emplace_back(Option{Role::kKept, {*word}});
    const std::string name = word->substr(0, word->find('='));
    const auto* known = std::ranges::find_if(kKnownOptions, [&](const KnownOption& each) {
      return name == each.short_name || name == each.long_name;
    });
    if (word->starts_with('@')) option = {Role::kOptionsFile, {*word}, word->substr(1)};
    if (known == kKnownOptions.end()) continue;
    option.role = known->role;
    if (name != *word) {
      option.value = word->substr(name.size() + 1);
    } else if (known->has_value && word + 1 != words.end()) {
      option.words.push_back(option.value = *++word);
    }
  }
  return options;
}

void append(Words& words, const Words& more) { words.insert(words.end(), more.begin(), more.end()); }

struct NvccCall {
  fs::path folder;  // Where `cd` has led.
  Words variables;
  ShellCommand command;  // From nvcc on, so without ccache or any other launcher.
};

bool is_nvcc(const std::string& word) {
  return fs::path(word).filename() == "nvcc" && word.find('=') == std::string::npos;
}

bool is_assignment(const std::string& word) {
  return !word.starts_with('-') && word.find('=') != std::string::npos;
}

bool makes_code(const Words& words) {
  return std::ranges::count(parse_options(words), Role::kNoCode, &Option::role) == 0;
}

std::optional<NvccCall> find_nvcc(const std::string& line) {
  NvccCall call;
  for (const auto& [words, needs_shell] : split_commands(line)) {
    const auto nvcc = std::ranges::find_if(words, is_nvcc);
    if (words.size() == 2 && words[0] == "cd") {
      call.folder /= words[1];
      call.command.needs_shell |= needs_shell;
    } else if (words[0] == "export") {
      std::ranges::copy_if(words, std::back_inserter(call.variables), is_assignment);
      call.command.needs_shell |= needs_shell;
    } else if (words[0] == "." || words[0] == "source") {
      call.command.needs_shell = true;
    } else if (nvcc != words.end() && makes_code({nvcc, words.end()})) {
      std::copy_if(words.begin(), nvcc, std::back_inserter(call.variables), is_assignment);
      call.command = {{nvcc, words.end()}, needs_shell || call.command.needs_shell};
      return call;
    }
  }
  return std::nullopt;
}

fs::path folder_of(const NvccCall& call, const Compilation& compilation) {
  return call.folder.empty() ? compilation.folder : compilation.folder / call.folder;
}

std::vector<fs::path> files_named_by(const Option& option, const fs::path& folder) {
  std::vector<fs::path> files;
  std::istringstream list(option.role == Role::kOptionsFile ? option.value : "");
  for (std::string name; std::getline(list, name, ',');) files.push_back(folder / name);
  return files;
}

void add_options_file(std::vector<fs::path>& files, const fs::path& file) {
  if (files.size() == kMaxOptionsFiles) {
    throw std::runtime_error(fmt::format("the command reads more than {} options files, such as {}",
                                         kMaxOptionsFiles, file.native()));
  }
  files.push_back(file);
}

Words with_options_files_read(const Words& words, const fs::path& folder, std::vector<fs::path>& files_read) {
  Words all;
  for (const Option& option : parse_options(words)) {
    if (option.role != Role::kOptionsFile) append(all, option.words);
    for (const fs::path& file : files_named_by(option, folder)) {
      add_options_file(files_read, file);
      append(all, with_options_files_read(read_options_file(file), folder, files_read));
    }
  }
  return all;
}

// A command that also links may name more.
bool is_other_input(const std::string& word, const fs::path& folder, const fs::path& source) {
  constexpr std::array<std::string_view, 8> kInputs = {".cu", ".cpp", ".cc", ".cxx", ".c", ".o", ".a", ".so"};
  std::error_code missing;
  return !word.starts_with('-') && std::ranges::count(kInputs, fs::path(word).extension().native()) > 0 &&
         !fs::equivalent(folder / word, source, missing);
}

}  // namespace

bool runs_nvcc(const std::string& command) { return find_nvcc(command).has_value(); }

std::vector<fs::path> options_files(const Compilation& compilation) {
  const NvccCall call = find_nvcc(compilation.command).value_or(NvccCall());
  std::vector<fs::path> files;
  const auto add_those_in = [&](const Words& words) {
    for (const Option& option : parse_options(words)) {
      for (const fs::path& file : files_named_by(option, folder_of(call, compilation))) {
        if (std::ranges::count(files, file) == 0) add_options_file(files, file);
      }
    }
  };
  add_those_in(call.command.words);
  for (std::size_t index = 0; index < files.size(); ++index) {  // NOLINT(modernize-loop-convert): it grows.
    if (fs::is_regular_file(files[index])) add_those_in(read_options_file(files[index]));
  }
  return files;
}

NvccCommand::NvccCommand(const Compilation& compilation) {
  const std::string& source = compilation.source.native();
  const std::optional<NvccCall> call = find_nvcc(compilation.command);
  if (!call) throw std::runtime_error(source + " is not compiled by nvcc. --flags shows its command");
  if (call->command.needs_shell) {
    throw std::runtime_error("the command for " + source + " needs a shell to expand it. --flags shows it");
  }
  if (!fs::exists(source)) throw std::runtime_error("the build's source " + source + " does not exist");
  folder_ = folder_of(*call, compilation);
  variables_ = call->variables;
  std::vector<fs::path> files_read;
  sort_options(with_options_files_read(call->command.words, folder_, files_read), source);
}

void NvccCommand::sort_options(const Words& words, const fs::path& source) {
  for (const Option& option : parse_options(words)) {
    if (option.role == Role::kArchitecture) append(architectures_, option.words);
    if (option.role == Role::kRelocatable) words_.emplace_back("-rdc=true");
    if (option.role == Role::kKept && !is_other_input(option.words[0], folder_, source))
      append(words_, option.words);
  }
}

bool NvccCommand::is_native() const {
  return std::ranges::any_of(architectures_,
                             [](const std::string& word) { return word.ends_with("native"); });
}

Subprocess NvccCommand::dry_run(const fs::path& scratch, const std::string& gpu) const {
  Words options = is_native() && !gpu.empty() ? Words{"-arch=" + gpu} : architectures_;
  append(options, {"--dryrun", "-c"});
  return writing(scratch / "unwritten.o", options);
}

Subprocess NvccCommand::for_ptx(const Words& options, const fs::path& output) const {
  Words all = options;
  // -G has line tables of its own, and nvcc warns if it is given both.
  if (std::ranges::count(words_, "-G") + std::ranges::count(words_, "--device-debug") == 0)
    all.emplace_back("-lineinfo");
  // The host compiler may be told to list dependencies too. It obeys the last -MF.
  const auto lists_dependencies = [](const std::string& word) {
    return word.find("-MD") != std::string::npos || word.find("-MMD") != std::string::npos;
  };
  if (std::ranges::any_of(words_, lists_dependencies)) all.emplace_back("-Xcompiler=-MD,-MF,/dev/null");
  // nvcc has ptxas check the result, which fails on a source line that is not ASCII. This cuts ptxas short.
  append(all, {"-src-in-ptx", "-Xptxas=--version", "-ptx"});
  return writing(output, all);
}

Subprocess NvccCommand::writing(const fs::path& output, const Words& options) const {
  Subprocess nvcc{words_, folder_, variables_};
  append(nvcc.arguments, options);
  append(nvcc.arguments, {"-o", output});
  nvcc.variables.insert(nvcc.variables.begin(), "TMPDIR=" + output.parent_path().native());
  return nvcc;
}

}  // namespace kspy::analyze
