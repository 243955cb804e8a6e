// What nvcc declares by itself, as far as clang-tidy needs it to read a .cu file as C++.
#pragma once

#include <cuda_runtime.h>

extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
template <typename T>
T atomicAdd(T* address, T value);
template <typename T>
T atomicMax(T* address, T value);
int max(int a, int b);
int atomicCAS(int* address, int expected, int value);

// lint.sh puts a call of this in the place of each launch's chevrons.
void configure_launch(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr);

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#define __launch_bounds__(...)
void __trap();
void __nanosleep(unsigned nanoseconds);
void __syncthreads();
int __syncthreads_or(int);
long long clock64();
void __threadfence_system();
int __any_sync(unsigned lanes, int predicate);
template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int distance);
template <typename T>
T __ldcg(const T* address);
// NOLINTEND(bugprone-reserved-identifier)
template <typename T>
cudaError_t cudaFuncSetAttribute(T* kernel, cudaFuncAttribute attribute, int value);
template <typename T>
T tex1Dfetch(cudaTextureObject_t texture, int index);
template <typename T>
cudaError_t cudaGetSymbolAddress(void** address, const T& symbol);
template <typename T>
cudaError_t cudaMemcpyToSymbol(const T& symbol, const void* source, size_t size, size_t offset = 0);
