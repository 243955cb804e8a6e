// Why the GPU had nothing to do: the host was waiting for it, or was busy with something else.
//
// The host's time between two pieces of work is a row of spans, each charged to a line. With --time, a span
// costs what it has in common with the GPU's idle time. Without, a wait costs its length, and so does the
// time from the end of all work to the next.
#include <deque>

#include "base/text.h"
#include "binary/bytes.h"
#include "check/checks.h"
#include "check/order/ordering.h"
#include "check/order/sites.h"

namespace kspy::check {
namespace {

// A shorter time after a wait is the wait's doing: the host refills the queue that it has let run dry.
constexpr std::int64_t kRefillUs = 1000;
// A line that comes up less often is part of the start or the end.
constexpr std::uint64_t kLeastVisits = 3;
constexpr std::size_t kMaxLines = 10'000, kMaxSpans = 200'000, kMaxAdvice = 10;

enum class Cause : std::uint8_t { kBusy, kSynchronize, kFree, kToHost, kFromPageable };

struct Loss {
  std::int64_t us = 0;
  std::uint64_t visits = 0, latest_launches = 0;

  // Several calls with no launch between them are one visit.
  void add(std::int64_t more_us, std::uint64_t launches) {
    us += more_us;
    visits += std::exchange(latest_launches, launches) != launches ? 1 : 0;
  }
};

struct Line {
  Cause cause = Cause::kBusy;
  record::Site site, until;  // A busy host is between two.
  std::string api, op;
  Loss by_host, by_gpu;
  Loss in_all;  // Whether or not the GPU was idle.
  // The wait has left the GPU with no work, even if the two clocks differ by too much to show that.
  bool has_drained = false;
};

record::Site site_of(const record::Ordered& call) { return {std::string(call.caller), call.stack_id}; }

std::int64_t elapsed_us(std::int64_t from, std::int64_t to) {
  constexpr std::uint64_t kLongest = std::uint64_t{1} << 40;  // So that a damaged log's sums cannot overflow.
  return to > from ? static_cast<std::int64_t>(std::min(
                         static_cast<std::uint64_t>(to) - static_cast<std::uint64_t>(from), kLongest))
                   : 0;
}

std::string wait_text(const Line& line) {
  std::string what = line.cause == Cause::kFromPageable ? "a copy from pageable memory"
                     : line.cause == Cause::kToHost     ? "a copy to the host"
                                                        : line.api;
  return line.op.empty() ? what : fmt::format("{} ({})", line.op, what);
}

std::string_view idle_remedy(const Line& line, const Loss& loss) {
  const bool is_python = is_python_line(line.site.caller);
  switch (line.cause) {
    case Cause::kBusy:
      if (line.site.caller == line.until.caller &&
          loss.us < kRefillUs * static_cast<std::int64_t>(loss.visits))
        return "The host launches more slowly than the GPU runs. Use a CUDA graph, torch.compile or larger "
               "batches";
      return is_python
                 ? "Do that work while the GPU runs: in a worker, as a DataLoader does, or before the wait"
                 : "Do that work while the GPU runs: on another thread, or before the wait";
    case Cause::kFromPageable:
      return is_python ? "Use pin_memory() and non_blocking=True, or make the tensor on the GPU"
                       : "Copy from cudaMallocHost's memory, with cudaMemcpyAsync";
    case Cause::kToHost:
      if (binary::is_among(line.op, {"aten::nonzero", "aten::nonzero_numpy", "aten::where", "aten::index",
                                     "aten::index_put_", "aten::_index_put_impl_", "aten::masked_select",
                                     "aten::_unique2"}))
        return "The host needs the size of the result. Compute with the mask instead, so that the shapes are "
               "fixed";
      return "Keep the value on the GPU, and read it less often, or a step later";
    case Cause::kFree:
      return is_python ? "Keep the memory for the next time, and leave out calls such as empty_cache()"
                       : "Keep the memory for the next time, or use cudaMallocAsync";
    default:
      return "Leave it out unless the host needs a result here. An event can order two streams without the "
             "host";
  }
}

class IdleCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    benchmarks_.take(record);
    if (const auto* work = record.as<record::Work>()) return take_work(*work);
    if (const auto* sync = record.as<record::Sync>()) return take_sync(*sync);
    if (const auto* launch = record.as<record::Launch>()) take_times(*launch);
  }

  void finish() override {
    for (const auto& [key, line] : lines_) run_us_ -= is_start_up(line) ? line.in_all.us : 0;
    for (const bool is_busy : {false, true}) {
      std::vector<const Lines::value_type*> ranked;
      for (const auto& each : lines_) {
        if ((each.second.cause == Cause::kBusy) == is_busy && is_worth_saying(each.second))
          ranked.push_back(&each);
      }
      std::ranges::sort(ranked, {}, [&](const auto* each) {
        return std::pair(-loss_of(each->second).us, std::string_view(each->first));
      });
      ranked.resize(std::min(ranked.size(), kMaxAdvice));
      for (const auto* each : ranked) reporter().report(each->first, advice_on(each->second));
    }
  }

