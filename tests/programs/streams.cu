// Kernels for the tests of --check. It has to work out from their code which memory they touch.
#include <cuda/atomic>

__device__ int thread_index() { return static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x); }

__global__ void produce(float* out, int count) {
  if (thread_index() < count) out[thread_index()] = 1;
}

__global__ void consume(const float* in, float* out, int count) {
  if (thread_index() < count) out[thread_index()] = in[thread_index()];
}

// The signature does not say that it only reads `in`.
__global__ void consume_plainly(float* in, float* out,
                                int count) {  // NOLINT(readability-non-const-parameter)
  if (thread_index() < count) out[thread_index()] = 2 * in[thread_index()];
}

__global__ void produce_slowly(float* out, int count) {
  constexpr long long kCycles = 1000;
  for (const long long start = clock64(); clock64() - start < kCycles;) {
  }
  if (thread_index() < count) out[thread_index()] = 1;
}

__global__ void produce_in_strides(float* out, int count) {
  for (int index = thread_index(); index < count; index += static_cast<int>(gridDim.x * blockDim.x))
    out[index] = 1;
}

__global__ void add_one(float* data, int offset) { data[offset + thread_index()] += 1; }

// A block for each row.
__global__ void fill_columns(float* matrix, int width, int first) {
  matrix[blockIdx.x * width + first + threadIdx.x] = 1;
}

__global__ void scatter(float* out, const int* indices) { out[indices[thread_index()]] = 1; }

__global__ void copy_positive(const float* in, float* out) {
  if (in[thread_index()] > 0) out[thread_index()] = in[thread_index()];
}

__global__ void tally(unsigned* counter) { atomicAdd(counter, 1U); }

__global__ void ignore_first(float* /*unused*/, float* out) { out[thread_index()] = 1; }

// Its name does not say that it takes a pointer.
extern "C" __global__ void produce_in_c(float* out) { out[thread_index()] = 1; }

struct Span {
  int size;
  float* data;
};

__global__ void produce_span(Span span) {
  if (thread_index() < span.size) span.data[thread_index()] = 1;
}

__global__ void fill_masked(float* matrix, unsigned first, unsigned end) {
  if (threadIdx.x >= first && threadIdx.x < end) matrix[thread_index()] = 1;
}

// Two blocks read each half of a row.
__global__ void read_left_twice(const float* matrix, float* out) {
  out[thread_index()] = matrix[blockIdx.x / 2 * 2 * blockDim.x + threadIdx.x];
}

__global__ void consume_on_flag(const volatile int* flag, const float* in, float* out) {
  while (*flag == 0) {
  }
  out[thread_index()] = in[thread_index()];
}

__global__ void await_flag(int* flag) {
  while (atomicCAS(flag, 1, 0) != 1) {
  }
}

__global__ void await_atomic(int* flag) { cuda::atomic_ref<int, cuda::thread_scope_device>(*flag).wait(0); }

__device__ volatile int is_ready;

__global__ void await_variable() {
  while (is_ready == 0) {
  }
}

__global__ void raise_flag(volatile int* flag) { *flag = 1; }

// Its loop waits for no one.
__global__ void update_by_swap(int* greatest) {
  for (int seen = *greatest, expected = ~seen; expected != seen;) {
    expected = seen;
    seen = atomicCAS(greatest, expected, max(expected, thread_index()));
  }
}

__global__ void add_up(const float* begin, const float* end, float* sum) {
  if (begin + thread_index() < end) atomicAdd(sum, begin[thread_index()]);
}

__global__ void add(const float* left, const float* right, float* out, int count) {
  if (thread_index() < count) out[thread_index()] = left[thread_index()] + right[thread_index()];
}

__global__ void fill_own(float* out, const int* owners, int owner, int count) {
  if (thread_index() < count && owners[thread_index()] == owner) out[thread_index()] = 1;
}

__global__ void fill_backwards(float* end) { end[-1 - thread_index()] = 1; }

__global__ void fill_from_last(float* end, int count) {
  if (thread_index() < count) *(end - 1 - thread_index()) = 1;
}

__global__ void add_bias(float* out, const float* bias, bool has_bias) {
  out[thread_index()] += has_bias ? bias[thread_index()] : 1;
}

__global__ void blend(float* out, const float* old, float beta) {
  out[thread_index()] = beta != 0 ? beta * old[thread_index()] : 1;
}

__global__ void consume_if_flag(const volatile int* flag, const float* in, float* out) {
  if (*flag != 0) out[thread_index()] = in[thread_index()];
}

__global__ void consume_if_atomic(int* flag, const float* in, float* out) {
  if (atomicAdd(flag, 0) != 0) out[thread_index()] = in[thread_index()];
}

__global__ void consume_past_cache(const float* in, float* out) {
  out[thread_index()] = __ldcg(in + thread_index());
}

__global__ void shift(const float* in, float* out, int offset) {
  out[thread_index()] = in[thread_index() + offset];
}

__global__ void subtract_neighbour(const float* in, float* out) {
  if (thread_index() > 0) out[thread_index()] = in[thread_index()] - in[thread_index() - 1];
}
