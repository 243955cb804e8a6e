// Kernels for `kspy kernels` and `kspy show`. The tests look for some of these lines by their text.
#include "helpers.cuh"

template <typename T>
__global__ void axpy(int count, T factor, const T* x, T* y) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) y[index] += factor * x[index];
}
template __global__ void axpy(int, float, const float*, float*);
template __global__ void axpy(int, double, const double*, double*);

__global__ void axpy_strided(float* y, int stride) { y[threadIdx.x * stride] = 1; }

namespace ns {

template <unsigned Size, bool Reverse, typename T = unsigned>
__global__ void tile(T* data) {
  __shared__ T staged[Size];  // NOLINT(modernize-avoid-c-arrays): shared memory is declared so.
  staged[threadIdx.x] = data[threadIdx.x];
  asm volatile("bar.sync 0;" ::: "memory");
  data[threadIdx.x] = staged[Reverse ? Size - 1 - threadIdx.x : 0];
}
template __global__ void tile<32, true>(unsigned*);
template __global__ void tile<64, false>(unsigned*);

}  // namespace ns

__device__ __attribute__((noinline)) float halved(float value) { return value / 2; }

extern "C" __global__ void powers(float* data) {
  const float value = data[threadIdx.x];
  data[threadIdx.x] = cubed(value);
  data[threadIdx.x + 32] = halved(value);
}
