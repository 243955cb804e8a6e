// The findings of one process. Repeats and consequences are folded, so that its memory is bounded.
#pragma once

#include <unordered_map>

#include "check/check.h"

namespace kspy::check {

// Each kind has its own room, so that a flood of one cannot hide a fault.
constexpr std::size_t kMaxFindingsOfKind = 50;

// The `kind` and the `message` of the notice that a kind has run out of room.
constexpr std::string_view kCapNotice = "findings";
std::string describe_cap(std::string_view kind);

// As Reporter::name, for whoever has the kernel's constants.
record::Named name_launch(const record::KernelCall& launch, std::span<const record::NamedValue> constants,
                          const LaunchText& launch_text);

class FindingList final : public Reporter {
 public:
  struct Entry {
    record::Finding finding;     // Of the fields that all records have, only `time_us` is set.
    std::uint64_t revision = 0;  // Counts its changes.
  };

  explicit FindingList(LaunchText launch_text) : launch_text_(std::move(launch_text)) {}

  // Sees each record before the checks do.
  void note(const record::Record& record) {
    if (record.time_us) time_us_ = record.time_us;
    if (const auto* launch = record.as<record::Launch>(); launch == nullptr) {
      keep_definition(record);
    } else if (awaits_call(launch->seq)) {
      add_call(*launch);
    }
  }

  bool awaits_call(std::optional<std::uint64_t> seq) const {
    return !awaited_calls_.empty() && seq && awaited_calls_.contains(*seq);
  }

  record::Named name(const record::KernelCall& launch) override;
  void report(std::string_view key, record::Finding finding) override;
  bool recurs(std::string_view key) override;
  bool amend(std::string_view key, const std::function<void(record::Finding&)>& change) override;
  void relate(std::string_view key, record::Related consequence) override;
  void await_call(std::string_view key) override;

  const std::vector<Entry>& entries() const { return entries_; }
  // The kinds of which findings were left out, and whether an error was among those.
  const std::map<std::string, bool>& capped_kinds() const { return capped_kinds_; }

 private:
  void keep_definition(const record::Record& record);
  void add_call(const record::Launch& launch);
  void keep_stack(const record::Stack& stack);
  void add_frames(record::Named& named) const;
  void complete(record::Finding& finding) const;
  record::Finding* revise(std::string_view key);

  LaunchText launch_text_;
  std::optional<std::int64_t> time_us_;  // Of the record at hand.
  std::vector<Entry> entries_;
  std::map<std::string, std::size_t, std::less<>> index_by_key_;
  std::map<std::string, std::size_t> count_by_kind_;
  std::map<std::string, bool> capped_kinds_;
  std::multimap<std::uint64_t, std::size_t> awaited_calls_;  // Indices of entries, by `seq`.

  std::unordered_map<std::uint32_t, std::vector<record::NamedValue>> constants_;  // By kernel.
  std::map<std::string, record::Frame> frames_;  // Stacks share most of theirs.
  std::unordered_map<std::uint32_t, std::vector<const record::Frame*>> stacks_;
};

}  // namespace kspy::check
