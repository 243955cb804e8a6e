// Turns PyTorch's values, as wire/tensors.h has them, into tensors and `op_args`.
#pragma once

#include <functional>

#include "collect/buffer_map.h"
#include "collect/tensors/scope.h"
#include "wire/tensors.h"

namespace kspy::collect {

class ValueReader {
 public:
  // Lists are cut after `most_elements`, but all their tensors count.
  ValueReader(wire::Bytes bytes, const BufferMap& buffers, std::size_t most_elements = SIZE_MAX)
      : bytes_(bytes), buffers_(buffers), most_elements_(most_elements) {}

  bool is_done() const { return bytes_.size() < sizeof(wire::Value); }
  // Also adds the value's tensors that have memory to `tensors`, with this access.
  record::NamedValue next(std::string_view access = {}) { return next(access, 0); }

  std::function<std::string(const SeenTensor&)> name_of;  // If set, it names the tensors of the values.
  std::vector<SeenTensor> tensors;
  bool has_met_unreadable = false;
  bool has_met_hollow = false;
  bool has_met_meta = false;  // A fake tensor is a meta tensor underneath.

 private:
  record::NamedValue next(std::string_view access, int depth);
  record::NamedValue read_list(const wire::Value& header, std::string_view access, int depth);
  std::optional<record::Tensor> read_tensor(const wire::Value& header, std::string_view access);

  wire::Bytes bytes_;
  const BufferMap& buffers_;
  std::size_t most_elements_;
};

// The first `most_elements` of a list: as `values` if they are all scalars with no name, or else as
// `members`.
record::NamedValue list_of(std::vector<record::NamedValue> elements, std::size_t most_elements);

// As `dtype` is spelled, for a c10::ScalarType. Empty if kspy does not know it.
std::string_view dtype_of(std::int64_t scalar_type);

}  // namespace kspy::collect
