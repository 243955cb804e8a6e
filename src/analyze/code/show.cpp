// `kspy show FROM KERNEL`: chooses one variant of a kernel, and prints its SASS, PTX, source or flags.
#include "analyze/code/show.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "analyze/code/kernel_index.h"
#include "base/messages.h"
#include "base/shell.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "binary/line_table.h"
#include "log/secrets.h"

namespace kspy::analyze {
namespace {

// From `.loc FILE LINE COLUMN` and `.file FILE "PATH", MODIFIED, SIZE`, of which the last two are optional.
binary::LineTable first_line_of(std::string_view ptx, std::string_view kernel) {
  const std::string module = binary::extract_ptx(ptx, kernel);
  binary::PtxTokens body(module);
  while (body.skip_past(".entry") && body.next() != kernel) continue;
  if (!body.skip_past(".loc")) return {};
  const std::string_view file_number = body.next();
  const binary::LineRow row{.line = binary::leading_number(body.next()).value_or(0)};
  for (binary::PtxTokens tokens(module); tokens.skip_past(".file");) {
    if (tokens.next() != file_number) continue;
    const std::string_view quoted = tokens.next();
    if (quoted.size() < 2) break;
    binary::SourceFile file{std::string(quoted.substr(1, quoted.size() - 2))};
    const auto take_number = [&] {
      return tokens.take_if(",") ? binary::leading_number<std::uint64_t>(tokens.next()).value_or(0) : 0;
    };
    file.modified_s = take_number();
    if (file.modified_s != 0) file.size = take_number();
    return {{file}, {row}};
  }
  return {};
}

// A chosen variant, inflated. The members throw FormatError.
struct OpenedCode {
  explicit OpenedCode(const Choice& choice) : variant(choice.variant), logged(choice.image->logged.get()) {
    if (variant == nullptr) return;
    bytes = variant->entry.contents(storage);
    if (variant->entry.kind == binary::CodeKind::kCubin) cubin.emplace(bytes);
  }
  OpenedCode(const OpenedCode&) = delete;

  // The whole module that defines the kernel. Empty for a cubin that does not keep its PTX.
  std::string_view ptx() const {
    if (!cubin) return binary::c_string(bytes, 0, "the PTX");
    for (const std::string_view module : cubin->kept_ptx()) {
      if (std::ranges::count(binary::ptx_kernels(module), variant->symbol) > 0) return module;
    }
    return {};
  }

  // PTX has no addresses, so its table has only the kernel's first line.
  binary::LineTable lines() const {
    if (variant == nullptr) return {};
    return cubin ? binary::read_line_table(*cubin, variant->symbol) : first_line_of(ptx(), variant->symbol);
  }

  bool is_from_nvrtc() const { return logged != nullptr && logged->nvrtc; }
  std::string nvrtc_program() const { return logged->nvrtc->name.value_or(""); }

