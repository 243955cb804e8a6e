// Expands hook_table.h into exports and wrappers.
#include "shim/hook_table.h"
#include "shim/hooks/calls.h"
#include "shim/hooks/gemm.h"
#include "shim/hooks/graphs.h"
#include "shim/hooks/modules.h"
#include "shim/hooks/nvrtc.h"
#include "shim/hooks/waits.h"
#include "shim/loader/forwarding.h"
#include "shim/probes/faults.h"

namespace kspy::shim {
namespace {

#define KSPY_INDEX(symbol, ...) kRow##symbol,
enum Row : std::size_t { KSPY_HOOKS(KSPY_INDEX) };  // NOLINT(bugprone-reserved-identifier)

using Wrappers = std::array<void*, kWrappersPerHook>;

std::array<std::array<std::atomic<void*>, kWrappersPerHook>, kHooks.size()> wrapped_functions;

constinit thread_local const Hook* hook_in_progress = nullptr;

// Another tool's hook may come between two of ours, and the call must be reported once.
class HookInProgress : Scoped {
 public:
  explicit HookInProgress(const Hook& hook) : outer_(std::exchange(hook_in_progress, &hook)) {}
  ~HookInProgress() { hook_in_progress = outer_; }

 private:
  const Hook* outer_;
};

// Three kinds of hook go without that guard: launches have a cheaper one, every resolver's answers need
// wrapping, and PyTorch's functions recurse.
constexpr bool is_guarded(std::string_view symbol) {
  return symbol.find("Launch") == std::string_view::npos && !symbol.starts_with("cuGetProcAddress") &&
         !symbol.starts_with("_Z");
}

// A framework calls these for each of its kernels, and by then the processor has forgotten the hook's code.
// So each is one function, and they lie together.
constexpr auto kHotRows = std::to_array<Row>(
    {kRowcudaLaunchKernel, kRow__cudaLaunchKernel, kRowcudaLaunchKernelExC, kRowcuLaunchKernel,
     kRowcuLaunchKernelEx, kRowcuKernelGetFunction, kRowcuKernelGetAttribute, kRowcuKernelSetAttribute,
     kRowcuMemsetD8Async, kRowcublasSetWorkspace_v2, kRowcublasLtMatmul, kRowcublasGemmEx,
     kRow_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE});

// Not object_at, since a tool may hand out generated code, which no library holds.
bool is_unmapped(const void* function) {
  const KeepErrno keep_errno;
  std::byte first{};
  return read_safely(function, 0, &first, 1) == 0 && errno == EFAULT;
}

[[gnu::cold, gnu::noinline]] void report_if_fault(const char* symbol, int status) {
  if (wire::is_fault(status)) report_fault(symbol, status);
}

// A handler whose first parameter is one of these leaves the real call to Entry.
template <typename First>
constexpr bool kOnlyLooks =
    std::is_same_v<First, Before> || std::is_same_v<First, CUresult> || std::is_same_v<First, Succeeded>;

template <Row Index, typename WrapperIndices, auto Handler, typename... Rest>
struct Entry;

template <Row Index, std::size_t... Wrapper, typename Returned, typename First, typename... Named,
          Returned (*Handler)(First, Named...), typename... Rest>
struct Entry<Index, std::index_sequence<Wrapper...>, Handler, Rest...> {
  using Result = std::conditional_t<kOnlyLooks<First>, CUresult, Returned>;
  using Function = Result (*)(Named..., Rest...);
  static constexpr bool kIsGuarded = is_guarded(kHooks[Index].symbol);
  static constexpr bool kIsHot = std::ranges::count(kHotRows, Index) > 0;
  static constexpr bool kLoadsImage = kHooks[Index].symbol.find("Load") != std::string_view::npos;
  static constexpr DefaultStream kNullMeans = kHooks[Index].is_per_thread() ? kPerThread : kLegacy;
  static constexpr bool kCanReturnFault =
      kHooks[Index].is_in_driver() || kHooks[Index].symbol.find("cudaLaunch") != std::string_view::npos;
  static constexpr const char* kSymbol = kHooks[Index].symbol.data();
  static_assert(!(kIsHot && kLoadsImage), "a hot entry does not note its caller");

  [[gnu::noinline]] static Result call(Named... named, Rest... rest, void* real) {
    return handle_and_check(named..., rest..., real);
  }

  [[gnu::always_inline]] static Result handle_and_check(Named... named, Rest... rest, void* real) {
    if constexpr (kCanReturnFault) {
      const Result result = handle(named..., rest..., real);
      if (result != Result()) report_if_fault(kSymbol, result);
      return result;
    } else {
      return handle(named..., rest..., real);
    }
  }

