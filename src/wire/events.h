// What the traced process tells the collector. Events are raw facts in native byte order: both
// sides come from one build, which the handshake checks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "base/system.h"
#include "wire/pinned.h"

namespace kspy::wire {

using Bytes = std::span<const std::byte>;

enum class EventKind : std::uint8_t {
  kLaunch = 1,    // LaunchEvent, then the parameter bytes
  kGraphLaunch,   // GraphLaunchEvent
  kReturn,        // ReturnEvent
  kPart,          // PartEvent, then a piece of an event that is too large for one slot
  kKernel,        // KernelEvent, then its Params, then its name
  kImageFile,     // ImageFileEvent, then the path
  kImageBytes,    // ImageBytesEvent, then a piece of the image
  kImageGone,     // ImageGoneEvent
  kGraph,         // GraphEvent
  kGraphNode,     // GraphNodeEvent, then what a kLaunch holds if the node is a kernel
  kDriver,        // DriverEvent
  kNotice,        // NoticeEvent, then its kind and its message
  kMemory,        // MemoryEvent
  kGemm,          // GemmEvent
  kGemmEnd,       // GemmEndEvent
  kWatch,         // WatchEvent
  kCompilation,   // CompilationEvent
  kImageLoader,   // As kImageFile, for the library that loaded an image from the heap
  kTransfer,      // TransferEvent
  kCall,          // CallEvent, then a word for each argument
  kSteer,         // SteerEvent, then the name of a mark
  kStack,         // StackEvent, then its frames
  kOrigin,        // OriginEvent, then its parts
  kGraphCapture,  // GraphCaptureEvent
  kTiming,        // TimingEvent
  kCorrelation,   // CorrelationEvent
  kNodeCopy,      // NodeCopyEvent
  kTimes,         // A count, then KernelTimes
  kPadding,       // Nothing. See RingWriter::pad.
  kLoadFailure,   // LoadFailureEvent
  kScope,         // ScopeEvent, then its parts. This and the next three are in tensors.h.
  kOutputs,       // OutputsEvent, then values
  kForward,       // ForwardEvent, then a layer
  kTensorName,    // TensorNameEvent, then a value, then the name
  kImageTriton,   // TritonEvent, then Python's values. It is in triton.h.
  kXlaText,       // XlaTextEvent, then the text. This and the next two are in xla.h.
  kXlaScope,      // XlaScopeEvent, then XlaRanges
  kXlaNode,       // XlaNodeEvent
  kWorkspace,     // WorkspaceEvent
  kLimits,        // LimitsEvent
  kWait,          // WaitEvent. This and the next six are in waits.h.
  kWaitEnd,       // WaitEndEvent
  kFault,         // FaultEvent
  kStream,        // StreamEvent
  kClosing,       // ClosingEvent
  kOrder,         // OrderEvent
  kEdges,         // EdgesEvent, then the handles of the nodes that it depends on
  kEnd,           // No event has this kind. It stays last, so that SlotWord can check that every kind fits.
};

enum class Api : std::uint8_t {
  kCudaLaunchKernel,
  kCudaLaunchKernelExC,
  kCudaLaunchCooperativeKernel,
  kCuLaunchKernel,
  kCuLaunchKernelEx,
  kCuLaunchCooperativeKernel,
  kCuGraphLaunch,
};

constexpr bool is_runtime(Api api) { return api < Api::kCuLaunchKernel; }

// CUDA allows 32,764 bytes of parameters, which alignment can push back a little.
constexpr std::uint32_t kMaxParamBytes = 33 * 1024;
constexpr std::size_t kMaxMessageBytes = std::size_t{16} << 20;
constexpr std::uint64_t kMaxImageBytes = std::uint64_t{1} << 30;

constexpr std::uint64_t kUnknownStream = ~std::uint64_t{0};
constexpr std::int16_t kUnknownDevice = -1;
constexpr std::uint32_t kUnknownKernel = 0;
constexpr std::uint32_t kUnknownImage = 0;

// Statuses are CUDA's own codes, which are far below these.
constexpr std::uint16_t kStatusSuperseded = 0x7FFF;  // The thread's next launch event retells this call.
constexpr std::uint16_t kStatusUnfinished = 0x7FFE;
constexpr std::uint16_t kStatusOutOfRange = 0x7FFD;

// The time-stamp counter costs half of clock_gettime, but only the kernel knows whether to trust it.
enum class TickSource : std::uint32_t { kMonotonic, kTsc };

inline std::uint64_t read_ticks(TickSource source) {
  return source == TickSource::kTsc ? __builtin_ia32_rdtsc() : static_cast<std::uint64_t>(now_ns());
}

// Only known under `records_order`. The legacy stream and the blocking ones wait for each other.
enum class StreamKind : std::uint8_t { kUnknown, kLegacy, kBlocking, kNonBlocking };

// Who made a call, when, and where its work was queued.
struct Call {
  std::uint64_t ticks;
  std::uint64_t stream;
  std::uint32_t tid;
  std::int16_t device;
  Api api;
  std::uint8_t capturing : 4;
  StreamKind stream_kind : 4;
};

enum LaunchFlag : std::uint8_t {
  kCooperative = 1,
  kHasPriority = 2,
  kProgrammatic = 4,
  kDeviceUpdatable = 8,
  kInGemm = 16,  // Made inside the GEMM that this thread announced last.
};

struct Shape {
  std::array<std::uint32_t, 3> grid;
  std::array<std::uint32_t, 3> block;
  std::array<std::uint32_t, 3> cluster;  // Zero when the launch names none.
  std::uint32_t shared_bytes;
  std::int32_t priority;
};

enum class Arguments : std::uint8_t {
  kCopied,
  kNoLayout,
  kNotPassed,      // Neither kernelParams nor extra, or a null entry in them.
  kShortBuffer,    // extra held fewer bytes than the kernel takes.
  kNeverFinished,  // The thread died while it copied them.
};

struct LaunchEvent {
  Call call;
  Shape shape;
  std::uint32_t kernel;
  std::uint32_t param_bytes;
  std::uint8_t flags;
  Arguments arguments;
  std::uint8_t attribute_count = 0;  // Of the LaunchAttributes that follow the parameters.
};

// An attribute that has no place in Shape or among the flags.
struct LaunchAttribute {
  std::uint32_t id;
  std::array<std::uint32_t, 3> value;
};

struct GraphLaunchEvent {
  Call call;
  std::uint64_t graph;
};

// The result of a call whose slot the collector has already passed.
struct ReturnEvent {
  std::uint64_t position;
  std::uint16_t status;
};

// What the driver allows a launch that has just been refused. The launch's ReturnEvent follows.
struct LimitsEvent {
  static constexpr int kUntold = -1;
  using Three = std::array<int, 3>;

