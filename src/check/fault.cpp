// Charges a kernel's error to its launch. The calls that fail with it afterwards are its consequences.
#include <fmt/ranges.h>

#include <charconv>

#include "check/checks.h"
#include "check/report.h"
#include "check/statuses.h"
#include "check/suspects.h"

namespace kspy::check {
namespace {

// For a graph under --sync in an old log, which has no status.
constexpr KernelError kSomeFault = {"", "", "a fault", FaultCause::kCode};

// What is odd about a launch's pointers, by the cause that it would explain.
struct PointerNotes {
  std::vector<std::string> addresses, alignments;
  std::vector<std::string> buffers;  // The live ones, with their sizes.
  bool is_running = true;            // Of any other candidate, only a freed pointer is worth a line.
  std::set<std::uint64_t> seen;
  bool has_freed = false, has_unknown = false;
  std::uint32_t shared_bytes = 0;  // If the program chose them, and not cuBLAS.

  void add(const std::vector<record::Argument>& arguments, const std::string& outer = "") {
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      const record::Argument& argument = arguments[index];
      std::string name = outer.empty() ? fmt::format("argument {}", index + 1) : outer;
      if (!argument.name.empty()) name += fmt::format("{}`{}`", outer.empty() ? " " : ", ", argument.name);
      argument.members ? add(*argument.members, name) : add_pointer(argument, name, outer.empty());
    }
  }

  // A library's kernel takes them in a struct or a descriptor, where a freed one cannot be told.
  void add(const record::Gemm& gemm) {
    using record::Gemm;
    for (const auto& [name, operand] : {std::pair{"a", &Gemm::a},
                                        {"b", &Gemm::b},
                                        {"c", &Gemm::c},
                                        {"bias", &Gemm::bias},
                                        {"result", &Gemm::result}}) {
      const std::optional<record::Operand>& given = gemm.*operand;
      if (given && given->buffer)
        add_buffer(*given->buffer, fmt::format("the GEMM's `{}`{}", name,
                                               given->name.empty() ? "" : ", " + given->name + ","));
    }
  }

  void add_buffer(const record::Buffer& buffer, const std::string& name) {
    if (!seen.insert(buffer.id).second) return;
    has_freed |= buffer.freed;
    if (buffer.freed) {
      addresses.push_back(fmt::format("{} points into buf{}, which had been freed", name, buffer.id));
    } else {
      buffers.push_back(fmt::format("buf{} of {} bytes", buffer.id, with_commas(buffer.size)));
    }
  }

  std::string remedy() const {
    if (has_freed) return "Keep that memory for as long as the launch, or its graph, may run";
    return fmt::format(
        "{} its indices, sizes and strides against its buffers{}. compute-sanitizer gives the thread and the "
        "address",
        has_unknown ? "If that is the host's memory, as from new or malloc, use cudaMalloc or "
                      "cudaMallocManaged. Otherwise check"
                    : "Check",
        shared_bytes > 0
            ? fmt::format(", and against its {} bytes of dynamic shared memory", with_commas(shared_bytes))
            : "");
  }

