// Walks the nodes in order, and keeps for each buffer which of them last wrote which bytes.
#include <unordered_map>

#include "analyze/dataflow/dataflow.h"

namespace kspy::analyze::dataflow {
namespace {

// A write of the value that was there already cannot be seen, so a change can start after its pointer, and
// end before its tensor does. kUnseenHead is the gap at which the collector cuts a change in two. kUnseenTail
// allows for the allocator's rounding.
constexpr std::uint64_t kUnseenHead = std::uint64_t{1} << 20;
constexpr std::uint64_t kUnseenTail = 1024;

// An operator allocates its outputs and then its workspace, which its first kernels fill.
constexpr std::uint64_t kRecentBuffers = 8;
constexpr std::uint64_t kFirstPinnedId = 1'000'000'000'000;

// What one node left in some bytes.
struct Contents {
  std::shared_ptr<const Node> writer;
  std::uint64_t start = 0;
  bool is_inferred = false;
  bool is_open = false;  // Where the array ends is not known.
  bool is_scratch = false;
  bool was_read = false;
};

struct BufferState {
  RangeMap<Contents> contents;
  std::string hash;
  std::size_t intact_at = 0;  // The latest node at which `contents` was shown to hold.
  bool has_place = false;
  bool is_in_graph = false;
};

// Enough of a node to name it in a picture, since the node itself may not be kept.
std::shared_ptr<const Node> name_only(const Node& node) {
  auto name = std::make_shared<Node>(Node{node.index, node.kind, node.seq, node.label, node.gemm_shape,
                                          node.layer, node.op, node.is_chosen});
  if (node.kind == Kind::kUpload && !node.uses.empty())
    name->uses.push_back({ByteRange(node.uses.back()), node.uses.back().buffer});
  return name;
}

class Tracer {
 public:
  explicit Tracer(const Flow& flow) : flow_(flow) {}

  void operator()(Node& next) {
    node_ = &next;
    if (next.seq > next_seq_) {
      last_gap_ = node().index;
      newest_at_start_.reset();
    }
    next_seq_ = next.seq + (next.kind == Kind::kLaunch ? 1 : 0);
    if (next.has_failed) return;
    writer_ = name_only(next);
    trace(next);
    for (const Use& use : next.uses) forget_predecessors(use.buffer);
    if (!newest_at_start_) newest_at_start_ = newest_seen_;
    if (!next.has_arguments && !next.is_observed && next.gemm == 0) last_gap_ = node().index + 1;
  }

 private:
  const Node& node() const { return *node_; }

  // A buffer has gone once a later one of its kind lies in its place, unless a graph still names it.
  // Allocations that are mapped in parts can overlap, so only their starts count.
  void forget_predecessors(const Buffer& buffer) {
    BufferState& state = state_of(buffer);
    state.is_in_graph = state.is_in_graph || node().is_in_graph();
    if (std::exchange(state.has_place, true)) return;
    RangeMap<std::uint64_t>& places = buffer.is_tensor ? tensor_places_ : allocation_places_;
    const std::uint64_t end = buffer.is_tensor ? buffer.end() : buffer.address + 1;
    for (const auto& [begin, entry] : places.overlapping(buffer.address, end)) {
      const auto earlier = buffers_.find(entry.value);
      if (entry.value < buffer.id && earlier != buffers_.end() && !earlier->second.is_in_graph)
        buffers_.erase(earlier);
    }
    places.assign(buffer.address, end, buffer.id);
  }

  BufferState& state_of(const Buffer& buffer) { return buffers_[buffer.id]; }

  void trace(Node& node) {
    pointers_.clear();
    newest_here_ = 0;
    for (Use& use : node.uses) {
      if (is_stale(use)) continue;
      pointers_.emplace(use.address, &use);
      newest_here_ = std::max(newest_here_, use.buffer.id);
    }
    for (const Change& change : node.changes) {
      if (Use* use = pointer_behind(change)) use->is_written = true;
    }
    for (const auto& [address, use] : pointers_)
      use->is_written = use->is_written || is_presumed_written(*use);
    for (const auto& [address, use] : pointers_) read(*use);
    for (const auto& [address, use] : pointers_) note_use(*use);
    for (const auto& [address, use] : pointers_) write_presumed(*use);
    for (const Change& change : node.changes) write_observed(change);
    if (node.gemm == 0) return;
    last_gemm_kernel_ = node;
    last_gemm_writer_ = writer_;
  }

  // An unused member may still point at a tensor that has gone, and so into the middle of its successor.
  bool is_stale(const Use& use) const {
    if (!use.is_guess || !use.buffer.is_tensor || use.address == use.buffer.address) return false;
    const auto earlier = tensor_starts_.find(use.address);
    return earlier != tensor_starts_.end() && earlier->second < use.buffer.id;
  }