  std::uint64_t position;
  int status;
  int driver_version;
  int architecture;
  Three max_grid, max_block;
  int max_threads, max_registers, max_shared_bytes, multiprocessors;
  // The rest are the kernel's.
  Three required_cluster{};
  int registers = kUntold, static_shared_bytes = kUntold, kernel_max_threads = kUntold;
  int max_dynamic_shared_bytes = kUntold, needs_cluster = kUntold, non_portable_cluster = kUntold;
  int max_cluster_blocks = kUntold, blocks_per_multiprocessor = kUntold;
};

// The ring's reader joins the pieces again, so no handler sees one.
struct PartEvent {
  std::uint64_t first_position;  // Of the first piece. It tells apart the events of different threads.
  std::uint64_t offset;
  std::uint64_t total;
  EventKind kind;
};

struct Param {
  std::uint16_t offset;
  std::uint16_t size;
  friend bool operator==(const Param&, const Param&) = default;
};

enum class LayoutSource : std::uint8_t {
  kDriver,
  kRequested,  // The sender waits for a reply: the Params, as the image gives them.
  kNotYet,
};

// What each thread or block of a kernel takes. All are 0 if the driver did not say.
struct Resources {
  int registers;
  int static_shared_bytes;
  int local_bytes;
};

// Defines a kernel id, or defines it anew when the driver has reused the handle behind it.
struct KernelEvent {
  std::uint64_t handle;
  std::uint32_t id;
  std::uint32_t image;
  std::uint32_t request;
  std::uint32_t param_count;
  std::uint32_t name_size;
  std::uint16_t architecture;  // 90 for sm_90, or 0 if there is no device.
  LayoutSource source;
  std::uint8_t device_linked;  // Built with -rdc, as code that launches from the device must be.
  Resources resources;
};

struct FileIdentity {
  std::uint64_t inode;
  std::uint64_t size;
  std::int64_t modified_ns;
  friend bool operator==(const FileIdentity&, const FileIdentity&) = default;
};

inline FileIdentity identity_of(const struct stat& file) {
  return {file.st_ino, static_cast<std::uint64_t>(file.st_size),
          file.st_mtim.tv_sec * kSecond + file.st_mtim.tv_nsec};
}

struct ImageFileEvent {
  FileIdentity file;
  std::uint64_t offset;
  std::uint32_t id;
  std::uint32_t path_size;
};

struct ImageBytesEvent {
  std::uint64_t offset;
  std::uint64_t total;
  std::uint32_t id;
  std::uint32_t size;
};

struct ImageGoneEvent {
  std::uint32_t id;
};

// What NVRTC has compiled, as a series of parts. They travel as an image does, because they can be as large.
struct CompilationEvent {
  std::uint32_t image;
};

enum class PartKind : std::uint32_t {
  kVersion,
  kOption,
  kAddedOption,
  kSourceName,  // Each is followed by its kSourceText. The program comes before its headers.
  kSourceText,
  kPtx,
  kCubin,
};

struct PartHeader {
  PartKind kind;
  std::uint32_t size;
};

constexpr int kNoBinaryForGpu = 209;
constexpr int kUnsupportedPtxVersion = 222;

// The errors that blame the code, and not the call or the state of the driver.
constexpr bool is_load_failure(int status) {
  // Also: an invalid image, PTX or source, no JIT compiler or a disabled one, and failures of the file.
  constexpr std::array kFailures = {
      kNoBinaryForGpu, kUnsupportedPtxVersion, 200, 218, 300, 221, 223, 301, 302, 303};
  return std::ranges::count(kFailures, status) > 0;
}

// The errors that a running kernel can cause. The driver and the runtime number them alike.
constexpr bool is_fault(int status) {
  // Uncorrectable ECC and NVLink errors, a contained one, an illegal address, a timeout, an assert, the
  // hardware's five from 714 to 718, an unspecified failure, and a leak of tensor memory.
  constexpr std::array kFaults = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721};
  return std::ranges::count(kFaults, status) > 0;
}

