// The collector's main thread, which decides how long it should live, and under --kill the program too.
#include "launcher/collector.h"

#include <csignal>

#include "launcher/clients.h"
#include "launcher/launcher.h"
#include "launcher/strays.h"

namespace kspy::launcher {
namespace {

// How long a program's helpers get to follow it out, before they count as daemons.
constexpr std::int64_t kGrace = 500 * kMillisecond;

// Under --kill, other ranks get this long to reach their count too. An idle parent never would.
constexpr std::int64_t kOthersGetToCount = 2 * kSecond;
constexpr std::int64_t kKillHarderAfter = 5 * kSecond;

class Collector {
 public:
  // A bare preload has only the first listener, and no link to a `kspy run`.
  Collector(Job& job, Fd listener, Fd file_listener = {}, Fd link = {})
      : job_(job),
        listener_(std::move(listener)),
        file_listener_(std::move(file_listener)),
        link_(std::move(link)) {}

  // Returns when no process needs the collector any more.
  void run() {
    for (bool is_needed = true; is_needed;) {
      try {
        is_needed = run_once();
      } catch (const std::bad_alloc&) {
        sleep_for(10 * kMillisecond);  // The session that has taken the memory fails too, and frees it.
      } catch (const std::exception& error) {
        give_up(fmt::format("the collector has failed, so the log is incomplete: {}", error.what()));
      }
    }
    send_value(link_, News::kFinished);
  }

 private:
  // How far `kspy run` has come.
  enum class Stage : std::uint8_t {
    kRunning,
    kEnded,
    kOrphaned,   // It was killed.
    kLingering,  // It has returned, and the collector stays for a daemon.
  };

  // Waits for news and acts on it. Returns whether the collector is still needed.
  bool run_once() {
    // The two listeners come first.
    std::array<pollfd, 4> watched = {{{listener_.get(), POLLIN, 0},
                                      {file_listener_.get(), POLLIN, 0},
                                      {link_.get(), POLLIN, 0},
                                      {clients_.wake_fd(), POLLIN, 0}}};
    // The usual wait is the longest that a dozing session's next record can be delayed.
    const bool is_ending = stage_ == Stage::kEnded || stage_ == Stage::kOrphaned || !maybe_execed_.empty();
    const bool is_alone = stage_ == Stage::kLingering && !clients_.has_any();
    poll(watched.data(), watched.size(), is_ending ? 10 : is_alone ? 250 : 40);
    for (const pollfd& listener : std::span(watched).first(2)) {
      if (listener.revents != 0) clients_.accept(listener.fd);
    }
    if (watched[2].revents != 0) hear_supervisor();

    const Census census = clients_.take_census();
    look_after(census);
    const bool is_needed =
        (job_.supervisor != 0 ? is_needed_by_supervised(census) : is_needed_by_preloaded(census)) ||
        (listener_ && poll(watched.data(), 2, 0) > 0);
    if (!is_needed) {
      // Before the last process is let go: whoever waits for it may at once read the log, or run again.
      offer(News::kClosing);
      stop_listening();
      clients_.log_untraced();
      job_.sinks.close();
      print_final_report(true);
    }
    for (const auto& session : census.finished) session->release();
    return is_needed;
  }

  void hear_supervisor() {
    const std::optional<pid_t> program = receive_value<pid_t>(link_);
    if (!program) link_.reset();
    if (stage_ != Stage::kRunning) return;
    const bool has_run = job_.program_pid.exchange(program.value_or(kProgramEnded)) != 0;
    if (job_.program_pid != kProgramEnded) {
      if (!job_.options.is_debugged()) strays_.emplace(*program);
      return;
    }
    stage_ = program ? Stage::kEnded : Stage::kOrphaned;
    grace_ends_ = now_ns() + kGrace;
    owes_report_ = program && has_run;
  }

  // A suspended `kspy run` reads nothing, and must not hold the collector up.
  void offer(News news) const { send(link_.get(), &news, sizeof news, MSG_NOSIGNAL | MSG_DONTWAIT); }

  void look_after(const Census& census) {
    const Sessions& live = census.live;
    for (const auto& session : census.finished) check_session(*session);
    for (const auto& session : live) {
      session->check_on();
      check_session(*session);
    }
    if (link_ && stage_ != Stage::kLingering && now_ns() >= next_heartbeat_) {
      next_heartbeat_ = now_ns() + 200 * kMillisecond;
      offer(std::ranges::any_of(live, &Session::awaits_reader) ? News::kAwaitingReader : News::kAlive);
    }
    // A stuck thread cannot be ended by itself, and would keep the log's lock and its reader for ever.
    if ((job_.supervisor == 0 || stage_ != Stage::kRunning) && !live.empty() &&
        std::ranges::all_of(live, &Session::is_hopeless)) {
      give_up(fmt::format("the collector has been stuck for {} s and gives up, so the log is incomplete",
                          patience() / kSecond));
    }
    if (strays_ && stage_ == Stage::kRunning) {
      for (const auto& [pid, cause] : strays_->look()) clients_.add_untraced(pid, cause);
    }
    // A write to a stream can block, and this thread must not while a process depends on it.
    if (census.has_untraced && (live.empty() || !job_.sinks.has_stream())) clients_.log_untraced();
    if (job_.options.kill && counted_at_) kill_program(live, *counted_at_);
  }