  // The likeliest writer among the launch's nearest pointers at or before the change.
  Use* pointer_behind(const Change& change) const {
    const auto after = pointers_.upper_bound(change.address);
    if (after == pointers_.begin()) return nullptr;
    Use* best = nullptr;
    for (auto each = pointers_.lower_bound(std::prev(after)->first); each != after; ++each) {
      Use* use = each->second;
      if (use->buffer.id != change.buffer.id || use->access == Access::kRead) continue;
      if (best == nullptr || use->access < best->access) best = use;
    }
    return best;
  }

  // Without a size, an array ends at the launch's next pointer that is a fact, or with its buffer.
  std::uint64_t end_of(const Use& use) const {
    if (use.size != 0) return use.end();
    auto next = pointers_.upper_bound(use.address);
    while (next != pointers_.end() && next->first < use.buffer.end() && next->second->is_guess &&
           use.buffer.is_tensor)
      ++next;
    return next == pointers_.end() ? use.buffer.end() : std::min(next->first, use.buffer.end());
  }

  // Calls `visit` with the start and the entry of each earlier write that the use sees.
  template <typename Visit>
  void for_each_seen(const Use& use, const Visit& visit) {
    const bool is_one_array = use.size == 0 && !use.buffer.is_tensor;
    for (auto& [begin, entry] :
         state_of(use.buffer)
             .contents.overlapping(use.address, is_one_array ? use.address + 1 : end_of(use))) {
      const Contents& contents = entry.value;
      // What lies behind an array of unknown length in a pool is another array, unless nothing else can have
      // filled it.
      const bool is_beyond = contents.is_open && !use.buffer.is_tensor && use.address != contents.start &&
                             (!flow_.has_copies || use.access != Access::kRead);
      if (!is_beyond) visit(begin, entry);
    }
  }

  // Whether nothing can have filled the array yet. In a log that lacks copies or launches, a weight looks
  // empty too, but was not allocated just now.
  bool is_fresh(const Use& use) {
    bool is_filled = false;
    for_each_seen(use, [&](std::uint64_t, const auto&) { is_filled = true; });
    if (is_filled) return false;
    if (flow_.has_copies && !last_gap_) return true;
    if (!newest_at_start_) return use.buffer.id == newest_here_ && use.buffer.is_tensor;
    return use.buffer.id > *newest_at_start_ && use.buffer.id + kRecentBuffers > newest_seen_;
  }

  // Even a watched launch can write unseen: a second pass leaves the same results in the same memory.
  bool is_presumed_written(const Use& use) {
    switch (use.access) {
      case Access::kWrite:
      case Access::kReadWrite: return true;
      case Access::kWritable: return !node().is_observed || (node().changes.empty() && is_fresh(use));
      case Access::kUnknown: return (!node().is_observed || node().changes.empty()) && is_fresh(use);
      default: return false;
    }
  }

  // Whether this pointer, or a guess at the same address, is written.
  bool is_output(const Use& use) const {
    const auto [first, last] = pointers_.equal_range(use.address);
    return use.is_written || (use.is_guess && std::any_of(first, last, [](const auto& other) {
                                return other.second->is_written;
                              }));
  }

  bool predates_gap(const Use& use, std::size_t written_at) {
    BufferState& state = state_of(use.buffer);
    if (!use.is_written && !use.hash.empty() && use.hash == state.hash) state.intact_at = node().index;
    return last_gap_ && std::max(written_at, state.intact_at) < *last_gap_;
  }

  // Only a GEMM's own kernels pass data through its workspace.
  void read_scratch(Use& use) {
    if (!last_gemm_kernel_) return;
    const Node& earlier = *last_gemm_kernel_;
    if (earlier.gemm != node().gemm || earlier.graph_replay != node().graph_replay) return;
    const auto shared = std::ranges::find_if(earlier.uses, [&](const Use& other) {
      return other.address == use.address && other.access == Access::kScratch &&
             (other.is_written || !earlier.is_observed);
    });
    if (shared == earlier.uses.end()) return;
    const auto seen = state_of(use.buffer).contents.overlapping(use.address, use.address + 1);
    const bool is_seen = !seen.empty() && seen.front().second.value.writer->index == earlier.index;
    const std::uint64_t end = is_seen ? seen.front().second.end : end_of(use);
    use.sources.push_back(
        {{use.address, end - use.address}, last_gemm_writer_, !is_seen, !is_seen || use.is_guess});
  }

