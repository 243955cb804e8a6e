// Five launches that CUDA refuses. Given the most threads that fit, it makes their fixed twins instead.
#include <cstdio>
#include <cstdlib>

constexpr int kHeld = 100;

// The values stay in registers, since each round needs them all.
__global__ void hungry(float* data, int rounds) {
  float held[kHeld];  // NOLINT(modernize-avoid-c-arrays): std::array is not for device code.
#pragma unroll
  for (int at = 0; at < kHeld; ++at) held[at] = data[at * blockDim.x + threadIdx.x];
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int at = 0; at < kHeld; ++at) held[at] += held[(at + 1) % kHeld] * static_cast<float>(round);
  }
#pragma unroll
  for (int at = 0; at < kHeld; ++at) data[at * blockDim.x + threadIdx.x] = held[at];
}

__global__ void __launch_bounds__(128) narrow() {}

void show_status() { std::puts(cudaGetErrorName(cudaGetLastError())); }

int main(int argc, char** argv) {
  const bool is_fixed = argc > 1;
  const int fitting = is_fixed ? std::atoi(argv[1]) : 0;
  float* data = nullptr;
  cudaMalloc(&data, kHeld * 1024 * sizeof *data);
  hungry<<<1, is_fixed ? fitting : 1024>>>(data, 1);
  show_status();
  hungry<<<2, is_fixed ? fitting : 2048>>>(data, 2);
  show_status();
  hungry<<<is_fixed ? 1 : 0, 32>>>(data, 3);
  show_status();
  cudaFuncSetAttribute(hungry, cudaFuncAttributeMaxDynamicSharedMemorySize, is_fixed ? 100'000 : 70'000);
  hungry<<<1, 32, 100'000>>>(data, 4);
  show_status();
  narrow<<<1, is_fixed ? 128 : 256>>>();
  show_status();
  cudaDeviceSynchronize();
}
