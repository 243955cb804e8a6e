// What --help prints. CLI11's own format buries the options under their variables and constraints.
#include "cli/help.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/outline.h"

namespace kspy::cli {
namespace {

std::string plain_spelling(const Option& option) {
  if (option.is_positional()) return option.value;
  return fmt::format("{}{}{}", fmt::join(option.names, ", "), option.value.empty() ? "" : " ", option.value);
}

class HelpPage {
 public:
  void add_line(std::string_view line) { (text_ += line) += '\n'; }
  void add_sentences(std::string_view sentences) { text_ += wrapped(sentences, width_); }
  void add_heading(const std::string& title) { add_sentences("\n" + title + ":"); }

  void add_row(const std::string& name, const std::string& description, std::size_t column) {
    std::string start = "  " + name;
    if (start.size() + 2 > column) add_line(std::exchange(start, ""));
    const std::string lines = wrapped(description, width_ - column);
    for (const std::string_view line : split_lines(lines))
      add_line(fmt::format("{:<{}}{}", std::exchange(start, ""), column, line));
  }

  // An indented line is an example, which must stay whole to be pasted.
  void add_notes(std::string_view notes) {
    for (const std::string_view line : split_lines(notes))
      line.starts_with(' ') ? add_line(line) : add_sentences(line);
  }

  const std::string& text() const { return text_; }

 private:
  static constexpr std::size_t kNarrowest = 60;
  static constexpr std::size_t kWidest = 110;

  std::size_t width_ = std::clamp(Terminal::of(STDOUT_FILENO).columns.value_or(kWidest), kNarrowest, kWidest);
  std::string text_;
};

void list_commands(HelpPage& page, const CLI::App& app) {
  constexpr std::size_t kColumn = 14;
  std::string group;
  for (const CLI::App* command : commands_of(app)) {
    if (group != command->get_group()) page.add_heading(group = command->get_group());
    page.add_row(command->get_name(), command->get_description(), kColumn);
  }
}

void list_options(HelpPage& page, const CLI::App& command) {
  constexpr std::size_t kColumn = 26;
  std::vector<Option> options = options_of(command);
  std::ranges::stable_partition(options, &Option::is_positional);
  for (const std::string& group : groups_of(command)) {
    group.empty() ? page.add_line("") : page.add_heading(group);
    for (const Option& option : options) {
      if (option.group == group) page.add_row(plain_spelling(option), option.description, kColumn);
    }
  }
}

}  // namespace

std::string usage_of(const CLI::App& command) {
  if (command.get_parent() == nullptr) return "kspy COMMAND [OPTIONS] ...";
  return fmt::format("kspy {} [OPTIONS]{}", command.get_name(), arguments_of(command, plain_spelling));
}

std::string help_of(const CLI::App& command) {
  HelpPage page;
  page.add_sentences(command.get_description());
  page.add_line("Usage: " + usage_of(command));
  list_commands(page, command);
  list_options(page, command);
  page.add_line("");
  page.add_notes(command.get_footer());
  return page.text();
}

}  // namespace kspy::cli
