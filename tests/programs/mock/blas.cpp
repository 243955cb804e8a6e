// A stand-in for cuBLAS's single-precision products. Each launches two kernels, as a split one does.
// cuBLASLt's descriptors need no GPU, so the tests make them with the real library.
#include <array>
#include <cstdint>

#include "mock.h"

extern "C" Result cuModuleLoadData(Module**, const void*);
extern "C" Result cuModuleGetFunction(Function**, Module*, const char*);
extern "C" Result cuLaunchKernel(Function*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                 unsigned, Stream*, void**, void**);

namespace {

struct Handle {
  Function* kernel = nullptr;
  Stream* stream = nullptr;
  int pointer_mode = 0;
  Function* split_kernel = nullptr;  // It takes a place in the workspace, and the result.
  char* workspace = nullptr;
};

struct Matrix {
  const float* values;
  int operation;
  std::int64_t leading;

  float at(std::int64_t row, std::int64_t column) const {
    return operation == 0 ? values[row + column * leading] : values[column + row * leading];
  }
};

void multiply(std::int64_t m, std::int64_t n, std::int64_t k, float alpha, Matrix a, Matrix b, float beta,
              float* c, std::int64_t ldc) {
  for (std::int64_t cell = 0; cell < m * n; ++cell) {
    float sum = 0;
    for (std::int64_t inner = 0; inner < k; ++inner) sum += a.at(cell % m, inner) * b.at(inner, cell / m);
    float& out = c[cell % m + cell / m * ldc];
    out = alpha * sum + (beta != 0 ? beta * out : 0);
  }
}

int launch_two(const Handle& handle) {
  for (int kernel = 0; kernel < 2; ++kernel)
    cuLaunchKernel(handle.kernel, 1, 1, 1, 1, 1, 1, 0, handle.stream, nullptr, nullptr);
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
  Module* module = nullptr;
  cuModuleLoadData(&module, ".version 8.0 .entry nameless_product() {}");
  return cuModuleGetFunction(&(*handle = new Handle())->kernel, module, "nameless_product");
}
int cublasSetStream_v2(Handle* handle, Stream* stream) { return handle->stream = stream, 0; }
int cublasGetStream_v2(const Handle* handle, Stream** stream) { return *stream = handle->stream, 0; }
int cublasSetPointerMode_v2(Handle* handle, int mode) { return handle->pointer_mode = mode, 0; }
int cublasGetPointerMode_v2(const Handle* handle, int* mode) { return *mode = handle->pointer_mode, 0; }

int cublasSetWorkspace_v2(Handle* handle, char* workspace, std::size_t) {
  Module* module = nullptr;
  cuModuleLoadData(&module, ".version 8.0 .entry split_product(.param .u64 a, .param .u64 b) {}");
  handle->workspace = workspace;
  return cuModuleGetFunction(&handle->split_kernel, module, "split_product");
}

int cublasSgemmStridedBatched(const Handle* handle, int op_a, int op_b, int m, int n, int k,
                              const float* alpha, const float* a, int lda, std::int64_t stride_a,
                              const float* b, int ldb, std::int64_t stride_b, const float* beta, float* c,
                              int ldc, std::int64_t stride_c, int batch) {
  for (int at = 0; at < batch; ++at) {
    multiply(m, n, k, *alpha, {a + at * stride_a, op_a, lda}, {b + at * stride_b, op_b, ldb}, *beta,
             c + at * stride_c, ldc);
  }
  return launch_two(*handle);
}

int cublasSgemmBatched(const Handle* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                       const float* const* a, int lda, const float* const* b, int ldb, const float* beta,
                       float* const* c, int ldc, int batch) {
  for (int at = 0; at < batch; ++at)
    multiply(m, n, k, *alpha, {a[at], op_a, lda}, {b[at], op_b, ldb}, *beta, c[at], ldc);
  return launch_two(*handle);
}

int cublasSgemm_v2_64(const Handle* handle, int op_a, int op_b, std::int64_t m, std::int64_t n,
                      std::int64_t k, const float* alpha, const float* a, std::int64_t lda, const float* b,
                      std::int64_t ldb, const float* beta, float* c, std::int64_t ldc) {
  multiply(m, n, k, *alpha, {a, op_a, lda}, {b, op_b, ldb}, *beta, c, ldc);
  if (handle->workspace == nullptr) return launch_two(*handle);
  char* place = handle->workspace + 32;
  std::array<void*, 2> params = {static_cast<void*>(&place), static_cast<void*>(&c)};
  return cuLaunchKernel(handle->split_kernel, 1, 1, 1, 1, 1, 1, 0, handle->stream, params.data(), nullptr);
}

int cublasSgemm_v2(const Handle* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                   const float* a, int lda, const float* b, int ldb, const float* beta, float* c, int ldc) {
  return cublasSgemm_v2_64(handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

// These two compute nothing, so the handle is the only argument that they take.
int cublasSgemmGroupedBatched(const Handle* handle) { return launch_two(*handle); }
int cublasLtMatmul(const Handle* handle) { return launch_two(*handle); }
}
