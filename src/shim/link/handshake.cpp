// Finds the process's collector, or starts one, and agrees on a ring with it. wire/handshake.h has the
// exchange.
#include "wire/handshake.h"

#include <sched.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <memory>

#include "shim/link/connection.h"

namespace kspy::shim {
namespace {

// A failed handshake leaves in errno the system's error, or one of these.
constexpr int kAlreadySaid = ECANCELED;
constexpr int kCollectorEnded = ECONNRESET;  // One that is about to exit may still accept a connection.
constexpr int kOtherUser = EPERM;

// A fork keeps this, so that the child finds its parent's collector.
struct OwnSocket {
  std::string name;
};

std::string this_process() { return "process " + std::to_string(getpid()); }

void mention_silence(bool has_given_up) {
  // The thread may hold a slot of the ring.
  const DeferCancellation defer;
  const std::string limit = std::to_string(startup.patience / kSecond) + " s";
  say(has_given_up ? "the collector has not answered for " + limit + ", so " + this_process() +
                         " goes on without it. Any further launches are lost"
                   : "the collector is stopped, stuck or overloaded, and " + this_process() +
                         " is waiting for it. After " + limit + " it will go on untraced");
}

std::vector<char*> variables_with(bool (*keep)(std::string_view)) {
  std::vector<char*> kept;
  for (char** variable = environ; variable != nullptr && *variable != nullptr; ++variable) {
    if (keep(*variable)) kept.push_back(*variable);
  }
  return kept;
}

// Returns 0 or an errno.
int await_answer(int socket, Fd& file) {
  wire::Silence silence(startup.patience);
  for (bool has_mentioned = false; !wire::await_input(socket, wire::Silence::kStep);) {
    silence.measure(false);
    if (silence.is_worth_saying() && !std::exchange(has_mentioned, true)) mention_silence(false);
    if (silence.is_too_long()) return ETIMEDOUT;
  }
  return wire::receive_hello(socket, file) ? 0 : kCollectorEnded;
}

Link fail(int error) {
  errno = error;
  return {};
}

// Gives up, and has the collector put the cause in the log and on stderr.
Link decline(int socket, int error) {
  Fd no_file;
  wire::send_hello(socket, {.purpose = wire::Purpose::kUntraced,
                            .pid = getpid(),
                            .command_size = static_cast<std::uint32_t>(error)});
  return fail(await_answer(socket, no_file) == 0 ? kAlreadySaid : error);
}

// Sends are not checked: a collector that refuses hangs up early, and its answer still tells what happened.
Link shake_hands_on(int socket) {
  if (!wire::peer_of(socket).is_same_user()) return decline(socket, kOtherUser);
  Fd ring_file(wire::create_ring_file());
  if (!ring_file) {
    if (errno != EFBIG) return decline(socket, errno);
    wire::send_hello(socket, {.purpose = wire::Purpose::kMakeRing, .pid = getpid()});
    if (const int error = await_answer(socket, ring_file)) return fail(error);
    if (!ring_file) return fail(kAlreadySaid);
  }
  // The mapping keeps the file's lock once the descriptor is closed.
  wire::RingMemory memory(ring_file.get());
  if (!memory) return decline(socket, errno);
  memory.make_blank();
  const std::string command = read_proc_file("/proc/self/cmdline");
  std::string environment;  // Not /proc/self/environ: launchers set a rank after the process has started.
  for (const char* variable : variables_with([](std::string_view) { return true; }))
    environment.append(variable).push_back('\0');
  wire::send_hello(
      socket, {.pid = getpid(), .command_size = size_of(command), .environment_size = size_of(environment)},
      ring_file.get());
  ring_file.reset();  // The next file takes its number, so two free descriptors are enough.
  wire::send_all(socket, bytes_in(command + environment));

  Fd page_file;
  const int error = await_answer(socket, page_file);
  if (error != 0 && error != ETIMEDOUT) return fail(error);
  if (error == 0 && !page_file) return fail(kAlreadySaid);
  auto& ring = ColdSection().make_lasting<wire::RingMemory>(std::move(memory));
  const void* page =
      page_file ? mmap(nullptr, sizeof(wire::CollectorPage), PROT_READ, MAP_SHARED, page_file.get(), 0)
                : MAP_FAILED;
  if (page == MAP_FAILED) {
    // The collector has the ring, or will have it, and must not take its emptiness for a process that
    // launched nothing.
    wire::abandon(ring.control());
    if (error != 0) errno = error;
    return {&ring.control(), nullptr};
  }
  return {&ring.control(), &ColdSection().make_lasting<wire::RingWriter>(
                               ring, *static_cast<const wire::CollectorPage*>(page),
                               wire::RingWriter::Patience{startup.patience, mention_silence})};
}

std::string collector_path() {
  const std::string library = own_library_path();
  std::array<char, PATH_MAX> resolved{};
  std::string path = realpath(library.c_str(), resolved.data()) != nullptr ? resolved.data() : library;
  for (int level = 0; level < 2; ++level) path.resize(std::min(path.rfind('/'), path.size()));
  return path + "/bin/kspy";
}

struct Spawn {
  std::vector<const char*> arguments;
  std::vector<char*> environment;
  posix_spawn_file_actions_t actions{};
  int error = ECHILD;
};

// Runs in a go-between process that shares our memory and ends at once, leaving the collector an orphan.
int spawn_and_exit(void* argument) {
  Spawn& spawn = *static_cast<Spawn*>(argument);
  pid_t collector = 0;
  // Without this flag, glibc before 2.24 would fork, and so run the program's fork handlers on the program's
  // memory.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_USEVFORK);
  spawn.error = posix_spawn(&collector, spawn.arguments[0], &spawn.actions, &attributes,
                            const_cast<char* const*>(spawn.arguments.data()), spawn.environment.data());
  return 0;
}

// Before 2.25, glibc's clone spoils the thread id that it keeps for the caller, which breaks raise and abort.
pid_t clone_go_between(Spawn& spawn, char* stack_top) {
  long result = SYS_clone;
  asm volatile(R"(
    syscall
    test %%rax, %%rax
    jnz 1f
    mov %[spawn], %%rdi
    call *%[run]
    mov %%eax, %%edi
    mov %[exit], %%eax
    syscall
  1:)"
               : "+a"(result)
               : "D"(long{CLONE_VM | CLONE_VFORK}),
                 "S"(stack_top), [spawn] "r"(&spawn), [run] "r"(&spawn_and_exit), [exit] "i"(SYS_exit)
               : "rcx", "r11", "cc", "memory");
  return static_cast<pid_t>(result);
}

void spawn_orphan(Spawn& spawn) {
  // The go-between would run the program's signal handlers on the program's memory.
  const BlockSignals block;
  std::vector<char> stack(std::size_t{64} << 10);
  // With no exit signal, the go-between is hidden from the program's wait calls too.
  const pid_t go_between = clone_go_between(spawn, stack.data() + stack.size());
  if (go_between < 0) spawn.error = -go_between;
  if (go_between > 0) waitpid(go_between, nullptr, static_cast<int>(__WCLONE));
}

// Processes that name the same sink and options get the same socket, and so share one collector.
std::string own_socket_name() {
  const std::hash<std::string_view> hash;
  const char* output = std::getenv("KSPY_OUTPUT");
  std::string sink;
  struct stat file{};
  if (output == nullptr || *output == '\0') {
    sink = std::to_string(getpid()) + "-" + std::to_string(now_ns());
  } else if (std::string_view(output) == "-" && fstat(STDOUT_FILENO, &file) == 0) {
    sink = std::to_string(file.st_dev) + "-" + std::to_string(file.st_ino);
  } else {
    sink = from_start_directory(output);
  }
  std::size_t key = hash(sink);
  for (const char* option : variables_with([](std::string_view text) { return text.starts_with("KSPY_"); })) {
    key += hash(option);
  }
  return wire::socket_prefix() + std::to_string(key);
}

// Starts the `kspy` that is installed beside this library. The program gets no child, no SIGCHLD and no call
// of its fork handlers. On failure, says why.
bool start_collector(int listener, bool may_overwrite) {
  const std::string path = collector_path();
  const std::string directory = from_start_directory("");
  Spawn spawn{{path.c_str(), "collect", "--directory", directory.c_str()},
              variables_with([](std::string_view text) { return !text.starts_with("LD_PRELOAD="); })};
  if (!may_overwrite) spawn.arguments.push_back("--keep-existing");
  spawn.arguments.push_back(nullptr);
  spawn.environment.push_back(nullptr);

  posix_spawn_file_actions_init(&spawn.actions);
  // Before glibc 2.29, a descriptor that is already in its place would still be closed by the exec.
  const Fd elsewhere(fcntl(listener, F_DUPFD_CLOEXEC, wire::kListenerFd + 1));
  posix_spawn_file_actions_adddup2(&spawn.actions, elsewhere ? elsewhere.get() : listener, wire::kListenerFd);
  for (const int fd : {STDOUT_FILENO, STDERR_FILENO}) {
    if (!is_original_stream(fd))
      posix_spawn_file_actions_addopen(&spawn.actions, fd, "/dev/null", O_WRONLY, 0);
  }
  // Before 2.24, posix_spawn does not report a failed exec.
  if (access(path.c_str(), X_OK) == 0) {
    spawn_orphan(spawn);
  } else {
    spawn.error = errno;
  }
  posix_spawn_file_actions_destroy(&spawn.actions);
  if (spawn.error != 0) {
    say("cannot start " + path + ": " + std::strerror(spawn.error) + ". The program runs untraced");
  }
  return spawn.error == 0;
}

// Under a bare LD_PRELOAD there is no `kspy run`, so the library starts a collector itself.
Link join_own_collector(std::string& name) {
  // A fork must not replace the log that its parent wrote.
  const bool may_overwrite = name.empty();
  if (name.empty()) name = own_socket_name();
  // Whoever binds the name first starts the collector, and the others join it.
  for (int attempt = 0; attempt < 100; ++attempt) {
    Fd listener = wire::listen_on(name);
    const bool is_ours = static_cast<bool>(listener);
    const Fd socket = wire::connect_to(name, startup.patience);
    if (is_ours && !start_collector(listener.get(), may_overwrite)) return fail(kAlreadySaid);
    listener.reset();
    const Link link = socket ? shake_hands_on(socket.get()) : Link();
    if (link.control != nullptr || is_ours || (errno != kCollectorEnded && errno != ECONNREFUSED))
      return link;
    usleep(1000);
  }
  return {};
}

Link join_supervised_collector(const std::string& name) {
  const std::string file = wire::socket_file_of(name);
  // A process with its own /tmp and its own network reaches the socket through /proc.
  const std::string through_proc = "/proc/" + std::to_string(wire::supervisor_in(name)) + "/root" + file;
  int error = 0;
  for (const std::string& address : {name, file, through_proc}) {
    if (const Fd socket = wire::connect_to(address, startup.patience)) return shake_hands_on(socket.get());
    if (error == 0) error = errno;
    if (error != ECONNREFUSED) break;
  }
  return fail(error);
}

// The socket of the nearest `kspy run` among this process's ancestors, for when a launcher has dropped the
// variable.
std::string socket_above() {
  const std::set<std::string> names = wire::own_collector_sockets();
  for (pid_t pid = getppid(); pid > 0 && !names.empty(); pid = parent_of(pid)) {
    for (const std::string& name : names) {
      if (wire::supervisor_in(name) == pid) return name;
    }
  }
  return "";
}

std::string explain(int error) {
  switch (error) {
    case kOtherUser: return "it belongs to another user";
    case kCollectorEnded: return "it has ended";
    case ECONNREFUSED: return "it has ended, or this process shares neither its network nor its /tmp";
    case EAGAIN:
    case ETIMEDOUT: return "it does not answer";
    default: return std::strerror(error);
  }
}

}  // namespace

Link shake_hands(const ColdSection& cold) {
  std::string& own_name = cold.state<OwnSocket>().name;
  std::string name(startup.socket.data());
  if (name.empty() && own_name.empty() && std::getenv("KSPY_OUTPUT") == nullptr) name = socket_above();
  const Link link = name.empty() ? join_own_collector(own_name) : join_supervised_collector(name);
  if (link.writer == nullptr && errno != kAlreadySaid)
    say("cannot reach the collector (" + explain(errno) + "), so " + this_process() + " runs untraced");
  return link;
}

}  // namespace kspy::shim
