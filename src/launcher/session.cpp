#include "launcher/session.h"

#include <malloc.h>
#include <sched.h>
#include <sys/file.h>

#include <csignal>

#include "watch/watcher.h"

namespace kspy::launcher {
namespace {

constexpr std::int64_t kFlushEvery = 20 * kMillisecond;
// In a round that takes longer, the collector was stopped or had other work, such as a library's code.
constexpr std::int64_t kLongestRound = 100 * kMillisecond;
constexpr std::int64_t kWakingUp = kMillisecond;
// --kill must end a program whose last launch hangs, too. A watched launch gives up sooner by itself.
std::int64_t mid_launch_limit() { return wire::stream_wait_limit(patience()) + 5 * kSecond; }

// A process that has been idle for this long is watched by the main thread, along with all the others.
constexpr std::int64_t kDozeAfter = kSecond;
constexpr std::int64_t kLookForDeathEvery = 200 * kMillisecond;

// With scans the next launch will soon wait for its answer, and waking up takes longer than that.
constexpr std::int64_t kSpinFor = kMillisecond / 2;

// Reading right behind the writers would pull each cache line away from them while they use it.
constexpr std::uint64_t kWorthReadingAtOnce = wire::kRingBytes / 32;

// The descriptor that the process sent shares its lock. Only one opened anew can see that lock released.
Fd reopen(Fd ring_file) {
  if (!wire::is_ring_file(ring_file.get())) throw std::runtime_error("it sent something other than a ring");
  Fd own(open(fmt::format("/proc/self/fd/{}", ring_file.get()).c_str(), O_RDWR | O_CLOEXEC));
  if (!own) throw system_failure("cannot open its ring through /proc");
  return own;
}

wire::RingMemory map_ring(int fd) {
  wire::RingMemory memory(fd);
  if (!memory) throw system_failure("cannot map its ring");
  return memory;
}

}  // namespace

Session::Session(collect::TraceOptions options, const wire::CollectorPage& page, int wake_fd,
                 collect::ProcessInfo process, pid_t pid, Fd ring_file, collect::Destination destination)
    : options_(std::move(options)),
      is_supervised_(page.supervisor != 0),
      wake_fd_(wake_fd),
      process_(std::move(process)),
      pid_(pid),
      ring_file_(reopen(std::move(ring_file))),
      memory_(map_ring(ring_file_.get())),
      has_pinned_area_(page.probes_gpu() && wire::add_pinned_area(ring_file_.get(), memory_)),
      destination_(std::move(destination)),
      clock_(page.tick_source) {}

std::optional<std::int32_t> Session::command(std::uint32_t request, const wire::Order& order,
                                             wire::Bytes details, std::span<std::byte> answer) {
  if (options_.kill) extend_mid_launch();
  Channel::order(request, order, details);
  const std::uint64_t stalled_before = ring_.stalled_ns();
  while (!is_gone() && stop_ == Stop::kNo && !has_exited() && !ring_.is_abandoned()) {
    // A thread that waits for room may hold a lock of CUDA's that this order needs. It has to give up then.
    if (std::cmp_less(ring_.stalled_ns() - stalled_before, 2 * wire::kWaitLimit)) ring_.show_life();
    if (const std::optional<std::int32_t> status = ring_.await_served(request, 20 * kMillisecond)) {
      std::copy_n(ring_.bulk(), answer.size(), answer.data());
      return status;
    }
  }
  return std::nullopt;
}

std::optional<std::int64_t> Session::marks_still_since_ns() const {
  return has_pinned_area_ ? standstill_.since_ns(memory_.pinned()) : std::nullopt;
}

bool Session::is_thread_gone(std::uint32_t tid) const {
  // In another pid namespace its thread ids mean nothing here.
  return process_.pid == pid_ && access(fmt::format("/proc/{}/task/{}", pid_, tid).c_str(), F_OK) != 0;
}

std::string Session::stall_message() const {
  return fmt::format("{} {} is slowing the program down. Nothing is lost. To go faster, {}",
                     is_sink_file_ ? "writing" : "the reader of", sink_name_,
                     is_sink_file_ ? "record less with --kernel, --every or --last"
                                   : "write to a file with -o, or record less with --kernel or --every");
}

bool Session::is_gone() const {
  // The pid matters only if a fork caught the ring's descriptor during the handshake.
  return flock(ring_file_.get(), LOCK_SH | LOCK_NB) == 0 ||
         (pid_ > 0 && kill(pid_, 0) != 0 && errno == ESRCH);
}

// The session's thread acts when it has read the launches that have been made so far.
std::future<std::string> Session::post(std::function<std::string()> act) {
  Command command{ring_.head(), std::move(act), {}};
  std::future<std::string> done = command.done.get_future();
  const std::lock_guard lock(mutex_);
  if (takes_commands_) commands_.push_back(std::move(command));
  has_news_ = true;
  ring_.wake();
  return done;
}

std::future<std::string> Session::steer(wire::Purpose purpose) {
  return post([this, purpose] {
    if (purpose == wire::Purpose::kWhere) return trace_->where();
    if (purpose == wire::Purpose::kDump) {
      trace_->dump();
    } else {
      trace_->set_paused(purpose == wire::Purpose::kPause);
    }
    return std::string();
  });
}

void Session::end_selection(bool spares_counting) {
  if (has_selected_all_ || std::exchange(has_spared_counting_, spares_counting) == spares_counting) return;
  if (selection_ends_by_ == 0) selection_ends_by_ = now_ns() + mid_launch_limit();
  post([this, spares_counting] {
    if (!spares_counting || !trace_->filter().has_matched()) trace_->end_selection();
    flush_and_publish();
    return std::string();
  });
}

void Session::stop(bool write_end) {
  stop_ = write_end ? Stop::kWithEnd : Stop::kWithoutEnd;
  has_news_ = true;
  ring_.wake();
}

std::uint64_t Session::sink_activity() const {
  const std::shared_ptr<const log::Sink> sink = sink_.lock();
  return sink ? sink->activity() : 0;
}

// A library's code can fill the ring too, once, and then it does not help to record less. So outside a write,
// only as much of a wait counts as the launches that were recorded meanwhile can explain.
void Session::count_stall(bool is_writing) {
  constexpr std::uint64_t kMostForLaunchNs = 100'000;
  const std::uint64_t stalled_ns = ring_.stalled_ns(), recorded = recorded_;
  const std::uint64_t waited_ns = stalled_ns - std::exchange(seen_stalled_ns_, stalled_ns);
  const std::uint64_t launches = recorded - std::exchange(seen_recorded_, recorded);
  stalled_by_log_ns_ += is_writing ? waited_ns : std::min(waited_ns, launches * kMostForLaunchNs);
}

void Session::check_on() {
  const std::int64_t now = now_ns();
  const bool looks_for_death = is_dozing_ && now >= next_look_for_death_;
  if (looks_for_death) next_look_for_death_ = now + kLookForDeathEvery;
  const bool looks_gone = looks_for_death && is_gone();
  if (is_dozing_ && (ring_.has_unread() || looks_gone)) ring_.wake();

  const std::uint64_t activity = sink_activity();
  const bool has_written = has_moved(activity, seen_activity_);
  const bool is_writing = activity % 2 == 1;
  count_stall(is_writing);
  awaits_reader_ = !is_sink_file_ && is_writing;
  // A full ring may hold up the very thread that a kernel waits for, or the report of a fault.
  if (ring_.is_full()) {
    standstill_.forget();
  } else if (is_writing && !is_dozing_ && options_.locate && has_pinned_area_) {
    standstill_.watch(memory_.pinned());
  }
  // The session's own thread can be held up in a write until long after the death. Without marks, only the
  // process can say that a wait has ended, which it cannot while its ring is full.
  const bool times_hangs = options_.locate || (options_.sync && !ring_.is_full());
  if (times_hangs && (looks_for_death || !is_dozing_) && has_memory(pid_) && !is_gone()) seen_alive_ns_ = now;
  // Another process's writes to the same sink say nothing of this session, until it only has to write too.
  const bool has_logged = has_moved(headway_.log_writes, seen_log_writes_) || (is_finishing_ && has_written);
  const bool has_worked = has_moved(headway_.pieces, seen_pieces_);
  if (awaits_reader_ || has_logged || has_worked) ring_.show_life();
  if (has_worked && mid_launch_until_ != 0) extend_mid_launch();
  stuck_.measure(has_moved(rounds_ + ring_.progress(), seen_life_) ||
                 (is_dozing_ && !ring_.has_unread() && !looks_gone));
}

// Returns the position that the ring may be read up to before the next command is due.
std::uint64_t Session::obey_commands() {
  std::unique_lock lock(mutex_);
  while (!commands_.empty()) {
    if (ring_.read_until() < commands_.front().position) return commands_.front().position;
    Command command = std::move(commands_.front());
    commands_.pop_front();
    lock.unlock();
    command.done.set_value(command.act());
    lock.lock();
  }
  return UINT64_MAX;
}

void Session::extend_mid_launch() { mid_launch_until_ = now_ns() + mid_launch_limit(); }

// Writes what has gathered, and tells the main thread what --kill needs to know.
void Session::flush_and_publish() {
  trace_->locator().look();
  trace_->flush();
  recorded_ = trace_->recorded();
  const collect::LaunchFilter& filter = trace_->filter();
  if (!options_.kill || !trace_->has_unfinished_launch()) {
    if (mid_launch_until_.exchange(0) != 0) eventfd_write(wake_fd_, 1);
  } else if (std::exchange(selected_when_extended_, filter.selected()) != filter.selected() ||
             mid_launch_until_ == 0) {
    extend_mid_launch();
  }
  has_matched_ = filter.has_matched();
  if (filter.is_over() && !has_selected_all_.exchange(true)) eventfd_write(wake_fd_, 1);
}

// The first gap is written at once, so that a reader of the live log learns of it.
void Session::count_missed() {
  const std::uint64_t missed = ring_.missed();
  if (missed != missed_) trace_->add_gap(missed - missed_.value_or(0), "stalled");
  missed_ = missed;
}

// Returns how long it meant to sleep at most.
std::int64_t Session::sleep(std::int64_t idle_ns) {
  if (idle_ns > kDozeAfter && !std::exchange(has_rested_, true)) {
    trace_->rest();
    malloc_trim(0);
  }
  // Spinning takes the ring's cache lines from launches that ask nothing.
  const bool expects_question =
      options_.scans() || (options_.asks_often() && now_ns() - replied_ns_ < 4 * kSpinFor);
  if (has_news_ || (expects_question && idle_ns < kSpinFor && ring_.spin(kSpinFor))) return kSpinFor;
  is_dozing_ = idle_ns > kDozeAfter && !ring_.has_unread() && !trace_->locator().has_work();
  const std::int64_t timeout_ns = is_dozing_                     ? 2 * kSecond
                                  : idle_ns < 100 * kMillisecond ? kMillisecond
                                                                 : 4 * kMillisecond;
  ring_.sleep(timeout_ns);
  is_dozing_ = false;
  return timeout_ns;
}

collect::Outcome Session::run(bool starts_paused) {
  options_.paused = starts_paused;
  const auto observed = log::Headway::observe(headway_);
  // Not in the constructor: the first record may wait for a slow reader, and the handshake must not.
  trace_.emplace(process_, options_, std::exchange(destination_, {}), clock_,
                 static_cast<collect::Channel&>(*this));
  watch::attach(*trace_);
  try {
    return follow();
  } catch (const std::exception& error) {
    if (is_finishing_) throw;
    const std::string message = fmt::format("process {} runs on untraced: the collector failed on it: {}",
                                            process_.pid, error.what());
    trace_->add_blind_spot("untraced_process", message);
    collect::Outcome outcome = finish(collect::Ending::kFailed);
    outcome.failure = message;
    return outcome;
  }
}

collect::Outcome Session::follow() {
  // Waking up must not take a core from the program's launching thread.
  const sched_param no_priority{};
  sched_setscheduler(0, SCHED_BATCH, &no_priority);
  std::int64_t flushed_at = 0;
  std::int64_t busy_at = clock_.synchronize();
  std::int64_t attended_ns = 0;  // Of the last round, at most.
  while (true) {
    const std::int64_t now = clock_.synchronize(attended_ns);
    ++rounds_;
    has_news_ = false;
    if (ring_.poll(*trace_, now, obey_commands())) {
      busy_at = now;
      has_rested_ = false;
    }
    // If the thread that holds up the ring stays away for long, the ring's reader ends the trace itself.
    if (ring_.is_held_up()) ring_.show_life();
    if (busy_at != now && !missed_ && ring_.is_abandoned() && !has_exited()) count_missed();
    if (now - flushed_at >= kFlushEvery) {
      flushed_at = now;
      flush_and_publish();
    }
    if (trace_->sink().state() == log::SinkState::kBroken) return finish(std::nullopt);
    if (ring_.is_damaged()) return finish(collect::Ending::kDamaged);
    if (stop_ != Stop::kNo && !is_gone()) {
      return finish(stop_ == Stop::kWithEnd ? std::optional(collect::Ending::kStopped) : std::nullopt);
    }
    attended_ns =
        std::clamp<std::int64_t>(now_ns() - now - headway_.writing_ns.exchange(0), 0, kLongestRound);
    if (busy_at == now && ring_.head() - ring_.cursor() >= kWorthReadingAtOnce) continue;
    if (is_gone() || (has_exited() && !is_supervised_))
      return finish(has_exited() ? collect::Ending::kExit : collect::Ending::kGone);
    attended_ns += sleep(now - busy_at) + kWakingUp;
  }
}

// The process runs on, so a call that has not returned gets its usual moment.
void Session::read_up_to_head() {
  for (const std::uint64_t end = ring_.head(); ring_.read_until() < end;) {
    if (ring_.poll(*trace_, clock_.synchronize(), end)) continue;
    if (!ring_.is_blocked() || ring_.is_damaged()) return;
    sleep_for(kMillisecond);
  }
}

collect::Outcome Session::finish(std::optional<collect::Ending> ending) {
  is_finishing_ = true;
  clock_.synchronize();
  if (ending == collect::Ending::kExit || ending == collect::Ending::kGone ||
      ending == collect::Ending::kDamaged) {
    ring_.drain(*trace_);
  } else if (ending != collect::Ending::kFailed) {
    read_up_to_head();
  }
  if (ending && ring_.is_damaged()) {
    ending = collect::Ending::kDamaged;
    say("process {} has overwritten kspy's memory, or left a thread stuck inside it. Its trace ends here, "
        "and it runs on",
        process_.pid);
  }
  // A process that gave up only while it waited to exit has lost nothing.
  if (ring_.is_abandoned() && (!has_exited() || ring_.missed() > 0)) count_missed();
  flush_and_publish();
  collect::Outcome outcome = trace_->finish(ending);
  trace_.reset();
  const std::lock_guard lock(mutex_);
  takes_commands_ = false;
  commands_.clear();
  return outcome;
}

}  // namespace kspy::launcher
