// Writes a launch's event: its shape, its parameters and its attributes.
#include "shim/hooks/launches.h"

#include "shim/hooks/waits.h"
#include "shim/probes/context.h"

namespace kspy::shim {
namespace {

// Headers of CUDA 12.4 lack these.
constexpr int kPreferredCluster = 11;
constexpr int kSharedCarveout = 14;
constexpr int kNvlinkScheduling = 16;
constexpr int kPortableClusterSizeMode = 17;
constexpr int kSharedMemoryMode = 18;

struct NodeAttribute {
  int id;
  int since;  // An older driver would log an error for the question.
};

constexpr auto kNodeAttributes =
    std::to_array<NodeAttribute>({{CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 0},
                                  {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 0},
                                  {CU_LAUNCH_ATTRIBUTE_PRIORITY, 0},
                                  {CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, 0},
                                  {CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE, 0},
                                  {CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, 0},
                                  {kSharedCarveout, 12050},
                                  {kPreferredCluster, 12080},
                                  {kNvlinkScheduling, 13000},
                                  {kPortableClusterSizeMode, 13010},
                                  {kSharedMemoryMode, 13010}});

// This reads bytes, since a newer CUDA's ids are outside the enumeration.
int id_of(const CUlaunchAttribute& attribute) {
  int id = 0;
  std::memcpy(&id, &attribute.id, sizeof id);
  return id;
}

int first_word_of(const CUlaunchAttribute& attribute) {
  int word = 0;
  std::memcpy(&word, &attribute.value, sizeof word);
  return word;
}

[[gnu::cold, gnu::noinline]] void report_unknown(int id) {
  static std::atomic<std::uint64_t> reported;
  const std::uint64_t bit = std::uint64_t{1} << (static_cast<unsigned>(id) % 64);
  if ((reported.fetch_or(bit) & bit) != 0) return;
  report_notice("cuda_version", "a launch has attribute " + std::to_string(id) +
                                    ", which kspy does not know, so records and captures lack it");
}

// False for a default value, and for an attribute that is kept elsewhere or does not change what runs.
// One that kspy does not know is reported.
bool is_listed(const CUlaunchAttribute& attribute) {
  switch (id_of(attribute)) {
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN:
    case kPreferredCluster:
    case kNvlinkScheduling:
    case kPortableClusterSizeMode:
    case kSharedMemoryMode: return first_word_of(attribute) != 0;
    case kSharedCarveout: return first_word_of(attribute) != CU_SHAREDMEM_CARVEOUT_DEFAULT;
    // LaunchRequest::apply keeps these.
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
    case CU_LAUNCH_ATTRIBUTE_PRIORITY:
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
    case CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE:
    // These tune caches, or let other work wait for this launch.
    case CU_LAUNCH_ATTRIBUTE_IGNORE:
    case CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW:
    case CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY:
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP:
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT:
    case CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT: return false;
    default: report_unknown(id_of(attribute)); return false;
  }
}

[[gnu::noinline]] void write_listed(std::byte* destination, std::span<const CUlaunchAttribute> attributes,
                                    std::size_t count) {
  for (const CUlaunchAttribute& attribute : attributes) {
    if (count == 0) return;
    if (!is_listed(attribute)) continue;
    wire::LaunchAttribute listed{static_cast<std::uint32_t>(id_of(attribute)), {}};
    // What follows a single value is whatever the program's stack held.
    std::memcpy(listed.value.data(), &attribute.value,
                id_of(attribute) == kPreferredCluster ? sizeof listed.value : sizeof listed.value[0]);
    std::memcpy(destination, &listed, sizeof listed);
    destination += sizeof listed;
    --count;
  }
}

wire::Arguments copy_packed(std::byte* destination, std::uint32_t size, void** extra) {
  const void* buffer = nullptr;
  const std::size_t* buffer_size = nullptr;
  // The driver refuses a key that it does not know, so what follows one may be anything.
  for (; extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER || extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) buffer_size = static_cast<const std::size_t*>(extra[1]);
  }
  if (buffer == nullptr || buffer_size == nullptr) return wire::Arguments::kNotPassed;
  if (*buffer_size < size) return wire::Arguments::kShortBuffer;
  std::memcpy(destination, buffer, size);
  return wire::Arguments::kCopied;
}

}  // namespace

wire::Arguments copy_params(std::byte* destination, const Layout& layout, void* const* params, void** extra) {
  if (layout.empty()) [[unlikely]]
    return wire::Arguments::kCopied;
  if (params == nullptr) [[unlikely]]
    return extra != nullptr ? copy_packed(destination, byte_count(layout), extra)
                            : wire::Arguments::kNotPassed;
  for (const auto [offset, size] : layout) {
    const void* source = *params++;
    if (source == nullptr) [[unlikely]]
      return wire::Arguments::kNotPassed;
    // Constant sizes become single moves.
    if (size == 8) {
      std::memcpy(destination + offset, source, 8);
    } else if (size == 4) {
      std::memcpy(destination + offset, source, 4);
    } else {
      std::memcpy(destination + offset, source, size);
    }
  }
  return wire::Arguments::kCopied;
}

