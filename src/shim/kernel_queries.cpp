#include "shim/kernel_queries.h"

#include "shim/driver.h"

namespace kspy::shim {
namespace {

std::optional<Layout> query_layout(const KernelQueries& queries, const void* handle) {
  Layout layout;
  while (layout.size() <= wire::kMaxParamBytes) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const CUresult result = queries.param(handle, layout.size(), &offset, &size);
    if (result == CUDA_ERROR_INVALID_VALUE) return layout;  // One past the last.
    if (result != CUDA_SUCCESS || offset + size > wire::kMaxParamBytes) break;
    layout.push_back({static_cast<std::uint16_t>(offset), static_cast<std::uint16_t>(size)});
  }
  return std::nullopt;
}

}  // namespace

std::uint16_t query_architecture() {
  CUdevice device = 0;
  int major = 0;
  int minor = 0;
  if (has_driver() && driver().current_device(&device) == CUDA_SUCCESS) {
    driver().device_attribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    driver().device_attribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  }
  return static_cast<std::uint16_t>(major * 10 + minor);
}

DriverAnswer ask_driver(const void* handle) {
  DriverAnswer answer{.handle = handle};
  for (const KernelQueries* queries : {&driver().function, &driver().kernel}) {
    if (queries->name(&answer.name, handle) != CUDA_SUCCESS) continue;
    answer.layout = query_layout(*queries, handle);
    queries->owner(&answer.owner, handle);
    break;
  }
  answer.architecture = query_architecture();
  return answer;
}

Origin DriverAnswer::origin(const ColdSection& cold) const {
  const Origin seen = origin_of(cold, handle);
  Image* owners_image = origin_of(cold, owner).image;
  return {owners_image != nullptr ? owners_image : seen.image, name != nullptr ? name : seen.name};
}

}  // namespace kspy::shim
