// Turns records into lines for people, from logs or live.
#include "analyze/print.h"

#include <mutex>

#include "analyze/launch_text.h"
#include "analyze/logs.h"
#include "check/report.h"
#include "record/progress.h"

namespace kspy::analyze {
namespace {

// A pipe also runs dry when whatever copies a finished log into it falls behind.
constexpr std::chrono::seconds kPatience{1};

// Threads may share it.
class Printer {
 public:
  explicit Printer(LineContext context = {}) : context_(context) {}

  // Writes nothing for other types of record.
  void write(Text& line, const record::Record& record) {
    keep_constants(record);
    if (const auto* launch = record.as<record::Launch>()) {
      write_launch(write_process(line, record), *launch, context_of(*launch));
      line << '\n';
    } else if (const auto* mark = record.as<record::Mark>()) {
      write_process(line, record) << "// " << printable(mark->name) << '\n';
    } else if (const auto* gap = record.as<record::Gap>()) {
      write_process(line, record) << "// gap: " << record::describe_gap(*gap) << '\n';
    } else if (const auto* finding = record.as<record::Finding>()) {
      write_process(line, record) << "// " << check::one_line(*finding) << '\n';
    } else if (const std::string text = progress_text(record, {}); !text.empty()) {
      write_process(line, record) << "// " << text << '\n';
    }
  }

  std::string describe_pending(const record::Pending& call) {
    Text message;
    write_launch(message << printable(name_of_process(call)) << ", has not returned from ", call,
                 context_of(call));
    return std::string(message.view());
  }

 private:
  void keep_constants(const record::Record& record) {
    const auto* kernel = record.as<record::Kernel>();
    if ((kernel == nullptr || kernel->constants.empty()) && record.as<record::End>() == nullptr) return;
    const std::lock_guard lock(mutex_);
    kernels_.take(record);
  }

  // One thread at a time gives a process's records, so its constants outlast the lock.
  LineContext context_of(const record::KernelCall& launch) {
    LineContext context = context_;
    const std::lock_guard lock(mutex_);
    context.constants = kernels_.of(launch).constants;
    return context;
  }

  // A line names its process only by what sets that apart from the first process.
  Text& write_process(Text& line, const record::Record& record) {
    const std::uint32_t rank = record.rank.value_or(0);
    std::call_once(has_first_,
                   [&] { std::tie(id_, host_, rank_) = std::tie(record.process, record.host, rank); });
    if (record.process == id_) return line;
    line << '[';
    if (rank != rank_) {
      line << "rank " << rank << ' ';
    } else if (record.host != host_) {
      line << printable(record.host) << ' ';
    }
    return line << "pid " << record.pid << "] ";
  }

