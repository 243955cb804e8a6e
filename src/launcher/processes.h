// What /proc says of other processes, and the descriptors and children of this one.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <vector>

#include "base/messages.h"
#include "wire/handshake.h"

namespace kspy::launcher {

// The pids, threads or descriptors in a folder of /proc, in order and without 0.
std::vector<int> numbered_entries(const char* folder);

// The first value of that variable in the environment that the process started with. Empty if it has none.
std::string variable_of(pid_t pid, const std::string& name);

// False for a process that is being torn down, which can be long before it has gone.
bool has_memory(pid_t pid);

// True for the ancestor itself. False for an orphan that another process has adopted.
inline bool is_descendant(pid_t pid, pid_t ancestor) {
  while (pid > 0 && pid != ancestor) pid = parent_of(pid);
  return pid > 0;
}

// Whether the process was started under the `kspy run` that has this socket.
inline bool is_under(pid_t pid, const std::string& socket) {
  return variable_of(pid, wire::kCollectorVariable) == socket;
}

inline bool is_anyone_under(const std::string& socket) {
  return std::ranges::any_of(numbered_entries("/proc"), [&](pid_t pid) { return is_under(pid, socket); });
}

// When the oldest ancestor of the process that has KSPY_FORCE started, in Unix nanoseconds.
std::optional<std::int64_t> forced_job_began(pid_t pid);

// KSPY_PATIENCE, in nanoseconds. Throws if it is no such number.
std::int64_t patience();

bool is_our_stderr(const std::string& path);

// Returns false, and says nothing, while stderr is a full pipe on which the message would block.
bool say_if_possible(const std::string& message);

// Closes all that kspy inherited above stderr. If kspy kept a pipe open, its reader would not see the end
// when the program closes it.
void close_inherited_descriptors();

void redirect_to_null(int fd);

// libkspy.so, beside this program. Throws if it is not there.
std::string library_path();

// Returns what fork does, and this side's end of a socket between the two.
std::pair<pid_t, Fd> fork_with_link();

// `kspy ctl` asks every collector in turn, and one of an older version would log the sender of a purpose that
// it does not know as an untraced process. So kWhere travels as a kDump with this `command_size`.
constexpr std::uint32_t kAsksWhere = 1;

bool send_value(const Fd& link, const auto& value) {
  return wire::send_all(link.get(), wire::bytes_of(value));
}

// Nothing if the other side has died.
template <typename Value>
std::optional<Value> receive_value(const Fd& link) {
  Value value{};
  if (!wire::receive_all(link.get(), std::as_writable_bytes(std::span(&value, 1)))) return std::nullopt;
  return value;
}

}  // namespace kspy::launcher
