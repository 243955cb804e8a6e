#include "launcher/processes.h"

#include <bitset>
#include <filesystem>
#include <sstream>

#include "wire/settings.h"

namespace kspy::launcher {
namespace {

// A tool such as compute-sanitizer preloads a library into kspy, which opens descriptors before main and
// needs them until the exit. They take numbers that were free at the start.
constinit std::bitset<256> was_free_at_start;

void note_free_descriptors() {
  for (std::size_t fd = 0; fd < was_free_at_start.size(); ++fd)
    was_free_at_start[fd] = fcntl(static_cast<int>(fd), F_GETFD) < 0;
}

// The loader calls this before any library's constructor.
[[gnu::used, gnu::section(".preinit_array")]] void (*const kBeforeLibraries)() = note_free_descriptors;

// In Unix nanoseconds.
std::int64_t start_of(pid_t pid) {
  constexpr int kStartTicksField = 22;  // As proc(5) numbers them. The name is the second.
  std::string text = read_proc_file(pid, "stat");
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  for (int field = 3; field <= kStartTicksField; ++field) fields >> text;
  const std::int64_t booted = now_ns(CLOCK_REALTIME) - now_ns(CLOCK_BOOTTIME);
  return booted + std::strtoll(text.c_str(), nullptr, 10) * (kSecond / sysconf(_SC_CLK_TCK));
}

}  // namespace

std::vector<int> numbered_entries(const char* folder) {
  std::vector<int> numbers;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (const long number = std::strtol(entry.path().filename().c_str(), nullptr, 10); number > 0)
      numbers.push_back(static_cast<int>(number));
  }
  std::ranges::sort(numbers);
  return numbers;
}

std::string variable_of(pid_t pid, const std::string& name) {
  const std::string environment = '\0' + read_proc_file(pid, "environ");
  const std::size_t at = environment.find('\0' + name + '=');
  return at == std::string::npos ? "" : &environment[at + name.size() + 2];
}

bool has_memory(pid_t pid) {
  // A process that /proc does not show is given the benefit of the doubt.
  if (!read_proc_file(pid, "statm").starts_with("0 ")) return true;
  // The main thread can end before the others.
  return std::ranges::any_of(numbered_entries(fmt::format("/proc/{}/task", pid).c_str()), [&](pid_t thread) {
    return std::strtol(read_proc_file(fmt::format("/proc/{}/task/{}/statm", pid, thread)).c_str(), nullptr,
                       10) > 0;
  });
}

std::optional<std::int64_t> forced_job_began(pid_t pid) {
  std::optional<std::int64_t> began;
  for (pid = parent_of(pid); wire::read_flag(variable_of(pid, "KSPY_FORCE").c_str()).value_or(false);
       pid = parent_of(pid))
    began = start_of(pid);
  return began;
}

std::int64_t patience() {
  if (const std::optional<std::int64_t> given = wire::read_patience()) return *given;
  throw std::runtime_error(fmt::format("{}: '{}' is not a number of seconds from 1 to {}",
                                       wire::kPatienceVariable, std::getenv(wire::kPatienceVariable),
                                       wire::kMaxPatienceSeconds));
}

bool is_our_stderr(const std::string& path) {
  struct stat ours{};
  struct stat theirs{};
  return fstat(STDERR_FILENO, &ours) == 0 && stat(path.c_str(), &theirs) == 0 &&
         ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino;
}

bool say_if_possible(const std::string& message) {
  pollfd errors{STDERR_FILENO, POLLOUT, 0};
  if (poll(&errors, 1, 0) <= 0) return false;
  say_text(message);
  return true;
}

void close_inherited_descriptors() {
  for (const int fd : numbered_entries("/proc/self/fd")) {
    const bool is_inherited = std::cmp_greater_equal(fd, was_free_at_start.size()) || !was_free_at_start[fd];
    if (fd > STDERR_FILENO && is_inherited && fcntl(fd, F_GETFD) == 0) close(fd);
  }
}

void redirect_to_null(int fd) {
  const Fd null(open("/dev/null", O_RDWR | O_CLOEXEC));
  if (null) dup2(null.get(), fd);
}

std::string library_path() {
  std::string path =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/libkspy.so";
  if (access(path.c_str(), R_OK) != 0) throw system_failure("cannot read " + path);
  return path;
}

std::pair<pid_t, Fd> fork_with_link() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return {-1, Fd()};
  const pid_t pid = fork();
  close(ends[pid == 0 ? 0 : 1]);
  return {pid, Fd(ends[pid == 0 ? 1 : 0])};
}

}  // namespace kspy::launcher
