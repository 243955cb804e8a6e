// A Triton kernel's parameters and constants, from what its Python objects said when it was loaded.
#pragma once

#include "decode/arguments.h"
#include "record/launch.h"
#include "wire/triton.h"

namespace kspy::collect {

class TritonKernel {
 public:
  // `values` are those of a TritonEvent. If they are damaged, nothing is known.
  explicit TritonKernel(wire::Bytes values);

  // Gives `fields`, one for each of the kernel's real parameters, their names and types. What a layout has
  // said stays. Changes nothing and returns false unless the signature has just those parameters, of those
  // sizes.
  bool describe(std::vector<decode::Field>& fields) const;

  // The arguments that were compiled in, in the order of the source, and then the launch options.
  // Lists are cut after `most_elements`.
  std::vector<record::NamedValue> constants(std::size_t most_elements = SIZE_MAX) const;

 private:
  record::NamedValue values_;  // Every list is in `members`.
};

}  // namespace kspy::collect
