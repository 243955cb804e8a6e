#include "collect/output/process_log.h"

#include "base/messages.h"
#include "base/system.h"

namespace kspy::collect {
namespace {

// In the order of Ending.
constexpr auto kEndReasons =
    std::to_array<std::string_view>({"exit", "gone", "stopped", "damaged", "untraced", "failed"});

record::Process describe(const ProcessInfo& process, const TraceOptions& options) {
  return {.rank_source = process.rank.source,
          .command = process.command,
          .versions = {KSPY_VERSION},
          .collector_pid = getpid(),
          .checks = options.checks()};
}

record::End end_record(Ending ending, const Counts& counts, std::uint64_t findings, const Losses& dropped) {
  const bool ran_its_course = ending == Ending::kExit || ending == Ending::kGone;
  record::End end{.recorded = counts.recorded - dropped.launches(),
                  .filtered = counts.filtered,
                  .lost = counts.lost + dropped.launches(),
                  .complete = ran_its_course && !counts.losses.has_gaps() && !dropped.has_gaps(),
                  .reason = std::string(kEndReasons[static_cast<std::size_t>(ending)]),
                  .findings = findings};
  if (ran_its_course && dropped.has_gaps()) end.reason = dropped.last_reason();
  return end;
}

}  // namespace

ProcessLog::ProcessLog(const ProcessInfo& process, const TraceOptions& options,
                       std::shared_ptr<SharedLog> sink, std::int64_t time_us)
    : process_(process),
      options_(options),
      author_(std::make_shared<Author>(Author{process.id, process.host, process.pid, process.rank.number})),
      recorder_(options.arguments, process.host),
      writer_(std::move(sink), author_->sign(describe(process, options), time_us), author_),
      checks_(options.readers.launch_text),
      latest_us_(time_us),
      rank_looks_left_(process.rank.may_change ? 100 : 0) {
  if (options.last > 0) flight_.emplace(options.last);
  checks_.take(author_->sign(describe(process, options), time_us));
}

// A process that has started other ranks waits for them before it launches again.
void ProcessLog::follow_rank(std::int64_t launch_us) {
  constexpr std::int64_t kPauseUs = 100'000;
  if (launch_us - std::exchange(last_launch_us_, launch_us) < kPauseUs) return;
  const Rank rank = rank_of(process_.environment);
  --rank_looks_left_;
  if (rank.may_change) return;
  rank_looks_left_ = 0;
  author_->rank = rank.number;
}

void ProcessLog::add(const Launch& launch) {
  if (rank_looks_left_ > 0) follow_rank(launch.time_us);
  latest_us_ = launch.time_us;
  mark_unreadable();
  if (checks_.wants_promptly(launch.status != 0)) check_promptly(launch);
  if (!launch.is_selected) {
    counts_.filtered += launch.is_graph_capture() ? 0 : 1;
  } else if (flight_) {
    counts_.filtered += flight_->keep(Held(launch));
  } else {
    const bool must_wait =
        launch.time || launch.awaits_outputs() || launch.awaits_verdict() || !timed_.is_empty();
    must_wait ? await_time(Held(launch)) : write(launch);
  }
}

void ProcessLog::check_promptly(const Launch& launch) {
  const Definition* stack = launch.origin.stack ? launch.origin.stack->definition.get() : nullptr;
  for (const Definition* definition : {stack, &std::as_const(launch.kernel->definition)}) {
    if (definition != nullptr && definition->unwritten) checks_.take_promptly(*definition->unwritten);
  }
  const auto check_as = [&](auto& record) {
    recorder_.fill(record, launch);
    checks_.take_promptly(author_->sign(record, launch.time_us));
  };
  launch.is_graph_capture() ? check_as(graph_node_) : check_as(launch_);
}

void ProcessLog::add(std::shared_ptr<const record::Record> record) {
  checks_.take_promptly(*record);
  if (flight_) {
    flight_->keep(Held(std::move(record)));
  } else if (!timed_.is_empty()) {
    await_time(Held(std::move(record)));
  } else {
    write(*record);
  }
}

void ProcessLog::add_order(const record::Record& record, bool is_written, const Launch* launch) {
  checks_.take_written(record);
  if (is_written) writer_.add(record);
  if (launch == nullptr || !checks_.findings().awaits_call(launch->seq)) return;
  if (const auto& kernel = launch->kernel->definition.unwritten) checks_.note(*kernel);
  recorder_.fill(launch_, *launch);
  checks_.note(author_->sign(launch_, launch->time_us));
}

void ProcessLog::define_for_checks(const std::shared_ptr<StackDefinition>& stack, bool is_written) {
  if (is_written) return define(*stack, stack);
  if (stack->unwritten && !std::exchange(stack->is_shown_to_checks, true))
    checks_.take_written(*stack->unwritten);
}

void ProcessLog::add_pending(Launch launch) {
  launch.is_pending = true;
  launch.time = nullptr;
  // The watcher goes on with the original while this record waits behind others.
  if (launch.observation) launch.observation = std::make_shared<Observation>(*launch.observation);
  await_time(Held(launch));
}

void ProcessLog::add_gap(std::uint64_t lost, std::string_view reason) {
  counts_.lost += lost;
  counts_.losses.add(lost, reason);
  add(record::Gap{.lost = lost, .reason = std::string(reason)}, latest_us_);
}

void ProcessLog::mark_unreadable() {
  if (unreadable_ > 0) add_gap(std::exchange(unreadable_, 0), "unreadable");
}

void ProcessLog::release_last() {
  mark_unreadable();
  if (!flight_) return;
  counts_.filtered += flight_->trim(false);
  if (const auto lost = flight_->overflow(); lost.has_lost_records || lost.launches > 0) {
    const record::Gap gap{.lost = lost.launches + lost.lost_earlier, .reason = "memory_limit"};
    counts_.filtered -= lost.launches;
    counts_.lost += lost.launches;
    counts_.losses.add(lost.launches, gap.reason);
    await_time(Held(author_->share(gap, latest_us_)));
  }
  for (Held& held : flight_->take_all()) await_time(std::move(held));
}

void ProcessLog::await_time(Held held) {
  timed_.keep(std::move(held));
  release_timed(0);
}

void ProcessLog::release_timed(std::int64_t attended_us) {
  while (const std::optional<Held> ready = timed_.take_ready(attended_us)) write(*ready);
}

void ProcessLog::release_untimed(std::string_view why_untimed) {
  while (!timed_.is_empty()) write(timed_.take_first(why_untimed));
  flush_lines();
}

void ProcessLog::define(Definition& definition, const std::weak_ptr<const void>& owner) {
  if (definition.unwritten) write(*std::exchange(definition.unwritten, nullptr)).owner = owner;
}

void ProcessLog::write(const Held& held) {
  if (held.launch) return write(*held.launch);
  write(*held.record);
}

void ProcessLog::write(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  const Stack* stack = launch.origin.stack.get();
  if (launch.observation && launch.observation->complete_data && !launch.is_pending)
    std::exchange(launch.observation->complete_data, nullptr)();
  if (kernel.definition.unwritten) define(kernel.definition, launch.kernel);
  if (stack != nullptr && stack->definition && stack->definition->unwritten)
    define(*stack->definition, stack->definition);
  const auto write_as = [&](auto& record) -> LineFacts& {
    recorder_.fill(record, launch);
    return write(author_->sign(record, launch.time_us));
  };
  if (launch.is_pending) {
    write_as(pending_);
  } else if (launch.is_graph_capture()) {
    write_as(graph_node_);
  } else if (sink().state() != log::SinkState::kOpen) {
    ++counts_.lost;
  } else {
    write_as(launch_).is_cited = launch.is_cited();
    if (kernel.label_count == nullptr) kernel.label_count = &recorded_by_label_[kernel.name.label];
    ++*kernel.label_count;
    ++counts_.recorded;
    if (launch.status != 0 && counts_.failed++ == 0) counts_.first_failure = launch_.status;
  }
}

// Every finished record passes here.
LineFacts& ProcessLog::write(const record::Record& record) {
  constexpr std::size_t kPrintBatchBytes = std::size_t{64} << 10;
  checks_.take_written(record);
  if (options_.print) unprinted_ += options_.readers.print(record);
  if (unprinted_.size() >= kPrintBatchBytes) writer_.echo(std::exchange(unprinted_, {}));
  return writer_.add(record);
}

// Findings pass both holds, and a full log keeps them.
void ProcessLog::publish(LiveFindings::Occasion occasion) {
  for (const auto& record : live_findings_.take_due(checks_.findings(), *author_, latest_us_, occasion))
    writer_.add(*record).is_cited = true;
}

std::vector<record::Finding> ProcessLog::findings() const {
  std::vector<record::Finding> all;
  all.reserve(checks_.findings().entries().size());
  for (const check::FindingList::Entry& entry : checks_.findings().entries()) {
    static_cast<record::Record&>(all.emplace_back(entry.finding)) = {
        record::Finding::kType, process_.id,   process_.host,
        process_.pid,           author_->rank, entry.finding.time_us};
  }
  return all;
}

void ProcessLog::flush_lines() {
  writer_.flush();
  if (!unprinted_.empty()) writer_.echo(std::exchange(unprinted_, {}));
}

void ProcessLog::flush(std::int64_t now_us, std::int64_t attended_us) {
  latest_us_ = now_us;
  release_timed(attended_us);
  mark_unreadable();
  publish(LiveFindings::Occasion::kFlush);
  flush_lines();
}

void ProcessLog::dump() {
  publish(LiveFindings::Occasion::kDump);
  writer_.dump();
}

void ProcessLog::end(std::optional<Ending> ending, std::int64_t time_us) {
  if (ending) checks_.take(author_->sign(end_record(*ending, counts_, 0, {}), time_us));
  checks_.finish();
  publish(LiveFindings::Occasion::kEnd);
  if (!ending) return flush_lines();
  const std::uint64_t found = checks_.findings().entries().size();
  writer_.end([author = author_, counts = counts_, ending, found, time_us](const Losses& dropped) {
    return record::End(author->sign(end_record(*ending, counts, found, dropped), time_us));
  });
}

void log_untraced(const ProcessInfo& process, const TraceOptions& options, std::shared_ptr<SharedLog> sink,
                  const std::string& message) {
  const std::int64_t now_us = now_ns(CLOCK_REALTIME) / 1000;
  ProcessLog log(process, options, std::move(sink), now_us);
  log.add(record::BlindSpot{{.kind = "untraced_process", .message = message}}, now_us);
  log.release_last();
  log.release_untimed("");
  log.end(Ending::kUntraced, now_us);
}

void say_once(std::string_view kind, std::string_view message) {
  constexpr std::size_t kMaxOfEachKind = 5;
  static std::mutex mutex;
  static std::map<std::string, std::set<std::string>> said;
  {
    const std::lock_guard lock(mutex);
    std::set<std::string>& messages = said[std::string(kind)];
    if (messages.size() == kMaxOfEachKind || !messages.emplace(message).second) return;
  }
  say_text(message);
}

void say_blind_spot(std::string_view kind, std::string_view message) {
  say_once(kind, fmt::format("blind spot ({}): {}", kind, message));
}

}  // namespace kspy::collect
