// The library's part in the start, the forks and the exit of the process.
#include "shim/link/startup.h"

#include "shim/link/connection.h"
#include "shim/loader/objects.h"
#include "shim/origin/origin.h"
#include "shim/state/driver.h"
#include "shim/state/kernels.h"
#include "shim/timing/timing.h"
#include "wire/handshake.h"

namespace kspy::shim {
namespace {

const char* own_library_name() { return object_at(reinterpret_cast<void*>(&own_library_name))->name(); }

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool is_preloaded() {
  const std::string_view path = own_library_name();
  return variable("LD_PRELOAD").find(path.substr(path.rfind('/') + 1)) != std::string_view::npos;
}

void start_afresh_in_child() {
  reset_locks_in_child();
  disconnect_in_child();
  forget_driver_kernels();
  forget_host_kernels();
  forget_streams();
  forget_stacks();
  forget_timing_in_child();
  this_thread.id = 0;
}

[[gnu::constructor]] void on_load() {
  const KeepErrno keep_errno;
  remember_startup();
  if (startup.wants_trace) offer_to_nvtx();
  pthread_atfork(nullptr, nullptr, start_afresh_in_child);
}

// Other libraries' destructors run after this one, and may launch. A handler that is registered
// now runs after all of them.
[[gnu::destructor]] void on_unload() {
  on_exit([](int, void*) { disconnect_at_exit(); }, nullptr);
}

}  // namespace

// AddressSanitizer otherwise aborts a program in which any library is preloaded ahead of it.
extern "C" [[gnu::visibility("default")]] const char* asan_default_options() asm("__asan_default_options");
const char* asan_default_options() { return "verify_asan_link_order=0"; }

int set_variable(const char* name, const char* value, int overwrite) {
  auto* of_libc = next_definition<int(const char*, const char*, int)>("setenv");
  return of_libc != nullptr ? of_libc(name, value, overwrite) : setenv(name, value, overwrite);
}

void remember_startup() {
  static bool has_remembered = false;
  if (std::exchange(has_remembered, true)) return;
  variable(wire::kCollectorVariable).copy(startup.socket.data(), startup.socket.size() - 1);
  const bool is_supervised = startup.socket[0] != '\0';
  startup.patience = wire::read_patience().value_or(wire::kDefaultPatience);
  startup.wants_trace = is_supervised || !variable("KSPY_OUTPUT").empty() || is_preloaded();
  // This must come before an interpreter copies the environment. kspy run has done it already.
  const auto is_asked = [&](const char* option) {
    return startup.wants_trace && !is_supervised && wire::is_flag_set(option);
  };
  if (is_asked("KSPY_LINEINFO")) wire::turn_off_kernel_caches(set_variable);
  if (is_asked("KSPY_CHECK_FINITE") || is_asked("KSPY_CHECK_INF")) wire::turn_off_cupys_cache(set_variable);
  for (const int fd : {STDOUT_FILENO, STDERR_FILENO}) fstat(fd, &startup.streams[fd]);
  if (getcwd(startup.directory.data(), startup.directory.size()) == nullptr) startup.directory[0] = '.';
}

std::string from_start_directory(std::string_view path) {
  if (path.starts_with('/')) return std::string(path);
  return std::string(startup.directory.data()).append("/").append(path);
}

std::string own_library_path() { return from_start_directory(own_library_name()); }

bool is_original_stream(int fd) {
  struct stat now{};
  return fstat(fd, &now) == 0 && now.st_dev == startup.streams[fd].st_dev &&
         now.st_ino == startup.streams[fd].st_ino;
}

void say(std::string_view message) {
  if (!is_original_stream(STDERR_FILENO)) return;
  const std::string line = std::string("kspy: ").append(message).append("\n");
  // A closed pipe must not kill a program that would never have written to it.
  sigset_t broken_pipe;
  sigset_t before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  if (write(STDERR_FILENO, line.data(), line.size()) < 0 && errno == EPIPE) {
    const timespec no_wait{};
    sigtimedwait(&broken_pipe, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace kspy::shim
