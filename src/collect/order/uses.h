// The memory that a launch or a copy uses, and how sure that is.
#pragma once

#include "collect/launch.h"
#include "collect/order/thread_sampler.h"
#include "record/ordering.h"

namespace kspy::collect {

// What a kernel's code says of its pointers.
struct KernelUses {
  std::optional<ThreadSampler> sampler;  // If it has PTX.
  bool stores_plainly = false;           // By its SASS: it stores to global memory, and has no atomics.
};

struct BoundUse : record::Use {
  Buffer bound;
};

struct Uses {
  std::vector<BoundUse> known;
  std::string_view skipped;  // Why there may be more.
  bool continues_op = false;
};

// One of ATen's operators or a GEMM says what the launch uses, so its code need not be read.
bool is_explained(const Launch& launch);

// The words that point to freed memory, and have no binding since they may be no pointers. Only of a kernel
// whose code can tell that.
std::vector<Binding> freed_words_of(const Launch& launch, const BufferMap& buffers);

// `lane` is its stream, or its branch of a graph. Call this once for each launch, in order, when its operator
// has returned.
Uses uses_of(const Launch& launch, std::uint64_t lane);
Uses uses_of(const BoundTransfer& transfer);
// All of it, as for a free.
BoundUse write_of(const Buffer& buffer);

}  // namespace kspy::collect
