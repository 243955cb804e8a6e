// Hooks on dlsym, dlvsym, dlopen, dlmopen and dlclose.
//
// dlsym and dlopen tell who called them by their return address, and take the search scope, the run path,
// $ORIGIN and the text for dlerror from that library. So these hooks jump to them wherever they can.
//
// A library that is opened with RTLD_DEEPBIND prefers its own dependencies to anything preloaded. So once
// the loader has bound it, kspy points its imports of hooked functions at wrappers of those same targets,
// and leaves every other import alone. dlopen must be reached by a jump, so its hook only takes note. The
// work is done in __gmon_start__, which each library's _init calls before its constructors run.
#include <dlfcn.h>

#include "shim/hooks/gemm.h"
#include "shim/link/connection.h"
#include "shim/loader/forwarding.h"
#include "shim/loader/imports.h"
#include "shim/origin/origin.h"
#include "shim/state/modules.h"

// Enters `function` with `ret_instruction` as its return address. That instruction then returns here.
extern "C" [[gnu::visibility("hidden")]] void* kspy_call_through(const void* first, const void* second,
                                                                 const void* third, void* function,
                                                                 const void* ret_instruction);
asm(R"(
  .pushsection .text
  .globl kspy_call_through
  .hidden kspy_call_through
  .type kspy_call_through, @function
kspy_call_through:
  lea 1f(%rip), %rax
  push %rax
  push %r8
  jmp *%rcx
1:
  ret
  .size kspy_call_through, . - kspy_call_through
  .popsection
)");

namespace kspy::shim {

// Returned in two registers. If `jump_to` is set, the call goes on to that function as it came.
struct Route {
  void* answer;
  void* jump_to;
};

struct LoaderHook {
  const char* symbol;
  void (*own)();  // Our export, under a name that no other tool can take.
  std::atomic<void*> known_next = nullptr;

