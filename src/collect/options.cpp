#include "collect/options.h"

namespace kspy::collect {

void TraceOptions::settle() {
  if (kill && !count && seq.end == UINT64_MAX)
    throw std::invalid_argument("--kill needs --count or --seq A:B, to know which launch is the last");
  if (last > 0 && (memory || !capture.empty()))
    throw std::invalid_argument(
        "--last drops the earlier records that --memory and --capture need, so it goes with neither. To "
        "record less, use --seq A:B or --count N");
  const bool asks_for_origins = ops || tensors || stack;
  // A captured launch is of most use with its tensors and its layer.
  tensors = tensors || !layers.empty() || !capture.empty() || checks_data() || check || check_bounds;
  ops = ops || tensors;
  stack = stack || locate || checks_data() || check || check_bounds;
  if (capture.empty()) return;
  if (!output.empty() || !code.empty())
    throw std::invalid_argument(
        "a capture holds its own log and code, so --capture does not go with -o or --code. Leave them out, "
        "and unset KSPY_OUTPUT and KSPY_CODE");
  // A per cent sign in the folder's name is no placeholder.
  for (const char c : capture) output.append(c == '%' ? 2 : 1, c);
  output += "/log.jsonl";
  code = capture + "/code";
  const bool selects = !kernels.empty() || !layers.empty() || !ranges.empty() || gemm_only || count ||
                       skip > 0 || every > 1 || seq != record::SeqRange();
  hash = hash || !selects;
  memory = memory || hash;
  // A small capture gets only Python's stacks, since unwinding would slow every launch.
  stack = stack || hash;
  may_rest = !asks_for_origins && !memory && layers.empty() && ranges.empty() && checks().empty();
}

std::vector<std::string> TraceOptions::checks() const {
  std::vector<std::string> names;
  if (locate) names.emplace_back(check::kLocateOption);
  if (sync) names.emplace_back(check::kSyncOption);
  if (check_finite) names.emplace_back(check::kFiniteOption);
  if (check_infinities) names.emplace_back(check::kInfinityOption);
  if (check) names.emplace_back(check::kCheckOption);
  if (check_bounds) names.emplace_back(check::kBoundsOption);
  return names;
}

std::vector<std::string_view> TraceOptions::filters() const {
  std::vector<std::string_view> names;
  if (!kernels.empty()) names.emplace_back("--kernel");
  if (!excluded.empty()) names.emplace_back("--exclude");
  if (!ranges.empty()) names.emplace_back("--range");
  if (!layers.empty()) names.emplace_back("--layer");
  if (gemm_only) names.emplace_back("--gemm");
  if (seq != record::SeqRange()) names.emplace_back("--seq");
  if (skip > 0) names.emplace_back("--skip");
  if (paused) names.emplace_back("--paused");
  return names;
}

}  // namespace kspy::collect
