// What --help prints, and what kspy says of a command line that it cannot take or that may be a slip.
#pragma once

#include <CLI/CLI.hpp>
#include <span>

namespace kspy::cli {

std::string help_of(const CLI::App& command);

// "kspy diff [OPTIONS] A B"
std::string usage_of(const CLI::App& command);

// `command` is the chosen one, or all of kspy if `words`, which follow "kspy", begin with none.
std::string explain(const CLI::ParseError& error, const CLI::App& command, std::span<char* const> words);

// ". Did you mean ./app?", or the like. Empty if there is no advice on why the program cannot be run.
std::string advice_on_program(const std::string& name);

// Throws for `kspy check python train.py`, since other checkers take a program.
void refuse_program_as_log(const std::string& name);

// These are said and no more, since each may be meant.
void warn_of_mistyped_variables(const CLI::App& command);
// `next` is the word that the option `word` takes as its value, or empty.
void warn_of_misread_option(const CLI::App& command, const std::string& word, const std::string& next);
// Before the program has run, only a check is taken for kspy's: to miss one would pass for a clean result.
void warn_of_late_option(const CLI::App& command, const std::vector<std::string>& program, bool was_refused);

}  // namespace kspy::cli
