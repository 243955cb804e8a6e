#include "shim/probes/context.h"

#include <sys/mman.h>

#include <map>

#include "shim/link/connection.h"
#include "shim/probes/faults.h"
#include "wire/waits.h"

namespace kspy::shim {
namespace {

// Copies the replay's position to one mark, or to two that are neighbours. In a graph, a kernel does that
// in a third of the time of cuStreamWriteValue.
constexpr const char* kMarkPtx = R"(
.version 7.0
.target sm_52
.address_size 64

.visible .entry kspy_mark(.param .u64 cell, .param .u64 first, .param .u64 last) {
  .reg .b64 address, position;
  ld.param.u64 address, [cell];
  ld.global.u64 position, [address];
  ld.param.u64 address, [first];
  st.volatile.global.u64 [address], position;
  ld.param.u64 address, [last];
  st.volatile.global.u64 [address], position;
  ret;
}
)";

constexpr const char* kScanPtx =
#include "scan_ptx.inc"
    ;

constexpr std::size_t kCellsBytes = wire::kMaxProbedKernels / wire::kKernelsInGroup * sizeof(GraphCell);

// Takes steps until one fails.
class Steps {
 public:
  void take(std::string_view step, FunctionRef<CUresult> call) {
    if (status_ != CUDA_SUCCESS) return;
    status_ = call();
    if (status_ != CUDA_SUCCESS) report_probe_failure(step, status_);
  }
  bool have_succeeded() const { return status_ == CUDA_SUCCESS; }

 private:
  CUresult status_ = CUDA_SUCCESS;
};

// Each context pins a mapping of its own. A shared one would be unpinned when its first context ended, and
// the others' marks would then fault.
CUresult pin(ProbeContext& made, std::size_t size) {
  void* alias = mremap(const_cast<wire::PinnedArea*>(made.host_area), 0, size, MREMAP_MAYMOVE);
  if (alias == MAP_FAILED) return CUDA_ERROR_OPERATING_SYSTEM;
  const CUresult status = driver().register_host(alias, size, CU_MEMHOSTREGISTER_DEVICEMAP);
  return status != CUDA_SUCCESS ? status : driver().device_pointer(&made.area, alias, 0);
}

unsigned count_multiprocessors() {
  CUdevice device = 0;
  int count = 0;
  driver().current_device(&device);
  driver().device_attribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  return static_cast<unsigned>(std::max(count, 1));
}

bool prepare(const wire::RingWriter& ring, ProbeContext& made) {
  const InContext in_context(made.context);
  const RelaxedCaptureMode relaxed;
  const bool scans = ring.collector().scans_launches;
  made.host_area = ring.pinned();
  Steps steps;
  steps.take("get shared memory within `ulimit -f`",
             [&] { return made.host_area != nullptr ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY; });
  steps.take("pin its shared memory",
             [&] { return pin(made, scans ? sizeof(wire::PinnedArea) : offsetof(wire::PinnedArea, scans)); });
  steps.take("allocate memory on the GPU", [&] {
    return driver().allocate(&made.cells, kCellsBytes + (scans ? wire::kScanMemoryBytes : 0));
  });
  made.scan_memory = made.cells + kCellsBytes;
  made.scan_blocks = count_multiprocessors() * wire::kScanBlocksInSm;
  // On a stream of its own, because the legacy one would break another thread's graph capture.
  CUstream& stream = made.stream;
  steps.take("clear memory on the GPU", [&] {
    CUresult status = driver().create_stream(&stream, CU_STREAM_NON_BLOCKING);
    if (status == CUDA_SUCCESS) status = driver().fill(made.cells, 0, kCellsBytes, stream);
    return status == CUDA_SUCCESS ? driver().synchronize_stream(stream) : status;
  });
  if (ring.collector().marks_progress)
    steps.take("load its kernel", [&] { return load_kernels(kMarkPtx, {{&made.mark, "kspy_mark"}}); });
  if (ring.collector().marks_progress && steps.have_succeeded()) look_for_faults(made.context, stream);
  if (!scans) return steps.have_succeeded();
  steps.take("load its kernels", [&] {
    return load_kernels(kScanPtx, {{&made.begin_scans, "kspy_begin_scans"},
                                   {&made.scan, "kspy_scan"},
                                   {&made.end_scans, "kspy_end_scans"}});
  });
  return steps.have_succeeded();
}

struct PreparedContext {
  enum State : std::uint8_t { kUntouched, kPreparing, kReady, kUnusable };

