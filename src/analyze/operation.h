// A launch whose tensors are known, as a person would tell it: what it reads, what it writes, and the scalars
// that matter. docs/command-line.md has the rules.
#pragma once

#include <span>

#include "record/launch.h"
#include "record/queries.h"

namespace kspy::analyze {

// What a launch's line depends on, besides its record.
struct LineContext {
  std::span<const record::NamedValue> constants;  // Its kernel's.
  std::span<const record::TensorQuery> wanted;    // A long list is never cut where it has one of these.
  bool shows_all = false;
};

// Reads `NAME(given) -> written using used`. The text is safe on a terminal.
struct Operation {
  bool is_operator = false;  // NAME is the operator, and not the kernel.
  bool has_gemm = false;     // The lists have its GEMM's operands.
  std::vector<std::string> given, written;
  std::vector<std::string> used;       // Pointers whose access is not known, if that of others is.
  std::vector<std::string> of_kernel;  // Triton's constants, if the operator leads.

  // All but NAME.
  std::string text() const;
};

// JAX's name for an HLO operation, such as `jit(step)/jvp(MLP)/mul`, if the value is that. Otherwise empty.
std::string_view jax_name_in(const record::NamedValue& value);

// The operator's tensors, if they must stand in for the launch's own pointers. A convolution's main kernel,
// for one, may work only on copies in its workspace.
std::vector<const record::NamedValue*> unseen_operands(const record::KernelCall& launch,
                                                       const std::vector<record::Argument>* arguments);

// Nothing if the launch has no tensors to tell of. `arguments` are its `args`, parsed, or null.
std::optional<Operation> operation_of(const record::KernelCall& launch,
                                      const std::vector<record::Argument>* arguments,
                                      const LineContext& context);

}  // namespace kspy::analyze
