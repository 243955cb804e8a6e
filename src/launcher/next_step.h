// The command that a user most likely wants after a run, ready to paste.
#pragma once

#include "collect/options.h"
#include "record/findings.h"

namespace kspy::launcher {

// False for stdout, a pipe or a device.
bool can_read_again(const collect::TraceOptions& options, const std::vector<std::string>& logs);

// For a shell. Many logs become a pattern, if that finds no other file.
std::string as_arguments(const std::vector<std::string>& logs);

// "To see each launch: kspy print log.jsonl". Empty if the logs cannot be read again.
std::string next_step(const collect::TraceOptions& options, const std::vector<std::string>& logs,
                      std::span<const record::Finding> findings, bool was_summary_cut);

}  // namespace kspy::launcher
