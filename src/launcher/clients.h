// Whoever connects to the collector: processes to trace, processes that cannot be traced, and `kspy ctl`.
#pragma once

#include <sys/mman.h>
#include <sys/resource.h>

#include <list>

#include "launcher/processes.h"
#include "launcher/report.h"
#include "launcher/session.h"
#include "launcher/sink_set.h"

namespace kspy::launcher {

// What the threads of one collector share.
struct Job {
  const collect::TraceOptions& options;

  // These four are empty under a bare preload.
  pid_t supervisor = 0;  // `kspy run`.
  std::string socket = {};
  std::string program = {};
  std::atomic<pid_t> program_pid = 0;  // While it runs.

  SinkSet sinks{options};
  Report report{options, program};
};

using Sessions = std::list<std::shared_ptr<Session>>;

// The clients at one moment.
struct Census {
  Sessions live;
  Sessions finished;  // Since the last census.
  bool has_clients;   // Also those that have no session.
  bool has_untraced;  // That are not yet in the log.
};

// Each client has a thread of its own. The public members are for the main thread.
class Clients {
 public:
  explicit Clients(Job& job) : job_(job) {
    void* page = MAP_FAILED;
    if (wake_event_ && page_file_ && fchmod(page_file_.get(), 0600) == 0 &&
        ftruncate(page_file_.get(), sizeof *page_) == 0) {
      page = mmap(nullptr, sizeof *page_, PROT_READ | PROT_WRITE, MAP_SHARED, page_file_.get(), 0);
    }
    if (page == MAP_FAILED) throw system_failure("cannot make shared memory");
    const collect::TraceOptions& options = job.options;
    page_ = new (page)
        wire::CollectorPage{.tick_source = collect::best_tick_source(),
                            .supervisor = job.supervisor,
                            .watches_launches = options.sync || options.shows_data() || options.scans() ||
                                                options.mirrors_memory(),
                            .watches_gemms = options.shows_data(),
                            .records_transfers = options.memory || options.hash || options.locate ||
                                                 options.scans() || options.check,
                            .takes_turns = options.mirrors_memory(),
                            .spins = options.asks_often(),
                            .records_stacks = options.stack,
                            .records_python_stacks = options.has_small_capture(),
                            .lets_operators_rest = options.has_small_capture() && options.may_rest,
                            .selects_layers = options.has_small_capture() && !options.layers.empty(),
                            .records_operators = options.ops,
                            .records_tensors = options.tensors,
                            .records_times = options.time,
                            .records_waits = options.locate || options.check,
                            .records_order = options.check,
                            .marks_progress = options.locate,
                            .scans_launches = options.scans(),
                            .marks_lanes = options.check_bounds,
                            .instrumentation = options.instrumentation()};
    page_->come_alive();
  }

  // Readable until the next census if a client has finished, or --kill may be due.
  int wake_fd() const { return wake_event_.get(); }
  bool has_any() const { return threads_ > 0; }

  Census take_census() {
    eventfd_t ignored = 0;
    eventfd_read(wake_fd(), &ignored);
    const std::lock_guard lock(mutex_);
    return {live_, std::exchange(finished_, {}), has_any(), !untraced_.empty()};
  }

  void accept(int listener) {
    Fd socket(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) return sleep_for(10 * kMillisecond);  // It stays in the queue.
    if (const wire::Peer peer = wire::peer_of(socket.get()); !peer.is_same_user()) {
      // Nothing from another user is read: the collector would parse it, and open files, with our rights.
      if (job_.supervisor == 0 || !is_descendant(peer.pid, job_.supervisor)) return;
      return refuse(socket, peer.pid,
                    fmt::format("it belongs to another user ({}). Start kspy as that user", peer.uid));
    }
    if (is_out_of_descriptors()) return turn_away(socket, kOutOfDescriptors);
    try {
      // The thread owns the socket only once it has started.
      std::thread([this, fd = socket.get()] { serve(Fd(fd)); }).detach();
      socket.release();
      ++threads_;
    } catch (const std::exception& error) {
      turn_away(socket,
                fmt::format("the collector cannot start a thread for it ({}). See ulimit -u", error.what()));
    }
  }