  // The main thread does this, since the session's own may be the one that a slow reader is blocking.
  void check_session(const Session& session) {
    if (!counted_at_ && session.has_selected_all()) counted_at_ = now_ns();
    if (!has_mentioned_stuck_ && session.is_stuck()) {
      has_mentioned_stuck_ = say_if_possible(fmt::format(
          "the collector is stuck on the records of process {}, so the log is behind", session.pid()));
    }
    if (!has_mentioned_stall_ && session.has_stalled())
      has_mentioned_stall_ = say_if_possible(session.stall_message());
  }

  // A session knows only the launches that it has read, and its process may begin another at any moment. So
  // each first ends its selection, and then tells whether a launch is left to wait for.
  static bool is_kill_due(const Sessions& live, std::int64_t counted_at) {
    const bool others_may_count = now_ns() - counted_at < kOthersGetToCount;
    const auto is_busy = [](const auto& session) {
      return session->is_counting() || session->is_mid_launch();
    };
    if (others_may_count && std::ranges::any_of(live, is_busy)) return false;
    for (const auto& session : live) session->end_selection(others_may_count);
    return std::ranges::none_of(live, &Session::is_ending_selection) &&
           std::ranges::none_of(live, &Session::is_mid_launch);
  }

  void kill_program(const Sessions& live, std::int64_t counted_at) {
    const bool is_first = !killed_at_;
    if (is_first) {
      if (!is_kill_due(live, counted_at)) return;
      say_if_possible("the last launch asked for has been recorded, so --kill ends the program");
      killed_at_ = now_ns();
    } else if (now_ns() - *killed_at_ < kKillHarderAfter) {
      return;
    }
    std::set<pid_t> targets = {job_.program_pid};
    for (const auto& session : live) targets.insert(session->is_gone() ? 0 : session->pid());
    for (const pid_t pid : targets) {
      if (pid > 0) kill(pid, is_first ? SIGTERM : SIGKILL);
    }
  }

  bool is_needed_by_supervised(const Census& census) {
    if (stage_ == Stage::kRunning) return true;
    const bool is_grace_over = now_ns() > grace_ends_;
    const auto running = std::ranges::count(census.live, false, &Session::is_gone);
    // When a container's init exits, everything else is killed.
    if (stage_ == Stage::kOrphaned || job_.supervisor == 1) {
      if (!is_grace_over) return census.has_clients || is_anyone_under(job_.socket);
      if (stage_ == Stage::kOrphaned && running > 0 && listener_)
        say("kspy run was killed, so the log is incomplete. The program runs on untraced");
      stop_listening();
      for (const auto& session : census.live) session->stop(stage_ != Stage::kOrphaned);
      return census.has_clients;
    }
    // A pipe's reader is not kept waiting for a daemon that may never use CUDA.
    if (!census.has_clients && ((is_grace_over && job_.sinks.has_stream()) || !is_anyone_under(job_.socket)))
      return false;
    if (stage_ == Stage::kEnded && is_grace_over && std::cmp_equal(running, census.live.size())) {
      print_final_report(running == 0 && job_.report.has_processes());
      if (running > 0 || !job_.sinks.has_stream())
        say("the program has left processes running. Process {} stays to record their launches", getpid());
      redirect_to_null(STDERR_FILENO);
      send_value(link_, News::kStaying);
      stage_ = Stage::kLingering;
    }
    return true;
  }

  bool is_needed_by_preloaded(const Census& census) {
    for (const auto& session : census.finished) {
      if (!session->has_exited() && session->is_gone()) maybe_execed_.insert(session->pid());
    }
    std::erase_if(maybe_execed_, [](pid_t pid) { return !is_running(pid); });

    // Whoever reads a daemon's old stderr waits for every process that still has it open.
    const auto is_daemon = [](const auto& session) {
      return !is_our_stderr(fmt::format("/proc/{}/fd/2", session->pid())) && is_running(session->pid()) &&
             !session->is_gone();
    };
    struct stat errors{};
    const bool is_pipe =
        fstat(STDERR_FILENO, &errors) == 0 && !S_ISREG(errors.st_mode) && !S_ISCHR(errors.st_mode);
    if (!is_pipe || census.live.empty() || !std::ranges::all_of(census.live, is_daemon)) {
      grace_ends_ = now_ns() + kGrace;
    } else if (now_ns() > grace_ends_) {
      redirect_to_null(STDERR_FILENO);
    }
    return census.has_clients || !maybe_execed_.empty();
  }

