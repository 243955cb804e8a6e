#include "shim/watch/places.h"

#include <deque>
#include <map>

#include "shim/origin/origin.h"
#include "shim/state/locks.h"

namespace kspy::shim {
namespace {

std::uint64_t joined_key(std::uint64_t key, std::uint64_t word) { return mix(key, word) | 1; }

std::uint64_t key_of_text(std::string_view text) {
  return joined_key(1, std::hash<std::string_view>()(text));
}

struct NodeLayers {
  using First = std::pair<std::int64_t, std::uint64_t>;  // A node's number, and its layer's key.
  std::map<std::uint64_t, std::deque<First>> by_thread;
};

std::uint64_t layer_of_node(const wire::Sequence& node) {
  // Such a node, as AccumulateGrad is, has no forward operator.
  if (node.number < 0) return key_of_text("");
  const ColdSection cold;
  const auto& layers = cold.state<NodeLayers>().by_thread[node.thread];
  const auto after = std::ranges::upper_bound(layers, node.number, {}, &NodeLayers::First::first);
  return after != layers.begin() ? std::prev(after)->second : 0;
}

// 0 where the collector knows more than the thread.
std::uint64_t key_of_layer() {
  const ThreadOrigin& origin = thread_origin();
  // The weights of compiled code tell its layer.
  const std::string_view operators(origin.operator_names.begin(), origin.operator_names.end());
  if (operators.find("Compiled") != std::string_view::npos) return 0;
  const wire::Sequence node = origin.tensors.scope_node();
  std::uint64_t key = node.thread != 0 ? layer_of_node(node) : key_of_text(origin.tensors.scope_layer());
  for (const NvtxRange& range : origin.ranges) {
    if (!range.xla) continue;
    if (!operators.empty() || range.xla->title == nullptr || range.xla->subject == nullptr) return 0;
    key = joined_key(joined_key(key, number_of(range.xla->title)), number_of(range.xla->subject));
  }
  return key;
}

// And whether the thread is in a GEMM.
std::uint64_t key_of_ranges() {
  const ThreadOrigin& origin = thread_origin();
  const std::uint64_t key =
      joined_key(joined_key(key_of_text(origin.started_ranges), this_thread.in_gemm ? 2 : 4),
                 key_of_text(origin.pushed_ranges));
  return origin.runs_backward ? joined_key(key, 2 * backward_changes) : key;
}

// A place can have any of a few cells. One that has lost its cell to another asks again.
std::span<std::atomic<std::uint64_t>, 4> cells_of_place(std::uint64_t key) {
  static constinit std::array<std::array<std::atomic<std::uint64_t>, 4>, 4096> cells{};
  return cells[(key >> 32) % cells.size()];
}

bool is_place_listed(std::uint64_t key) {
  return key != 0 &&
         std::ranges::any_of(cells_of_place(key), [key](const auto& cell) { return cell == key; });
}

void list_place(std::uint64_t key) {
  if (key == 0) return;
  const auto cells = cells_of_place(key);
  const auto empty = std::ranges::find_if(cells, [](const auto& cell) { return cell == 0; });
  (empty != cells.end() ? *empty : cells[(key >> 1) % cells.size()]) = key;
}

std::atomic<bool> has_ruled_out_ranges;

}  // namespace

bool is_in_ruled_out_layer() { return is_place_listed(key_of_layer()); }
bool is_in_ruled_out_ranges() { return has_ruled_out_ranges && is_place_listed(key_of_ranges()); }

void rule_out_layer() { list_place(key_of_layer()); }

void rule_out_ranges() {
  has_ruled_out_ranges = true;
  list_place(key_of_ranges());
}

void note_layer_of_nodes(const wire::Sequence& first, std::string_view layer) {
  // Fewer than the collector keeps. An older node's launches ask.
  constexpr std::size_t kMostLayers = 50'000, kMostThreads = 64;
  const ColdSection cold;
  auto& by_thread = cold.state<NodeLayers>().by_thread;
  if (by_thread.size() > kMostThreads) by_thread.clear();
  auto& layers = by_thread[first.thread];
  if (layers.size() == kMostLayers) layers.pop_front();
  layers.emplace_back(first.number, key_of_text(layer));
}

}  // namespace kspy::shim
