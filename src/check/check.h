// What a check is. It is one file, takes the records of one process in turn, and so runs the same live and on
// a log.
#pragma once

#include "record/findings.h"
#include "record/reader.h"

namespace kspy::check {

// What a check needs from whoever runs it.
class Reporter {
 public:
  virtual ~Reporter() = default;

  // Copies what a report says of the launch, with its arguments as text.
  virtual record::Named name(const record::KernelCall& launch) = 0;

  // A bug in a loop gives the same `key` each time. The first such finding stands, and the others add to its
  // `count`. The reporter sets `id` and the fields that all records have.
  virtual void report(std::string_view key, record::Finding finding) = 0;
  // Adds a consequence to the finding with that key, if there is one.
  virtual void relate(std::string_view key, record::Related consequence) = 0;
};

class Check : public record::Stage {
 public:
  explicit Check(Reporter& reporter) : reporter_(reporter) {}

  // No record will follow.
  virtual void finish() {}

 protected:
  Reporter& reporter() const { return reporter_; }

 private:
  Reporter& reporter_;
};

}  // namespace kspy::check