  void add_pointer(const record::Argument& argument, const std::string& name, bool is_parameter) {
    const auto* text = std::get_if<std::string_view>(&argument.value);
    if (text == nullptr || !text->starts_with("0x") || (argument.inferred && !argument.buffer)) return;
    std::uint64_t address = 0;
    std::from_chars(text->data() + 2, text->data() + text->size(), address, 16);
    if (argument.buffer) add_buffer(*argument.buffer, name);
    if (!is_running) return;
    if (address == 0) {
      // Structs are full of pointers that are null on purpose, as are the two that Triton adds.
      if (is_parameter && !argument.name.ends_with("_scratch")) addresses.push_back(name + " is null");
    } else if (!argument.buffer) {
      addresses.push_back(fmt::format("{} is {}, which is in no buffer that kspy knows", name, *text));
      has_unknown = true;
    }
    if (const std::uint64_t alignment = address & -address; address != 0 && alignment < 16)
      alignments.push_back(
          fmt::format("{} is aligned to only {}", name, counted(alignment, "byte", "bytes")));
  }
};

class FaultCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    if (const auto* launch = record.as<record::Launch>()) {
      if (is_in_watched_graph_ && launch->fault.empty()) finish();
      if (!launch->fault.empty() || launch->has_failed()) take_failed(*launch);
    } else if (const auto* unended = record.as<record::Unended>()) {
      if (unended->occasion == record::Occasion::kFault && unended->state != record::Unended::kQueued)
        add_suspect(suspect_of(reporter(), *unended), *unended);
    } else if (const auto* wait = record.as<record::Waiting>()) {
      if (wait->occasion == record::Occasion::kFault && !wait->seq && !waiter_)
        waiter_ = related_call(*wait, "was waiting for the GPU");
    } else if (const auto* fault = record.as<record::Fault>()) {
      take_fault(*fault);
    }
  }

  bool wants_launch(bool has_failed) const override { return has_failed; }

  // Older logs have no `fault` records.
  void finish() override {
    if (!suspects_.empty() || first_failed_) report(status_, false, std::exchange(first_failed_, {}));
  }

 private:
  static constexpr std::size_t kMaxSuspects = 256, kMaxNotes = 8;
  static constexpr std::string_view kReturnedError = "returned the error";

  void add_suspect(Suspect suspect, const record::KernelCall& launch) {
    if (suspects_.size() >= kMaxSuspects) {
      suspects_.back().omitted += 1 + suspect.omitted;
      return;
    }
    PointerNotes& notes = notes_[suspect.launch.seq.value_or(0)];
    notes.is_running = suspect.is_running;
    launch.gemm ? notes.add(*launch.gemm) : void(notes.shared_bytes = launch.shared_bytes);
    if (const auto arguments = parser_.read(launch.args)) notes.add(*arguments);
    lacks_operator_ |= launch.name.starts_with("at::") && !launch.op;
    suspects_.push_back(std::move(suspect));
  }

  void take_failed(const record::Launch& launch) {
    const KernelError* error = kernel_error_named(launch.status);
    if (!launch.fault.empty()) {
      if (key_.empty()) take_watched(launch);
    } else if (error != nullptr && error == reported_) {
      take_later(launch);
    } else if (error != nullptr && !first_failed_) {
      status_ = launch.status;
      first_failed_ = {reporter().name(launch), std::string(kReturnedError)};
    }
  }

  // The record of a launch that was slow or watched follows that of the fault which it has returned.
  void take_later(const record::Launch& launch) {
    const bool has_returned_it = launching_thread_ == launch.tid;
    if (has_returned_it) launching_thread_.reset();
    if (named_.contains(launch.seq.value_or(0))) return;
    if (!has_returned_it) return reporter().relate(key_, {reporter().name(launch), "failed afterwards"});
    reporter().amend(key_, [&](record::Finding& finding) {
      const auto call = std::ranges::find(finding.related, kReturnedError, &record::Related::role);
      if (call != finding.related.end()) static_cast<record::Named&>(*call) = reporter().name(launch);
    });
  }

  // The `fault` field of --sync.
  void take_watched(const record::Launch& launch) {
    is_in_watched_graph_ = launch.graph.has_value();
    if (launch.has_failed()) status_ = launch.status;
    add_suspect({reporter().name(launch), !is_in_watched_graph_,
                 std::string(is_in_watched_graph_ ? kIsInFailedGraph : "")},
                launch);
    if (!is_in_watched_graph_) finish();
  }

  void take_fault(const record::Fault& fault) {
    std::optional<record::Related> call = std::exchange(first_failed_, {});
    const bool is_in_open_launch = !call && fault.api.find("Launch") != std::string::npos;
    if (!call && !fault.api.empty()) call = related_call(fault, std::string(kReturnedError));
    std::optional<record::Related> waiter = std::exchange(waiter_, {});
    if (!suspects_.empty() || reported_ == nullptr || reported_ != kernel_error_named(fault.status)) {
      launching_thread_ = is_in_open_launch ? fault.tid : std::nullopt;
      return report(fault.status, fault.marked, std::move(call ? call : waiter));
    }
    if (!call) return;
    call->role = "failed afterwards";
    reporter().relate(key_, std::move(*call));
  }

  void add_notes(record::Finding& finding, FaultCause cause, bool is_sure) const {
    if (cause == FaultCause::kAssert)
      finding.details.emplace_back("CUDA prints the assert's text, file and line on the program's stderr");
    if (cause != FaultCause::kAddress && cause != FaultCause::kAlignment) return;
    for (const auto& [seq, notes] : notes_) {
      const std::vector<std::string>& lines =
          cause == FaultCause::kAddress ? notes.addresses : notes.alignments;
      for (std::size_t index = 0; index < std::min(lines.size(), kMaxNotes); ++index)
        finding.details.push_back(is_sure ? lines[index]
                                          : fmt::format("in launch {}, {}", seq, lines[index]));
      if (!is_sure || cause != FaultCause::kAddress || notes.buffers.empty()) continue;
      const std::size_t shown = std::min(notes.buffers.size(), kMaxNotes);
      finding.details.push_back(fmt::format(
          "it was given {}{}", fmt::join(std::span(notes.buffers).first(shown), ", "),
          shown < notes.buffers.size() ? fmt::format(" and {} more", notes.buffers.size() - shown) : ""));
    }
  }

  std::string remedy_for(FaultCause cause, bool is_sure, bool is_marked) const {
    if (cause == FaultCause::kHardware) return "Look for an Xid in dmesg: the GPU itself may be at fault";
    if (is_only_a_copy(suspects_)) return "Keep that memory for as long as the copy, or its graph, may run";
    if (!is_sure && !is_marked) return "Run it again with --locate, which names the launch";
    if (!is_sure) {
      return suspects_.empty() ? "Check the copies and the memsets before it, and the log's blind spots"
                               : "Add --sync, so that streams take turns, or run it under compute-sanitizer";
    }
    if (cause == FaultCause::kAssert && suspects_[0].launch.label.starts_with("_assert_async"))
      return "Earlier launches computed its condition. If that text speaks of a NaN, --check-finite finds "
             "where it began";
    if (cause == FaultCause::kAssert)
      return "Check the values in its inputs, such as indices, against that text";
    if (cause == FaultCause::kAlignment)
      return "Check each pointer's offset against the widest type that the kernel moves";
    if (cause == FaultCause::kCode) return "Run it under compute-sanitizer, or stop in it with `kspy debug`";
    return notes_.begin()->second.remedy();
  }

  void report(const std::string& status, bool is_marked, std::optional<record::Related> call) {
    reported_ = kernel_error_named(status);
    const KernelError& error = reported_ != nullptr ? *reported_ : kSomeFault;
    record::Finding finding{.kind = "fault", .severity = std::string(record::Finding::kError)};
    const bool is_sure = blame(finding, suspects_);
    finding.message =
        fmt::format("the GPU failed with {}{}", error.words, status.empty() ? "" : " (" + status + ")");
    if (suspects_.empty())
      finding.message +=
          is_marked ? ", while no launch that kspy knows of was running" : " in some earlier launch";
    if (!suspects_.empty() && !is_sure) finding.message += " in " + name_of_candidates(suspects_);
    add_notes(finding, error.cause, is_sure);
    finding.remedy = remedy_for(error.cause, is_sure, is_marked);
    if (std::exchange(lacks_operator_, false))
      finding.remedy += ". With --tensors, this report has the operator, the tensors and the layer";
    named_.clear();
    for (const Suspect& suspect : suspects_) named_.insert(suspect.launch.seq.value_or(UINT64_MAX));
    if (call && !(call->seq && named_.contains(*call->seq))) finding.related.push_back(std::move(*call));
    key_ = fmt::format("fault {} {} {}", error.words, finding.label, finding.caller);
    reporter().report(key_, std::move(finding));
    suspects_.clear();
    notes_.clear();
    is_in_watched_graph_ = false;
  }

  record::Parser parser_;
  // What has gathered for the next finding.
  std::vector<Suspect> suspects_;
  std::map<std::uint64_t, PointerNotes> notes_;  // By `seq`.
  std::optional<record::Related> first_failed_;  // A launch's record comes before that of its fault.
  std::optional<record::Related>
      waiter_;  // Stands in for that call, if kspy's own thread saw the fault first.
  std::string status_;
  bool is_in_watched_graph_ = false;
  bool lacks_operator_ = false;  // A suspect is PyTorch's, and the run did not follow operators.
  // Of the latest finding.
  std::string key_;
  const KernelError* reported_ = nullptr;
  std::set<std::uint64_t> named_;
  std::optional<std::uint32_t>
      launching_thread_;  // Its next launch's record is of the call that returned it.
};

}  // namespace

std::unique_ptr<Check> make_fault_check(Reporter& reporter) { return std::make_unique<FaultCheck>(reporter); }

}  // namespace kspy::check
