// What a launch's `op` and `op_parents` say of the pass that it is in.
#pragma once

#include <string_view>

namespace kspy::record {

// Among `op_parents`, where a checkpoint runs its forward pass again. PyTorch opens no operator for that.
inline constexpr std::string_view kRecomputed = "(recomputed)";

// The autograd engine opens one around each node of a backward pass.
inline bool is_autograd_step(std::string_view op) { return op.starts_with("autograd::engine::"); }

}  // namespace kspy::record
