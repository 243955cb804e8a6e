// The commands that read logs, captures or binaries.
#include <new>

#include "analyze/builds/show.h"
#include "analyze/code/kernels.h"
#include "analyze/code/show.h"
#include "analyze/diff/diff.h"
#include "analyze/export.h"
#include "analyze/launch_text.h"
#include "analyze/print.h"
#include "analyze/summary.h"
#include "base/messages.h"
#include "check/verdict.h"
#include "cli/help.h"
#include "cli/option_group.h"
#include "record/reader.h"
#include "record/writer.h"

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
    CLI::Option* flag = parser.add_flag_callback(
                                  name, [&chosen, view] { chosen = view; }, description)
                            ->group("What to print. Give one");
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
    const std::string name =
        architecture ? binary::Architecture{architecture->number, architecture->suffix}.name() : "";
    analyze::show_build_ptx(folder, given.subject, std::optional<binary::KernelQuery>(given.kernel), name);
  } else if (view == analyze::View::kFlags && !image_number && !architecture && !given.kernel) {
    analyze::show_build_flags(folder, given.subject);
  } else {
    throw std::invalid_argument(folder +
                                " is a build folder, which takes --flags alone, or --ptx with --kernel and "
                                "--arch. For the rest, name a file that it built");
  }
}

void show(const ShowArguments& given) {
  if (const auto folder = analyze::as_build_folder(given.from)) return show_build(*folder, given);
  if (given.kernel)
    throw std::invalid_argument("--kernel is for a build folder, and " + given.from +
                                " is not one. Name the kernel after it: kspy show FROM KERNEL");
  analyze::show_kernel(given.from, binary::KernelQuery(given.subject), given.options);
}

// What print, summary and export are to read.
struct Selection {
  std::vector<std::string> logs;
  analyze::LogQueries queries;
};

std::shared_ptr<Selection> add_selection(CLI::App* parser) {
  auto selection = std::make_shared<Selection>();
  analyze::LogQueries& queries = selection->queries;
  add_argument(parser, "LOG", selection->logs, "Files, .zst files, capture folders or -");
  const OptionGroup filter{.parser = *parser, .title = kFilterGroup, .has_variables = false};
  add_launch_queries(filter, queries);
  filter.queries("--tensor", "NAME", queries.tensors,
                 "Only launches that use this tensor, such as up_proj.weight, buf12 or regex:... Repeatable");
  const auto add_rank = [&queries](const std::string& text) {
    queries.ranks.push_back(static_cast<std::uint32_t>(whole_number(text, 0, UINT32_MAX)));
  };
  filter.parsed("--rank", "N", add_rank, "Only the processes of this rank. Repeatable")->take_all();
  filter.path("--process", "ID", queries.process, "Only the process with this id or pid");
  return selection;
}

// No exception is thrown, because freeing a JSON document takes memory too.
[[noreturn]] void run_out_of_memory() {
  std::fputs("kspy: out of memory. Export less: --seq A:B and --process choose a part, and so does jq\n",
             stderr);
  std::_Exit(2);
}

void run_export(const Selection& selection, const std::string& format) {
  std::set_new_handler(run_out_of_memory);
  const auto& [logs, queries] = selection;
  if (format == "perfetto") return analyze::print_timeline(logs, queries);
  if (format == "dot") return analyze::print_dot(logs, queries);
  if (queries.seq != record::SeqRange() || queries.select_by_name()) {
    throw std::invalid_argument(
        "--seq and the other filters of launches are for --format dot and perfetto. For a plan of some "
        "launches, capture only those");
  }
  analyze::print_plan(logs, queries);
}

}  // namespace

