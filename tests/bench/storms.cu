// The loop of launch_storm, and variations of it. Usage: storms [libtracing_switch.so]
// It prints its pid. Then for each line on stdin, which is launch_storm, threads, large, changing or graph,
// it prints the median host time of one launch or replay in ns. With the switch it takes turns, and prints
// the medians with tracing on and off.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

struct Page {
  std::array<char, 4096> bytes;
};

__global__ void axpy(int n, float a, const float* x, float* y) {
  if (static_cast<int>(threadIdx.x) < n) y[threadIdx.x] += a * x[threadIdx.x];
}
__global__ void large(Page /*page*/) {}

namespace {

float* numbers = nullptr;
constexpr int kBatch = 500;  // Below the driver's queue depth, so the host never waits for the GPU.

template <typename Launch>
double time_batch(int count, cudaStream_t stream, Launch launch) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; ++i) launch();
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
  cudaStreamSynchronize(stream);
  return took.count() / count;
}

double time_small(int count, cudaStream_t stream) {
  return time_batch(count, stream, [&] { axpy<<<1, 32, 0, stream>>>(32, 1, numbers, numbers + 32); });
}

double time_threads(const std::array<cudaStream_t, 4>& streams) {
  std::array<double, 4> times{};
  std::vector<std::thread> threads;
  threads.reserve(streams.size());
  for (std::size_t at = 0; at < streams.size(); ++at) {
    threads.emplace_back([&, at] {
      time_small(10, streams[at]);
      times[at] = time_small(kBatch, streams[at]);
    });
  }
  for (std::thread& thread : threads) thread.join();
  return (times[0] + times[1] + times[2] + times[3]) / 4;
}

cudaGraphExec_t thousand_kernels(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  for (int i = 0; i < 1000; ++i) axpy<<<1, 32, 0, stream>>>(i % 32, 1, numbers, numbers + 32);
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&executable, graph);
  return executable;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  std::array<cudaStream_t, 4> streams{};
  for (cudaStream_t& each : streams) cudaStreamCreate(&each);
  cudaStream_t stream = streams[0];
  cudaMalloc(&numbers, 256);
  std::string kind;
  cudaGraphExec_t graph = nullptr;
  std::array<Page, 2> pages{};
  pages[0].bytes.fill(1);
  pages[1].bytes.fill(2);
  unsigned turn = 0;
  // Like launch_storm, the first changes one value in each launch. The second changes every byte.
  const auto launch_large = [&] {
    pages[0].bytes[1000] = static_cast<char>(++turn);
    large<<<1, 32, 0, stream>>>(pages[0]);
  };
  const auto launch_changing = [&] { large<<<1, 32, 0, stream>>>(pages[++turn % 2]); };
  const auto measure = [&] {
    if (kind == "threads") return time_threads(streams);
    if (kind == "large") return time_batch(100, stream, launch_large);
    if (kind == "changing") return time_batch(100, stream, launch_changing);
    if (kind == "graph") return time_batch(1, stream, [&] { cudaGraphLaunch(graph, stream); });
    return time_small(kBatch, nullptr);
  };

  auto* toggle =
      reinterpret_cast<void (*)()>(argc > 1 ? dlsym(dlopen(argv[1], RTLD_NOW), "switch_tracing") : nullptr);
  time_threads(streams);
  std::printf("%d\n", getpid());
  while (std::fflush(stdout) == 0 && std::cin >> kind) {
    // Not sooner: once a program has captured a graph, each launch costs kspy one more question.
    if (kind == "graph" && graph == nullptr) graph = thousand_kernels(stream);
    std::array<std::vector<double>, 2> times;
    for (int round = 0; round < (kind == "threads" ? 4 : 10) * argc; ++round) {
      times[round % argc].push_back(measure());
      if (toggle != nullptr) toggle();
    }
    std::printf("%.0f %.0f\n", median(times[0]), median(times[argc - 1]));
  }
  return cudaGetLastError() != cudaSuccess ? 1 : 0;
}
