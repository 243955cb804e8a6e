// One side of `kspy diff --rtol`: the tensors that its launches wrote, and where their numbers are kept.
#pragma once

#include <deque>

#include "record/captured_memory.h"
#include "record/view.h"

namespace kspy::analyze::numbers {

// A tensor's elements at one moment: in a .npy file, or else in a capture's memory file.
struct Stored {
  std::string file;
  std::vector<record::Piece> pieces;

  bool empty() const { return file.empty() && pieces.empty(); }
};

struct Output {
  std::uint64_t seq = 0;
  std::string label, op, layer, caller;
  bool is_backward = false, is_gemm = false;
  bool is_compiled = false;  // By torch.compile.
  std::uint64_t form = 0;    // A digest of what the operator was given, or else of the kernel's name.

  std::string argument;  // The parameter's name, or its place.
  record::Tensor tensor;
  record::View view;  // Of its Stored elements.
  bool is_typed = false;
  Stored before, after;
  std::string why_missing;  // If `after` is empty.

  bool is_idle = false;              // The launch did not change it, and may only have read it.
  bool is_partial = false;           // A later kernel of the same operator goes on with it.
  std::vector<std::size_t> sources;  // The earlier outputs that its launch may have read.
  std::vector<std::string> feeds;    // The GEMMs that multiply it with a weight, each by that and its layout.

  std::uint64_t count() const { return view.dense_bytes() / view.type.size(); }
};

struct Process {
  std::string id;
  std::int64_t pid = 0;
  std::uint32_t rank = 0;
  bool is_filtered = false;     // The log may lack some of its launches.
  std::uint64_t trials = 0;     // The launches of an autotuner or a compiler, which have no outputs here.
  std::vector<Output> outputs;  // In the order of their launches.
  std::unique_ptr<record::CapturedMemory> memory;
};

class Side {
 public:
  // Throws if it is no log, or a damaged capture.
  explicit Side(const std::string& path);

  // Nothing if the file is gone or is not the one that the log describes.
  std::optional<decode::Array> load(const Process& process, const Output& output, const Stored& stored) const;

  std::string name;
  std::deque<Process> processes;   // Those that have outputs, by rank.
  std::vector<std::string> flaws;  // Why the log may lack something, each as the end of a sentence.

 private:
  std::filesystem::path folder_;
};

}  // namespace kspy::analyze::numbers
