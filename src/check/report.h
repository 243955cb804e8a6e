// Findings for people. All of this text is safe on a terminal.
#pragma once

#include "record/findings.h"

namespace kspy::check {

// The whole report: what happened, in which launch and line, what else was involved, and what to try.
std::vector<std::string> report_lines(const record::Finding& finding);

// "error: nan in launch 12, divide, at train.py:8: ...".
std::string one_line(const record::Finding& finding, bool names_process = false);

// A launch's label, or "a copy".
std::string subject_of(const record::Named& named);

// Such advice is made at the end, and ranked by the time lost.
inline bool is_about_idle_gpu(const record::Finding& finding) {
  return finding.lost_ns > 0 || finding.kind == "host_sync";
}

// "3,600,000,000"
std::string with_commas(std::uint64_t number);

// "2 errors and 1 piece of advice".
std::string count_text(std::uint64_t errors, std::uint64_t advice);

// Reasons in the coverage of --locate. They tell where the GPU stood, and not what kspy has missed.
constexpr std::string_view kNotEnded = "it had not ended", kStoppedByFault = "a fault kept it from ending";

// "--sync checked 2 of 3 launches", or with no verb "2 of 3 launches, with --sync". Then why not the others.
std::string describe_coverage(const record::Coverage& coverage, bool has_verb = true);

// "y_ptr (buf12) float32[64, 256]". A weight's name takes the place of the parameter's.
std::string tensor_text(std::string_view parameter, const record::Buffer& buffer,
                        const record::Tensor& tensor);

}  // namespace kspy::check