  // The definition that follows ours. It may be another tool's hook.
  void* next() {
    if (known_next.load(std::memory_order_relaxed) == nullptr) known_next = real_dlsym(RTLD_NEXT, symbol);
    return known_next.load(std::memory_order_relaxed);
  }
};

// Defines `<name>_hook`, and exports `name`, which asks `Route kspy_route_<name>(first, second, third,
// caller)` what to do.
#define KSPY_ROUTED_EXPORT(name)                                                                           \
  extern "C" [[gnu::visibility("hidden")]] void kspy_own_##name();                                         \
  constinit LoaderHook name##_hook{#name, kspy_own_##name};                                                \
  asm(".pushsection .text\n.globl " #name ", kspy_own_" #name "\n.hidden kspy_own_" #name "\n.type " #name \
      ", @function\n" #name ":\nkspy_own_" #name                                                           \
      ":\n.cfi_startproc\nendbr64\nmov (%rsp), %rcx\n"                                                     \
      "push %rdi\npush %rsi\npush %rdx\n.cfi_adjust_cfa_offset 24\ncall kspy_route_" #name                 \
      "\nmov %rdx, %r11\npop %rdx\npop %rsi\npop %rdi\n.cfi_adjust_cfa_offset -24\n"                       \
      "test %r11, %r11\njz 1f\njmp *%r11\n1: ret\n.cfi_endproc\n.size " #name ", . - " #name               \
      "\n.popsection")

KSPY_ROUTED_EXPORT(dlsym);
KSPY_ROUTED_EXPORT(dlvsym);
KSPY_ROUTED_EXPORT(dlopen);
KSPY_ROUTED_EXPORT(dlmopen);
KSPY_ROUTED_EXPORT(dlclose);

namespace {

bool has_shadow_stack() {
  std::uintptr_t pointer = 0;
  // rdsspq %rax, which does nothing without a shadow stack. Old assemblers lack its name.
  asm volatile(".byte 0xF3, 0x48, 0x0F, 0x1E, 0xC8" : "+a"(pointer));
  return pointer != 0;
}

// Calls a loader function so that it takes the library at `caller` for its caller. Nothing if that
// cannot be done: `caller` is generated code, or a shadow stack checks each return.
std::optional<void*> call_from(const void* caller, void* function, const void* first, const void* second,
                               const void* third) {
  const std::optional<LoadedObject> object = object_at(caller);
  if (!object || has_shadow_stack()) return std::nullopt;
  for (const std::span<const std::byte> code : object->segments_with(PF_R | PF_X)) {
    // The last ret is in .fini, which has no unwind table. So a backtrace ends there and cannot go astray.
    constexpr int kRet = 0xC3;
    if (const void* ret_instruction = memrchr(code.data(), kRet, code.size()))
      return kspy_call_through(first, second, third, function, ret_instruction);
  }
  return std::nullopt;
}

struct DeepOpen {
  bool is_pending;
  std::size_t name_hash;
  std::uint64_t loads_before;
};

constinit thread_local DeepOpen deep_open{};

// A static runtime finds the driver with these, and a plugin may open further plugins.
const LoaderHook* loader_hook_named(std::string_view symbol) {
  for (const LoaderHook* hook : {&dlsym_hook, &dlvsym_hook, &dlopen_hook, &dlmopen_hook, &dlclose_hook}) {
    if (hook->symbol == symbol) return hook;
  }
  return nullptr;
}

std::size_t hash_of_file_name(std::string_view path) {
  return std::hash<std::string_view>()(path.substr(path.rfind('/') + 1));
}

// The import's target, even if its binding is lazy. Null if the global scope will supply the target.
void* target_of(const LoadedObject& object, const Import& import, void* opened) {
  void* bound = *import.slot;
  const bool is_lazy = object.contains(bound) && bound != object.definition(import.symbol);
  if (!is_lazy) return bound;
  void* found = import.version != nullptr ? real_dlvsym(opened, import.symbol, import.version) : nullptr;
  return found != nullptr ? found : real_dlsym(opened, import.symbol);
}

// Null if the import is to stay as it is.
void* replacement_for(std::string_view symbol, void* target) {
  if (target == nullptr || is_own_code(target)) return nullptr;
  if (const Hook* hook = hook_named(symbol)) return wrap(*hook, target);
  // A library that brings its own dlsym keeps it.
  const std::optional<LoadedObject> libc = object_at(libc_definition(symbol));
  return libc && libc->contains(target) ? reinterpret_cast<void*>(loader_hook_named(symbol)->own) : nullptr;
}

void hook_imports(const LoadedObject& object, void* opened) {
  const auto is_hooked = [](const char* symbol) {
    return hook_named(symbol) != nullptr || loader_hook_named(symbol) != nullptr;
  };
  for (const Import& import : imports_of(object, is_hooked)) {
    void* replacement = replacement_for(import.symbol, target_of(object, import, opened));
    if (replacement == nullptr || rebind(object, import, replacement)) continue;
    report_blind_spot("isolated_library",
                      std::string(object.name()) +
                          " was opened with RTLD_DEEPBIND and its imports cannot be written, so kspy cannot "
                          "see the kernels that it launches");
  }
}

[[gnu::cold]] void hook_libraries_of(const DeepOpen& open) {
  const KeepErrno keep_errno;
  // Another thread's libraries may come first. The opened one is followed by its dependencies.
  const std::vector<LoadedObject> objects = objects_loaded_since(open.loads_before);
  const auto first = std::ranges::find(
      objects, open.name_hash, [](const LoadedObject& object) { return hash_of_file_name(object.name()); });
  Dl_info info{};
  void* opened = nullptr;  // glibc's handles are its link maps.
  if (first == objects.end() ||
      dladdr1(reinterpret_cast<void*>(first->begin()), &info, &opened, RTLD_DL_LINKMAP) == 0)
    return;
  for (const LoadedObject& object : std::span(first, objects.end())) hook_imports(object, opened);
  dlerror();
}

// Hooks the libraries of this thread's last dlopen, if that had RTLD_DEEPBIND and this is still to do. It may
// clear dlerror.
void hook_deep_bound_libraries() {
  if (deep_open.is_pending) hook_libraries_of(std::exchange(deep_open, {}));
}

void note_open(const char* path, int mode) {
  hook_deep_bound_libraries();
  if (path != nullptr && (mode & RTLD_DEEPBIND) != 0)
    deep_open = {true, hash_of_file_name(path), load_counts().loads};
}

// Every way to the driver names it or the runtime, as a dependency or in a string for dlopen.
bool may_use_cuda(const LoadedObject& object) {
  return std::ranges::any_of(object.segments_with(PF_R), [](std::span<const std::byte> segment) {
    const std::string_view text(reinterpret_cast<const char*>(segment.data()), segment.size());
    return text.find("libcuda.so") != std::string_view::npos ||
           text.find("libcudart.so") != std::string_view::npos;
  });
}

// Sanitizers and allocators look up libc's functions before those can be called, strlen included. So a
// symbol's first letters are tested before the rest.
const Hook* hook_for_symbol(const char* symbol) {
  if (symbol == nullptr) return nullptr;
  const char* name = symbol[0] == '_' && symbol[1] == '_' ? symbol + 2 : symbol;
  const bool may_be_hooked = (name[0] == 'c' && name[1] == 'u') || (name[0] == 'n' && name[1] == 'v');
  return may_be_hooked ? hook_named(symbol) : nullptr;
}

// `next` is dlsym or dlvsym. The first ignores `version`.
Route route_lookup(void* next, void* handle, const char* symbol, const char* version, const void* caller) {
  // Another tool's dlopen or malloc asks for RTLD_NEXT before the library has been loaded.
  if (handle != RTLD_NEXT) hook_deep_bound_libraries();
  const Hook* hook = hook_for_symbol(symbol);
  if (hook == nullptr) return {nullptr, next};

  const bool depends_on_caller = handle == RTLD_NEXT || handle == RTLD_DEFAULT;
  const std::optional<void*> answer =
      depends_on_caller ? call_from(caller, next, handle, symbol, version) : std::nullopt;
  if (!answer && handle == RTLD_NEXT) {
    report_untraced(symbol);
    return {nullptr, next};
  }
  void* found =
      answer ? *answer
             : reinterpret_cast<void* (*)(void*, const char*, const char*)>(next)(handle, symbol, version);
  const KeepErrno keep_errno;
  // The answer without kspy may well be "no CUDA here", and programs ask just to learn that.
  if (is_own_code(found) && !is_wrapper(*hook, found))
    found = default_definition(symbol, handle == RTLD_DEFAULT ? caller : nullptr);
  return {found != nullptr ? wrap(*hook, found) : nullptr, nullptr};
}

}  // namespace

// Where no _init calls this, as in a program that is built with -pg, the thread's next dlsym does the work.
extern "C" [[gnu::visibility("default")]] void on_library_init() asm("__gmon_start__");
void on_library_init() { hook_deep_bound_libraries(); }

extern "C" [[gnu::used]] Route kspy_route_dlopen(const char* path, int mode) {
  void* function = dlopen_hook.next();
  note_open(path, mode);
  return {nullptr, function};
}

extern "C" [[gnu::used]] Route kspy_route_dlmopen(Lmid_t space, const char* path, int mode,
                                                  const void* caller) {
  void* function = dlmopen_hook.next();
  if (space == LM_ID_BASE) note_open(path, mode);
  if (space == LM_ID_BASE || path == nullptr) return {nullptr, function};

  const std::optional<void*> handle = call_from(caller, function, reinterpret_cast<void*>(space), path,
                                                reinterpret_cast<void*>(std::intptr_t{mode}));
  const KeepErrno keep_errno;
  if (!handle || (*handle != nullptr && std::ranges::any_of(objects_from(*handle), may_use_cuda))) {
    report_blind_spot(
        "isolated_library",
        std::string(path) +
            " was opened with dlmopen in a namespace of its own, where nothing is preloaded, so "
            "kspy cannot see the kernels that it launches. Open it with dlopen to trace it");
  }
  return handle ? Route{*handle, nullptr} : Route{nullptr, function};
}

extern "C" [[gnu::used]] Route kspy_route_dlsym(void* handle, const char* symbol, const void*,
                                                const void* caller) {
  return route_lookup(dlsym_hook.next(), handle, symbol, nullptr, caller);
}

extern "C" [[gnu::used]] Route kspy_route_dlvsym(void* handle, const char* symbol, const char* version,
                                                 const void* caller) {
  // A tool that overrides dlsym gets the real one this way, which passes over our export: that has no
  // version. Such a tool is given ours, unless it comes after kspy and ours would call it back.
  constexpr std::string_view kDlsym = "dlsym";
  if (symbol != nullptr && is_text(kDlsym, symbol) && dlsym_hook.next() == libc_definition(kDlsym)) {
    void* found = real_dlvsym(handle, symbol, version);
    if (found == dlsym_hook.next()) return {reinterpret_cast<void*>(kspy_own_dlsym), nullptr};
  }
  return route_lookup(dlvsym_hook.next(), handle, symbol, version, caller);
}

extern "C" [[gnu::used]] Route kspy_route_dlclose(void* handle) {
  const std::uint64_t unloads_before = load_counts().unloads;
  const std::intptr_t result = reinterpret_cast<int (*)(void*)>(dlclose_hook.next())(handle);
  if (load_counts().unloads != unloads_before) {
    forget_unloaded_wrappers();
    forget_linked_targets();
    forget_unloaded_driver();
    Image::forget_unloaded_files();
    blas::forget_libraries();
    forget_stacks();
  }
  return {reinterpret_cast<void*>(result), nullptr};
}

}  // namespace kspy::shim