  void stop_listening() {
    listener_.reset();
    if (file_listener_) unlink(wire::socket_file_of(job_.socket).c_str());
    file_listener_.reset();
  }

  // Nothing is destroyed, since the clients' threads still run.
  [[noreturn]] void give_up(const std::string& reason) {
    say_if_possible(reason);
    stop_listening();
    offer(News::kStaying);
    _exit(1);
  }

  void print_final_report(bool has_whole_run) {
    if (!std::exchange(owes_report_, false)) return;
    job_.report.add_dropped(job_.sinks.write_endings());
    if (!has_whole_run) return job_.report.print_so_far(job_.sinks.names());
    job_.report.print(job_.sinks.names(), strays_ ? strays_->hidden_process() : "");
  }

  Job& job_;
  Fd listener_;
  Fd file_listener_;  // For processes in other network namespaces. None if /tmp cannot be written.
  Fd link_;
  Clients clients_{job_};
  std::optional<StrayFinder> strays_;
  std::set<pid_t> maybe_execed_;
  Stage stage_ = Stage::kRunning;
  std::int64_t grace_ends_ = now_ns() + kGrace;
  std::int64_t next_heartbeat_ = 0;
  std::optional<std::int64_t> counted_at_;
  std::optional<std::int64_t> killed_at_;
  bool has_mentioned_stall_ = false;
  bool has_mentioned_stuck_ = false;
  bool owes_report_ = true;
};

// Cuts the ties to whoever started this process: its terminal, its signals and its descriptors.
void detach() {
  setsid();
  // Schedulers signal every process of a job, and the program's last launches come after that.
  for (const int number :
       {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGPIPE, SIGXFSZ, SIGXCPU}) {
    std::signal(number, SIG_IGN);
  }
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  close_inherited_descriptors();
  redirect_to_null(STDIN_FILENO);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

// For a sink such as /dev/fd/63, which a shell makes of >(jq).
void keep_named_descriptor(const std::filesystem::path& output) {
  if (output.parent_path() != "/dev/fd" && output.parent_path() != "/proc/self/fd") return;
  const auto fd = static_cast<int>(std::strtol(output.filename().c_str(), nullptr, 10));
  if (fd == wire::kListenerFd || fcntl(fd, F_SETFD, FD_CLOEXEC) != 0)
    throw std::runtime_error("the collector does not inherit " + output.string() + ". Name a file or a FIFO");
}

}  // namespace

StartedCollector start_collector(const collect::TraceOptions& options, const std::string& program) {
  Job job{options, getpid(), wire::socket_prefix() + wire::run_socket_tag(getpid()) + collect::random_id(),
          program};
  const bool takes_stdout = job.sinks.prepare();
  Fd listener = wire::listen_on(job.socket);
  if (!listener) throw system_failure("cannot open a socket");
  // Anyone may connect to it, as to the abstract one. The collector checks who has.
  const std::string file = wire::socket_file_of(job.socket);
  const mode_t mask = umask(0111);
  Fd file_listener = wire::listen_on(file);
  umask(mask);

  auto [pid, link] = fork_with_link();
  if (pid > 0) {
    // Until the collector has left the group, a SIGSTOP or a SIGKILL for the program would hit it too.
    receive_value<bool>(link);
    return {pid, std::move(link), job.socket, takes_stdout};
  }
  if (const int error = errno; pid < 0) {
    unlink(file.c_str());
    throw std::system_error(error, std::generic_category(), "cannot start the collector");
  }
  detach();
  send_value(link, true);
  redirect_to_null(STDOUT_FILENO);
  try {
    Collector(job, std::move(listener), std::move(file_listener), std::move(link)).run();
  } catch (const std::exception& error) {
    say_text(error.what());
  }
  _exit(0);
}

void collect_preloaded(const collect::TraceOptions& options) {
  if (fcntl(wire::kListenerFd, F_SETFD, FD_CLOEXEC) != 0)
    throw std::runtime_error("only libkspy.so starts this command. Use kspy run");
  patience();
  keep_named_descriptor(options.output);
  detach();
  if (options.output == "-")
    say("whatever the program prints will be mixed into the records. kspy run keeps them apart");
  if (options.output != "-" && !options.output.starts_with("/dev/")) redirect_to_null(STDOUT_FILENO);
  Job job{options};
  Collector(job, Fd(wire::kListenerFd)).run();
}

}  // namespace kspy::launcher
