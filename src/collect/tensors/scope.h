// What --tensors knows around one launch. tensors_of in launch.h makes each pointer's tensor of it.
#pragma once

#include "base/ranges.h"
#include "collect/buffer_map.h"
#include "record/launch.h"

namespace kspy::collect {

// A tensor that PyTorch has shown.
struct SeenTensor {
  ByteRange range;  // From its first element to its last.
  std::uint64_t
      buffer_id;  // That held the address then, or 0. The allocator soon gives the address out again.
  record::Tensor tensor;
  std::string_view access;  // By the operator as a whole, or empty if unknown.
};

// The innermost operator of one or more launches.
struct OperatorCall {
  std::shared_ptr<const std::vector<record::NamedValue>> arguments;  // Null if it has no schema.
  std::vector<SeenTensor> tensors;  // By address. At one address, outputs come first.
  bool is_open = false;             // Its outputs are still to come.
  bool has_helpers = false;         // Operators within it may have written its outputs too.
  std::uint32_t launches = 0;
  std::int64_t awaited_since_us = 0;
  // By id, its launches' buffers that no tensor has been seen in. Once it has returned, only those that it
  // has freed, which were its workspaces.
  std::map<std::uint64_t, Buffer> workspaces;
  // Under --check, where its first launch went: its stream, and that again or else its branch of a graph.
  std::optional<std::uint64_t> stream = {}, first_lane = {};

  bool has_workspace(const Buffer& buffer) const { return !is_open && workspaces.contains(buffer.id); }
};

struct TensorScope {
  // What was known of a pointer's memory at the time of the launch.
  struct Recalled {
    std::uint64_t address;
    std::string name;
    std::optional<record::Tensor> tensor;
    bool is_given_to_cublas = false;  // As its workspace.
  };

  std::string layer;
  std::shared_ptr<OperatorCall> call;
  std::vector<SeenTensor> passed;  // To Triton's launcher, by address.
  std::vector<Recalled> recalled;  // By address.
  bool is_in_forward = false;      // The layer is a module that is running, and not a backward node's.

  bool awaits_outputs() const { return call && call->is_open; }

  std::size_t footprint() const {
    constexpr std::size_t kBytesOfTensor = 300;
    return sizeof *this +
           kBytesOfTensor * (passed.size() + recalled.size() + (call ? call->tensors.size() : 0));
  }
};

}  // namespace kspy::collect