  const LineContext context_;
  std::mutex mutex_;
  KernelRecords kernels_;  // Only those with constants.
  std::once_flag has_first_;
  std::string id_, host_;
  std::uint32_t rank_ = 0;
};

// A call that a `pending` record has announced, and whose `launch` has not come.
struct SlowCall {
  std::string message;
  std::chrono::steady_clock::time_point due;
};

// Marks, gaps and errors give the launches their context, so filters by name keep them.
bool is_printed(LogFilter& filter, record::Reader& reader, const record::Record& record) {
  if (const auto* mark = record.as<record::Mark>()) return filter.queries().seq.contains(mark->seq);
  if (const auto* finding = record.as<record::Finding>(); finding != nullptr && !finding->is_error())
    return !filter.queries().select_by_name() && filter.queries().seq == record::SeqRange();
  const auto* launch = record.as<record::Launch>();
  return launch == nullptr || filter.takes(reader, *launch);
}

void write_host_call(Text& line, const record::HostCall& call) {
  line << printable(call.api);
  if (!call.caller.empty()) line << " at " << printable(call.caller);
}

void write_unended(Text& line, const record::Unended& launch, const LineContext& context) {
  using record::Unended;
  if (launch.device) line << "device " << *launch.device << ", ";
  launch.stream ? line << "stream " << *launch.stream : line << "a stream";
  line << std::string_view(launch.state == Unended::kRunning  ? " is in "
                           : launch.state == Unended::kQueued ? " has not begun "
                                                              : " may be in ");
  launch.seq ? line << "launch " << *launch.seq
             : line << std::string_view(launch.is_copy() ? "a copy" : "a kernel");
  if (launch.graph) line << " of graph " << launch.graph->id;
  if (!launch.replay_caller.empty()) line << ", replayed at " << printable(launch.replay_caller) << ',';
  line << " for " << duration_text(launch.elapsed_ns);
  if (!launch.reason.empty()) line << " (" << printable(launch.reason) << ')';
  if (launch.omitted > 0) line << ", or in " << launch.omitted << " more";
  if (launch.queued > 0) line << ", with " << launch.queued << " behind it";
  if (launch.seq) write_launch(line << ": ", launch, context);
}

}  // namespace

std::string progress_text(const record::Record& record, std::span<const record::NamedValue> constants) {
  Text line;
  if (const auto* launch = record.as<record::Unended>()) {
    write_unended(line, *launch, {constants});
  } else if (const auto* wait = record.as<record::Waiting>()) {
    write_host_call(line << "thread " << wait->tid.value_or(0) << " waits in ", *wait);
    line << " for " << duration_text(wait->elapsed_ns);
    if (wait->seq) line << ", in launch " << *wait->seq;
    if (wait->stream) line << ", on stream " << *wait->stream;
  } else if (const auto* fault = record.as<record::Fault>()) {
    line << "the GPU has failed with " << printable(fault->status);
    if (!fault->api.empty()) write_host_call(line << ", which came back from ", *fault);
  }
  return std::string(line.view());
}

void print_launches(const std::vector<std::string>& paths, const LogQueries& queries, bool shows_all) {
  const std::optional<Progress> hidden = hide_progress_unless_saving();
  LogFilter filter(queries);
  Printer printer({.wanted = queries.tensors, .shows_all = shows_all});
  Text line;
  std::map<std::pair<std::string, std::optional<std::uint64_t>>, SlowCall> slow_calls;  // By process and seq.
  const record::Reader* current = nullptr;
  // This shows where a hung job hangs, though its log has not ended.
  const auto before_waiting = [&] {
    flush_out();
    std::erase_if(slow_calls, [&](const auto& entry) {
      const bool is_overdue = current->stays_idle_until(entry.second.due);
      if (is_overdue) say_text(entry.second.message);
      return is_overdue;
    });
  };
  const record::Reader::Options options{.defers_arguments = true, .before_waiting = before_waiting};
  for_each_log(paths, options, [&](record::Reader& reader, const std::string&) {
    current = &reader;
    while (const record::Record* record = reader.next()) {
      if (!filter.takes_process_of(*record)) continue;
      say_if_blind_spot(*record);
      if (is_printed(filter, reader, *record)) {
        reader.read_arguments();
        printer.write(line, *record);
      }
      if (line.size() > 0) write_out(line.view());
      line.clear();
      if (const auto* call = record->as<record::Pending>()) {
        slow_calls[{std::string(call->process), call->seq}] = {printer.describe_pending(*call),
                                                               std::chrono::steady_clock::now() + kPatience};
      } else if (const auto* launch = record->as<record::Launch>();
                 launch != nullptr && !slow_calls.empty()) {
        slow_calls.erase({std::string(launch->process), launch->seq});
      }
    }
    flush_out();
    for (const auto& [key, call] : std::exchange(slow_calls, {})) say_text(call.message);
  });
  filter.finish();
}

std::function<std::string(const record::Record&)> live_printer() {
  return [printer = std::make_shared<Printer>()](const record::Record& record) {
    if (const auto* call = record.as<record::Pending>())
      return "kspy: " + printer->describe_pending(*call) + '\n';
    Text line;
    printer->write(line, record);
    return std::string(line.view());
  };
}

}  // namespace kspy::analyze
