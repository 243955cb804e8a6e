#include "watch/launch_data.h"

namespace kspy::watch {
namespace {

using decode::Encoding, decode::kAddressSize;

// Kernels move floats as char, as unsigned integers and as int4, and reach them through tables of pointers.
bool may_be_floats(const decode::NumericType& type, const decode::Pointee& pointee) {
  const Encoding encoding = type.element.encoding;
  if (encoding >= Encoding::kFloat || encoding == Encoding::kBool || pointee.codes) return false;
  if (encoding == Encoding::kPointer || type.is_vector) return true;
  if (encoding == Encoding::kUnsigned && pointee.is_inferred) return true;
  const bool is_for_bits = encoding != Encoding::kSigned || type.element.size == 1;
  return is_for_bits && pointee.length.source == decode::Extent::Source::kUnlimited;
}

Region region_at(const Binding& binding, const decode::Pointee& pointee, const decode::Arguments& arguments) {
  const auto address = decode::load<std::uint64_t>(arguments.bytes + binding.offset);
  Region region{.buffer = binding.buffer,
                .address = address,
                .size = binding.buffer.range().end() - address,
                .may_be_floats = true,
                .is_const = pointee.is_const,
                .is_output = pointee.is_output,
                .offset = binding.offset};
  const std::optional<decode::NumericType> element = pointee.element_in(arguments);
  if (!element || element->element.size > sizeof(double)) return region;
  const std::uint64_t fitting = region.size / element->size();
  const std::uint64_t length = pointee.length.within(UINT64_MAX, arguments);
  const bool is_cut = length != UINT64_MAX && length > fitting;
  // A guessed type is wrong if the tensor would then not fit its buffer.
  if (is_cut && pointee.is_inferred) return region;
  region.size = std::min(length, fitting) * element->size();
  region.type = {element->element};
  region.is_typed = true;
  region.is_inferred = pointee.is_inferred;
  region.has_length = length <= fitting;
  region.is_cut = is_cut;
  region.may_be_floats = may_be_floats(*element, pointee);
  region.may_be_packed = element->element.encoding == Encoding::kSigned &&
                         element->element.size <= sizeof(int) && !pointee.codes && !region.has_length;
  return region;
}

// For a field in which no word was bound.
void look_for_lost_pointers(LaunchData& data, const decode::Field& field, const decode::Arguments& arguments,
                            const BufferMap& buffers) {
  const bool is_opaque = field.kind == decode::Field::Kind::kOpaque;
  const decode::Scalar scalar = field.numeric.element;
  if (!is_opaque && (scalar.size != kAddressSize || scalar.encoding >= Encoding::kFloat)) return;
  const std::uint64_t size =
      is_opaque ? field.size : field.used.within(field.size / kAddressSize, arguments) * kAddressSize;
  const std::uint32_t first =
      is_opaque ? (field.offset + kAddressSize - 1) / kAddressSize * kAddressSize : field.offset;
  for (std::uint32_t offset = first; offset + kAddressSize <= field.offset + size; offset += kAddressSize) {
    const auto word = decode::load<std::uint64_t>(arguments.bytes + offset);
    if (field.is_pointer() && word != 0) {
      data.why_incomplete = "a pointer is in no buffer that kspy knows";
      if (!field.pointee.is_const) data.outputs_in_no_buffer.push_back(word);
    } else if ((is_opaque || scalar.encoding == Encoding::kSignless) && decode::looks_like_an_address(word)) {
      data.why_incomplete = "an undecoded argument may hold a pointer";
      // The words of a larger struct may be padding.
      if (field.size == kAddressSize) data.outputs_in_no_buffer.push_back(word);
    } else if (buffers.find(word) != nullptr) {
      data.why_incomplete = "a pointer has no type";
    }
  }
}

}  // namespace

std::vector<Region> regions_of(const Launch& launch) {
  std::vector<Region> regions;
  regions.reserve(launch.bindings.size());
  launch.for_each_binding([&](std::size_t index, const decode::Field& field) {
    regions.push_back(region_at(launch.bindings[index], field.pointee, launch.arguments()));
  });
  return regions;
}

LaunchData data_of(const Launch& launch, const BufferMap& buffers) {
  LaunchData data;
  const decode::Arguments arguments = launch.arguments();
  data.regions.reserve(launch.bindings.size());
  std::size_t next = 0;
  launch.for_each_leaf([&](const decode::Field& field) {
    const auto is_bound = [&] {
      return next < launch.bindings.size() && launch.bindings[next].offset - field.offset < field.size;
    };
    if (!is_bound()) look_for_lost_pointers(data, field, arguments, buffers);
    for (; is_bound(); ++next) {
      const Region& region =
          data.regions.emplace_back(region_at(launch.bindings[next], field.pointee, arguments));
      if (region.type.scalar.encoding == Encoding::kPointer)
        data.why_incomplete = "a pointer leads to other pointers";
    }
  });
  return data;
}

}  // namespace kspy::watch
