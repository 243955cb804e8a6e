// Findings for people. All of this text is safe on a terminal.
#pragma once

#include "record/findings.h"

namespace kspy::check {

// The whole report: what happened, in which launch and line, what else was involved, and what to try.
std::vector<std::string> report_lines(const record::Finding& finding);

// "error: nan in launch 12, divide, at train.py:8: ...".
std::string one_line(const record::Finding& finding, bool names_process = false);

// "2 errors and 1 piece of advice".
std::string count_text(std::uint64_t errors, std::uint64_t advice);

// "--sync checked 2 of 3 launches", or with no verb "2 of 3 launches, with --sync". Then why not the others.
std::string describe_coverage(const record::Coverage& coverage, bool has_verb = true);

// "y_ptr (buf12) float32[64, 256]". A weight's name takes the place of the parameter's.
std::string tensor_text(std::string_view parameter, const record::Buffer& buffer,
                        const record::Tensor& tensor);

}  // namespace kspy::check