  // The cause may be a lack of memory, and then only the final report can mention the process.
  void add_untraced(pid_t pid, const std::string& cause) try {
    collect::ProcessInfo process(pid, read_proc_file(pid, "cmdline"), read_proc_file(pid, "environ"));
    const std::string name = process.command.empty()
                                 ? ""
                                 : " (" + std::filesystem::path(process.command[0]).filename().string() + ")";
    const std::string message = fmt::format("process {}{} runs untraced: {}", pid, name, cause);
    std::unique_lock lock(mutex_);
    untraced_.emplace_back(std::move(process), message);
    job_.report.add_untraced(message);
    if (!untraced_causes_.insert(cause).second) return;
    lock.unlock();
    collect::say_blind_spot("untraced_process", message);
  } catch (const std::exception&) {
    job_.report.add_untraced("");
  }

  void log_untraced() {
    std::unique_lock lock(mutex_);
    const auto untraced = std::exchange(untraced_, {});
    lock.unlock();
    // Under a bare preload, nothing is overwritten for the sake of these records.
    const std::int64_t job_began_ns = job_.supervisor != 0 ? SinkSet::kNoEarlierLog : 0;
    for (const auto& [process, message] : untraced) {
      try {
        collect::log_untraced(process, job_.options, job_.sinks.sink_for(process, job_began_ns), message);
      } catch (const std::exception& error) {
        collect::say_once("unlogged_process",
                          fmt::format("the log does not mention an untraced process: {}", error.what()));
      }
    }
  }

 private:
  static constexpr const char* kOutOfDescriptors = "the collector has too many open files. Raise ulimit -n";
  static constexpr const char* kHungUp = "it hung up during the handshake";

  // The last few descriptors are kept for logs, images, and the reads of /proc that turn a process away.
  bool is_out_of_descriptors() const {
    std::array<Fd, 12> reserved;
    for (Fd& each : reserved) each = Fd(fcntl(wake_fd(), F_DUPFD_CLOEXEC, 0));
    return !reserved.back();
  }

  void refuse(const Fd& socket, pid_t peer, const std::string& cause) {
    add_untraced(peer, cause);
    wire::send_hello(socket.get(), {});
  }

  // For a client that cannot have a thread. `kspy ctl` is obeyed even so.
  void turn_away(const Fd& socket, const std::string& cause) {
    Fd ring_file;
    const std::optional<wire::Hello> hello = wire::await_input(socket.get(), kSecond)
                                                 ? wire::receive_hello(socket.get(), ring_file)
                                                 : std::nullopt;
    if (hello && is_steering(*hello)) return steer(socket.get(), *hello);
    refuse(socket, wire::peer_of(socket.get()).pid, cause);
  }

  // A client's thread.
  void serve(Fd socket) {
    const pid_t peer = wire::peer_of(socket.get()).pid;
    const Session* served = nullptr;
    try {
      if (const std::shared_ptr<Session> session = admit(socket.get(), peer)) {
        std::unique_lock lock(mutex_);
        served = live_.emplace_back(session).get();
        const bool starts_paused = is_paused_;
        lock.unlock();
        wire::send_hello(socket.get(), {}, page_file_.get());
        socket.reset();
        job_.report.add(session->run(starts_paused));
      }
    } catch (const std::exception& error) {
      refuse(socket, peer, error.what());
    }
    const std::lock_guard lock(mutex_);
    if (served != nullptr)
      finished_.splice(finished_.end(), live_,
                       std::ranges::find(live_, served, &std::shared_ptr<Session>::get));
    --threads_;
    eventfd_write(wake_fd(), 1);
  }

  // Null if the client has had its answer. Throws the reason why a process cannot be traced.
  std::shared_ptr<Session> admit(int socket, pid_t peer) {
    Fd ring_file;
    std::optional<wire::Hello> hello = wire::receive_hello(socket, ring_file);
    if (!hello) return nullptr;
    if (is_steering(*hello)) {
      steer(socket, *hello);
      return nullptr;
    }
    if (hello->protocol != wire::this_protocol())
      throw std::runtime_error("its libkspy.so is of another version");
    if (hello->purpose == wire::Purpose::kMakeRing) {
      wire::send_hello(socket, {}, make_ring_file().get());
      hello = wire::receive_hello(socket, ring_file);
      if (!hello) throw std::runtime_error(kHungUp);
    }
    if (hello->purpose == wire::Purpose::kUntraced) {
      throw std::system_error(static_cast<int>(hello->command_size), std::generic_category(),
                              "it cannot make its ring");
    }
    if (!ring_file) throw std::runtime_error(kOutOfDescriptors);

    const std::string command = receive_text(socket, hello->command_size);
    collect::ProcessInfo process(hello->pid, command, receive_text(socket, hello->environment_size));
    const auto job_began_ns =
        job_.supervisor == 0 && job_.options.force ? forced_job_began(peer) : std::nullopt;
    collect::Destination destination{
        job_.sinks.sink_for(process, job_began_ns.value_or(SinkSet::kNoEarlierLog)), job_.sinks.stores()};
    if (destination.sink->state() == log::SinkState::kBroken) {
      job_.report.add_gap();
      wire::send_hello(socket, {});
      return nullptr;
    }
    return std::make_shared<Session>(job_.options, *page_, wake_fd(), std::move(process), peer,
                                     std::move(ring_file), std::move(destination));
  }

