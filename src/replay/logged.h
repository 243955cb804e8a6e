// What a capture's log says of some launches, beyond what it takes to run them: names, types and tensors.
#pragma once

#include <set>

#include "binary/debug_info.h"
#include "decode/scalar.h"
#include "record/captured.h"

namespace kspy::replay {

// A parameter, or a member of one, that has no members itself.
struct Entry {
  std::string name;  // `eps`, `params.q_ptr` or `arg2`.
  std::string type;
  std::uint32_t offset = 0, size = 0;
  std::optional<std::size_t> position;  // Of a whole parameter.
  std::optional<ByteRange> buffer;
  std::optional<record::Tensor> tensor;
  bool is_guess = false;         // Its type is.
  std::string logged_name = {};  // If an edited source has given it another.

  bool has_name() const { return !name.starts_with("arg") || name.size() == 3 || !binary::is_digit(name[3]); }
  // Of what it points to, by that tensor or else by its own type.
  std::optional<decode::ElementType> element_type(const record::Tensor* known) const;
  // Nothing unless it is one number or pointer, of a known type.
  std::optional<decode::Scalar> scalar() const;
  // By its name, the end of its name, or its position.
  bool is_called(std::string_view wanted) const;
  // Triton adds these to every kernel's parameters.
  bool is_scratch() const { return name == "global_scratch" || name == "profile_scratch"; }

  static constexpr void fields(auto& field) {
    field("name", &Entry::name, record::kAlways);
    field("type", &Entry::type, record::kAlways);
    field("offset", &Entry::offset, record::kAlways);
    field("size", &Entry::size, record::kAlways);
  }
};

// Gives the entries without a name the names and types of a parameter at that offset, and adds its other
// members.
void describe_by_source(std::vector<Entry>& entries, const binary::DebugValue& param, std::uint32_t offset);

struct Logged {
  struct Launch {
    std::vector<Entry> entries;                        // Each lies within the launch's parameters.
    std::map<std::uint64_t, record::Tensor> matrices;  // A GEMM's, by address.
  };
  struct Allocation {
    std::uint64_t seq = 0;  // Of the next launch.
    ByteRange range;
    bool is_freed = false;  // It went back to the driver.
  };

  Logged(const std::filesystem::path& folder, const record::Captured& capture,
         const std::vector<const record::Operation*>& wanted);

  std::map<std::uint32_t, record::Kernel> kernels;  // By id.
  std::map<std::uint64_t, Launch> launches;         // By `seq`: all that were wanted.
  std::vector<Allocation> allocations;              // In order.
};

}  // namespace kspy::replay
