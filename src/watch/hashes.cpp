// --hash, on which a capture of a whole run builds. Around each watched call it brings the mirror up to date:
// what changed before the call is its starting state, and what changed during the call is its writes. The
// library lets one such call run at a time.
#include "watch/capture.h"
#include "watch/launch_data.h"

namespace kspy::watch {
namespace {

constexpr const char* kUnscannedOutput =
    "a pointer leads to a graph's allocation, a variable, or memory of another process or GPU";

// The program may have mapped a multicast object, from which a plain load is undefined.
bool is_plain_memory(const Buffer& allocation, const BufferMap& buffers) {
  if (allocation.reservation == 0) return true;
  const Buffer* first = buffers.find(allocation.address);
  return (first != nullptr && first->is_tensor) ||
         buffers.boundary_after(allocation.address) < allocation.address + allocation.size;
}

class Hashes final : public Part {
 public:
  explicit Hashes(TraceState& trace) : buffers_(trace.buffers), max_bytes_(trace.options.max_capture) {
    if (!trace.options.capture.empty()) capture_.emplace(trace, mirror_);
  }

  void before(WatchedCall& call) override try {
    if (!wants(call)) return;
    has_begun_ = true;
    transfer_ = {};
    // Without a capture, the mirror only saves reading again.
    if (!capture_ && mirror_.bytes_held() > max_bytes_ / 2) mirror_ = {};
    scanned_ = capture_ ? ranges_to_capture(call) : ranges_to_hash(call);
    const MemoryMirror::Changes changes =
        mirror_.refresh(add_allocations(*scanned_), call.device, max_bytes_);
    if (capture_) capture_->add_contents(join_runs(changes.runs, buffers_, {}), mirror_);
    if (capture_ && !call.launches.empty()) capture_->prepare(call);
    const auto is_unreadable = [&](const ByteRange& buffer) {
      return any_overlaps(changes.unreadable, buffer);
    };
    if (std::ranges::none_of(buffers_of(call.launches), is_unreadable)) return;
    Launch& first = call.launches.front();
    first.observe().skipped = "a buffer cannot be read from the launch's GPU";
    if (capture_)
      capture_->add_obstacle(first.kernel->name.label + " points to memory that its GPU cannot read");
  } catch (const CannotRead& error) {
    give_up(call.launches, error.what());
  }

  void after(WatchedCall& call) override try {
    const std::optional<std::vector<ByteRange>> scanned = std::exchange(scanned_, std::nullopt);
    if (!call.launches.empty()) {
      if (!scanned) throw CannotRead("its starting state is not known");
      after_launches(call, *scanned);
    } else if (scanned && capture_) {
      after_transfer(call.device);
    }
  } catch (const CannotRead& error) {
    give_up(call.launches, error.what());
  }

  void miss(WatchedCall& call, const std::string& reason) override try {
    if (!wants(call) && call.event.status != wire::kNoTurn) return;
    mark_unhashed(call.launches, reason);
    const bool has_inputs = std::exchange(scanned_, std::nullopt).has_value();
    on_unwatched_work();
    if (!capture_) return;
    if (has_inputs && !fault_in(call).empty()) {
      record::Step step = capture_->step_of(call);
      step.fault = fault_in(call);
      capture_->add_step(std::move(step));
    }
    const auto collective = std::ranges::find_if(call.launches, is_collective);
    if (collective != call.launches.end()) capture_->add_obstacle(capture_->obstacle_of(*collective));
    give_up({}, reason);
  } catch (const CannotRead& error) {
    give_up({}, error.what());
  }

  void on_unwatched_work() override { has_unwatched_work_ = true; }

  void on_memory(const wire::MemoryEvent& event) override {
    if (capture_ && event.change == wire::MemoryChange::kContextGone) capture_->forget_variables();
    for (const Buffer& buffer : buffers_.changed()) {
      if (!buffer.is_freed || buffer.is_tensor) continue;
      mirror_.remove_region(buffer.range(), buffer.id);
      is_managed_.erase(buffer.id);
    }
  }

