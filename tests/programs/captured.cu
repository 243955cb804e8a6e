// Kernels for captures and replays. The mock driver does the work of each, in mock/kernels.cpp.
struct Table {
  float** rows;
  int count;
};

extern "C" {

__constant__ float factor = 1;
__device__ int calls;

__global__ void scale_and_count(float* data, int count) {
  for (int at = 0; at < count; ++at) data[at] = data[at] * factor + static_cast<float>(calls);
  ++calls;
}

// It reaches memory that none of its arguments points into.
__global__ void add_rows(Table table) {
  for (int row = 1; row < table.count; ++row) *table.rows[0] += *table.rows[row];
}

// Stands for a kernel whose result depends on the order of its atomics.
__global__ void read_clock(unsigned long long* out) {
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*out));
}

__global__ void takes_texture(unsigned long long /*texture*/) {}
}