  [[gnu::always_inline]] static Result handle(Named... named, Rest... rest, void* real) {
    const auto function = reinterpret_cast<Function>(real);
    if (kIsGuarded && hook_in_progress == &kHooks[Index]) return function(named..., rest...);
    [[maybe_unused]] const std::conditional_t<kIsGuarded, HookInProgress, Hook> guard(kHooks[Index]);
    if constexpr (std::is_same_v<First, Function>) {
      return Handler(function, named...);
    } else if constexpr (std::is_same_v<First, RealOf<Result>>) {
      return Handler({[&] { return function(named..., rest...); }, real, kNullMeans, kSymbol}, named...);
    } else {
      if constexpr (std::is_same_v<First, Before>) Handler({}, named...);
      const CUresult result = function(named..., rest...);
      if constexpr (std::is_same_v<First, CUresult>) Handler(result, named...);
      if constexpr (std::is_same_v<First, Succeeded>)
        if_succeeded(result, kNullMeans, [&](Succeeded call) { Handler(call, named...); });
      return result;
    }
  }

  // Only a weak reference gets this. The driver and the runtime share the number.
  [[gnu::cold, gnu::noinline]] static Result not_found() {
    if constexpr (std::is_enum_v<Result>) return static_cast<Result>(CUDA_ERROR_NOT_FOUND);
    if constexpr (!std::is_enum_v<Result>) return Result();
  }

  static Result linked(Named... named, Rest... rest) {
    if constexpr (kLoadsImage) this_thread.loader = __builtin_return_address(0);
    void* real = linked_target(Index, __builtin_return_address(0));
    return real != nullptr ? call(named..., rest..., real) : not_found();
  }

  template <std::size_t Which>
  static Result bound(Named... named, Rest... rest) {
    if constexpr (kLoadsImage) this_thread.loader = __builtin_return_address(0);
    return call(named..., rest..., wrapped_functions[Index][Which].load(std::memory_order_acquire));
  }

  [[gnu::hot, gnu::flatten]] static Result hot_linked(Named... named, Rest... rest) {
    void* real = linked_target(Index, __builtin_return_address(0));
    return real != nullptr ? handle_and_check(named..., rest..., real) : not_found();
  }

  [[gnu::hot, gnu::flatten]] static Result hot_bound(Named... named, Rest... rest) {
    return handle_and_check(named..., rest..., wrapped_functions[Index][0].load(std::memory_order_acquire));
  }

  static constexpr Function exported() {
    if constexpr (kIsHot) return hot_linked;
    if constexpr (!kIsHot) return linked;
  }

  template <std::size_t Which>
  static constexpr Function wrapper() {
    if constexpr (kIsHot && Which == 0) return hot_bound;
    if constexpr (!kIsHot || Which != 0) return bound<Which>;
  }

  // A function and not a table, which every process that loads the library would have to relocate.
  static Wrappers wrappers() { return {reinterpret_cast<void*>(wrapper<Wrapper>())...}; }
};

#define KSPY_ENTRY(symbol, since, ...) \
  using Entry##symbol = Entry<kRow##symbol, std::make_index_sequence<kWrappersPerHook>, &__VA_ARGS__>;
KSPY_HOOKS(KSPY_ENTRY)  // NOLINT(bugprone-reserved-identifier)

#define KSPY_WRAPPERS(symbol, ...) &Entry##symbol::wrappers,
constexpr std::array<Wrappers (*)(), kHooks.size()> kWrappersOf = {KSPY_HOOKS(KSPY_WRAPPERS)};

}  // namespace

// Each export is another name of its entry, so that it needs no declaration.
#define KSPY_EXPORT(symbol, ...)                  \
  asm(".globl " #symbol "\n.set " #symbol ", %P0" \
      :                                           \
      : "X"(std::integral_constant<Entry##symbol::Function, Entry##symbol::exported()>::value));
[[gnu::used]] static void define_exports() { KSPY_HOOKS(KSPY_EXPORT) }

const Hook* hook_named(std::string_view symbol) {
  const auto* found = std::ranges::find(kHooks, symbol, &Hook::symbol);
  return found != kHooks.end() ? found : nullptr;
}

const Hook* hook_for_request(std::string_view name, int version, std::uint64_t flags) {
  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  const Hook* newest = nullptr;
  // The table lists the forms of a name from oldest to newest, each before its per-thread twin.
  for (const Hook& hook : kHooks) {
    if (hook.proc_name() == name && hook.since <= version && (per_thread || !hook.is_per_thread()))
      newest = &hook;
  }
  return name.empty() ? nullptr : newest;
}

bool is_wrapper(const Hook& hook, const void* function) {
  return std::ranges::count(kWrappersOf[static_cast<std::size_t>(&hook - kHooks.data())](), function) > 0;
}

void forget_unloaded_wrappers() {
  for (auto& functions : wrapped_functions) {
    for (std::atomic<void*>& function : functions) {
      if (void* real = function.load(); real != nullptr && is_unmapped(real))
        function.compare_exchange_strong(real, nullptr);
    }
  }
}

void* wrap(const Hook& hook, void* real) {
  if (is_own_code(real)) return real;
  const auto index = static_cast<std::size_t>(&hook - kHooks.data());
  for (std::size_t wrapper = 0; wrapper < kWrappersPerHook; ++wrapper) {
    void* taken_by = nullptr;
    if (wrapped_functions[index][wrapper].compare_exchange_strong(taken_by, real) || taken_by == real) {
      return kWrappersOf[index]()[wrapper];
    }
  }
  report_untraced(hook.symbol);
  return real;
}

}  // namespace kspy::shim
