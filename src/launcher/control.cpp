// `kspy ctl`: finds the collector of a process, and has it pause, resume, dump or say where the GPU is.
#include <csignal>
#include <map>

#include "base/messages.h"
#include "launcher/launcher.h"
#include "launcher/processes.h"

namespace kspy::launcher {
namespace {

constexpr std::int64_t kAnswerWithin = 2 * kSecond;

enum class Answer : std::uint8_t { kNotItsProcess, kSilent, kObeyed };

void print_answer(int socket, std::size_t size) {
  std::string text(size, '\0');
  if (!wire::receive_all(socket, std::as_writable_bytes(std::span(text))))
    throw std::runtime_error("the collector ended in the middle of its answer");
  if (text.empty()) say("no process of that trace is using CUDA");
  write_out(text);
  flush_out();
}

// A collector hangs up if the process is not its own. Otherwise it answers at once, sends kTrace for as long
// as the work advances, and repeats the purpose when the process has obeyed.
Answer ask(int socket, pid_t pid, wire::Purpose purpose) {
  Fd no_file;
  const bool asks_where = purpose == wire::Purpose::kWhere;
  wire::send_hello(socket, {.purpose = asks_where ? wire::Purpose::kDump : purpose,
                            .pid = pid,
                            .command_size = asks_where ? kAsksWhere : 0});
  if (!wire::await_input(socket, kAnswerWithin)) return Answer::kSilent;
  if (!wire::receive_hello(socket, no_file)) return Answer::kNotItsProcess;
  while (wire::await_input(socket, kAnswerWithin)) {
    const std::optional<wire::Hello> news = wire::receive_hello(socket, no_file);
    if (!news)
      throw std::runtime_error(fmt::format("the collector of process {} ended before it had obeyed", pid));
    if (asks_where && news->purpose == wire::Purpose::kDump)
      throw std::runtime_error(fmt::format(
          "process {} runs under a kspy that is too old for where. Its log was dumped instead", pid));
    if (news->purpose != purpose) continue;
    if (asks_where) print_answer(socket, news->command_size);
    return Answer::kObeyed;
  }
  throw std::runtime_error(fmt::format(
      "the collector of process {} is stuck, or waits for the reader of its log. It will obey if it goes on",
      pid));
}

}  // namespace

void steer_trace(pid_t pid, wire::Purpose purpose) {
  // A `kspy run` that was started a moment ago may not be listening yet.
  std::map<std::string, pid_t> silent;
  for (int round = 0; round < 50; ++round, usleep(20'000)) {
    if (kill(pid, 0) != 0) throw system_failure(fmt::format("cannot steer process {}", pid));
    for (const std::string& name : wire::own_collector_sockets()) {
      if (silent.contains(name)) continue;
      const Fd socket = wire::connect_to(name, kAnswerWithin);
      const wire::Peer listener = wire::peer_of(socket.get());
      if (!listener.is_same_user()) continue;
      const Answer answer = ask(socket.get(), pid, purpose);
      if (answer == Answer::kObeyed) return;
      if (answer == Answer::kSilent) silent[name] = listener.pid;
    }
  }
  if (!silent.empty()) {
    throw std::runtime_error(
        fmt::format("cannot steer process {}: the collector that process {} started is stopped or stuck, "
                    "and no other has it",
                    pid, silent.begin()->second));
  }
  throw std::runtime_error(
      fmt::format("process {} is not being traced by this user. Under a bare LD_PRELOAD, a trace starts with "
                  "the first use of CUDA",
                  pid));
}

}  // namespace kspy::launcher
