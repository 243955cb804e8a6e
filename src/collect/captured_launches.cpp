#include "collect/captured_launches.h"

#include "binary/bytes.h"

namespace kspy::collect {
namespace {

// Captures that are never instantiated must not gather for ever.
constexpr std::size_t kMaxBytes = std::size_t{64} << 20;

// Parameter by parameter, since the gaps between them hold whatever was in the ring.
std::size_t contents_of(const Launch& launch) {
  const std::hash<std::string_view> hash;
  std::size_t key = hash(launch.kernel->name.mangled);
  for (const decode::Field& field : launch.kernel->arguments->fields()) {
    key = key * 31 + hash(binary::as_text(launch.params.subspan(field.offset, field.size)));
  }
  return key;
}

}  // namespace

void CapturedLaunches::add(const Launch& launch) {
  if (!launch.has_arguments()) return;
  if (bytes_ > kMaxBytes) *this = {};
  bytes_ += by_contents_[contents_of(launch)].emplace_back(launch).footprint();
}

std::optional<HeldLaunch> CapturedLaunches::take(const Launch& node, std::uint64_t handle) {
  if (!node.has_arguments()) return std::nullopt;
  const std::size_t contents = contents_of(node);
  const auto found = by_contents_.find(contents);
  if (found == by_contents_.end()) {
    const auto earlier = by_node_.find(handle);
    if (earlier == by_node_.end() || contents_of(earlier->second.get()) != contents) return std::nullopt;
    return earlier->second;
  }
  HeldLaunch launch = std::move(found->second.front());
  found->second.pop_front();
  if (found->second.empty()) by_contents_.erase(found);
  bytes_ -= launch.footprint();
  if (node_bytes_ > kMaxBytes / 2) {
    by_node_.clear();
    node_bytes_ = 0;
  }
  node_bytes_ += launch.footprint();
  return by_node_[handle] = std::move(launch);
}

}  // namespace kspy::collect
