// Which torch.nn.Module a thread is in, and the names of a model's tensors.
//
// No hook is added to any module: that would slow each call, and torch.compile would see it. A module is
// found as the `self` of its Python frame. The outermost one counts as a model, whose tree gives the paths.
#pragma once

#include "shim/python/frames.h"

namespace kspy::shim {

// Tells one call of a model from the next.
struct ModelCall {
  Object frame = nullptr;
  std::uint64_t hash = 0;  // Of its first input, and of the frames that have made it.
};

// Where one thread is.
struct Layer {
  bool is_in_module = false;
  Object model = nullptr;
  std::string path;  // Empty for the model itself.
  ModelCall call;

  std::vector<Object> entered;  // The models of its latest forward pass.
  bool has_run_backward = false, has_new_gradients = false;

  void end_backward() { has_run_backward = has_new_gradients = true; }
};

// If `may_take_gil` says so, it also learns new modules, and sends a model's names when the thread enters
// that model or its gradients are new. Weights move, as in `.to()`, so their addresses are read late.
void update_layer(wire::RingWriter& ring, Layer& layer, FunctionRef<bool> may_take_gil);

}  // namespace kspy::shim
