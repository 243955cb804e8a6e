// How a process finds its collector: one short exchange on a Unix socket, which both ends check by uid.
// Afterwards the process holds no descriptor, so the program may close them all.
//
//   process:   Hello, with the ring's file; then its command line and its environment
//   collector: Hello, with the CollectorPage's file, or with none if it refuses
//
// A process that `ulimit -f` keeps from making the file first asks for it with kMakeRing. One that cannot be
// traced sends only kUntraced, and is answered if the collector has put that in the log.
#pragma once

#include <set>

#include "wire/events.h"

namespace kspy::wire {

// Set by `kspy run` for its process tree.
constexpr const char* kCollectorVariable = "KSPY_COLLECTOR";

// The descriptor on which `kspy collect` inherits its listening socket.
constexpr int kListenerFd = 3;

// A hash of every file in src/wire, so that two builds which could misread each other never connect.
std::uint32_t this_protocol();

enum class Purpose : std::uint32_t { kTrace, kPause, kResume, kDump, kMakeRing, kUntraced, kWhere };

struct Hello {
  std::uint32_t protocol = this_protocol();
  Purpose purpose = Purpose::kTrace;
  pid_t pid = 0;                   // The sender's own view of itself, or the process to steer.
  std::uint32_t command_size = 0;  // For kUntraced, the errno that says why. For kWhere, the answer's size.
  std::uint32_t environment_size = 0;
};

static_assert(sizeof(Hello) == 20, "every version must be able to read the protocol of every other");

// Every socket's name begins with this. That of a `kspy run` goes on with run_socket_tag(its pid).
std::string socket_prefix();
std::string run_socket_tag(pid_t supervisor);
// 0 if it is not the name of a `kspy run`.
pid_t supervisor_in(std::string_view name);

// The abstract names under which this user's collectors listen, in this network namespace.
std::set<std::string> own_collector_sockets();

// An abstract name holds only within one network namespace, so `kspy run` also listens on this file.
std::string socket_file_of(std::string_view name);

// `name` is a file's if it begins with a slash, and abstract if not.
Fd listen_on(std::string_view name);

// This call and every later send fail with EAGAIN after `timeout_ns`.
Fd connect_to(std::string_view name, std::int64_t timeout_ns);

struct Peer {
  pid_t pid = 0;  // 0 if it is outside this pid namespace.
  uid_t uid = static_cast<uid_t>(-1);

  bool is_same_user() const { return uid == geteuid(); }
};

Peer peer_of(int socket);

// Says whether something has come, or the other end has hung up.
bool await_input(int socket, std::int64_t timeout_ns);

bool send_all(int socket, Bytes bytes);
bool receive_all(int socket, std::span<std::byte> bytes);

bool send_hello(int socket, const Hello& hello, int file = -1);
std::optional<Hello> receive_hello(int socket, Fd& file);

}  // namespace kspy::wire