  const Variant* variant;      // Null if the code is gone, and only the log is left.
  const LoggedKernel* logged;  // Null for a file of code.
  std::vector<std::byte> storage;
  binary::Bytes bytes;
  std::optional<binary::Cubin> cubin;
};

std::string flag_row(std::string_view key, std::string_view value) {
  value = value.substr(0, value.find_last_not_of(' ') + 1);
  return fmt::format("{:<15} {}\n", printable(key), printable(value));
}

std::string cubin_flags(const binary::Cubin& cubin, const std::string& symbol) {
  std::string text;
  std::set<std::string> seen;  // A linked cubin repeats the rows for each object.
  for (const auto& [tool, version, arguments] : binary::tool_runs(cubin)) {
    const std::string rows =
        flag_row(tool, version) + flag_row(std::string(tool) + " options", log::mask_secrets_in(arguments));
    if (seen.insert(rows).second) text += rows;
  }
  if (!text.empty()) return text;
  if (const std::optional<std::uint32_t> version = binary::toolkit_version(cubin, symbol))
    text = flag_row("toolkit", fmt::format("CUDA {}.{}", *version / 10, *version % 10));
  return text + flag_row("unknown", "ptxas's options: this cubin does not record them");
}

std::string variant_flags(const OpenedCode& code) {
  std::string_view debug_data = "types and lines";
  if (!code.cubin || code.cubin->section(".debug_info").empty())
    debug_data = code.lines().rows.empty() ? "none" : "lines";
  std::string text =
      flag_row("architecture", code.variant->architecture.name()) + flag_row("debug data", debug_data);
  if (const std::string_view ptx = code.ptx(); !ptx.empty()) {
    const binary::PtxHeading heading = binary::read_ptx_heading(ptx);
    text += flag_row("PTX", fmt::format("ISA {} for {}{}", heading.version, heading.target.name(),
                                        heading.is_debug ? ", with -G" : ""));
    for (const std::string_view comment : heading.comments) text += flag_row("PTX comment", comment);
  }
  if (code.cubin) return text + cubin_flags(*code.cubin, code.variant->symbol);
  const std::string_view options = code.variant->entry.ptxas_options();
  if (options.find_first_not_of(' ') == std::string_view::npos) return text;
  return text + flag_row("ptxas options", log::mask_secrets_in(options));
}

// What is known, and what cannot be, about how the kernel was compiled.
std::string describe_flags(const OpenedCode& code) {
  if (!code.is_from_nvrtc()) {
    constexpr std::string_view kUnknown =
        "the compiler's own command, such as nvcc's -O, -D, -I and --use_fast_math: no image records it";
    return variant_flags(code) + flag_row("unknown", kUnknown) +
           flag_row("", "A build folder does: kspy show BUILD_DIR FILE.cu --flags");
  }
  const record::Kernel::Nvrtc& nvrtc = *code.logged->nvrtc;
  std::string text = flag_row("NVRTC", nvrtc.version) + flag_row("program", code.nvrtc_program()) +
                     flag_row("NVRTC options", nvrtc.options.empty() ? "none" : join_words(nvrtc.options));
  if (!nvrtc.added_options.empty()) text += flag_row("added by kspy", join_words(nvrtc.added_options));
  if (code.variant == nullptr) return text + flag_row("unknown", "what NVRTC told ptxas: the code is gone");
  return text + variant_flags(code);
}

// A compiler puts its working folder in front of a relative name.
bool path_has_name(const std::string& path, const std::string& name) {
  const std::string whole = std::filesystem::path(path).lexically_normal();
  const std::string tail = std::filesystem::path(name).lexically_normal();
  return path.ends_with('/' + name) || whole == tail || whole.ends_with('/' + tail);
}

// Of the copies that --code saved, the one with the longest name that fits.
const record::Kernel::Source* saved_source(const std::string& path, const OpenedCode& code) {
  if (code.logged == nullptr) return nullptr;
  const record::Kernel::Source* best = nullptr;
  for (const record::Kernel::Source& source : code.logged->sources) {
    if (!path_has_name(path, source.name)) continue;
    // NVRTC was given its program as text, so a file that has the same name on disk is unrelated.
    if (code.is_from_nvrtc() && source.name == code.nvrtc_program()) return &source;
    if (best == nullptr || source.name.size() > best->name.size()) best = &source;
  }
  return best;
}

// The saved copy, or else the file on disk. Wrong text is worse than none, so a changed file is refused.
std::string read_source(const binary::SourceFile& file, const OpenedCode& code) {
  const bool is_nvrtc_program = code.is_from_nvrtc() && path_has_name(file.path, code.nvrtc_program());
  const record::Kernel::Source* saved = saved_source(file.path, code);
  if (is_nvrtc_program && saved == nullptr)
    throw std::runtime_error(code.nvrtc_program() + " was a string in the program, which only --code saves");
  binary::SourceOnDisk source(saved != nullptr ? saved->file : file.path);
  if ((!is_nvrtc_program && source.differs_in_size(file)) ||
      (saved == nullptr && source.differs_in_time(file)))
    throw std::runtime_error(file.path + " has changed since the kernel was compiled");
  // Some compilers record neither size nor time.
  if (saved == nullptr && file.modified_s == 0 && code.logged != nullptr &&
      source.modified_us > code.logged->time_us.value_or(INT64_MAX))
    throw std::runtime_error(file.path + " has changed since the run");
  return std::move(source.text);
}

std::string advice_to_keep_code(const LoggedKernel& logged) {
  return ". To keep it, rerun with: kspy run --code kspy-code -- " +
         (logged.command.empty() ? "CMD..." : join_words(logged.command));
}

// Prints the whole file that the kernel starts in, since a line table does not say where a definition ends.
void print_source(const std::string& label, const OpenedCode& code) {
  const binary::LineTable table = code.lines();
  const auto first = std::ranges::find_if(table.rows, [](const auto& row) { return row.line != 0; });
  const bool has_line = first != table.rows.end();
  if (!has_line && !code.is_from_nvrtc())
    throw std::runtime_error(label +
                             " has no line table, so its source is unknown. Compile it with -lineinfo");
  const auto file = has_line ? table.files[first->file] : binary::SourceFile{code.nvrtc_program()};
  std::string text;
  try {
    text = read_source(file, code);
  } catch (const std::runtime_error& error) {
    const bool can_keep = code.logged != nullptr && code.logged->sources.empty();
    throw std::runtime_error(fmt::format("the source of {} is gone: {}{}", label, error.what(),
                                         can_keep ? advice_to_keep_code(*code.logged) : ""));
  }
  if (has_line) say("{} starts at line {} of {}", label, first->line, file.path);
  write_lines(text);
}

std::string find_nvdisasm() try { return find_cuda_tool("nvdisasm"); } catch (const CannotRun&) {
  throw std::runtime_error(
      "--sass needs nvdisasm, which is not on the PATH, in $CUDA_HOME/bin or in /usr/local/cuda/bin. It "
      "comes with the CUDA toolkit, and `pip install nvidia-cuda-nvdisasm` puts it in "
      "site-packages/nvidia/cu13/bin");
}

// The kernel's part of nvdisasm's listing, without the notes on the rest of the cubin.
std::string disassemble(const OpenedCode& code) {
  const std::string& symbol = code.variant->symbol;
  const ScratchFolder scratch;
  const std::string path = scratch.path() / "kernel.cubin";
  write_file(path, binary::as_text(code.bytes));
  // Told which function is meant, nvdisasm takes a second where the whole cubin would take it minutes.
  const std::string index = std::to_string(code.cubin->symbol_of(symbol));
  const std::string listing =
      Subprocess{{find_nvdisasm(), "--print-code", "--cuda-function-index", index, path}}.output();
  const std::size_t start = listing.find("\t.section\t.text." + symbol + ",");
  if (start == std::string::npos) throw std::runtime_error("nvdisasm printed no code for " + symbol);
  return listing.substr(start, listing.find("\n//-----", start) - start);
}

std::string_view without_indent(std::string_view line) {
  return line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
}

// Prints the source lines that go between a kernel's instructions, as comments.
class SourceComments {
 public:
  // Prints a comment that names each file.
  SourceComments(const binary::LineTable& table, const OpenedCode& code) : table_(table) {
    for (std::size_t row = 0; row < table.rows.size(); ++row) row_at_[table.rows[row].address] = row;
    std::map<std::string, std::string> path_by_name;
    for (const binary::SourceFile& source : table.files) {
      auto& [name, lines] = files_.emplace_back(File{std::filesystem::path(source.path).filename()});
      if (path_by_name.emplace(name, source.path).first->second != source.path) name = source.path;
      std::string remark = source.path;
      try {
        const std::string text = read_source(source, code);
        for (const std::string_view line : split_lines(text)) lines.emplace_back(without_indent(line));
      } catch (const std::runtime_error& error) {
        remark = fmt::format("no text: {}", error.what());
      }
      write_out(printable_line(fmt::format("// {}: {}", name, remark)) + '\n');
    }
  }

