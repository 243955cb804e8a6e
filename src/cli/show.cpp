#include "analyze/code/show.h"

#include "analyze/builds/show.h"
#include "cli/command.h"

namespace kspy::cli {
namespace {

struct ShowArguments {
  std::string from;
  std::string subject;  // KERNEL, or for a build folder FILE.
  std::optional<std::string> kernel;
  analyze::ShowOptions options;
};

void add_views(CLI::App& parser, analyze::View& chosen) {
  using analyze::View;
  std::vector<CLI::Option*> flags;
  const auto add_view = [&](const char* name, View view, const char* description) {
    CLI::Option* flag = parser.add_flag_callback(name, [&chosen, view] { chosen = view; }, description);
    for (CLI::Option* other : flags) flag->excludes(other);
    flags.push_back(flag);
  };
  add_view("--sass", View::kSass, "The machine code, with source lines. The default, where there is any");
  add_view("--ptx", View::kPtx, "A PTX module with only this kernel and what it needs");
  add_view("--source", View::kSource, "The source file or the NVRTC program");
  add_view("--flags", View::kFlags, "The compiler's version and options");
  add_view("--cubin", View::kCubin, "The cubin that holds it");
}

void show_build(const std::string& folder, const ShowArguments& given) {
  const auto& [view, architecture, image_number] = given.options;
  if (view == analyze::View::kPtx && !image_number) {
    std::optional<binary::KernelQuery> query;
    if (given.kernel) query.emplace(*given.kernel);
    const std::string name =
        architecture ? binary::Architecture{architecture->number, architecture->suffix}.name() : "";
    analyze::show_build_ptx(folder, given.subject, query, name);
  } else if (view == analyze::View::kFlags && !image_number && !architecture && !given.kernel) {
    analyze::show_build_flags(folder, given.subject);
  } else {
    throw std::invalid_argument(folder +
                                " is a build folder, which takes --flags alone, or --ptx with --kernel and "
                                "--arch. For the rest, name a file that it built");
  }
}

int show(const ShowArguments& given) {
  if (const auto folder = analyze::as_build_folder(given.from)) {
    show_build(*folder, given);
    return 0;
  }
  if (given.kernel)
    throw std::invalid_argument("--kernel is for a build folder, and " + given.from + " is not one");
  analyze::show_kernel(given.from, binary::KernelQuery(given.subject), given.options);
  return 0;
}

}  // namespace

Command add_show(CLI::App& app) {
  auto given = std::make_shared<ShowArguments>();
  CLI::App* parser = app.add_subcommand("show", "Print one kernel's SASS, PTX, source or compiler options");
  parser->add_option("FROM", given->from, "As for kspy kernels, or a build folder")
      ->required()
      ->type_name("");
  parser->add_option("KERNEL", given->subject, "As for kspy kernels. For a build folder, a source file")
      ->required()
      ->type_name("");
  add_views(*parser, given->options.view);
  const auto set_architecture = [given](const std::string& text) {
    given->options.architecture = binary::Architecture::parse(text);
    if (!given->options.architecture)
      throw CLI::ValidationError("--arch", "'" + text + "' is not such as sm_90 or sm_90a");
  };
  parser
      ->add_option_function<std::string>("--arch", set_architecture,
                                         "Such as sm_90. The default is the one that ran, or the newest")
      ->type_name("ARCH");
  parser
      ->add_option("--image", given->options.image_number,
                   "Which image, if the symbol is in several that differ")
      ->type_name("N")
      ->check(CLI::Range(1, INT_MAX).description(""));
  parser->add_option("--kernel", given->kernel, "For a build folder: only this kernel's PTX")
      ->type_name("KERNEL");
  parser->footer(R"(Examples:
  kspy show ./app 'axpy<float>' --ptx
  kspy run --code code --lineinfo -o log.jsonl python train.py && kspy show log.jsonl add_kernel --sass
  kspy show build Activation.cu --flags)");
  return {parser, [given] { return show(*given); }};
}

}  // namespace kspy::cli