 private:
  using Lines = std::unordered_map<std::string, Line>;

  struct Span {
    Line* line;
    std::int64_t begin_us, end_us;
    std::uint64_t launches;
  };

  // Null once there are too many.
  Line* line_for(const auto& make) {
    if (const auto known = lines_.find(key_); known != lines_.end()) return &known->second;
    return lines_.size() < kMaxLines ? &lines_.emplace(key_, make()).first->second : nullptr;
  }

  void add_span(Line* line, std::int64_t end_us, bool costs_host) {
    if (line == nullptr || end_us <= until_us_) return;
    line->in_all.add(elapsed_us(until_us_, end_us), launches_);
    if (costs_host) line->by_host.add(elapsed_us(until_us_, end_us), launches_);
    if (spans_.size() == kMaxSpans) spans_.pop_front();
    spans_.push_back({line, until_us_, end_us, launches_});
  }

  // Charges the time since the last call. A kernel's first launch is late_load.cpp's matter.
  void arrive(const record::Ordered& call, bool is_load) {
    is_load |= benchmarks_.has(call);
    const bool is_continuous = std::exchange(next_serial_, call.serial + 1) == call.serial && launches_ > 0;
    const std::int64_t gap_us = elapsed_us(until_us_, call.start_us());
    if (is_continuous && !is_load && !was_load_) {
      run_us_ += gap_us;
      if (latest_wait_ != nullptr && gap_us < kRefillUs) {
        add_span(latest_wait_, call.start_us(), false);
      } else if (gap_us > 0) {
        key_.assign("host_busy ").append(latest_.caller).append(" ").append(call.caller);
        Line* line = line_for([&] { return Line{Cause::kBusy, latest_, site_of(call)}; });
        add_span(line, call.start_us(), gap_us >= kRefillUs && ordering_.is_idle());
      }
    }
    until_us_ = std::max(until_us_, call.start_us());
    was_load_ = is_load;
    latest_wait_ = nullptr;
    latest_.caller = call.caller;
    latest_.stack_id = call.stack_id;
  }

  void wait(const record::Ordered& call, Cause cause) {
    if (launches_ == 0 || benchmarks_.has(call)) return;
    key_ = "host_sync " + place_of(call.caller, cause >= Cause::kToHost ? "copy" : call.api);
    latest_wait_ =
        line_for([&] { return Line{cause, site_of(call), {}, std::string(call.api), std::string(call.op)}; });
    if (latest_wait_ != nullptr) latest_wait_->by_host.add(0, launches_);
    if (latest_wait_ != nullptr) latest_wait_->has_drained |= ordering_.is_idle();
    add_span(latest_wait_, call.return_us(), true);
    run_us_ += elapsed_us(until_us_, call.return_us());
    until_us_ = std::max(until_us_, call.return_us());
  }

  // The call takes no part in the host's spans.
  void pass_over(const record::Ordered& call) { next_serial_ += next_serial_ == call.serial ? 1 : 0; }

  void take_work(const record::Work& work) {
    work.is_on_host ? pass_over(work) : arrive(work, work.is_new_kernel);
    ordering_.submit(work);
    if (work.is_on_host) return;
    launches_ += work.seq ? 1 : 0;
    last_copy_ = work.transfer == record::Work::kToHost         ? Cause::kToHost
                 : work.transfer == record::Work::kFromPageable ? Cause::kFromPageable
                                                                : Cause::kSynchronize;
    if (work.wait_ns) wait(work, last_copy_);
  }

  void take_sync(const record::Sync& sync) {
    if (!sync.wait_ns) return pass_over(sync), ordering_.follow(sync);
    // PyTorch copies and then synchronizes.
    const Cause cause = sync.api.find("Synchronize") == std::string_view::npos ? Cause::kFree
                        : sync.caller == latest_.caller                        ? last_copy_
                                                                               : Cause::kSynchronize;
    arrive(sync, false);
    ordering_.follow(sync);
    wait(sync, cause);
    last_copy_ = Cause::kSynchronize;
  }