[[gnu::hot, gnu::noinline]] void LaunchRequest::apply(std::span<const CUlaunchAttribute> given) {
  attributes = given;
  for (const CUlaunchAttribute& attribute : given) {
    const CUlaunchAttributeValue& value = attribute.value;
    switch (id_of(attribute)) {
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        shape.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
        break;
      case CU_LAUNCH_ATTRIBUTE_PRIORITY:
        shape.priority = value.priority;
        flags |= wire::kHasPriority;
        break;
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
        if (value.cooperative != 0) flags |= wire::kCooperative;
        break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        if (value.programmaticStreamSerializationAllowed != 0) flags |= wire::kProgrammatic;
        break;
      case CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE:
        if (value.deviceUpdatableKernelNode.deviceUpdatable != 0) flags |= wire::kDeviceUpdatable;
        break;
      default:
        if (listed_count < UINT8_MAX && is_listed(attribute)) ++listed_count;
    }
  }
}

void report_launch_events(const LaunchRequest& request) {
  for (const CUlaunchAttribute& attribute : request.attributes) {
    // Both have the event as their first member.
    if (id_of(attribute) == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT ||
        id_of(attribute) == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT)
      report_order("cuLaunchKernelEx", OrderCall::kRecordEvent, request.stream,
                   number_of(attribute.value.programmaticEvent.event));
  }
}

std::vector<CUlaunchAttribute> attributes_of(CUgraphNode node) {
  int version = 0;
  driver().version(&version);
  std::vector<CUlaunchAttribute> attributes;
  for (const auto [id, since] : kNodeAttributes) {
    CUlaunchAttribute attribute{};
    std::memcpy(&attribute.id, &id, sizeof id);
    // The driver gives 0 for an attribute that the program never set, so 0 counts as absent.
    if (version >= since && driver().node_attribute(node, id, &attribute.value) == CUDA_SUCCESS &&
        first_word_of(attribute) != 0)
      attributes.push_back(attribute);
  }
  return attributes;
}

void write_launch_header(std::byte* event, const wire::Call& call, const Kernel& kernel,
                         const LaunchRequest& request) {
  const std::size_t size = launch_event_size(kernel);
  const auto param_bytes = static_cast<std::uint32_t>(size - sizeof(wire::LaunchEvent));
  const auto flags = static_cast<std::uint8_t>(request.flags | (this_thread.in_gemm ? wire::kInGemm : 0));
  new (event) wire::LaunchEvent{call,
                                request.shape,
                                kernel.id,
                                param_bytes,
                                flags,
                                wire::Arguments::kNeverFinished,
                                request.listed_count};
  if (request.listed_count != 0) [[unlikely]]
    write_listed(event + size, request.attributes, request.listed_count);
}

void write_launch_params(std::byte* event, const Kernel& kernel, const LaunchRequest& request) {
  reinterpret_cast<wire::LaunchEvent*>(event)->arguments =
      kernel.layout != nullptr
          ? copy_params(event + sizeof(wire::LaunchEvent), *kernel.layout, request.params, request.extra)
          : wire::Arguments::kNoLayout;
}

// A first launch can hang or die in the runtime, and with no driver every launch ends there.
void announce_runtime_launch(wire::RingWriter& ring, RuntimeCall& call, const LaunchRequest& request) {
  if (reaches_driver(request.function)) return;
  const Kernel kernel = host_kernel(ring, request.function, false);
  call.slot = begin_launch(ring, kernel, request);
  call.has_layout = kernel.layout != nullptr;
}

void complete_runtime_launch(wire::RingWriter& ring, RuntimeCall& call, const LaunchRequest& request,
                             cudaError_t result) {
  if (call.reached_driver) {
    if (call.hint == nullptr) note_reaches_driver(request.function, call.driver_handle);
  } else if (!call.has_layout) {
    const Kernel kernel = host_kernel(ring, request.function, true);
    if (call.slot) ring.finish(call.slot, wire::kStatusSuperseded);
    call.slot = begin_launch(ring, kernel, request);
  }
  if (result != cudaSuccess) report_limits(ring, call.slot, request, call.driver_handle, result);
}

[[gnu::hot]] CUresult call_with_options(wire::RingWriter& ring, const wire::Slot& slot, CUstream stream,
                                        const Watched& watched, FunctionRef<CUresult> real) {
  const auto call = [&] {
    return ring.collector().marks_progress ? mark_around(ring, slot.position, stream, watched.graph, real)
                                           : real();
  };
  const CUresult result =
      ring.collector().watches_launches ? watch(ring, slot.position, stream, watched, call) : call();
  if (ring.collector().marks_lanes) mark_lane(ring, call_at(ring, slot.position), stream);
  return result;
}

[[gnu::flatten, gnu::hot]] wire::Slot begin_launch(wire::RingWriter& ring, const Kernel& kernel,
                                                   const LaunchRequest& request) {
  if (ring.collector().marks_progress) prefetch_mark(ring);
  note_origin(ring, kernel.is_never_watched);
  const std::size_t size = launch_event_size(kernel);
  const wire::Call call = describe_call(ring, request.api, request.stream);
  const wire::Slot slot = ring.reserve(wire::EventKind::kLaunch, size + request.listed_bytes());
  yield_to_exit();
  if (!slot) [[unlikely]]
    return slot;
  write_launch_header(ring.payload(slot), call, kernel, request);
  ring.publish(slot, wire::SlotState::kWriting);
  std::atomic_signal_fence(std::memory_order_seq_cst);  // Keeps the compiler from faulting any earlier.
  write_launch_params(ring.payload(slot), kernel, request);
  ring.publish(slot, wire::SlotState::kInCall);
  ring.prefetch_after(slot, size);
  return slot;
}

}  // namespace kspy::shim
