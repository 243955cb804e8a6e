// The commands that work on a capture's launches.
#include "replay/replay.h"

#include "cli/option_group.h"

namespace kspy::cli {
namespace {

void add_capture_options(CLI::App& parser, replay::CaptureOptions& options) {
  add_argument(&parser, "DIR", options.folder, "The folder that kspy run --capture made");
  parser
      .add_option("--process", options.process, "Which process, by its id or pid, if several were captured")
      ->type_name("ID");
  parser.add_flag("--partial", options.is_partial, "Take a capture that was cut short");
  parser.add_flag("--edited", options.is_edited, "Take a capture whose data or code you have changed");
  OptionGroup{parser, "Options", false}.number("--timeout", options.timeout_seconds, 1,
                                               "Give up on a kernel after N seconds (default 20)", 1'000'000);
}

void add_launch_choice(const OptionGroup& group, replay::CaptureOptions& options) {
  group.path("--kernel", "KERNEL", options.kernel, "Only this one of the captured kernels");
  group.number("--seq", options.seq, 0, "Only this launch");
}

void add_result_options(CLI::App& parser, replay::CaptureOptions& options) {
  const OptionGroup group{parser, "Results. With no tolerance, their bits must be equal", false};
  add_tolerance(group, options.tolerance);
  const auto add_dtype = [&options](const std::string& text) {
    replay::parse_dtype(text);
    options.dtypes.push_back(text);
  };
  group
      .parsed("--dtype", "[NAME=]TYPE", add_dtype,
              "The elements behind that pointer, or behind all that have no type. Repeatable")
      ->take_all();
}

void add_changes(const OptionGroup& group, replay::Changes& changes) {
  const auto extents = [](auto& value) {
    return [&value](const std::string& text) {
      const std::vector<std::string> numbers = CLI::detail::split(text, ',');
      if (numbers.size() > 3) throw std::invalid_argument("'" + text + "' has more than three numbers");
      value = {1, 1, 1};
      for (std::size_t axis = 0; axis < numbers.size(); ++axis)
        (*value)[axis] = static_cast<std::uint32_t>(whole_number(numbers[axis], 1, INT32_MAX));
    };
  };
  const auto settings = [](std::vector<std::string>& list) {
    return [&list](const std::string& text) {
      if (text.find('=') == std::string::npos)
        throw std::invalid_argument("'" + text + "' is not NAME=VALUE");
      list.push_back(text);
    };
  };
  const auto set_file = [&changes](const std::string& text) {
    changes.file = text.empty() ? throw std::invalid_argument("it names no file") : text;
  };
  CLI::Option* with =
      group.parsed("--with", "FILE", set_file,
                   "Run the kernel of the same name from this .cu, .ptx, .cubin or Triton .py");
  const auto text = [](std::string& value) { return [&value](const std::string& given) { value = given; }; };
  group.parsed("--as", "KERNEL", text(changes.kernel), "Its name in the file of --with, if that is another")
      ->needs(with);
  group
      .queries("--nvcc-flag", "FLAG", changes.nvcc_flags,
               "For --with a .cu, as in --nvcc-flag=-Iinclude. Repeatable")
      ->needs(with);
  group
      .parsed("--constant", "NAME=VALUE", settings(changes.constants),
              "For --with a .py: a constexpr, num_warps or num_stages. Repeatable")
      ->take_all()
      ->needs(with);
  group
      .parsed("--python", "PROGRAM", text(changes.python),
              "For --with a .py: the Python that has Triton (default python3)")
      ->needs(with);
  group.parsed("--grid", "X,Y,Z", extents(changes.grid), "Another grid");
  group.parsed("--block", "X,Y,Z", extents(changes.block), "Another block");
  const auto set_shared = [&changes](const std::string& given) {
    changes.shared_bytes = static_cast<std::uint32_t>(whole_number(given, 0, 1 << 24));
  };
  group.parsed("--shared", "BYTES", set_shared, "Another size of dynamic shared memory");
  group
      .parsed("--arg", "NAME=VALUE", settings(changes.arguments),
              "Another value of a scalar, by its name or position. Repeatable")
      ->take_all();
}

}  // namespace

Command add_replay(CLI::App& app) {
  auto options = std::make_shared<replay::ReplayOptions>();
  CLI::App* parser = app.add_subcommand(
      "replay", "Run a capture without its program, or with a changed kernel, and compare");
  add_capture_options(*parser, *options);
  OptionGroup{*parser, "Options", false}.number("--repeat", options->repeat, 1,
                                                "Run each launch N more times, and print its time on the GPU",
                                                1'000'000);
  parser->add_flag("--json", options->as_json, "Print JSON Lines");
  add_result_options(*parser, *options);
  const OptionGroup changes{
      *parser, "Changes. Each launch is compared with the captured one, and both are timed", false};
  add_changes(changes, options->changes);
  add_launch_choice(changes, *options);
  parser->footer(
      "Exits 0 if the results match, 1 if not, and 2 if the capture cannot be replayed. It exits 3 if it "
      "cannot tell: a kernel varies from run to run, there is no result to compare, or launches are "
      "missing.\n\n"
      R"(Examples:
  kspy replay capture
  kspy run --capture model python infer.py && kspy replay model
  kspy run --capture gemm --gemm --count 1 python train.py && kspy replay gemm --repeat 100
  kspy replay norm --with norm.py --constant num_warps=8 --rtol 1e-4)");
  return {parser, [=] {
            const bool is_trial = options->changes.any() || options->seq || !options->kernel.empty();
            return is_trial ? replay::try_changes(*options) : replay::replay_capture(*options);
          }};
}

Command add_extract(CLI::App& app) {
  auto options = std::make_shared<replay::CaptureOptions>();
  auto output = std::make_shared<std::string>();
  CLI::App* parser =
      app.add_subcommand("extract", "Write one captured launch as a program that needs no kspy or framework");
  add_capture_options(*parser, *options);
  parser->add_option("-o,--output", *output, "A new or empty folder")->required()->type_name("FOLDER");
  add_launch_choice({*parser, "Which launch, if there are several", false}, *options);
  add_result_options(*parser, *options);
  parser->footer(R"(FOLDER/run.sh builds and runs it, and exits 0 if the results match.

Examples:
  kspy extract capture --output bug
  kspy run --capture norm --kernel rmsnorm --count 1 python train.py && kspy extract norm --output bug
  kspy extract model --seq 41 --output bug && bug/run.sh && compute-sanitizer bug/reproducer)");
  return plain_command(parser, [=] { replay::extract_launch(*options, *output); });
}

}  // namespace kspy::cli
