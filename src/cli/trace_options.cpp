// The options of a trace, which `kspy run` and a bare preload share.
#include <fstream>

#include "base/messages.h"
#include "cli/option_group.h"
#include "decode/layouts.h"

namespace kspy::cli {
namespace {

constexpr const char* kDetails = "none|short|full";  // In the order of collect::ArgumentDetail.

std::string read_layouts(const std::string& path) {
  std::ifstream file(path);
  std::string text(decode::kMaxLayoutFileBytes + 1, '\0');
  text.resize(
      static_cast<std::size_t>(file.read(text.data(), static_cast<std::streamsize>(text.size())).gcount()));
  if (!file.is_open() || file.bad())
    throw std::invalid_argument(system_failure("cannot read " + path).what());
  try {
    decode::Layouts().add(text);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(path + ": " + error.what());
  }
  return text;
}

}  // namespace

void add_trace_options(CLI::App& parser, collect::TraceOptions& options) {
  const OptionGroup output{parser, "The log"};
  output.path("-o,--output", "FILE", options.output,
              "A file, a .zst file, a FIFO or -. %h, %p and %q{VAR} expand per process");
  output.flag("-f,--force", options.force, "Overwrite a log or a capture that exists");
  output.flag("--print", options.print, "Also show the lines of kspy print on stderr, live");
  output.size("--max-size", options.max_size,
              "Keep a log's start and end within this size (default 10GB for a file)");
  const auto set_detail = [&](const std::string& text) {
    options.arguments = static_cast<collect::ArgumentDetail>(one_of(text, kDetails));
  };
  output.parsed("--args", kDetails, set_detail,
                "How much of each argument to record. The default, short, cuts long values");

  const OptionGroup origin{parser, "Who launched it, and how long it took"};
  origin.flag("--stack", options.stack, "Record each launch's Python stack, or else its native one");
  origin.flag("--ops", options.ops, "Record its PyTorch operator or HLO operation, with input shapes");
  origin.flag("--tensors", options.tensors,
              "Record its layer, and each pointer's dtype, shape and name. Implies --ops");
  origin.flag("--time", options.time, "Record its start and duration on the GPU, from CUPTI");

  const OptionGroup checks{parser, "Find bugs, for kspy check. All but --sync imply --stack"};
  checks.flag("--check", options.check,
              "Find races and stale pointers, and say why the GPU is idle. Implies --tensors");
  checks.flag("--locate", options.locate,
              "Have the GPU mark its progress, to name the launch that faults or hangs");
  checks.flag("--check-finite", options.check_finite,
              "Name the launch that makes a NaN, in graphs too. Implies --tensors");
  checks.flag("--check-inf", options.check_infinities, "As --check-finite, for a NaN or an infinity");
  checks.flag("--check-bounds", options.check_bounds,
              "Name a launch that writes outside its own tensors. Implies --tensors");
  checks.flag("--sync", options.sync,
              "Wait after each launch, to find the one that faults. --locate does not wait");

  const OptionGroup filter{parser, kFilterGroup};
  add_launch_queries(filter, options);
  CLI::Option* layer = parser.get_option("--layer");
  layer->description(layer->get_description() + ". Implies --tensors");
  filter.flag("--gemm", options.gemm_only, "Only the kernels of cuBLAS's matrix products");
  filter.number("--skip", options.skip, 0, "Skip the first N that match, in each process");
  filter.number("--every", options.every, 1, "Then record one in N");
  filter.number("--count", options.count, 1, "Record at most N");
  filter.flag("--kill", options.kill, "End the program after the last one of --count or --seq");
  filter.flag("--paused", options.paused,
              "Record nothing until kspy ctl PID resume, or kspy.trace() in Python");
  filter.number("--last", options.last, 1,
                "Keep only the last N, and write them at exit, at a crash or on kspy ctl PID dump",
                collect::kMaxLast);

  const OptionGroup data{parser, "The data behind pointers. These wait for the GPU"};
  data.path("--values", "DIR", options.values,
            "Save the data behind pointers, before and after, as .npy files");
  data.size("--max-values", options.max_values, "Stop saving values at this size (default 10GB)",
            &options.is_max_values_given);
  data.flag("--stats", options.stats, "Record only the data's min, max, mean and count of non-finite values");

  const OptionGroup structs{parser, "Decoding arguments"};
  const auto add_layouts = [&](const std::string& path) {
    options.layout_files.push_back(read_layouts(path));
  };
  structs.parsed("--layouts", "FILE", add_layouts, "Decode your own structs by this file. Repeatable")
      ->take_all();
  structs.flag("--check-layouts", options.check_layouts,
               "Compare kspy's reading of each kernel's image with the driver's");

  const OptionGroup code{parser, "Code, for kspy show"};
  code.path("--code", "DIR", options.code, "Save the cubin, PTX and source of the recorded kernels");
  code.flag("--lineinfo", options.lineinfo, "Have NVRTC add line tables to what it compiles");

  const OptionGroup dataflow{parser, "Dataflow and replay. --hash and --capture wait for the GPU"};
  dataflow.flag("--memory", options.memory, "Record copies, memsets and allocations too");
  dataflow.flag("--hash", options.hash,
                "Record what each launch wrote, as hashes, for kspy diff and kspy export");
  dataflow.path("--capture", "DIR", options.capture,
                "Save the log, code and memory that kspy replay and kspy extract need. Implies --tensors, "
                "and for a whole run --hash, --memory and --stack. Select launches for a small capture");
  dataflow.size("--max-capture", options.max_capture,
                "The most of a process's GPU memory to hold or save (default 20GB)",
                &options.is_max_capture_given);

  for (CLI::Option* option : parser.get_options()) {
    if (option != parser.get_help_ptr()) option->envname(variable_for(option->get_lnames().front()));
  }
}

void add_debug_selection(CLI::App& parser, collect::TraceOptions& options) {
  const OptionGroup filter{parser, kFilterGroup};
  const char* help = "Stop at its first launch: a symbol, label, C++ spelling, substring or regex:...";
  filter.queries("--kernel", "KERNEL", options.kernels, help)->required();
  filter.number("--skip", options.skip, 0, "Let the first N launches of it pass");
}

}  // namespace kspy::cli
