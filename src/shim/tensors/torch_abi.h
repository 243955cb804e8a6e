// Reads PyTorch's operator calls and tensors from their memory. Its own accessors throw on symbolic and
// nested tensors, call into Python for subclasses, and copy a storage that is copy-on-write. Offsets that
// differ between its builds are found at run time.
#pragma once

#include "shim/python/frames.h"
#include "shim/tensors/scratch.h"
#include "wire/tensors.h"

namespace kspy::shim {

// An object of PyTorch's, such as a RecordFunction or a TensorImpl.
using Words = const std::int64_t*;

struct IValue {
  static constexpr std::uint32_t kTensor = 1;

  Words object;
  std::uint32_t tag;

  // A ListImpl has its vector after its vtable and its counts.
  std::span<const IValue> elements() const {
    return {reinterpret_cast<const IValue*>(object[2]), reinterpret_cast<const IValue*>(object[3])};
  }
};

class TorchAbi {
 public:
  // Each needs the one before it, and is false if kspy cannot read that much of this PyTorch.
  bool find_names();
  bool find_shapes();
  bool find_values();

  const char* (*name)(Words call) = nullptr;
  bool (*is_async)(Words call) = nullptr;
  std::uint64_t (*thread_id)() = nullptr;
  bool has_values = false;

  // PyTorch destroys these once the observers have seen the call start, so a launch comes too late for them.
  // Nothing if it has not boxed them: see origin/dispatch.h.
  std::optional<std::span<const IValue>> inputs_of(Words call) const {
    const std::span stack(reinterpret_cast<const IValue*>(call[inputs_at_]),
                          static_cast<std::size_t>(call[inputs_at_ + 1]));
    const std::size_t count = input_count_(call);
    if (stack.empty() && count != 0) return std::nullopt;
    return last_of(stack, count);
  }
  // Appends the shapes that wire::OriginEvent describes.
  void add_shapes(std::span<const IValue> inputs, WordScratch& words) const;

  // The rest needs find_values.
  std::span<const IValue> outputs_of(Words call) const {
    return last_of({reinterpret_cast<const IValue*>(call[outputs_at_]),
                    reinterpret_cast<const IValue*>(call[outputs_at_ + 1])},
                   output_count_(call));
  }
  bool has_outputs(Words call) const { return call[outputs_at_] != call[outputs_at_ + 1]; }
  // False for the calls that the dispatcher did not make, such as backward nodes and autograd.Functions.
  bool has_schema(Words call) const { return static_cast<std::uint8_t>(call[inputs_at_ - 2]) == 1; }
  // The number of the backward node that the call is, or of the next one to be made. -1 without autograd.
  std::int64_t sequence_of(Words call) const { return call[inputs_at_ - 1]; }
  // 0 unless the call is a backward node.
  std::uint64_t forward_thread_of(Words call) const {
    return static_cast<std::uint64_t>(call[outputs_at_ + 3]);
  }

  // These append what wire/tensors.h describes. Values that are too large together are left out.
  void add_schema(Words call, Scratch<char>& text) const;
  void add_values(std::span<const IValue> values, WordScratch& words) const;
  void add_tensor(Words tensor, WordScratch& words) const;

  // The value itself if it is a tensor, or the elements of a list of tensors.
  std::span<const IValue> tensors_in(const IValue& value) const;
  // 0 unless the tensor has plain memory on the CPU.
  std::uint64_t cpu_storage_of(Words tensor) const;

  // Null if the object is no torch.Tensor.
  Words tensor_in(const PythonOffsets& offsets, Object object) const;
  // Null if it has none.
  Words gradient_of(Words tensor) const;

 private:
  // TorchScript passes its whole stack, with the operator's own values on top.
  static std::span<const IValue> last_of(std::span<const IValue> stack, std::size_t count) {
    return stack.last(std::min(count, stack.size()));
  }

  // Empty for an undefined or a nested tensor.
  std::span<const std::int64_t> sizes_of(Words tensor) const;
  void add_shape(const IValue& value, WordScratch& words) const;
  bool is_tensor_list(const IValue& value) const;
  void add_list(const IValue& list, int depth, WordScratch& words) const;
  void add_value(const IValue& value, int depth, WordScratch& words) const;
  std::optional<wire::Value> number_in(Words tensor) const;
  bool is_strided_memory(Words tensor) const;
  std::uint32_t find_list_tag() const;
  // A std::string has one word in the old C++ ABI, and four in the new.
  std::size_t string_words() const { return inputs_at_ - 2 - name_at_; }

  Words undefined_tensor_ = nullptr, nested_vtable_ = nullptr, plain_vtable_ = nullptr;
  const Object* python_class_ = nullptr;
  bool (*is_tensor_list_)(const IValue*) = nullptr;
  std::size_t (*input_count_)(Words call) = nullptr;
  std::size_t (*output_count_)(Words call) = nullptr;
  std::size_t name_at_ = 0, inputs_at_ = 0, outputs_at_ = 0;  // In words, in a RecordFunction.
  std::size_t rank_at_ = 0;  // In a TensorImpl. Its sizes follow, or their address if there are many.
  std::uint32_t list_tag_ = 0;
};

inline constinit TorchAbi torch;

}  // namespace kspy::shim
