// `kspy man-page`, which the build runs: kspy(1), in roff.
#include <fmt/ranges.h>

#include <sstream>

#include "base/messages.h"
#include "cli/command.h"
#include "cli/outline.h"

namespace kspy::cli {
namespace {

constexpr const char* kOpening = R"(.TH KSPY 1 "" "kspy )" KSPY_VERSION R"("
.nh
.ad l
.SH NAME
kspy \- strace for CUDA kernels
)";

constexpr const char* kDescription = R"(.SH DESCRIPTION
.B kspy run
records each CUDA kernel that an unmodified program launches, with its shape and arguments, as JSON Lines.
The other commands read those logs, or the kernels in a binary.
.PP
.I LOG
is a file, a .zst file, a capture folder, or \- for standard input.
.I KERNEL
is a symbol, a label, a C++ spelling such as axpy<float>, a substring in any letter case, or regex:PATTERN.
The
.I NAME
of a layer or a tensor is whole parts of its dotted path, so layers.1 does not find layers.10.
A weight's name does not find its .grad.
)";

constexpr const char* kClosing = R"(.SH EXIT STATUS
.B kspy run
ends as
.I CMD
did, with the same status or signal.
Before
.I CMD
starts it exits 125 for its own errors, 126 if
.I CMD
cannot be run and 127 if it is not found.
Other commands exit 2 on an error.
.BR "kspy check" ,
.B kspy diff
and
.B kspy replay
exit 0 if all is well, 1 if something is wrong or differs, and 3 if they cannot tell.
.SH ENVIRONMENT
Each option of
.B kspy run
is also the variable that is named beside it, and a flag takes 1.
A program that is started with
.B LD_PRELOAD
set to libkspy.so is traced as these variables say.
.SH FILES
These are relative to the folder that holds bin/kspy.
.TP
.I lib/libkspy.so
The library that is loaded into the traced program.
.TP
.I include/kspy
Its C and C++ API.
.TP
.I share/doc/kspy
The full manual, with the fields of each record.
.SH SEE ALSO
.BR jq (1),
.BR strace (1)
)";

// Keeps roff from changing any character, so that a command can be copied from the page.
std::string literal(std::string_view text) {
  std::string escaped = "\\&";
  for (const char c : text) {
    switch (c) {
      case '\\': escaped += "\\e"; break;
      case '-': escaped += "\\-"; break;
      case '\'': escaped += "\\(aq"; break;
      case '"': escaped += "\\(dq"; break;
      default: escaped += c;
    }
  }
  return escaped;
}

std::string spelling(const Option& option) {
  std::vector<std::string> names(option.names.size());
  std::ranges::transform(option.names, names.begin(),
                         [](const std::string& name) { return "\\fB" + literal(name) + "\\fR"; });
  std::string text = fmt::format("{}", fmt::join(names, ", "));
  if (option.value.empty()) return text;
  if (!option.is_positional()) text += ' ';
  if (!option.choices.empty()) return text + literal(fmt::format("{}", fmt::join(option.choices, "|")));
  return text + "\\fI" + literal(option.value) + "\\fR";
}

std::string usage(const CLI::App* command) {
  return fmt::format("\\fBkspy {}\\fR [\\fIOPTIONS\\fR]{}\n", command->get_name(),
                     arguments_of(*command, spelling));
}

std::string option_list(const CLI::App* command) {
  std::string list;
  for (const std::string& group : groups_of(*command)) {
    if (!group.empty()) list += ".PP\n" + literal(group) + ":\n";
    for (const Option& option : options_of(*command)) {
      if (option.group != group || std::ranges::count(option.names, "--help") > 0) continue;
      const std::string variable = option.variable.empty() ? "" : "  (" + option.variable + ")";
      list += fmt::format(".TP\n{}{}\n{}\n", spelling(option), variable, literal(option.description));
    }
  }
  return list;
}

std::string paragraphs(const std::string& notes) {
  std::string text = notes.empty() ? "" : ".PP\n";
  std::istringstream lines(notes);
  for (std::string line; std::getline(lines, line);) {
    if (line.empty()) {
      text += ".PP\n";
    } else {
      text += line.starts_with(' ') ? ".EX\n" + literal(line) + "\n.EE\n" : literal(line) + "\n";
    }
  }
  return text;
}

std::string man_page(const CLI::App& app) {
  std::string synopsis;
  std::string commands;
  for (const CLI::App* command : commands_of(app)) {
    synopsis += usage(command) + ".br\n";
    commands +=
        fmt::format(".SS kspy {}\n{}.\n{}{}", command->get_name(), literal(command->get_description()),
                    option_list(command), paragraphs(command->get_footer()));
  }
  return fmt::format("{}.SH SYNOPSIS\n{}{}{}.SH COMMANDS\n{}{}", kOpening, synopsis, kDescription,
                     paragraphs(app.get_footer()), commands, kClosing);
}

}  // namespace

Command add_man_page(CLI::App& app) {
  return plain_command(add_hidden(app, "man-page"), [&app] { write_out(man_page(app)); });
}

}  // namespace kspy::cli
