// `kspy run`, and `kspy debug` on top of it.
#include <fstream>

#include "base/subprocess.h"
#include "launcher/collector.h"
#include "launcher/launcher.h"
#include "launcher/signal_relay.h"

namespace kspy::launcher {
namespace {

// How long a reader may hold up the end: before a signal is obeyed, and before the wait is explained.
constexpr std::int64_t kReaderGrace = kSecond;
constexpr std::int64_t kExplainReaderAfter = 3 * kSecond;

// `kspy run` as the parent of both the program and the collector. It relays signals, so it must never block
// on stderr.
class Supervisor {
 public:
  // Starts the collector. Throws.
  Supervisor(const collect::TraceOptions& options, std::string program)
      : program_(std::move(program)), collector_(start_collector(options, program_)) {}

  // Returns the program's wait status.
  int run(const std::vector<std::string>& command, std::vector<std::string> variables) {
    variables.push_back(fmt::format("{}={}", wire::kCollectorVariable, collector_.socket));
    pid_t pid = 0;
    try {
      pid = start_program(program_, command, variables, [&] {
        if (collector_.takes_stdout) dup2(STDERR_FILENO, STDOUT_FILENO);
        signals_.restore_in_child();
        return true;
      });
    } catch (const std::system_error&) {
      await_collector();
      throw;
    }
    send_value(collector_.link, pid);
    close_inherited_descriptors();
    redirect_to_null(STDIN_FILENO);
    redirect_to_null(STDOUT_FILENO);
    const int status = await_program(pid);
    await_collector();
    return status;
  }

 private:
  int await_program(pid_t program) {
    while (true) {
      // Any child: as a container's init, this process inherits every orphan.
      int status = 0;
      for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
        if (child != program) continue;
        if (!WIFSTOPPED(status)) return status;
        // The shell watches this process. A SIGSTOP is left alone: whoever sent it will continue only the
        // program.
        if (WSTOPSIG(status) != SIGSTOP) SignalRelay::imitate(WSTOPSIG(status));
      }
      if (await_signal()) signals_.relay(next_signal(), program);
    }
  }

  // Returns when the log is finished, or when the collector is left to finish it alone.
  void await_collector() {
    send_value(collector_.link, kProgramEnded);
    // The Ctrl-C that ended the program may still be unread. A new one, or a repeated SIGTERM,
    // leaves the collector to finish alone.
    while (wire::await_input(signals_.fd(), 0)) next_signal();
    const std::int64_t ended_at = now_ns();
    bool has_explained = false;
    for (int requests = 0;
         (collector_.link || (must_mention_death_ && !was_asked_to_end_)) && requests < 2;) {
      const std::uint32_t number = await_signal() ? next_signal().ssi_signo : 0;
      requests += number == SIGINT ? 2 : number == SIGTERM || number == SIGHUP ? 1 : 0;
      if (!collector_.link) continue;
      if (silence_.is_too_long()) {
        say_if_possible(fmt::format(
            "the collector has not answered for {} s. The log is incomplete unless process {} goes on",
            patience_ / kSecond, collector_.pid));
        return;
      }
      const bool is_held_up = last_news_ == News::kAwaitingReader;
      const std::int64_t waited = now_ns() - ended_at;
      // A container's init would take the collector with it.
      if ((is_held_up || silence_.length() > kReaderGrace) && was_asked_to_end_ && waited > kReaderGrace &&
          getpid() != 1) {
        say_if_possible(
            fmt::format("the log is not finished. Process {} stays to write the rest", collector_.pid));
        return;
      }
      if (is_held_up && waited > kExplainReaderAfter && !std::exchange(has_explained, true))
        say_if_possible(
            "the program has ended, and kspy waits for the reader of the log to take the last records");
    }
  }

  // False if the collector spoke instead, or nothing happened for a moment.
  bool await_signal() {
    std::array<pollfd, 2> watched = {{{signals_.fd(), POLLIN, 0}, {collector_.link.get(), POLLIN, 0}}};
    poll(watched.data(), watched.size(), static_cast<int>(wire::Silence::kStep / kMillisecond));
    if (watched[1].revents != 0) hear_collector();
    silence_.measure(watched[1].revents != 0 || !collector_.link);
    if (silence_.is_worth_saying() && last_news_ == News::kAlive && !has_mentioned_silence_) {
      has_mentioned_silence_ = say_if_possible(fmt::format(
          "the collector, process {}, is stopped or stuck, so no records are being written", collector_.pid));
    }
    if (must_mention_death_) {
      must_mention_death_ =
          !say_if_possible("the collector has died, so the log is incomplete. The program runs on untraced");
    }
    return watched[0].revents != 0;
  }

  signalfd_siginfo next_signal() {
    const signalfd_siginfo signal = signals_.next();
    if (signal.ssi_signo == SIGTERM || signal.ssi_signo == SIGINT || signal.ssi_signo == SIGQUIT)
      was_asked_to_end_ = true;
    return signal;
  }

  void hear_collector() {
    const std::optional<News> news = receive_value<News>(collector_.link);
    last_news_ = news.value_or(last_news_);
    must_mention_death_ = !news;
    if (!news) unlink(wire::socket_file_of(collector_.socket).c_str());
    if (!news || news == News::kStaying || news == News::kFinished) collector_.link.reset();
    // Otherwise a subreaper above would inherit a child that it never asked for.
    if (news == News::kFinished) waitpid(collector_.pid, nullptr, WUNTRACED);
  }