  // The GPU was idle from the end of all earlier kernels until this one was launched.
  void take_times(const record::Launch& launch) {
    if (launch.has_failed()) return void(next_seq_ += next_seq_ == launch.seq ? 1 : 0);
    const bool follows_timed = next_seq_ == launch.seq;
    if (!launch.gpu_start_us || !launch.gpu_duration_ns || !launch.seq) return;
    next_seq_ = *launch.seq + 1;
    ++timed_;
    constexpr std::size_t kMaxDevices = 64;
    std::int64_t& busy_until =
        busy_until_us_[static_cast<std::uint32_t>(launch.device.value_or(0)) % kMaxDevices];
    const std::int64_t idle_until = std::min(launch.time_us.value_or(0), *launch.gpu_start_us);
    for (; !spans_.empty() && spans_.front().end_us <= launch.time_us.value_or(0); spans_.pop_front()) {
      const auto& [line, begin_us, end_us, launches] = spans_.front();
      const std::int64_t idle_us = elapsed_us(std::max(begin_us, busy_until), std::min(end_us, idle_until));
      if (follows_timed && idle_us > 0) line->by_gpu.add(idle_us, launches);
    }
    busy_until =
        std::max(busy_until, static_cast<std::int64_t>(static_cast<std::uint64_t>(*launch.gpu_start_us) +
                                                       *launch.gpu_duration_ns / 1000));
  }

  // Imports and the like take seconds, beside which a short run's steps would seem to lose nothing.
  bool is_start_up(const Line& line) const {
    return line.cause == Cause::kBusy && line.in_all.visits < kLeastVisits &&
           line.in_all.latest_launches <= launches_ / 5;
  }

  bool is_timed() const { return timed_ > launches_ / 2; }
  const Loss& loss_of(const Line& line) const { return is_timed() ? line.by_gpu : line.by_host; }
  double share_of(const Loss& loss) const {
    return static_cast<double>(loss.us) / static_cast<double>(std::max({run_us_, loss.us, std::int64_t{1}}));
  }

  bool is_worth_saying(const Line& line) const {
    constexpr std::int64_t kLongUs = 1'000'000;
    const Loss& loss = loss_of(line);
    if (is_start_up(line)) return false;
    if (loss.us >= kLongUs && share_of(loss) >= 0.1 && (is_timed() || line.cause == Cause::kBusy))
      return true;
    // A copy hides its wait, so it is named whatever it costs. The program has asked for the others.
    if ((line.cause == Cause::kSynchronize || line.cause == Cause::kFree) && share_of(loss) < 0.01)
      return false;
    return line.cause == Cause::kBusy
               ? loss.visits >= kLeastVisits && share_of(loss) >= 0.02
               : line.by_host.visits >= kLeastVisits && (loss.us > 0 || line.has_drained || !is_timed());
  }

  record::Finding advice_on(const Line& line) const {
    const Loss& loss = loss_of(line);
    record::Finding finding;
    finding.kind = line.cause == Cause::kBusy ? "host_busy" : "host_sync";
    finding.severity = record::Finding::kAdvice;
    finding.caller = line.site.caller;
    finding.stack_id = line.site.stack_id;
    const std::uint64_t visits = line.cause == Cause::kBusy ? loss.visits : line.by_host.visits;
    finding.count = visits > 1 ? visits : 0;
    finding.lost_ns = static_cast<std::uint64_t>(loss.us) * 1000;
    finding.remedy = idle_remedy(line, loss);
    const std::string time =
        fmt::format("{} ({:.1f}% of the run)", duration_text(finding.lost_ns), 100 * share_of(loss));
    if (line.cause != Cause::kBusy && is_timed() && loss.us == 0) {
      finding.message = fmt::format(
          "the GPU ran out of work, too briefly to measure, while the host waited in {}", wait_text(line));
    } else if (line.cause != Cause::kBusy) {
      finding.message = is_timed()
                            ? fmt::format("the GPU ran no kernel for {} because the host waited in {}", time,
                                          wait_text(line))
                            : fmt::format("the host waited {} for the GPU in {}", time, wait_text(line));
    } else if (line.site.caller == line.until.caller) {
      finding.message =
          fmt::format("the GPU had no work for {} between the host's calls at {}", time, line.site.caller);
    } else {
      finding.message = fmt::format("the GPU had no work for {} while the host went from {} to {}", time,
                                    line.site.caller, line.until.caller);
      finding.related.push_back(related_site(line.until, "came next"));
    }
    return finding;
  }

  Ordering ordering_;
  Benchmarks benchmarks_;
  Lines lines_;
  std::string key_;
  std::deque<Span> spans_;  // Those that no timed launch has come after yet.
  record::Site latest_;
  Line* latest_wait_ = nullptr;  // If the latest call was one.
  Cause last_copy_ = Cause::kSynchronize;
  bool was_load_ = false;
  std::int64_t until_us_ = 0, run_us_ = 0;
  std::uint64_t next_serial_ = 0, launches_ = 0, timed_ = 0, next_seq_ = UINT64_MAX;
  std::unordered_map<std::uint32_t, std::int64_t> busy_until_us_;  // By device.
};

}  // namespace

std::unique_ptr<Check> make_idle_check(Reporter& reporter) { return std::make_unique<IdleCheck>(reporter); }

}  // namespace kspy::check
