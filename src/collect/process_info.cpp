#include "collect/process_info.h"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <random>

#include "base/system.h"
#include "log/secrets.h"

namespace kspy::collect {
namespace {

using Number = std::optional<std::uint32_t>;

// No job is larger, and the bound keeps the sums below from overflowing.
constexpr std::uint32_t kMaxPerNode = 4096;
constexpr std::uint32_t kMaxNodes = 1'000'000;

Number number_in(const Environment& environment, std::string_view name) {
  const std::string text = environment.find(name).value_or("");
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && *end == '\0' ? Number(number) : std::nullopt;
}

Number first_number(const Environment& environment, std::initializer_list<const char*> names,
                    std::string* source = nullptr) {
  for (const char* name : names) {
    if (const Number number = number_in(environment, name)) {
      if (source != nullptr) *source = name;
      return number;
    }
  }
  return std::nullopt;
}

Number node_of(const Environment& environment) {
  return first_number(environment, {"NODE_RANK", "GROUP_RANK"});
}

// What the ranks that run on this node say of the node.
struct Node {
  std::uint32_t ranks = 0;
  Number world_size;
};

Node look_at_node(const Environment& own) {
  Node node{0, number_in(own, "WORLD_SIZE")};
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().native().find_first_not_of("0123456789") != std::string::npos) continue;
    const std::string text = read_proc_file(entry->path() / "environ");
    if (text.find("LOCAL_RANK=") == std::string::npos) continue;
    const Environment other(text);
    const auto agrees = [&](const char* name) {
      return !own.find(name) || own.find(name) == other.find(name);
    };
    const Number local = number_in(other, "LOCAL_RANK");
    if (!local || *local >= kMaxPerNode || node_of(other) != node_of(own) || !agrees("MASTER_ADDR") ||
        !agrees("MASTER_PORT"))
      continue;
    node.ranks = std::max(node.ranks, *local + 1);
    if (*local > 0) node.world_size = number_in(other, "WORLD_SIZE");
  }
  return node;
}

// Lightning counts NODE_RANK * devices + LOCAL_RANK, and no variable holds the number of devices. It is the
// number of ranks on this node, of which some may not have started, and it divides WORLD_SIZE.
std::uint32_t ranks_per_node(const Environment& environment, const Node& seen, std::uint32_t node,
                             std::uint32_t local) {
  const std::uint32_t least = std::max(seen.ranks, local + 1);
  const auto fits = [&](std::uint32_t count) {
    return seen.world_size && count >= least && *seen.world_size % count == 0 &&
           *seen.world_size / count > node;
  };
  if (const auto devices = environment.find("CUDA_VISIBLE_DEVICES"); devices && seen.ranks <= local + 1) {
    if (const auto count = static_cast<std::uint32_t>(std::ranges::count(*devices, ',') + 1);
        count <= kMaxPerNode && fits(count))
      return count;
  }
  for (std::uint32_t count = least; count <= kMaxPerNode; ++count) {
    if (fits(count)) return count;
  }
  return least;
}

Rank rank_by_node(const Environment& environment, Number local) {
  const std::uint32_t node = node_of(environment).value_or(0);
  if (node > kMaxNodes || local >= kMaxPerNode) return {};
  if (node == 0) return {local.value_or(0), local ? "LOCAL_RANK" : ""};
  if (const Number size = number_in(environment, "LOCAL_WORLD_SIZE"); size && *size <= kMaxPerNode)
    return {node * *size + local.value_or(0), "NODE_RANK"};
  const Node seen = look_at_node(environment);
  return {node * ranks_per_node(environment, seen, node, local.value_or(0)) + local.value_or(0), "NODE_RANK",
          !local && seen.ranks <= 1};
}

}  // namespace

// The innermost launcher counts: under `srun torchrun`, Slurm's number counts nodes.
Rank rank_of(const Environment& environment) {
  if (const Number rank = number_in(environment, "RANK")) return {*rank, "RANK"};
  std::string source;
  const Number outer =
      first_number(environment, {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"}, &source);
  const Number local = number_in(environment, "LOCAL_RANK");
  const Number tasks = first_number(environment, {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"});
  const Number world_size = number_in(environment, "WORLD_SIZE");
  // A batch script is Slurm's rank 0, and so is everything that it starts without srun.
  const bool has_inner_launcher =
      outer.value_or(0) == 0 || (local && tasks && world_size && *tasks != *world_size);
  if (has_inner_launcher) {
    if (Rank inner = rank_by_node(environment, local); inner.number > 0 || !outer) return inner;
  }
  return {outer.value_or(0), source};
}

std::vector<std::string> split_at_nul(std::string_view text) {
  std::vector<std::string> pieces;
  while (!text.empty()) {
    pieces.emplace_back(text.substr(0, text.find('\0')));
    text.remove_prefix(std::min(pieces.back().size() + 1, text.size()));
  }
  return pieces;
}

Environment::Environment(std::string_view text) : entries_(split_at_nul(text)) {}

std::optional<std::string> Environment::find(std::string_view name) const {
  for (const std::string& entry : entries_) {
    if (entry.starts_with(name) && entry[name.size()] == '=') return entry.substr(name.size() + 1);
  }
  return std::nullopt;
}

ProcessInfo::ProcessInfo(pid_t own_pid, std::string_view command_text, std::string_view environment_text)
    : id(random_id()),
      host(host_name()),
      pid(own_pid),
      command(log::mask_secrets(split_at_nul(command_text))),
      environment(environment_text),
      rank(rank_of(environment)),
      launches_block(environment.find("CUDA_LAUNCH_BLOCKING").value_or("").starts_with('1')) {}

std::string host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

std::string random_id() {
  std::random_device random("/dev/urandom");
  return fmt::format("{:08x}{:04x}", random(), random() & 0xFFFF);
}

}  // namespace kspy::collect