  void print_before(std::uint64_t address) {
    constexpr std::size_t kMaxDepth = 256;
    const auto after = row_at_.upper_bound(address);
    if (after == row_at_.begin()) return;
    std::vector<Line> calls;
    for (std::optional row = std::prev(after)->second; row && calls.size() < kMaxDepth;
         row = table_.rows[*row].inlined_at)
      calls.emplace(calls.begin(), table_.rows[*row].file, table_.rows[*row].line);
    if (calls == shown_) return;
    // Callers that were just shown are left out. The innermost line never is.
    const auto same = static_cast<std::size_t>(std::ranges::mismatch(calls, shown_).in1 - calls.begin());
    for (std::size_t depth = std::min(same, calls.size() - 1); depth < calls.size(); ++depth)
      write_out(fmt::format("// {:{}}{}\n", "", 2 * depth, printable_line(describe(calls[depth]))));
    shown_ = std::move(calls);
  }

 private:
  struct File {
    std::string name;
    std::vector<std::string> lines;
  };
  using Line = std::pair<std::size_t, std::uint32_t>;  // A file's index, and a line's number.

  std::string describe(Line line) const {
    const auto& [name, lines] = files_[line.first];
    if (line.second == 0) return "no source line";
    const std::string text = line.second <= lines.size() ? lines[line.second - 1] : "";
    return fmt::format("{}:{}{}{}", name, line.second, text.empty() ? "" : "  ", text);
  }

