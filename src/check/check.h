// What a check is. It is one file, takes the records of one process in turn, and so runs the same live and on
// a log.
#pragma once

#include <algorithm>
#include <span>

#include "record/findings.h"
#include "record/reader.h"

namespace kspy::check {

// As in the `check_options` of a `process` record.
constexpr std::string_view kLocateOption = "--locate", kSyncOption = "--sync",
                           kFiniteOption = "--check-finite", kInfinityOption = "--check-inf",
                           kCheckOption = "--check", kBoundsOption = "--check-bounds";

// A launch as `kspy print` shows it, given its kernel's constants. src/cli hands that in.
using LaunchText = std::function<std::string(const record::KernelCall& launch,
                                             std::span<const record::NamedValue> constants)>;

// What a check needs from whoever runs it.
class Reporter {
 public:
  virtual ~Reporter() = default;

  // Copies what a report says of the launch, with its arguments as text.
  virtual record::Named name(const record::KernelCall& launch) = 0;

  // A bug in a loop gives the same `key` each time, and so should the same bug on another rank. The first
  // such finding stands, and the others add to its `count`. The reporter sets `id`, `fingerprint`, `frames`
  // and the fields that all records have.
  virtual void report(std::string_view key, record::Finding finding) = 0;
  // Adds to the `count` of the finding with that key. Only if there is none need a check build one.
  virtual bool recurs(std::string_view key) = 0;
  // Changes the finding with that key, when more has come to light. False if there is none.
  virtual bool amend(std::string_view key, const std::function<void(record::Finding&)>& change) = 0;
  // Adds a consequence to the finding with that key, if there is one.
  virtual void relate(std::string_view key, record::Related consequence) = 0;
  // For a finding that was made from a `work` record: gives it the `call` of its launch, once that comes.
  virtual void await_call(std::string_view key) = 0;
};

class Check : public record::Stage {
 public:
  explicit Check(Reporter& reporter) : reporter_(reporter) {}

  // No record will follow.
  virtual void finish() {}

  // For a prompt check (checks.h): whether the collector must make the record of the next launch for it.
  virtual bool wants_launch(bool /*has_failed*/) const { return true; }

  // For a check that counts by itself what its option has covered.
  virtual const record::Coverage* coverage() const { return nullptr; }

 protected:
  Reporter& reporter() const { return reporter_; }

 private:
  Reporter& reporter_;
};

}  // namespace kspy::check
