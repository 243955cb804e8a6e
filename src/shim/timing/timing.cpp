// Finds CUPTI, subscribes to it, and sends the kernels' times from a thread of its own.
#include "shim/timing/timing.h"

#include <dlfcn.h>

#include <list>

#include "shim/link/connection.h"
#include "shim/loader/objects.h"
#include "shim/state/driver.h"
#include "shim/timing/cupti.h"
#include "wire/annotations.h"

namespace kspy::shim {
namespace {

// Prefixes for dlopen, in the order in which to try them.
std::vector<std::string> likely_folders() {
  std::vector<std::string> folders;
  // A framework that is imported later gets the CUPTI that kspy has loaded, so its own copy is tried first.
  for (const std::string_view packages : {"/site-packages/", "/dist-packages/"}) {
    if (const std::optional<LoadedObject> extension = object_with_name_part(packages)) {
      const std::string path = extension->name();
      for (const char* step : {"nvidia/cu13/lib/", "nvidia/cuda_cupti/lib/"})
        folders.push_back(path.substr(0, path.find(packages) + packages.size()) + step);
    }
  }
  for (const char* symbol : {"cudaRuntimeGetVersion", "nvrtcVersion"}) {
    const std::optional<LoadedObject> neighbour = object_at(first_definition(symbol));
    const std::string path = neighbour ? neighbour->name() : "";
    if (const std::size_t slash = path.rfind('/'); slash != std::string::npos) {
      for (const char* step : {"/", "/../extras/CUPTI/lib64/"})
        folders.push_back(path.substr(0, slash) + step);
    }
  }
  for (const std::string& folder : cupti_folders()) folders.push_back(folder);
  return folders;
}

void load_cupti(int driver_version) {
  constexpr int kOldestMajor = 12;
  for (const std::string& folder : likely_folders()) {
    for (int major = driver_version / 1000; major >= kOldestMajor; --major) {
      if (dlopen((folder + "libcupti.so." + std::to_string(major)).c_str(), RTLD_NOW) != nullptr) return;
    }
  }
  dlerror();
}

// The copy that the program has loaded, or else one that it would load.
std::optional<cupti::Library> find_cupti(int driver_version) {
  // Tools such as Nsight Systems hook cuptiSubscribe and its like, so a rarer symbol identifies CUPTI.
  constexpr const char* kLandmark = "cuptiActivityGetNextRecord";
  if (first_definition(kLandmark) == nullptr) load_cupti(driver_version);
  const std::optional<LoadedObject> object = object_at(first_definition(kLandmark));
  // The library must stay loaded, even if the program closes it.
  if (!object || dlopen(object->name(), RTLD_NOW | RTLD_NOLOAD) == nullptr) return std::nullopt;

  bool is_whole = true;
  const auto find = [&]<typename Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(object->definition(symbol));
    is_whole = is_whole && function != nullptr;
  };
  cupti::Library library{};
  find(library.subscribe, "cuptiSubscribe");
  find(library.unsubscribe, "cuptiUnsubscribe");
  find(library.enable_callback, "cuptiEnableCallback");
  find(library.register_buffers, "cuptiActivityRegisterCallbacks");
  find(library.enable, "cuptiActivityEnable");
  find(library.disable, "cuptiActivityDisable");
  find(library.flush, "cuptiActivityFlushAll");
  find(library.next_record, kLandmark);
  find(library.timestamp, "cuptiGetTimestamp");
  find(library.node_id, "cuptiGetGraphNodeId");
  return is_whole ? std::optional(library) : std::nullopt;
}

using wire::TimingState;

constexpr std::int64_t kFlushEvery = 50 * kMillisecond;

std::atomic<TimingState> state;
cupti::Library cupti_library;
void* subscriber;

template <typename Event>
void send(wire::EventKind kind, const Event& event) {
  if (wire::RingWriter* ring = connected_ring()) ring->send_small(kind, event);
}

void enter(TimingState next, cupti::Status status = 0) {
  state = next;
  send(wire::EventKind::kTiming, wire::TimingEvent{next, status});
}

void on_callback(void*, int domain, std::uint32_t, const void* data) {
  if (domain == cupti::kDriverDomain) {
    const auto& call = *static_cast<const cupti::DriverCall*>(data);
    if (call.is_returning == 0 && this_thread.in_driver && !this_thread.in_own_launch)
      send(wire::EventKind::kCorrelation, wire::CorrelationEvent{thread_id(), call.correlation});
  } else if (domain == cupti::kResourceDomain) {
    const cupti::NodeCloning::Nodes& nodes = *static_cast<const cupti::NodeCloning*>(data)->nodes;
    wire::NodeCopyEvent event{number_of(nodes.original), 0};
    cupti_library.node_id(nodes.copy, &event.copy_id);
    send(wire::EventKind::kNodeCopy, event);
  }
}

struct ActivityBuffer {
  // The launch that fills a buffer has to wake CUPTI's thread. This much is about 450 records.
  alignas(8) std::array<std::byte, std::size_t{96} << 10> bytes{};
  std::vector<wire::KernelTime> sent;  // In CUPTI's clock, by the record's place.

