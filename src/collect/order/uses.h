// The memory that a launch or a copy uses, and how sure that is.
#pragma once

#include "binary/reads/param_reads.h"
#include "binary/reads/sass_instruction.h"
#include "collect/launch.h"
#include "collect/order/thread_sampler.h"
#include "record/ordering.h"

namespace kspy::collect {

// What a kernel's code says of its pointers.
struct KernelUses {
  std::optional<ThreadSampler> sampler;  // If it has PTX.
  binary::sass::Habits sass;
  std::optional<binary::ParamReads> sass_reads;  // If it has no PTX.
};

struct BoundUse : record::Use {
  Buffer bound;
};

struct Uses {
  std::vector<BoundUse> known;
  std::string_view skipped;                                   // Why there may be more.
  bool continues_op = false, polls = false, signals = false;  // As in a `work` record.
};

// One of ATen's operators or a GEMM says what the launch uses, so its code need not be read.
bool is_explained(const Launch& launch);

// Adds the words that point to freed memory, and have no binding since they may be no pointers. Gives a
// pointer that lies just outside a live buffer to that one. Nothing if the launch's own bindings serve.
std::optional<std::vector<Binding>> better_bindings_of(const Launch& launch, const BufferMap& buffers);

// `lane` is its stream, or its branch of a graph. Call this once for each launch, in order, when its operator
// has returned.
Uses uses_of(const Launch& launch, std::uint64_t lane, const BufferMap& buffers);
Uses uses_of(const BoundTransfer& transfer);
// By an operator that runs on the host. Nothing unless the tensor is in pinned memory.
std::optional<BoundUse> pinned_use_of(const SeenTensor& tensor, const BufferMap& buffers);
std::string name_of(const SeenTensor& seen);
// All of it, as for a free.
BoundUse write_of(const Buffer& buffer);

}  // namespace kspy::collect