  std::int64_t patience_ = patience();  // First, so that a bad one overwrites no log.
  std::string program_;
  StartedCollector collector_;
  SignalRelay signals_;
  wire::Silence silence_{patience_};
  News last_news_ = News::kAlive;
  bool has_mentioned_silence_ = false;
  bool must_mention_death_ = false;
  bool was_asked_to_end_ = false;
};

// Adds an entry at the end of a list: a sanitizer's runtime or an allocator may insist on being first.
std::string with_entry(const char* variable, const std::string& entry) {
  const std::string before = getenv_or(variable);
  return fmt::format("{}={}{}{}", variable, before, before.empty() ? "" : ":", entry);
}

// The variables that make the loader bring in libkspy.so.
std::vector<std::string> preload_variables() {
  const std::filesystem::path library = library_path();
  if (library.native().find(':') != std::string::npos) {
    throw std::runtime_error("the loader cannot preload " + library.string() +
                             ", because its path has a colon. Move kspy");
  }
  if (library.native().find(' ') == std::string::npos) return {with_entry("LD_PRELOAD", library)};
  // LD_PRELOAD splits at spaces, and the search path does not.
  return {with_entry("LD_LIBRARY_PATH", library.parent_path()), with_entry("LD_PRELOAD", library.filename())};
}

// Under nohup, sbatch or 2>&1, the program's text and kspy's own would be mixed into the records.
bool can_stdout_take_records() {
  return fcntl(STDOUT_FILENO, F_GETFD) >= 0 && isatty(STDOUT_FILENO) == 0 &&
         !is_our_stderr("/proc/self/fd/1");
}

// Only the collector knows which launch `kspy debug` means. Before that launch, libkspy.so calls
// kspy_debugger_stop, and this script sets a breakpoint on the kernel and goes on.
constexpr std::string_view kDebuggerScript = R"(set breakpoint pending on
break kspy_debugger_stop
commands
  silent
  eval "tbreak -qualified %s", (char*) kspy_debugger_symbol
  continue
end
)";

std::string find_debugger() try { return find_cuda_tool("cuda-gdb"); } catch (const CannotRun&) {
  throw std::runtime_error(
      "debug needs cuda-gdb, which is not on the PATH, in $CUDA_HOME/bin or in /usr/local/cuda/bin. It comes "
      "with the CUDA toolkit");
}

bool is_script(const std::string& path) {
  std::array<char, 2> start{};
  std::ifstream(path).read(start.data(), start.size());
  return start == std::array{'#', '!'};
}

}  // namespace

int run_traced(collect::TraceOptions options, const std::vector<std::string>& command) {
  if (options.output.empty() && can_stdout_take_records()) options.output = "-";
  // A gap among these is filled until the next exec, so that no file of kspy's gets its number.
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR | O_CLOEXEC);
  }
  if (options.instrumentation() != wire::Instrumentation::kNone) wire::turn_off_kernel_caches();
  if (options.checks_data()) wire::turn_off_cupys_cache();
  const auto variables = options.is_debugged() ? std::vector<std::string>() : preload_variables();
  // The program is found before the log is opened, so that a mistyped command overwrites none.
  const int status = Supervisor(options, find_program(command.front())).run(command, variables);
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  SignalRelay::imitate(WTERMSIG(status));
  return 128 + WTERMSIG(status);  // A container's init cannot die of its own signal.
}

int run_debugger(collect::TraceOptions options, const std::vector<std::string>& program,
                 const DebugRequest& request) {
  const ScratchFolder folder;
  const std::filesystem::path& scratch = folder.path();
  const std::string path = find_program(program.front());
  options.output = "/dev/null";
  options.count = 1;
  // Without --sync the host could run on into the kernel's stub, which has the same symbol.
  options.sync = true;
  options.debug_sources = scratch / "sources";
  std::filesystem::create_directory(options.debug_sources);
  write_file(scratch / "start.gdb", kDebuggerScript);

  std::vector<std::string> command = {find_debugger(),       "--quiet", "--directory",
                                      options.debug_sources, "-x",      scratch / "start.gdb"};
  if (request.is_batch) command.emplace_back("--batch");
  // For the program alone: the debugger uses the driver too.
  for (const std::string& variable : preload_variables())
    command.insert(command.end(), {"-ex", "set environment " + variable});
  // kspy finds a kernel's last parameter by asking for one more, and the debugger would report that error.
  command.insert(command.end(),
                 {"-ex", "set cuda api_failures hide", "-ex", "set cuda driver_logs off", "-ex", "run"});
  for (const std::string& each : request.commands) command.insert(command.end(), {"-ex", each});
  command.emplace_back("--args");
  // The debugger starts only binaries, but it follows an exec.
  if (is_script(path)) command.insert(command.end(), {"/bin/sh", "-c", R"(exec "$0" "$@")"});
  command.push_back(path);
  command.insert(command.end(), program.begin() + 1, program.end());
  return run_traced(std::move(options), command);
}

}  // namespace kspy::launcher
