// The kernels that the tests of `kspy replay --with` and `kspy extract` edit. The mock cannot run their code,
// so it looks in the image for signs of each edit.
#include <sys/mman.h>

#include <cmath>

#include "mock.h"

namespace {

constexpr Result kIllegalAddress = 700;

bool has(const KernelNodeParams& launch, std::string_view sign) {
  return kspy::binary::has_text(image_of(launch.function->module), sign);
}

bool is_mapped(const void* address) {
  return msync(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) / 4096 * 4096), 1,
               MS_ASYNC) == 0;
}

// A flaw is a kernel of that name beside it: see tests/cli/test_kernel_edits.py.
void scaled(const KernelNodeParams& launch) {
  auto* in = argument<float*>(launch, 0);
  auto* out = argument<float*>(launch, 1);
  const int count = std::min(argument<int>(launch, 2), static_cast<int>(launch.grid.x * launch.block.x));
  if (!is_mapped(in) || has(launch, "flaw_faults") ||
      (has(launch, "flaw_needs_shared") && launch.shared_bytes < 1024)) {
    kernel_fault = kIllegalAddress;
    return;
  }
  static int runs = 0;
  const float error = has(launch, "flaw_close")    ? 1e-6F
                      : has(launch, "flaw_varies") ? 1e-6F * static_cast<float>(++runs % 7)
                                                   : 0;
  for (int at = 0; at < count; ++at) out[at] = in[at] * argument<float>(launch, 3) * (1 + error);
  if (has(launch, "flaw_wrong")) out[1] += 0.25F, out[2] += 0.5F;
  if (has(launch, "flaw_nan")) out[3] = NAN;
  if (has(launch, "flaw_writes_input")) in[0] = 7;
  if (has(launch, "flaw_overruns")) out[count + 1] = 0;
  if (has(launch, "flaw_underruns")) out[-1] = 0;
  if (has(launch, "flaw_slow")) kernel_slowness = 2;
}

// Adds 1 to the bits of each element.
void nudge(const KernelNodeParams& launch) {
  auto* data = argument<unsigned char*>(launch, 0);
  for (int at = 0; at < argument<int>(launch, 1); ++at)
    data[at * argument<int>(launch, 2)] += has(launch, "flaw_close") ? 2 : 1;
}

// tests/gpu/workloads/triton_rms.py, by the PTX that its cubin keeps.
void rmsnorm(const KernelNodeParams& launch) {
  const auto* weights = argument<const float*>(launch, 1);
  const int stride = argument<int>(launch, 3), columns = argument<int>(launch, 4);
  const float eps = argument<float>(launch, 5) * (has(launch, "sqrt.rn") ? 1.01F : 1);
  for (unsigned row = 0; row < launch.grid.x; ++row) {
    const float* x = argument<const float*>(launch, 0) + row * stride;
    float* y = argument<float*>(launch, 2) + row * stride;
    float sum = 0;
    for (int at = 0; at < columns; ++at) sum += x[at] * x[at];
    const float scale =
        1 / std::sqrt(sum / static_cast<float>(has(launch, "cvt.rn.f32.s32") ? columns : 1024) + eps);
    for (int at = 0; at < columns; ++at) y[at] = x[at] * scale * weights[at];
  }
}

}  // namespace

float kernel_slowness = 1;

void run_edited_kernel(const KernelNodeParams& launch) {
  const std::string& name = launch.function->name;
  kernel_slowness = 1;
  if (kspy::binary::has_text(name, "scaled")) scaled(launch);
  if (kspy::binary::has_text(name, "nudge")) nudge(launch);
  if (name == "rmsnorm") rmsnorm(launch);
}
