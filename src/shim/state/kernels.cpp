// Describes each kernel to the collector once, and finds it again without a lock.
#include "shim/state/kernels.h"

#include <set>

#include "shim/link/connection.h"
#include "shim/origin/origin.h"
#include "shim/state/driver.h"

namespace kspy::shim {

// What the collector was last told about a handle. After an unload, most handles turn out unchanged.
struct Description {
  std::size_t name_hash = 0;
  std::uint32_t image = wire::kUnknownImage;
  std::uint32_t connection = 0;
  wire::LayoutSource source = wire::LayoutSource::kNotYet;
  friend bool operator==(const Description&, const Description&) = default;
};

struct alignas(wire::kCellBytes) KernelEntry {
  const void* handle;
  std::atomic<std::uint32_t> epoch = 0;  // Stored last. The rest is valid while this is current.
  std::uint32_t id = wire::kUnknownKernel;
  std::atomic<const Layout*> layout = nullptr;
  std::atomic<std::uint32_t> handed_out_in = 0;  // An epoch.
  std::atomic<bool> has_asked = false;
  std::atomic<bool> reaches_driver = false;
  mutable std::atomic<bool> is_never_watched = false;
  Description description = {};

  Kernel kernel() const { return {id, layout.load(std::memory_order_acquire), &is_never_watched}; }
};

namespace {

struct Cache {
  HandleMap<KernelEntry> entries;
  std::atomic<std::uint32_t> epoch = 1;

  bool is_current(const KernelEntry& entry) const {
    return entry.epoch.load(std::memory_order_acquire) == epoch.load(std::memory_order_relaxed);
  }

