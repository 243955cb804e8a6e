// Who a traced process is: its command, its environment and its rank in its job.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace kspy::collect {

// The variables are never written to the log.
class Environment {
 public:
  // From NUL-terminated NAME=VALUE entries.
  explicit Environment(std::string_view text);
  std::optional<std::string> find(std::string_view name) const;

 private:
  std::vector<std::string> entries_;
};

struct Rank {
  std::uint32_t number = 0;
  std::string source;  // The variable that gave it. Empty if none did.
  // Lightning's first process on a later node may use CUDA before it starts the node's other ranks, and its
  // own rank depends on how many they are.
  bool may_change = false;
};

Rank rank_of(const Environment& environment);

struct ProcessInfo {
  // Both texts are lists of NUL-terminated strings, as the process sent them.
  ProcessInfo(pid_t own_pid, std::string_view command_text, std::string_view environment_text);

  std::string id;
  std::string host;
  pid_t pid;
  std::vector<std::string> command;  // With its secrets masked.
  Environment environment;
  Rank rank;
  bool launches_block;  // Under CUDA_LAUNCH_BLOCKING, a launch's call returns only when its kernel has ended.
};

std::string host_name();
std::string random_id();

// Splits a list of NUL-terminated strings.
std::vector<std::string> split_at_nul(std::string_view text);

}  // namespace kspy::collect