  void on_transfer(const BoundTransfer& transfer, const wire::Call& /*call*/, bool is_in_graph) override {
    if (!is_in_graph) transfer_ = transfer;
  }

  void on_texture(std::uint64_t handle) override {
    if (capture_) capture_->add_texture(handle);
  }

  void finish() override {
    if (capture_) capture_->finish();
  }

 private:
  // Only a capture needs copies and memsets. Those before its first launch are in its starting state.
  bool wants(const WatchedCall& call) const { return !call.launches.empty() || (capture_ && has_begun_); }

  // The host writes pinned and managed memory at any time, and hashing would move managed memory to the GPU.
  std::vector<ByteRange> device_allocations(DeviceReader& device) {
    std::vector<ByteRange> ranges;
    for (const Buffer& allocation : buffers_.live_allocations()) {
      if (allocation.is_host() || allocation.is_graph_owned || !is_plain_memory(allocation, buffers_))
        continue;
      if (!is_managed_.contains(allocation.id))
        is_managed_.emplace(allocation.id, device.locate(allocation.address).is_managed != 0);
      if (!is_managed_[allocation.id]) ranges.push_back(allocation.range());
    }
    return ranges;
  }

  // A stray write has to be seen at the launch that makes it, or the next launch to read that memory would be
  // the first to differ. So all of the GPU's memory is watched if it fits, and else what lies nearby.
  std::vector<ByteRange> ranges_to_hash(WatchedCall& call) {
    const std::vector<ByteRange> own = buffers_of(call.launches);
    const std::vector<ByteRange> all = device_allocations(call.device);
    std::vector<ByteRange> ranges = own;
    std::uint64_t other_bytes = 0;
    for (const ByteRange& allocation : all)
      other_bytes += std::ranges::find(own, allocation) == own.end() ? allocation.size : 0;
    if (other_bytes <= max_bytes_ / 4) {
      ranges.insert(ranges.end(), all.begin(), all.end());
      return ranges;
    }

    collect::say_once(
        "surroundings",
        "the GPU's memory in use is more than a quarter of --max-capture, so --hash sees a stray write only "
        "within 1 MiB of the launch's own buffers");
    constexpr std::uint64_t kMargin = std::uint64_t{1} << 20;
    for (const ByteRange& buffer : own) {
      // Other allocations are left out, because their distance changes from run to run.
      for (const ByteRange& allocation : all) {
        if (!allocation.overlaps(buffer)) continue;
        const std::uint64_t begin = std::max(allocation.address + kMargin, buffer.address) - kMargin;
        ranges.push_back({begin, std::min(allocation.end(), buffer.end() + kMargin) - begin});
      }
    }
    return ranges;
  }

  // A kernel can follow pointers to anywhere, so a capture looks at all of the GPU's memory. Pinned memory is
  // mostly a data loader's, and changes at any time, so there a capture looks only at what a call names.
  std::vector<ByteRange> ranges_to_capture(WatchedCall& call) {
    std::vector<ByteRange> ranges = own_ranges(call);
    for (const Buffer& allocation : buffers_.live_allocations()) {
      if (!allocation.is_host()) ranges.push_back(allocation.range());
    }
    for (const Launch& launch : call.launches)
      std::ranges::copy(capture_->variables_of(*launch.kernel, call.device), std::back_inserter(ranges));
    return ranges;
  }

  // Gives the mirror the allocations that the ranges touch, and returns the ranges of the starting state.
  std::vector<ByteRange> add_allocations(const std::vector<ByteRange>& ranges) {
    std::vector<ByteRange> starting = ranges;
    for (const Buffer& allocation : buffers_.live_allocations()) {
      const ByteRange whole = allocation.range();
      if (!mirror_.has_region(whole, allocation.id)) {
        if (allocation.is_graph_owned || !any_overlaps(ranges, whole)) continue;
        if (whole.size > wire::kMaxRegionBytes) throw CannotRead("an allocation is larger than 1 TiB");
        mirror_.add_region(whole, allocation.id);
        if (capture_) capture_->add_region(whole);
      }
      // A replay has the pinned memory that earlier calls named, and must not find it stale behind a stored
      // pointer.
      if (capture_ && allocation.is_host()) starting.push_back(whole);
    }
    return starting;
  }