  // CUPTI may be writing a record meanwhile. The collector ignores one that still has zeros, and it is sent
  // again once it differs.
  void add_new_times(std::size_t used, std::vector<wire::KernelTime>& times) {
    std::size_t place = 0;
    for (const cupti::KernelActivity* record = nullptr;
         cupti_library.next_record(bytes.data(), used, &record) == 0;) {
      if (++place > sent.size()) sent.emplace_back();
      // A kernel that has not ended, or for which CUPTI had no room on the GPU, has zeros.
      if (record->kind != cupti::kKernelActivity || record->start == 0 || record->end < record->start)
        continue;
      const bool has_name = record->node_id != 0 && record->name != nullptr;
      const wire::KernelTime time{static_cast<std::int64_t>(record->start),
                                  static_cast<std::int64_t>(record->end - record->start),
                                  record->node_id,
                                  has_name ? std::hash<std::string_view>()(record->name) : 0,
                                  record->correlation,
                                  record->grid[0],
                                  record->block[0]};
      if (std::exchange(sent[place - 1], time) != time) times.push_back(time);
    }
  }
};

std::mutex lent_mutex;  // Its holder calls nothing that can wait.
std::list<ActivityBuffer>*
    lent_buffers;  // Never freed: CUPTI returns buffers after the destructors have run.

void send_times(std::vector<wire::KernelTime> times) {
  wire::RingWriter* ring = times.empty() ? nullptr : connected_ring();
  if (ring == nullptr) return;
  std::uint64_t cupti_now = 0;
  cupti_library.timestamp(&cupti_now);
  const std::int64_t to_monotonic = now_ns() - static_cast<std::int64_t>(cupti_now);
  for (wire::KernelTime& time : times) time.start_ns += to_monotonic;
  ring->send(wire::EventKind::kTimes, times.size(), times);
}

void lend_buffer(std::byte** buffer, std::size_t* size, std::size_t* most_records) {
  const std::lock_guard lock(lent_mutex);
  ActivityBuffer& added = lent_buffers->emplace_back();
  *buffer = added.bytes.data();
  *size = added.bytes.size();
  *most_records = 0;
}

void take_buffer_back(void*, std::uint32_t, std::byte* buffer, std::size_t, std::size_t used) {
  std::vector<wire::KernelTime> times;
  std::unique_lock lock(lent_mutex);
  const auto found = std::ranges::find(*lent_buffers, buffer, [](auto& each) { return each.bytes.data(); });
  if (found == lent_buffers->end()) return;
  found->add_new_times(used, times);
  lent_buffers->erase(found);
  lock.unlock();
  send_times(std::move(times));
}

// CUPTI keeps a buffer until all its kernels have ended, so a hung kernel would take the times of the earlier
// ones with it. A flush does write those into the buffer.
void read_lent_buffers() {
  std::vector<wire::KernelTime> times;
  std::unique_lock lock(lent_mutex);
  for (ActivityBuffer& buffer : *lent_buffers) buffer.add_new_times(buffer.bytes.size(), times);
  lock.unlock();
  send_times(std::move(times));
}

void stop(const OrderedLock&, TimingState why) {
  if (state != TimingState::kRunning) return;
  if (why != TimingState::kExited) cupti_library.disable(cupti::kKernelActivity);
  cupti_library.flush(cupti::kFlushIncomplete);
  if (why != TimingState::kExited) cupti_library.unsubscribe(subscriber);
  enter(why);
}

// CUPTI's own thread delivers only full buffers, so an idle program's last times would never come.
void* flush_regularly(void*) {
  pthread_setname_np(pthread_self(), "kspy-times");
  CUstreamCaptureMode relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver().exchange_capture_mode(&relaxed);
  while (true) {
    sleep_for(kFlushEvery);
    const OrderedLock control(Lock::kCupti);
    if (connected_ring() == nullptr) stop(control, TimingState::kTaken);
    if (state != TimingState::kRunning) return nullptr;
    cupti_library.flush(0);
    read_lent_buffers();
  }
}

void start_flushing() {
  // The program's signals must go to its own threads.
  const BlockSignals block;
  if (pthread_t thread{}; pthread_create(&thread, nullptr, flush_regularly, nullptr) == 0)
    pthread_detach(thread);
}

cupti::Status subscribe() {
  cupti::Status status = cupti_library.subscribe(&subscriber, on_callback, nullptr);
  if (status != 0) return status;
  for (const std::uint32_t call : cupti::kLaunchCalls)
    cupti_library.enable_callback(1, subscriber, cupti::kDriverDomain, call);
  cupti_library.enable_callback(1, subscriber, cupti::kResourceDomain, cupti::kNodeCloned);
  status = cupti_library.register_buffers(lend_buffer, take_buffer_back);
  if (status == 0) status = cupti_library.enable(cupti::kKernelActivity);
  if (status != 0) cupti_library.unsubscribe(subscriber);
  return status;
}

}  // namespace

void start_timing(int driver_version) {
  const OrderedLock control(Lock::kCupti);
  // The driver loads that tool during cuInit.
  const char* injected = std::getenv("CUDA_INJECTION64_PATH");
  if (state != TimingState::kNotStarted || (injected != nullptr && *injected != '\0'))
    return enter(TimingState::kTaken);
  const std::optional<cupti::Library> found = find_cupti(driver_version);
  if (!found) return enter(TimingState::kNoCupti);
  cupti_library = *found;
  lent_buffers = new std::list<ActivityBuffer>();
  if (const cupti::Status status = subscribe(); status != 0)
    return enter(status == cupti::kHasSubscriber ? TimingState::kTaken : TimingState::kRefused, status);
  enter(TimingState::kRunning);
  start_flushing();
  // This handler is registered after the driver's and CUPTI's own, so it runs before them.
  std::atexit([] {
    if (state == TimingState::kRunning) stop(OrderedLock(Lock::kCupti), TimingState::kExited);
  });
}

void forget_timing_in_child() {
  if (state == TimingState::kRunning) state = TimingState::kExited;
}

void claim_cupti(Before) {
  // CUPTI may call its own functions through the loader, and so through our hooks.
  if (this_thread_holds(Lock::kCupti)) return;
  const OrderedLock control(Lock::kCupti);
  stop(control, TimingState::kTaken);
  state = TimingState::kTaken;
}

}  // namespace kspy::shim