  KernelEntry* find_current(const void* handle) const {
    KernelEntry* entry = entries.find(handle);
    return entry != nullptr && is_current(*entry) ? entry : nullptr;
  }
};

// Each host function has one hint, which it may have to share. So the members may be of different kernels.
struct alignas(32) Hint {
  std::atomic<const void*> function;
  std::atomic<const KernelEntry*> entry;
  std::atomic<const Layout*> layout;
  std::atomic<std::uint32_t> param_bytes;
};

Hint& hint_for(const void* function) {
  static constinit std::array<Hint, 1024> hints{};
  return hints[number_of(function) * 0x9E3779B97F4A7C15 >> 54];
}

constinit Cache driver_handles;
constinit Cache host_functions;
std::uint32_t last_kernel_id = wire::kUnknownKernel;

struct LayoutOrder {
  bool operator()(const Layout* left, const Layout* right) const {
    return std::ranges::lexicographical_compare(bytes_in(*left), bytes_in(*right));
  }
};

// Null unless the parameters are in order and fit a slot, because a launch copies them without a check.
const Layout* intern(const ColdSection& cold, const Layout& layout) {
  std::uint32_t end = 0;
  for (const wire::Param& param : layout) {
    if (param.offset < end) return nullptr;
    end = std::uint32_t{param.offset} + param.size;
  }
  if (end > wire::kMaxParamBytes) return nullptr;
  auto& layouts = cold.state<std::set<const Layout*, LayoutOrder>>();
  const auto known = layouts.find(&layout);
  return known != layouts.end() ? *known : *layouts.insert(&cold.make_lasting<Layout>(layout)).first;
}

std::optional<Layout> query_layout(const KernelQueries& queries, const void* handle) {
  Layout layout;
  while (layout.size() <= wire::kMaxParamBytes) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const CUresult result = queries.param(handle, layout.size(), &offset, &size);
    if (result == CUDA_ERROR_INVALID_VALUE) return layout;  // One past the last.
    if (result != CUDA_SUCCESS || offset + size > wire::kMaxParamBytes) break;
    layout.push_back({static_cast<std::uint16_t>(offset), static_cast<std::uint16_t>(size)});
  }
  return std::nullopt;
}

wire::Resources query_resources(const void* handle, bool is_function) {
  CUdevice device = 0;
  const auto ask = [&](int& value, CUfunction_attribute attribute) {
    return (is_function ? driver().function_attribute(&value, attribute, handle)
                        : driver().kernel_attribute(&value, attribute, handle, device)) == CUDA_SUCCESS;
  };
  wire::Resources resources{};
  const bool is_known = driver().current_device(&device) == CUDA_SUCCESS &&
                        ask(resources.registers, CU_FUNC_ATTRIBUTE_NUM_REGS) &&
                        ask(resources.static_shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) &&
                        ask(resources.local_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
  return is_known ? resources : wire::Resources();
}

const Layout* await_layout(const ColdSection& cold, wire::RingWriter& ring, std::uint32_t request) {
  const std::optional<wire::Bytes> reply = ring.await_reply(request);
  if (!reply) return nullptr;
  Layout layout(reply->size() / sizeof(wire::Param));
  std::ranges::copy(reply->first(layout.size() * sizeof(wire::Param)),
                    std::as_writable_bytes(std::span(layout)).begin());
  return intern(cold, layout);
}

// `layout` is the driver's, if it gave one. Of `event`, the caller fills in the source and what the driver
// said.
void send_kernel(const ColdSection& cold, wire::RingWriter& ring, KernelEntry& entry, const KernelCode& code,
                 const Layout* layout, wire::KernelEvent event) {
  const bool asks = event.source == wire::LayoutSource::kRequested;
  event.image = code.image != nullptr ? code.image->announce(ring, asks) : wire::kUnknownImage;
  const Description description{std::hash<std::string_view>()(code.name), event.image, connection_number(),
                                event.source};
  if (description == entry.description && (asks || layout == entry.layout.load())) return;

  if (entry.id == wire::kUnknownKernel) entry.id = ++last_kernel_id;
  const std::string_view name = code.name.substr(0, wire::kMaxMessageBytes / 2);
  const auto params = layout != nullptr ? std::span(*layout) : std::span<const wire::Param>();
  event.handle = number_of(entry.handle);
  event.id = entry.id;
  event.param_count = size_of(params);
  event.name_size = size_of(name);
  event.device_linked = code.image != nullptr && code.image->is_device_linked() ? 1 : 0;
  std::optional<OrderedLock> conversation;
  if (asks) conversation.emplace(Lock::kConversation);
  event.request = asks ? ring.new_request() : 0;
  ring.send(wire::EventKind::kKernel, event, params, name);
  entry.layout = asks ? await_layout(cold, ring, event.request) : layout;
  entry.has_asked = asks;
  entry.is_never_watched = false;
  entry.description = description;
}

[[gnu::noinline, gnu::cold]] Kernel describe_driver_kernel(wire::RingWriter& ring, const void* handle) {
  const KeepErrno keep_errno;
  const std::uint32_t epoch = driver_handles.epoch.load();
  const DriverAnswer answer = ask_driver(handle);
  look_for_pytorch(ring);

  const ColdSection cold;
  const KernelCode code = answer.code(cold);
  if (code.name.empty()) return {};
  const Layout* layout = answer.layout ? intern(cold, *answer.layout) : nullptr;
  const auto source = layout != nullptr ? wire::LayoutSource::kDriver : wire::LayoutSource::kRequested;
  KernelEntry& entry = driver_handles.entries.find_or_add(cold, handle);
  send_kernel(cold, ring, entry, code, layout,
              {.architecture = answer.architecture, .source = source, .resources = answer.resources});
  entry.epoch = epoch;
  return entry.kernel();
}

[[gnu::noinline]] Kernel describe_host_kernel(wire::RingWriter& ring, const void* function,
                                              bool need_layout) {
  const KeepErrno keep_errno;
  const std::uint16_t architecture = query_architecture();
  const ColdSection cold;
  if (const KernelEntry* entry = host_functions.find_current(function); entry != nullptr && !need_layout)
    return entry->kernel();
  const KernelCode code = find_registered(cold, function);
  if (code.image == nullptr) return {};
  const auto source = need_layout ? wire::LayoutSource::kRequested : wire::LayoutSource::kNotYet;
  KernelEntry& entry = host_functions.entries.find_or_add(cold, function);
  send_kernel(cold, ring, entry, code, nullptr, {.architecture = architecture, .source = source});
  entry.epoch = host_functions.epoch.load();
  return entry.kernel();
}

}  // namespace

DriverAnswer ask_driver(const void* handle) {
  DriverAnswer answer{.handle = handle};
  for (const KernelQueries* queries : {&driver().function, &driver().kernel}) {
    if (queries->name(&answer.name, handle) != CUDA_SUCCESS) continue;
    answer.layout = query_layout(*queries, handle);
    queries->owner(&answer.owner, handle);
    answer.resources = query_resources(handle, queries == &driver().function);
    break;
  }
  answer.architecture = query_architecture();
  return answer;
}

KernelCode DriverAnswer::code(const ColdSection& cold) const {
  const KernelCode seen = find_loaded(cold, handle);
  Image* owners_image = find_loaded(cold, owner).image;
  return {owners_image != nullptr ? owners_image : seen.image, name != nullptr ? name : seen.name};
}

const KernelEntry* prefetch_kernel(const wire::RingWriter& ring, const void* function) {
  const Hint& hint = hint_for(function);
  if (hint.function.load(std::memory_order_relaxed) != function) [[unlikely]]
    return nullptr;
  const KernelEntry* entry = hint.entry.load(std::memory_order_acquire);
  wire::prefetch_to_read(entry);
  wire::prefetch_to_read(hint.layout.load(std::memory_order_relaxed));
  ring.prefetch_next(sizeof(wire::LaunchEvent) + hint.param_bytes.load(std::memory_order_relaxed));
  return entry;
}

Kernel driver_kernel(wire::RingWriter& ring, const void* handle, const KernelEntry* hint) {
  if (hint != nullptr && hint->handle == handle && driver_handles.is_current(*hint)) [[likely]]
    return hint->kernel();
  if (const KernelEntry* entry = driver_handles.find_current(handle)) return entry->kernel();
  return handle != nullptr ? describe_driver_kernel(ring, handle) : Kernel();
}

Kernel host_kernel(wire::RingWriter& ring, const void* function, bool need_layout) {
  const KernelEntry* entry = host_functions.find_current(function);
  if (entry != nullptr && (!need_layout || entry->has_asked)) return entry->kernel();
  const Kernel registered = describe_host_kernel(ring, function, need_layout);
  if (registered.id != wire::kUnknownKernel) return registered;
  // The runtime takes the driver's handles too. The driver is not asked, because `function` may be anything.
  entry = driver_handles.find_current(function);
  return entry != nullptr ? entry->kernel() : Kernel();
}

bool is_handed_out_again(const void* handle) {
  const std::uint32_t epoch = driver_handles.epoch.load(std::memory_order_relaxed);
  const KernelEntry* entry = driver_handles.entries.find(handle);
  return entry != nullptr && entry->handed_out_in.load(std::memory_order_relaxed) == epoch;
}

void note_handed_out(const ColdSection& cold, const void* handle) {
  driver_handles.entries.find_or_add(cold, handle).handed_out_in = driver_handles.epoch.load();
}

bool reaches_driver(const void* function) {
  const KernelEntry* entry = host_functions.entries.find(function);
  return entry != nullptr && entry->reaches_driver.load(std::memory_order_relaxed);
}

void note_reaches_driver(const void* function, const void* driver_handle) {
  if (!reaches_driver(function))
    host_functions.entries.find_or_add(ColdSection(), function).reaches_driver = true;
  const KernelEntry* entry = driver_handles.find_current(driver_handle);
  const Layout* layout = entry != nullptr ? entry->layout.load() : nullptr;
  if (layout == nullptr) return;
  Hint& hint = hint_for(function);
  hint.entry.store(entry, std::memory_order_release);
  hint.layout.store(layout, std::memory_order_relaxed);
  hint.param_bytes.store(byte_count(*layout), std::memory_order_relaxed);
  hint.function.store(function, std::memory_order_relaxed);
}

std::uint64_t handle_epoch() {
  return std::uint64_t{driver_handles.epoch.load()} << 32 | host_functions.epoch.load();
}

void forget_driver_kernels() { driver_handles.epoch.fetch_add(1); }
void forget_host_kernels() { host_functions.epoch.fetch_add(1); }

}  // namespace kspy::shim