// The driver has refused device code. Under lazy loading that comes to light when a kernel is looked up.
// Followed by the symbol of the kernel that was wanted and the path that was given, where there is one.
struct LoadFailureEvent {
  std::uint32_t image;
  std::uint32_t symbol_size;
  std::uint32_t path_size;
  std::int32_t driver_version;
  std::uint16_t status;
  std::uint16_t architecture;  // 0 if the thread has no device yet.
};

enum class GraphChange : std::uint8_t {
  kInstantiated,  // The GraphNodeEvents since the last change are the whole graph.
  kUpdated,       // They replace the contents of `node`, or of the whole graph if that is 0.
  kEnabled,
  kDisabled,
  kDestroyed,
};

struct GraphEvent {
  std::uint64_t graph;
  std::uint64_t node;
  GraphChange change;
  std::uint8_t device_launchable;
  // With kInstantiated. Its kKernel nodes have the node marks from `first_mark` on, in their order.
  Probing probing = Probing::kNotAsked;
  std::uint32_t first_mark = 0;
};

enum class NodeKind : std::uint8_t {
  kKernel,
  kChild,
  kConditional,
  kUnreadable,
  kTransfer,  // A Transfer follows the event.
  kOfUnknownType,
  kForeign,  // The node runs no kernel, and does something that `kspy replay` cannot.
};

// Nodes come in dependency order. A child graph's nodes follow it, one level deeper.
struct GraphNodeEvent {
  std::uint64_t graph;
  std::uint64_t node;
  std::uint32_t depth;
  NodeKind kind;
};