  std::atomic<State> state = kUntouched;
  ProbeContext probes;
};

// By the context's handle and id, since one that ends unseen can leave its handle to another. No entry is
// freed, because threads and graphs point to them.
using PreparedContexts = std::map<std::pair<CUcontext, unsigned long long>, PreparedContext*>;

PreparedContext& entry_of(const ColdSection& cold, CUcontext context, unsigned long long id) {
  PreparedContext*& entry = cold.state<PreparedContexts>()[{context, id}];
  if (entry == nullptr) entry = new PreparedContext();
  return *entry;
}

const ProbeContext* find_or_prepare(const wire::RingWriter& ring, CUcontext context) {
  unsigned long long id = 0;
  if (context == nullptr || driver().context_id(context, &id) != CUDA_SUCCESS) return nullptr;
  PreparedContext& entry = entry_of(ColdSection(), context, id);
  if (auto untouched = PreparedContext::kUntouched;
      entry.state.compare_exchange_strong(untouched, PreparedContext::kPreparing)) {
    const DeferCancellation defer;
    entry.probes.context = context;
    entry.state = prepare(ring, entry.probes) ? PreparedContext::kReady : PreparedContext::kUnusable;
  }
  // A kernel that started now could keep the other thread from loading its code.
  while (entry.state == PreparedContext::kPreparing) sleep_for(kMillisecond);
  return entry.state == PreparedContext::kReady ? &entry.probes : nullptr;
}

struct StreamProbes {
  std::uint64_t stream_id = wire::kUnknownStream;
  const ProbeContext* probes = nullptr;
};
constinit thread_local std::array<StreamProbes, 4> probes_by_stream{};

[[gnu::cold, gnu::noinline]] StreamProbes look_up_probes(const wire::RingWriter& ring, std::uint64_t id,
                                                         CUstream stream) {
  const OwnWork own_work;
  CUcontext context = nullptr;
  if (driver().stream_context(stream, &context) != CUDA_SUCCESS) return {};
  const ProbeContext* probes = find_or_prepare(ring, context);
  if (wire::RingWriter* writer = ring.collector().marks_progress ? connected_ring() : nullptr)
    writer->send_small(wire::EventKind::kStream, wire::StreamEvent{id, number_of(context)});
  return {id, probes};
}

}  // namespace

CUresult load_kernels(const char* ptx, std::initializer_list<std::pair<CUfunction*, const char*>> kernels) {
  CUmodule module = nullptr;
  CUresult status = driver().load_module(&module, ptx);
  for (const auto& [function, name] : kernels) {
    if (status == CUDA_SUCCESS) status = driver().module_function(function, module, name);
  }
  return status;
}

const ProbeContext* current_probe_context(const wire::RingWriter& ring) {
  const OwnWork own_work;
  return find_or_prepare(ring, current_context());
}

[[gnu::hot]] const ProbeContext* probe_context_of(const wire::RingWriter& ring, const wire::Call& call,
                                                  CUstream stream) {
  if (call.capturing != 0 || call.stream == wire::kUnknownStream) return nullptr;
  StreamProbes& known = probes_by_stream[call.stream % probes_by_stream.size()];
  if (known.stream_id != call.stream) known = look_up_probes(ring, call.stream, stream);
  return known.probes;
}

void forget_probe_context(CUcontext context) {
  std::erase_if(ColdSection().state<PreparedContexts>(),
                [&](const auto& each) { return each.first.first == context; });
}

void report_probe_failure(std::string_view step, CUresult status) {
  static std::atomic<bool> has_reported;
  if (wire::is_fault(status) || has_reported.exchange(true)) return;
  const char* name = "an error";
  driver().error_name(status, &name);
  report_notice("probes", "kspy could not " + std::string(step) + " (" + name +
                              "), so launches go without the marks of --locate and the scans of "
                              "--check-finite and --check-bounds");
}

}  // namespace kspy::shim
