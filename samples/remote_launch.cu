// What a remote backend does before it sends a launch to another machine: it turns a kernel's address and its
// arguments into a symbol, an image and bytes. It needs no GPU.
#include <cstdio>
#include <kspy/kspy.hpp>

template <typename T>
__global__ void axpy(int count, T a, const T* x, T* y) {
  const int at = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (at < count) y[at] += a * x[at];
}

int main() {
  // Addresses on the other machine's GPU.
  const auto* x = reinterpret_cast<const float*>(0x7f3a10000000);
  auto* y = reinterpret_cast<float*>(0x7f3a10001000);

  const kspy::TypedKernel kernel(&axpy<float>);
  const std::vector<std::byte> packed = kernel.pack(1000, 2.5, x, y);

  std::printf("symbol     %s\nsignature  %s\nimage      %zu bytes\n", kernel->symbol, kernel->signature,
              kernel->image_size);
  for (std::size_t index = 0; index < kernel->param_count; ++index) {
    const kspy_param& param = kernel->params[index];
    std::printf("at %-7u %-13s", param.offset, param.type);
    for (std::size_t at = param.offset; at < param.offset + param.size; ++at)
      std::printf(" %02x", static_cast<unsigned>(packed[at]));
    std::printf("\n");
  }
}
