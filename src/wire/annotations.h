// The events that say more about a launch: the GEMM that it is part of, who made it, and how long it ran.
#pragma once

#include "wire/events.h"

namespace kspy::wire {

enum class Batching : std::uint8_t {
  kNone,
  kStrided,
  kPointerArrays,
  kGrouped,  // Pointer arrays, of matrices that each have their own sizes.
  kUnknown,
};

// The numbers are cuBLAS's: types are cudaDataType, `operation` is cublasOperation_t, `order` is
// cublasLtOrder_t.
struct GemmMatrix {
  std::uint64_t address = 0;
  std::int64_t leading = 0;
  std::int64_t batch_stride = 0;
  std::int16_t type = 0;
  std::uint8_t operation = 0;
  std::uint8_t order = 0;
  Batching batching = Batching::kNone;
  std::uint8_t is_planar = 0;  // The imaginary parts lie apart from the real ones.
};

// In the order of cuBLASLt's attributes.
enum ScaledMatrix : std::uint8_t { kScaleA, kScaleB, kScaleC, kScaleD, kScaleCount };

struct GemmScale {
  std::uint64_t address = 0;
  std::int32_t mode = 0;  // cublasLtMatmulMatrixScale_t
};

enum class Factor : std::uint8_t { kUnknown, kOnHost, kOnDevice, kDeviceVector };

// The value if it is on the host, and its address otherwise.
struct GemmFactor {
  alignas(8) std::array<std::byte, 16> bytes{};
  std::int64_t batch_stride = 0;
  Factor place = Factor::kUnknown;
};

// One call of cuBLAS's GEMM family, in cuBLAS's own column-major terms: D = alpha op(A) op(B) + beta C.
struct GemmEvent {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t batch = 1;
  GemmMatrix a, b, c, d, bias;
  GemmFactor alpha, beta;
  std::array<GemmScale, kScaleCount> scales{};
  std::uint64_t auxiliary = 0;  // Where the epilogue reads or writes its auxiliary matrix.
  std::uint32_t tid = 0;
  std::uint32_t epilogue = 1;
  std::int16_t factor_type = 0;
  std::int16_t compute_type = 0;  // cublasComputeType_t, or 0 where the call does not name one.
};

// Under --check-finite, the thread's GEMM has launched its last kernel.
struct GemmEndEvent {
  std::uint32_t tid;
};

// Under --tensors, the program has given cuBLAS this memory to work in.
struct WorkspaceEvent {
  std::uint64_t address;
  std::uint64_t size;
};

constexpr std::uint64_t kNoStack = 0;
constexpr std::size_t kMaxFrames = 256;
constexpr std::size_t kMaxRanges = 64;
constexpr std::size_t kMaxRangeNameBytes = 200;
constexpr std::size_t kMaxDomainBytes = 64;
constexpr std::size_t kMaxOperatorNameBytes = 8192;  // Of all that are nested.
constexpr std::size_t kMaxShapeWords = 2048;

// Defines a stack's key. Its frames follow, innermost first.
struct StackEvent {
  std::uint64_t key;
  std::uint32_t frame_count;
  std::uint8_t is_python;
  std::uint8_t is_truncated;
  // The process has forgotten the earlier keys. Only threads that were about to use one still may.
  std::uint8_t starts_generation;
};

// Followed by the two texts. A native frame has no function, and its file is its library.
struct FrameHeader {
  std::uint64_t place;  // A line, or a return address as the library's own headers count. 0 if unknown.
  std::uint32_t file_size;
  std::uint32_t function_size;
};

enum class Occasion : std::uint8_t {
  kLaunch,
  kBackwardLaunch,  // By one of the threads to which PyTorch gives the work of a backward pass.
  kBackwardBegins,  // The thread is about to wait for those.
  kBackwardEnds,
  kThreadEnds,
};

// Holds for the thread's launches until its next one. The four parts follow, in this order.
struct OriginEvent {
  std::uint64_t stack;
  std::uint32_t tid;
  Occasion occasion;
  std::uint8_t has_shapes;
  std::uint16_t shape_words;          // For each input of the innermost operator, its rank and its sizes.
  std::uint16_t process_range_bytes;  // For each range, its domain and its name. Each text ends with a NUL.
  std::uint16_t thread_range_bytes;
  std::uint16_t operator_bytes;  // Their names, outermost first.
};

// The node into which a graph capture has turned the thread's latest launch.
struct GraphCaptureEvent {
  std::uint64_t node;
  std::uint32_t tid;
};

enum class TimingState : std::uint8_t {
  kNotStarted,
  kRunning,
  kNoCupti,
  kRefused,
  kTaken,  // By another tool, or by the program's own profiler.
  kExited,
};

// When the state is no longer kRunning, every time that will come has come.
struct TimingEvent {
  TimingState state;
  std::int32_t status;  // CUPTI's, if it refused.
};

// CUPTI's number for the thread's latest launch of a kernel or a graph.
struct CorrelationEvent {
  std::uint32_t tid;
  std::uint32_t correlation;
};

// The driver runs copies of a graph's nodes, and CUPTI names those.
struct NodeCopyEvent {
  std::uint64_t original;
  std::uint64_t copy_id;
};

// A kTimes event is a 64-bit count, and that many of these.
struct KernelTime {
  std::int64_t start_ns;  // On the monotonic clock.
  std::int64_t duration_ns;
  std::uint64_t node_id;    // 0 outside a graph.
  std::uint64_t name_hash;  // In a graph, std::hash of its symbol.
  std::uint32_t correlation;
  std::uint32_t grid_x;
  std::uint32_t block_x;

  bool operator==(const KernelTime&) const = default;
};

}  // namespace kspy::wire
