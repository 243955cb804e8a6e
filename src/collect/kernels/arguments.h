// A launch's `args` and `undecoded`. Building them as values would be too slow, so their JSON is written
// directly.
#pragma once

#include "base/text.h"
#include "binary/reads/param_reads.h"
#include "collect/buffer_map.h"
#include "collect/options.h"
#include "decode/arguments.h"

namespace kspy::collect {

class ImageStore;

// The buffer that the pointer at some offset of the parameters pointed into.
struct Binding {
  std::uint32_t offset;
  Buffer buffer;
};

// A pointer's `tensor`, `access` and `workspace`.
struct PointerTensor {
  std::optional<record::Tensor> tensor;
  std::string_view access;
  bool is_workspace = false;  // An operator's own is known only once the launch no longer awaits_outputs().
  // For a pointer into the middle of a tensor, the elements from there on, if a shape can describe them.
  std::optional<record::Tensor> rest;
};

// What watching a launch has shown of the memory behind one pointer.
struct WatchedPointer {
  std::string hash;
  std::optional<record::Data> data;
};
using PointerData = std::map<std::uint32_t, WatchedPointer>;  // By offset.

// Fills values into text that is prepared once for each kernel. The arguments must hold param_bytes().
class ArgumentFormat {
 public:
  ArgumentFormat(std::vector<decode::Field> fields, ArgumentDetail detail);
  ArgumentFormat(const ArgumentFormat&) = delete;
  ArgumentFormat& operator=(const ArgumentFormat&) = delete;

  const std::vector<decode::Field>& fields() const { return fields_; }
  std::uint32_t param_bytes() const { return param_bytes_; }
  // Whether the parameters may describe a tensor by themselves, without --tensors.
  bool describes_tensors() const { return describes_tensors_; }

  // Appends a binding for each typed pointer into a buffer, and for each other word that points into a live
  // one.
  void bind(const decode::Arguments& arguments, const BufferMap& buffers,
            std::vector<Binding>& bindings) const;

  // `tensors` has one for each binding, or is empty.
  void write(Text& text, const decode::Arguments& arguments, std::span<const Binding> bindings,
             std::span<const PointerTensor> tensors, const PointerData* data) const;

 private:
  struct Entry {
    const decode::Field* field;
    std::string opening;
    bool may_be_scalar, may_hold_pointers;
    std::vector<Entry> children;

    std::span<const Entry> children_in_use(const decode::Arguments& arguments) const {
      return std::span(children).first(field->used.within(children.size(), arguments));
    }
  };
  class Writer;

  static std::vector<Entry> prepare(const std::vector<decode::Field>& fields);
  static void bind(std::span<const Entry> entries, const decode::Arguments& arguments,
                   const BufferMap& buffers, std::vector<Binding>& bindings);

  std::vector<decode::Field> fields_;
  std::vector<Entry> entries_;
  std::uint32_t param_bytes_ = 0;
  bool is_full_;
  bool describes_tensors_;
};

// What a kernel's code says about its launches: which undecoded bytes it reads, and whether it is the same
// code.
class KernelCode {
 public:
  // `fields` must outlive this object. Until read() succeeds, the use of every byte is unknown.
  explicit KernelCode(const std::vector<decode::Field>& fields);

  // Throws if the image is damaged or cannot be had.
  void read(ImageStore& images, std::uint32_t image_id, const std::string& symbol,
            std::uint32_t architecture);

  const std::string& hash() const { return hash_; }
  // Writes nothing if `args` decodes every byte.
  void write_undecoded(Text& text, const decode::Arguments& arguments) const;

 private:
  struct UsedRange {
    std::uint32_t begin;
    std::uint32_t end;
    binary::Use use;
  };
  class Writer;

  const std::vector<UsedRange>& used_ranges_for(const decode::Arguments& arguments) const;

  std::vector<binary::Param> params_;
  std::vector<const decode::Field*> unsure_params_;  // Those that `args` may not decode in full.
  std::vector<binary::Param> opaque_bytes_;
  std::string hash_;
  std::optional<binary::ParamReads> reads_;
  std::vector<binary::Param> deciding_bytes_;
  mutable std::string key_;
  mutable std::map<std::string, std::vector<UsedRange>> used_ranges_;  // By the values of the deciding bytes.
};

}  // namespace kspy::collect