  // There is no timeout, since a process may be suspended in the middle of its handshake.
  static std::string receive_text(int socket, std::uint32_t size) {
    if (size > wire::kMaxMessageBytes) throw std::runtime_error("its command or environment is over 16 MiB");
    std::string text(size, '\0');
    if (!wire::receive_all(socket, std::as_writable_bytes(std::span(text))))
      throw std::runtime_error(kHungUp);
    return text;
  }

  // The ring is memory, but counts as a file for `ulimit -f`.
  Fd make_ring_file() {
    const std::lock_guard lock(mutex_);
    rlimit limit{};
    getrlimit(RLIMIT_FSIZE, &limit);
    limit.rlim_cur = log::file_size_limit();
    const rlimit raised{std::clamp<rlim_t>(wire::kRingFileBytes, limit.rlim_cur, limit.rlim_max),
                        limit.rlim_max};
    setrlimit(RLIMIT_FSIZE, &raised);
    Fd file(wire::create_ring_file());
    const int error = errno;
    setrlimit(RLIMIT_FSIZE, &limit);
    if (file) return file;
    if (error != EFBIG) throw std::system_error(error, std::generic_category(), "cannot make its ring");
    throw std::runtime_error(
        fmt::format("kspy itself runs under a ulimit -f that leaves no room for a ring of {} MB",
                    wire::kRingFileBytes / 1'000'000 + 1));
  }

  static bool is_steering(const wire::Hello& hello) {
    using enum wire::Purpose;
    return hello.purpose == kPause || hello.purpose == kResume || hello.purpose == kDump;
  }

  bool is_ours(pid_t pid) {
    if (job_.supervisor != 0 &&
        (pid == job_.supervisor || pid == job_.program_pid || is_under(pid, job_.socket)))
      return true;
    const std::lock_guard lock(mutex_);
    return pid == getpid() || std::ranges::count(live_, pid, &Session::pid) > 0;
  }

  // control.cpp has the other side.
  void steer(int socket, wire::Hello hello) {
    if (hello.purpose == wire::Purpose::kDump && hello.command_size == kAsksWhere)
      hello.purpose = wire::Purpose::kWhere;
    // The answer fails if `kspy ctl` has given up, and has told its user that nothing was done.
    if (!is_ours(hello.pid) || !wire::send_hello(socket, hello)) return;
    std::list<std::pair<std::shared_ptr<Session>, std::future<std::string>>> steps;
    std::unique_lock lock(mutex_);
    using enum wire::Purpose;
    if (hello.purpose == kPause || hello.purpose == kResume) is_paused_ = hello.purpose == kPause;
    const bool is_for_one =
        hello.purpose == kWhere && std::ranges::count(live_, hello.pid, &Session::pid) > 0;
    for (const auto& session : live_) {
      if (!is_for_one || session->pid() == hello.pid)
        steps.emplace_back(session, session->steer(hello.purpose));
    }
    lock.unlock();
    std::string answer;
    for (auto& [session, step] : steps) {
      std::uint64_t pulse = 0;
      while (step.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready) {
        if (wire::await_input(socket, 0)) return;
        if (has_moved(session->pulse(), pulse)) wire::send_hello(socket, {});
      }
      try {
        answer += step.get();
      } catch (const std::future_error&) {
        continue;  // The process has ended meanwhile.
      }
    }
    wire::send_hello(socket,
                     {.purpose = hello.purpose, .command_size = static_cast<std::uint32_t>(answer.size())});
    wire::send_all(socket, std::as_bytes(std::span(answer)));
  }

  Job& job_;
  Fd wake_event_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  Fd page_file_{memfd_create("kspy-beacon", MFD_CLOEXEC)};
  wire::CollectorPage* page_ = nullptr;  // Every traced process maps it.
  std::atomic<int> threads_ = 0;

  std::mutex mutex_;  // For the rest.
  Sessions live_;
  Sessions finished_;
  bool is_paused_ = job_.options.paused;
  std::vector<std::pair<collect::ProcessInfo, std::string>> untraced_;  // With their messages.
  std::set<std::string> untraced_causes_;
};

}  // namespace kspy::launcher
