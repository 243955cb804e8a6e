// The events of --tensors: PyTorch's values, and the module that a thread is in.
#pragma once

#include "wire/events.h"

namespace kspy::wire {

enum class ValueKind : std::uint8_t {
  kNone,
  kBool,
  kInt,
  kDouble,
  kDevice,  // `bits` is a c10::Device.
  kString,  // `count` bytes follow, padded to whole words.
  kList,    // `count` values follow.
  kTensor,  // `bits` is its storage's address. Its storage offset follows, then `count` sizes and strides.
  kUnreadable,  // A tensor of another class, such as a sparse one or vmap's. `bits` is its c10::DeviceType.
  kHollow,      // Likewise, a meta tensor or a subclass that wraps others. It has no memory.
  kObject,      // Anything else, such as a generator.
};

// A c10::IValue.
struct Value {
  ValueKind kind = ValueKind::kNone;
  std::uint8_t scalar_type = 0;  // c10::ScalarType
  std::uint16_t padding = 0;
  std::uint32_t count = 0;
  std::int64_t bits = 0;
};

constexpr std::size_t kMaxValueWords = std::size_t{1} << 17;  // Of one operator.
constexpr std::size_t kMaxStringBytes = 200;
constexpr int kMaxListDepth = 4;

// Each argument of a schema travels as one of these, its name and a NUL.
enum ArgumentRole : char { kInput = 'i', kMutated = 'm', kOut = 'o' };

// A backward node, by what the forward operator that made it had.
struct Sequence {
  std::uint64_t thread = 0;  // As PyTorch numbers them, from 1.
  std::int64_t number = -1;
};

// Holds for the thread's next launch. The four parts follow, in this order.
struct ScopeEvent {
  Sequence node;  // If it is set, the layer is that of its forward operator.
  std::uint32_t tid;
  std::uint32_t depth;   // Of the innermost operator, from 1. 0 outside any.
  std::uint32_t is_new;  // This is that operator's first launch, so its inputs and its schema follow.
  std::uint32_t input_words;
  std::uint32_t passed_words;  // The tensors that Triton's launcher was given.
  std::uint32_t schema_bytes;  // 0 for a call with no schema, which has no outputs either.
  std::uint32_t layer_bytes;
};

// An operator has returned that has launched a kernel or allocated a tensor.
struct OutputsEvent {
  std::uint32_t tid;
  std::uint32_t depth;
  std::uint32_t has_launched;
  std::uint32_t has_helpers;  // Operators within it may have written its outputs too.
  std::uint32_t output_words;
};

// The backward nodes from this one on belong to the layer that follows.
struct ForwardEvent {
  Sequence first;
  std::uint64_t layer_bytes;
};

// A weight, a buffer or a gradient of a model.
struct TensorNameEvent {
  std::uint64_t model;
  std::uint32_t is_first;  // The model's earlier names no longer hold.
  std::uint32_t value_words;
  std::uint64_t name_bytes;
};

}  // namespace kspy::wire