  void read(Use& use) {
    if (use.access == Access::kWrite) return;
    if (use.access == Access::kScratch) return read_scratch(use);
    const bool may_only_write =
        use.access != Access::kRead && use.access != Access::kReadWrite && is_output(use);
    const std::uint64_t end = end_of(use);
    bool is_filled = false;
    bool is_unknown = false;
    for_each_seen(use, [&](std::uint64_t begin, const auto& entry) {
      const Contents& contents = entry.value;
      is_filled = true;
      // A pool puts an output in the place of a result that has been read.
      if (may_only_write && contents.was_read && !use.buffer.is_tensor) return;
      // These bytes are another slice of the output, or another array in a workspace.
      if (may_only_write && (begin > use.address || (contents.is_open && contents.start != use.address)))
        return;
      if (contents.is_scratch && use.is_guess) return;
      if (predates_gap(use, contents.writer->index)) {
        is_unknown = true;
        return;
      }
      begin = std::max(begin, use.address);
      const bool is_further = use.size == 0 && begin > use.address;
      add_source(use, {{begin, std::min(entry.end, end) - begin},
                       contents.writer,
                       contents.is_open && !use.buffer.is_tensor && use.size == 0,
                       contents.is_inferred || use.is_guess || may_only_write || is_further});
    });
    if (!is_unknown && (is_filled || may_only_write)) return;
    if (use.is_guess && flow_.has_copies && !last_gap_) return;  // Nothing can have filled the array.
    // A gap before the first node does not count: a log's inputs come from there.
    is_unknown = is_unknown || (last_gap_ > 0U && predates_gap(use, 0));
    use.sources.push_back({{use.address, end - use.address},
                           nullptr,
                           use.size == 0 && !use.buffer.is_tensor,
                           use.is_guess,
                           is_unknown});
  }

  static void add_source(Use& use, const Source& source) {
    if (use.sources.empty() || use.sources.back().writer != source.writer)
      return use.sources.push_back(source);
    use.sources.back().size += source.size;
    use.sources.back().is_inferred = use.sources.back().is_inferred && source.is_inferred;
  }

  void note_use(const Use& use) {
    BufferState& state = state_of(use.buffer);
    if (use.is_written || !use.hash.empty()) state.hash = use.hash;
    if (use.access == Access::kScratch) return;
    if (use.buffer.is_tensor) tensor_starts_[use.buffer.address] = use.buffer.id;
    // Pinned memory is numbered apart.
    if (use.buffer.id < kFirstPinnedId) newest_seen_ = std::max(newest_seen_, use.buffer.id);
    if (use.sources.empty() || node().kind != Kind::kLaunch) return;
    for_each_seen(use, [&](std::uint64_t, auto& entry) {
      entry.value.was_read = true;
      if (use.access == Access::kUnknown && !use.is_guess && !node().is_observed)
        entry.value.is_inferred = true;
    });
  }

  void write_presumed(const Use& use) {
    if (!use.is_written || use.access == Access::kScratch) return;
    const bool is_seen = std::ranges::any_of(node().changes, [&](const Change& change) {
      return !change.is_inferred && change.address < end_of(use) && change.end() > use.address;
    });
    const bool is_placed = std::ranges::any_of(
        node().changes, [&](const Change& change) { return pointer_behind(change) == &use; });
    if (use.size == 0 && (is_seen || is_placed)) return;
    RangeMap<Contents>& contents = state_of(use.buffer).contents;
    std::uint64_t end = end_of(use);
    // The write stops at what may be a neighbour: in a tensor, a slice that has yet to be read.
    for (const auto& [begin, entry] : contents.overlapping(use.address + 1, use.size == 0 ? end : 0)) {
      if (begin <= use.address || (use.buffer.is_tensor && entry.value.was_read)) continue;
      end = begin;
      break;
    }
    contents.assign(use.address, end,
                    {writer_, use.address, node().kind == Kind::kLaunch && !is_seen, use.size == 0});
  }

  void write_observed(const Change& change) {
    const Use* use = pointer_behind(change);
    std::uint64_t begin = change.address;
    std::uint64_t end = change.end();
    if (use != nullptr && use->size != 0 && end <= use->end() + sizeof(std::uint64_t)) return;
    if (use != nullptr && begin - use->address < kUnseenHead) begin = use->address;
    if (change.buffer.is_tensor && change.buffer.end() - end < kUnseenTail &&
        pointers_.lower_bound(end) == pointers_.lower_bound(change.buffer.end()))
      end = change.buffer.end();
    BufferState& state = state_of(change.buffer);
    state.contents.assign(begin, end, {writer_, begin, change.is_inferred, false, node().gemm != 0});
    state.hash = change.buffer_hash;
  }

  const Flow& flow_;
  const Node* node_ = nullptr;
  std::shared_ptr<const Node> writer_;  // Of what this node writes.
  std::uint64_t next_seq_ = 0;
  std::optional<std::size_t> last_gap_;  // The node before which launches ran whose effects are not known.
  std::optional<Node> last_gemm_kernel_;
  std::shared_ptr<const Node> last_gemm_writer_;
  std::uint64_t newest_seen_ = 0;  // The highest buffer id of earlier nodes, and of this one.
  std::uint64_t newest_here_ = 0;
  std::optional<std::uint64_t> newest_at_start_;  // After the first node, or the first behind a gap.
  std::multimap<std::uint64_t, Use*> pointers_;   // This node's, by address.
  std::unordered_map<std::uint64_t, BufferState> buffers_;
  RangeMap<std::uint64_t> tensor_places_;  // The id of the latest.
  RangeMap<std::uint64_t> allocation_places_;
  std::unordered_map<std::uint64_t, std::uint64_t> tensor_starts_;  // The latest tensor's id, by its address.
};

}  // namespace

VisitNode make_tracer(const Flow& flow) { return Tracer(flow); }

}  // namespace kspy::analyze::dataflow