  // A pointer that no kernel could write through is harmless: libraries leave stale ones in parameters.
  bool has_unscanned_output(const Launch& launch, DeviceReader& device) {
    if (!launch.has_arguments()) return false;
    const LaunchData data = data_of(launch, buffers_);
    const auto is_unscanned = [this](const Region& region) {
      const ByteRange whole = region.buffer.range();
      // What a graph frees itself is no output.
      const Buffer* present = buffers_.find(region.address);
      if (region.is_const || region.buffer.is_freed || present == nullptr || present->is_freed) return false;
      return !mirror_.is_current(whole) && !present->is_host() && (region.is_typed || !mirror_.covers(whole));
    };
    const auto is_foreign = [&](std::uint64_t pointer) {
      const auto is_known = [this](std::uint64_t address) {
        return buffers_.find(address) != nullptr || mirror_.is_current({address, 1});
      };
      // A pointer may be one past the end.
      return !is_known(pointer) && !is_known(pointer - 1) && device.locate(pointer).is_readable != 0;
    };
    return std::ranges::any_of(data.regions, is_unscanned) ||
           std::ranges::any_of(data.outputs_in_no_buffer, is_foreign);
  }

  void after_launches(WatchedCall& call, const std::vector<ByteRange>& scanned) {
    if (call.graph == nullptr && call.launches.front().is_in_graph())
      throw CannotRead("a graph was destroyed while it ran");
    const std::vector<ByteRange> changed = join_runs(mirror_.refresh(scanned, call.device, max_bytes_).runs,
                                                     buffers_, pointers_of(call.launches));
    describe_writes(changed, call, buffers_, mirror_, has_unwatched_work_);
    const auto is_incomplete = [&](const Launch& launch) {
      return has_unscanned_output(launch, call.device);
    };
    if (std::ranges::any_of(call.launches, is_incomplete)) mark_unhashed(call.launches, kUnscannedOutput);
    if (capture_) capture_->add_step(capture_->step_of(call), changed, capture_->checks_of(call.launches));
  }

  // What goes to the host needs no step, and what goes to a module's variable is in the next starting state.
  void after_transfer(DeviceReader& device) {
    const std::optional<Buffer>& destination = transfer_.destination_buffer;
    if (transfer_.is_empty() || !destination || destination->is_host() || destination->is_graph_owned) return;
    const ByteRange written = transfer_.range_of(transfer_.destination);
    if (written.size > wire::kMaxRegionBytes || transfer_.rows > written.size ||
        transfer_.slices > written.size / transfer_.rows)
      throw CannotRead("a copy has an impossible size");
    mirror_.refresh({written}, device, max_bytes_);
    capture_->add_transfer(transfer_);
  }

  void give_up(std::span<Launch> launches, const std::string& reason) {
    mark_unhashed(launches, reason);
    if (capture_) capture_->cut(reason);
    capture_.reset();
    scanned_.reset();
    mirror_ = {};
  }

  const BufferMap& buffers_;
  std::uint64_t max_bytes_;
  MemoryMirror mirror_;
  std::optional<CaptureWriter> capture_;  // Empty without --capture, and once the capture has been cut.
  bool has_begun_ = false;
  bool has_unwatched_work_ = false;
  std::optional<std::vector<ByteRange>> scanned_;  // Before the call that is under way.
  BoundTransfer transfer_;                         // That call, if it is a copy or a memset.
  std::map<std::uint64_t, bool> is_managed_;       // By the allocation's id.
};

}  // namespace

std::unique_ptr<Part> make_hashes(TraceState& trace) { return std::make_unique<Hashes>(trace); }

}  // namespace kspy::watch