enum class MemoryChange : std::uint8_t {
  kDeviceAllocated,
  kHostAllocated,
  kTensorAllocated,
  kGraphAllocated,  // During a graph capture. The memory exists only while the graph says so.
  kFreed,
  kUnmapped,
  kTensorFreed,
  kFreeRefused,  // Takes back a kFreed or a kUnmapped.
  kContextGone,
  kMapped,
  kReservationFreed,
  kTensorCaptured,  // Allocated during a graph capture, and so from a graph's pool.
  kCaptureEnded,    // `size` counts its nodes. `address` is its CUgraph, or 0 if captures have overlapped.
  kInstantiated,    // `address` is the CUgraph, and `context` the executable.
  kExecutableGone,  // `context` is the executable.
  kForeign,         // It is no buffer, and so no freed one either.
};

struct MemoryEvent {
  std::uint64_t address;
  std::uint64_t size;  // Unknown for kFreed.
  MemoryChange change;
  // The context whose end frees the memory: 0 if it is mapped or pooled. For a tensor or a capture, the
  // stream.
  std::uint64_t context = 0;
  std::uint64_t stack = 0;  // These two only under `records_order`.
  std::uint32_t tid = 0;
};

struct TransferSide {
  std::uint64_t address = 0;
  std::uint64_t pitch = 0;
  std::uint64_t slice_pitch = 0;
  std::uint8_t is_host = 0;
  std::uint64_t array = 0;  // A CUarray, which has no address.
};

// A copy or a memset, in whichever of the driver's many forms.
struct Transfer {
  TransferSide destination;
  TransferSide source;
  std::uint64_t size = 0;  // Of one row, in bytes.
  std::uint64_t rows = 1;
  std::uint64_t slices = 1;
  std::uint32_t value = 0;
  std::uint8_t element_size = 0;  // 0 for a copy.

  bool is_memset() const { return element_size != 0; }
  bool has_array() const { return destination.array != 0 || source.array != 0; }
  bool is_empty() const { return size == 0 || rows == 0 || slices == 0; }
  // From its first byte on that side to its last.
  std::uint64_t extent(const TransferSide& side) const {
    return (slices - 1) * side.slice_pitch + (rows - 1) * side.pitch + size;
  }
};

// Sent once the call has succeeded.
struct TransferEvent {
  Call call;
  Transfer transfer;
};

// Any hooked call that needs no code of its own in the library. src/collect/calls.cpp decodes its arguments.
struct CallEvent {
  std::uint64_t id;  // call_id of the function's name.
  std::uint64_t ticks;
  std::uint32_t tid;
  std::int32_t status;
};

// FNV-1a. The hook table and the decoders each name a function, and need no shared list.
constexpr std::uint64_t call_id(std::string_view function) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char letter : function) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001B3;
  return hash;
}

enum class Steering : std::uint8_t { kPause, kResume, kMark };

constexpr std::size_t kMaxMarkBytes = 4096;

struct SteerEvent {
  std::uint64_t ticks;
  std::uint32_t tid;
  std::uint32_t name_size;
  Steering action;
};

struct DriverEvent {
  std::int32_t init_status;
  std::int32_t version;
};

struct NoticeEvent {
  std::uint32_t kind_size;
  std::uint32_t message_size;
  std::uint8_t is_blind_spot;  // Kernels may have run unseen. Otherwise the records only lack some detail.
};

template <typename Event>
Bytes bytes_of(const Event& event) {
  static_assert(std::is_trivially_copyable_v<Event>);
  return std::as_bytes(std::span(&event, 1));
}

// Copies an event off the front of `bytes`. The copy matters: the program can still write to its ring.
template <typename Event>
std::optional<Event> take(Bytes& bytes) {
  if (bytes.size() < sizeof(Event)) return std::nullopt;
  Event event;
  std::memcpy(&event, bytes.data(), sizeof event);
  bytes = bytes.subspan(sizeof event);
  return event;
}

// Takes one of the parts that follow an event. A slot is padded, so even the last part needs its size.
inline Bytes take_part(Bytes& bytes, std::size_t size) {
  const Bytes part = bytes.first(std::min(size, bytes.size()));
  bytes = bytes.subspan(part.size());
  return part;
}

static_assert(sizeof(LaunchEvent) == 80, "with 40 bytes of parameters, a launch fills two cache lines");

}  // namespace kspy::wire