  const binary::LineTable& table_;
  std::vector<File> files_;
  std::map<std::uint64_t, std::size_t> row_at_;
  std::vector<Line> shown_;  // From the kernel's own line, through each inlined call.
};

void print_sass(const OpenedCode& code) {
  const std::string listing = disassemble(code);
  std::vector<std::string_view> lines = split_lines(listing);
  while (lines.back().empty()) lines.pop_back();
  const binary::LineTable table = code.lines();
  write_out("// " + code.variant->architecture.name() +
            (table.rows.empty() ? ", with no line table\n" : "\n"));
  SourceComments comments(table, code);
  for (const std::string_view line : lines) {
    // An instruction's line starts with its address, as in /*01f0*/.
    const std::string_view text = without_indent(line);
    const auto address = text.starts_with("/*") ? binary::leading_number(text.substr(2), 16) : std::nullopt;
    if (address) comments.print_before(*address);
    write_out(printable_line(line) + '\n');
  }
}

void print_view(View view, const std::string& label, const OpenedCode& code) {
  if (view == View::kCode) view = code.cubin ? View::kSass : View::kPtx;
  if (view == View::kFlags) write_out(describe_flags(code));
  if (view == View::kSource) print_source(label, code);
  if (view == View::kSass) print_sass(code);
  if (view == View::kCubin) write_out(binary::as_text(code.bytes));
  if (view != View::kPtx) return;
  if (code.ptx().empty()) throw std::runtime_error(label + " has no PTX here. Try --sass");
  write_lines(binary::extract_ptx(code.ptx(), code.variant->symbol));
}

CodeForm form_for(View view) {
  if (view == View::kPtx) return CodeForm::kPtx;
  return view == View::kSass || view == View::kCubin ? CodeForm::kCubin : CodeForm::kEither;
}

// Equal for images between which there is nothing to choose.
std::string fingerprint(const Choice& choice) {
  if (choice.variant == nullptr) return choice.image->logged ? std::to_string(choice.image_number) : "";
  const OpenedCode code(choice);
  std::string facts = describe_flags(code);
  const binary::LineTable table = code.lines();
  for (const binary::LineRow& row : table.rows)
    facts += fmt::format("{}:{} ", table.files[row.file].path, row.line);
  if (code.logged != nullptr) {
    for (const record::Kernel::Source& source : code.logged->sources) facts += source.file;
  }
  if (!code.cubin) return facts + binary::extract_ptx(code.ptx(), code.variant->symbol);
  return facts.append(binary::as_text(code.cubin->section(".text." + code.variant->symbol)));
}

Choice choose_image(const Kernel& kernel, const ShowOptions& options) {
  const Preference preference{form_for(options.view), options.architecture};
  if (const std::optional<std::size_t> number = options.image_number) {
    if (*number >= 1 && *number <= kernel.images.size()) return choice_in(kernel, *number, preference);
    throw std::runtime_error(fmt::format("there is no image {} of {}: it has {}", *number, kernel.name.label,
                                         kernel.images.size()));
  }
  const std::vector<Choice> choices = choices_for(kernel, preference);
  if (choices.size() == 1) return choices[0];
  std::set<std::string> seen;
  std::vector<std::string> lines;
  for (const Choice& choice : choices) {
    if (seen.insert(fingerprint(choice)).second)
      lines.push_back(fmt::format("--image {}  {}", choice.image_number, choice.image->describe()));
  }
  if (lines.size() == 1) return choices[0];
  throw binary::Ambiguity(
      fmt::format("{} is in {} images that differ. Choose one:", kernel.name.label, lines.size()), lines);
}

std::string why_unavailable(const Kernel& kernel, const Choice& choice, const ShowOptions& options) {
  const KernelImage& image = *choice.image;
  if (!image.code_error.empty()) {
    return fmt::format("the code of {} is gone: {}{}", kernel.name.label, image.code_error,
                       advice_to_keep_code(*image.logged));
  }
  const bool is_one_image = image.logged || options.image_number;
  const CodeForm form = form_for(options.view);
  const bool wants_ptx = form == CodeForm::kPtx;
  const Preference other{wants_ptx ? CodeForm::kCubin : CodeForm::kPtx, options.architecture};
  const Choice instead =
      is_one_image ? choice_in(kernel, choice.image_number, other) : choices_for(kernel, other)[0];
  const auto built = architectures_of(is_one_image ? std::span(&image, 1) : std::span(kernel.images));
  std::string_view advice = wants_ptx ? "Try --sass" : "The driver compiles it from PTX: try --ptx";
  if (instead.variant == nullptr) advice = "Choose one with --arch";
  if (!built.empty() && built[0].starts_with("tile_"))
    advice = "The driver compiles it from Tile IR, which kspy cannot print";
  const std::string_view what = form == CodeForm::kEither ? "code" : wants_ptx ? "PTX" : "SASS";
  const auto target = options.architecture ? options.architecture : image.device();
  return fmt::format("{} has no {}{} here, only {}. {}", kernel.name.label, what,
                     target ? " for " + target->name() : "", fmt::join(built, ", "), advice);
}

// Nobody should take one architecture's code for another's.
void say_which_architecture(const Kernel& kernel, const Choice& choice, const ShowOptions& options) {
  const binary::Architecture& shown = choice.variant->architecture;
  if (const auto& asked = options.architecture) {
    if (asked->number != shown.number || asked->suffix != shown.suffix)
      say("showing {}, which runs on {}", shown.name(), asked->name());
  } else if (const auto all = architectures_of(kernel.images); !choice.image->device() && all.size() > 1) {
    say("showing {}, of {}. --arch chooses another", shown.name(), fmt::to_string(fmt::join(all, ", ")));
  }
}

}  // namespace

void show_kernel(const std::string& from, const binary::KernelQuery& query, const ShowOptions& options) {
  if (options.view == View::kCubin && isatty(STDOUT_FILENO) != 0)
    throw std::runtime_error("a cubin is not text. Send it to a file: kspy show ... --cubin > kernel.cubin");
  const KernelIndex index(from, query);
  if (!index.damage.empty()) say("{}", index.damage);
  std::vector<std::string_view> symbols;
  symbols.reserve(index.kernels.size());
  for (const Kernel& kernel : index.kernels) symbols.push_back(kernel.name.mangled);
  const Kernel& kernel = *std::ranges::find(index.kernels, query.choose(symbols, index.name),
                                            [](const Kernel& each) { return each.name.mangled; });
  try {
    const Choice choice = choose_image(kernel, options);
    if (choice.variant != nullptr) say_which_architecture(kernel, choice, options);
    const OpenedCode code(choice);
    // The log alone has the flags and the source of an NVRTC program.
    const bool log_suffices =
        code.is_from_nvrtc() && (options.view == View::kFlags || options.view == View::kSource);
    if (choice.variant == nullptr && !log_suffices)
      throw std::runtime_error(why_unavailable(kernel, choice, options));
    print_view(options.view, kernel.name.label, code);
  } catch (const binary::FormatError& error) {
    throw std::runtime_error(fmt::format("the code in {} is damaged: {}", index.name, error.what()));
  }
  flush_out();
}

}  // namespace kspy::analyze
