// A stand-in for libcuda.so.1 that runs only the kernels of kernels.cpp. It loads real nvcc output, and where
// the tests depend on a behaviour, the same tests check it against the real driver.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "binary/bytes.h"
#include "tool.h"

// cuda.h is left out: it renames the functions whose every version is defined here.
using Result = int;
constexpr Result kInvalidValue = 1;
constexpr Result kInvalidHandle = 400;
constexpr Result kNotFound = 500;
constexpr Result kNotReady = 600;

struct Module;

struct Function {
  Module* module = nullptr;
  std::string name;
  std::vector<kspy::binary::Param> params;
  bool is_kernel = false;  // A CUkernel, and not a CUfunction.
  bool has_layout = false;
  std::array<int, 16> attributes{0, 0, 0, 0, 32};  // The fifth is its registers.
};

struct Dimensions {
  unsigned x, y, z;
};

inline bool is_traced() {
  return std::getenv("KSPY_COLLECTOR") != nullptr || std::getenv("LD_PRELOAD") != nullptr;
}

struct KernelNodeParams {
  Function* function;
  Dimensions grid;
  Dimensions block;
  unsigned shared_bytes;
  void** params;
  void** extra;
  Function* kernel;
  void* context;
};

struct Fill {
  char* to;
  std::size_t pitch;
  unsigned value;
  unsigned element_size;
  std::size_t width;
  std::size_t rows;
};

struct Graph;
struct Node;

struct Stream {
  std::uint64_t id = 0;
  Graph* capture = nullptr;
  Node* last_captured = nullptr;
  bool is_apart = false;  // It is non-blocking and has had no launch, so no kernel can hold it up.
  unsigned flags = 0;
};

[[noreturn]] void forbidden(const char* name);

template <typename T>
T argument(const KernelNodeParams& launch, std::size_t index) {
  T value;
  std::memcpy(&value,
              launch.params != nullptr
                  ? launch.params[index]
                  : static_cast<char*>(launch.extra[1]) + launch.function->params[index].offset,
              sizeof(T));
  return value;
}

void fill(const Fill& it);
extern Result kernel_fault;
// What the kernel would end with now: 0, a fault, or kNotReady if it would go on.
Result outcome_of(const KernelNodeParams& launch);
void run_kernel(const KernelNodeParams& launch);
// False unless it is one of those that kspy adds for --locate and --check-finite.
bool run_probe(const KernelNodeParams& launch);
void run_edited_kernel(const KernelNodeParams& launch);
extern float kernel_slowness;  // How many times as long as usual the last kernel took.
void queue_kernel(const Stream& stream, const KernelNodeParams& launch);
void queue_graph(const Stream& stream, const Graph& executable);

// It is tried again at each later call, until it returns true.
using Work = std::function<bool()>;
void enqueue(const Stream& stream, Work work);
bool is_held_up(const Stream& stream);
// For these two, null stands for all streams.
Result query(const Stream* stream);
Result synchronize(const Stream* stream);
Result known_fault();
void reset_streams();

// Each has 4 bytes, and starts as zero.
void* variable_of(Module* module, const std::string& name);
std::string_view image_of(const Module* module);
void capture_fill(Stream& stream, const Fill& it);
void capture_launch(Stream& stream, const KernelNodeParams& launch);

// The null handle and the two special ones stand for default streams.
Stream& stream_of(Stream* handle);