Command add_print(CLI::App& app) {
  CLI::App* parser = app.add_subcommand("print", "Show one short line for each launch in logs");
  const CLI::Option* all =
      parser->add_flag("--all")->description("Leave nothing out: every argument, stride and constant");
  const auto selection = add_selection(parser);
  parser->footer(R"(Layers and the names of tensors need a log made with --tensors.

Examples:
  kspy print log.jsonl
  kspy print --tensor layers.3.mlp.up_proj.weight log.jsonl
  kspy run python train.py | kspy print -)");
  return plain_command(
      parser, [=] { analyze::print_launches(selection->logs, selection->queries, all->count() > 0); });
}

Command add_summary(CLI::App& app) {
  auto by = std::make_shared<std::string>("label");
  CLI::App* parser = app.add_subcommand("summary", "Add up the launches and GPU time in logs");
  limit_to(parser->add_option("--by", *by, "What each row adds up. The default is label"),
           "label|kernel|caller|op|rank|layer|range");
  const CLI::Option* json = parser->add_flag("--json")->description("Print JSON Lines");
  const auto selection = add_selection(parser);
  parser->footer(
      R"(GPU time needs a log made with --time. --by caller needs --stack, op needs --ops, and layer needs --tensors.

Examples:
  kspy summary log.jsonl
  kspy summary --by layer --range 'step 3' log.jsonl
  kspy summary --by rank logs/*.jsonl.zst
  kspy summary --json log.jsonl | jq 'select(.failed > 0)')");
  return plain_command(parser, [=] {
    analyze::print_summary(selection->logs, selection->queries, analyze::group_by(*by), json->count() > 0);
  });
}

Command add_check(CLI::App& app) {
  auto logs = std::make_shared<std::vector<std::string>>();
  CLI::App* parser = app.add_subcommand("check", "Show what went wrong in runs, the likeliest cause first");
  add_argument(parser, "LOG", *logs, "Files, .zst files, capture folders or -");
  const CLI::Option* json = parser->add_flag("--json")->description("Print finding records");
  parser->footer(
      "Exits 0 if the runs were checked and are fine, 1 if they have an error, and 2 if a log cannot be "
      "read. "
      "It exits 3 if it cannot tell: a run had no checking option, a log is incomplete, or no launch could "
      "be checked.\n\n"
      R"(Examples:
  kspy check log.jsonl
  kspy run --locate --check-finite -o log.jsonl python train.py; kspy check log.jsonl
  kspy check --json logs/*.jsonl.zst | jq -r .message)");
  return {parser, [=] {
            refuse_program_as_log(logs->front());
            return static_cast<int>(check::print_verdict(*logs, json->count() > 0, analyze::launch_text));
          }};
}

Command add_kernels(CLI::App& app) {
  auto from = std::make_shared<std::string>();
  CLI::App* parser =
      app.add_subcommand("kernels", "List the kernels of a binary or a log, with their symbols");
  add_argument(parser, "FROM", *from,
               "An executable, library, object, fatbin, cubin, PTX, log, capture or -");
  const CLI::Option* kernel =
      parser->add_option("KERNEL")
          ->description("A symbol, label, C++ spelling, typeid name, substring or regex:...")
          ->type_name("");
  const CLI::Option* json = parser->add_flag("--json")->description("Print JSON Lines");
  parser->footer(R"(Examples:
  kspy kernels ./app
  kspy kernels --json ./app 'axpy<float>' | jq -r .mangled
  kspy kernels log.jsonl regex:gemm)");
  return plain_command(parser, [=] {
    std::optional<binary::KernelQuery> query;
    if (*kernel) query.emplace(kernel->as<std::string>());
    analyze::list_kernels(*from, query, json->count() > 0);
  });
}

Command add_show(CLI::App& app) {
  auto given = std::make_shared<ShowArguments>();
  CLI::App* parser = app.add_subcommand("show", "Print one kernel's SASS, PTX, source or compiler options");
  add_argument(parser, "FROM", given->from,
               "An executable, library, object, fatbin, cubin, PTX, log, capture or build folder");
  add_argument(
      parser, "KERNEL", given->subject,
      "A symbol, label, C++ spelling, typeid name, substring or regex:... For a build folder, a source file");
  add_views(*parser, given->options.view);
  const auto set_architecture = [given](const std::string& text) {
    given->options.architecture = binary::Architecture::parse(text);
    if (!given->options.architecture)
      throw CLI::ValidationError("--arch", "'" + text + "' is not an architecture such as sm_90 or sm_90a");
  };
  parser
      ->add_option_function<std::string>("--arch", set_architecture,
                                         "Such as sm_90. The default is the one that ran, or the newest")
      ->type_name("ARCH");
  OptionGroup{*parser, "Options", false}.number("--image", given->options.image_number, 1,
                                                "Which image, if the symbol is in several that differ",
                                                INT_MAX);
  parser->add_option("--kernel", given->kernel, "For a build folder: only this kernel's PTX")
      ->type_name("KERNEL");
  parser->footer(R"(Examples:
  kspy show ./app 'axpy<float>' --ptx
  kspy run --code code --lineinfo -o log.jsonl python train.py && kspy show log.jsonl add_kernel --sass
  kspy show build Activation.cu --flags)");
  return plain_command(parser, [=] { show(*given); });
}

Command add_diff(CLI::App& app) {
  auto options = std::make_shared<analyze::DiffOptions>();
  CLI::App* parser = app.add_subcommand("diff", "Show the first launch where two runs part");
  add_argument(parser, "A", options->a, "A log, a .zst log, a capture or -");
  add_argument(parser, "B", options->b, "The other run");
  parser->add_flag("--strict", options->is_strict,
                   "Count padding and addresses in integers too, though they may be stale");
  add_tolerance({*parser, "Compare numbers, of captures or logs with --values. A's are expected", false},
                options->tolerance);
  parser->add_flag("--json", options->as_json, "Print one JSON object");
  parser->footer(
      R"(Exits 0 if the runs are the same, 1 if they differ, 2 on an error, and 3 if kspy cannot tell.

Examples:
  kspy diff good.jsonl bad.jsonl
  kspy run --hash python train.py | kspy diff good.jsonl.zst -
  kspy diff --rtol 1e-3 --atol 1e-5 good_capture new_capture)");
  return {parser, [=] {
            if (!options->tolerance) return static_cast<int>(analyze::print_diff(*options));
            if (options->is_strict)
              throw std::invalid_argument(
                  "--strict compares launches and a tolerance compares numbers, so --strict does not go with "
                  "--rtol or --atol");
            return static_cast<int>(analyze::print_number_diff(*options));
          }};
}

Command add_export(CLI::App& app) {
  auto format = std::make_shared<std::string>();
  CLI::App* parser =
      app.add_subcommand("export", "Write a run as a timeline, a picture of its dataflow or a plan");
  const char* formats = "perfetto: a timeline. dot: a picture for Graphviz. plan: JSON for another runtime";
  limit_to(parser->add_option("--format", *format, formats)->required(), "perfetto|dot|plan");
  const auto selection = add_selection(parser);
  parser->footer(R"(Examples:
  kspy export --format perfetto logs/*.jsonl.zst > run.pftrace
  kspy export --format dot --seq 0:40 log.jsonl | dot -Tsvg > flow.svg
  kspy export --format dot --layer layers.0.mlp --range 'step 3' log.jsonl | dot -Tsvg > mlp.svg
  kspy export --format plan capture > plan.json)");
  return plain_command(parser, [=] { run_export(*selection, *format); });
}

// The Python module reads through it, so that a log has one reader.
Command add_records(CLI::App& app) {
  auto path = std::make_shared<std::string>();
  CLI::App* parser = add_hidden(app, "records");
  add_argument(parser, "LOG", *path, "");
  return plain_command(parser, [=] {
    record::Reader reader(*path, {.is_raw = true, .before_waiting = flush_out});
    while (reader.next() != nullptr) write_out(reader.json() + '\n');
  });
}

Command add_schema(CLI::App& app) {
  return plain_command(add_hidden(app, "schema"), [] { write_out(record::schema()); });
}

}  // namespace kspy::cli
