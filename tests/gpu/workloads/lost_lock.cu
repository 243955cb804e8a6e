// A kernel waits for a lock that is never released, until a watchdog ends the program. With an argument, the
// lock is free.
#include <unistd.h>

__global__ void wait_for_lock(int* lock) {
  while (atomicCAS(lock, 0, 1) != 0) __nanosleep(1000);
}

__global__ void set(int* word, int value) { *word = value; }

int main(int count, char**) {
  int* words = nullptr;
  cudaMalloc(&words, 2 * sizeof(int));
  set<<<1, 1>>>(words, count > 1 ? 0 : 1);
  cudaDeviceSynchronize();
  alarm(2);
  wait_for_lock<<<1, 1>>>(words);
  for (int value = 1; value < 4; ++value) set<<<1, 1>>>(words + 1, value);
  const cudaError_t status = cudaDeviceSynchronize();
  alarm(0);
  return status;
}
