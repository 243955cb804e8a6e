// --values and --stats for a launch's pointers: reads each one's tensor before and after the launch.
#include "watch/awaiting_outputs.h"
#include "watch/launch_data.h"
#include "watch/part.h"
#include "watch/saved_values.h"

namespace kspy::watch {
namespace {

constexpr std::uint64_t kMaxAwaitingBytes = std::uint64_t{4} << 30;

// The elements that a pointer's `data` is of. They lie within its buffer.
struct Target {
  Buffer buffer;
  std::uint64_t address = 0;
  View view;
  bool is_whole_range = false;
  bool is_inferred = false;

  std::uint64_t rest_of_buffer() const { return buffer.range().end() - address; }
  bool has_elements_of(const Target& other) const {
    return address == other.address && view == other.view && is_whole_range == other.is_whole_range;
  }
};

// The pointer's tensor, as far as it is known, and otherwise what the kernel's types and its layout say.
Target target_of(const Region& region, const std::optional<record::Tensor>& tensor) {
  Target target{region.buffer, region.address, View::flat(region.type, region.size), !region.has_length,
                region.is_inferred};
  const std::optional<decode::ElementType> type = tensor ? element_type_named(tensor->dtype) : std::nullopt;
  if (!type) return target;
  target.is_inferred = tensor->inferred;
  if (std::optional<View> view = View::of(*tensor, target.rest_of_buffer())) {
    target.view = std::move(*view);
    target.is_whole_range = false;
    return target;
  }
  // A layout's length counts elements, so it falls with a wrong guess at their type.
  if (region.is_inferred && *type != region.type) target.is_whole_range = true;
  target.view = View::flat(*type, target.is_whole_range ? target.rest_of_buffer() : region.size);
  return target;
}

// One for each binding.
std::vector<Target> targets_of(const Launch& launch) {
  const std::vector<Region> regions = regions_of(launch);
  std::vector<collect::PointerTensor> tensors = tensors_of(launch);
  tensors.resize(regions.size());
  std::vector<Target> targets;
  targets.reserve(regions.size());
  for (std::size_t index = 0; index < regions.size(); ++index) {
    const collect::PointerTensor& known = tensors[index];
    targets.push_back(target_of(regions[index], known.rest ? known.rest : known.tensor));
  }
  return targets;
}

// Whether the operator may yet say what lies there. An output is new, so it fills most of its buffer, or
// shares it with few others, as the gradients of q, k and v do.
bool may_be_output(const Launch& launch, const Target& target) {
  constexpr std::uint64_t kMostSharers = 4;
  constexpr std::uint64_t kMostRounding = std::uint64_t{2} << 20;
  if (!launch.awaits_outputs()) return false;
  const auto is_input = [&](const collect::SeenTensor& seen) {
    return seen.buffer_id == target.buffer.id && seen.access != record::Argument::kWrite;
  };
  const std::uint64_t bytes = std::min(target.view.dense_bytes(), kMaxReadBytes);
  return target.rest_of_buffer() <= std::min(kMostSharers * bytes + kMostRounding, kMaxReadBytes) &&
         std::ranges::none_of(launch.origin.tensors->call->tensors, is_input);
}

// The values of one target. Equal pointers share them.
struct Reading {
  Target target;
  std::vector<std::size_t> bindings;  // By their place in the launch's.
  bool is_raw = false;                // It holds the bytes up to the buffer's end, until cut_to().
  std::optional<decode::Array> before;
  std::optional<bool> has_changed;  // Set if it was read both times.
  decode::Array after;              // Only if it has changed.
  std::string skipped;

  View view_to_read() const { return is_raw ? View::flat({}, target.rest_of_buffer()) : target.view; }
  std::uint64_t held_bytes() const { return (before ? before->bytes.size() : 0) + after.bytes.size(); }

  // If it returns nothing, `skipped` says why.
  std::optional<decode::Array> read(DeviceReader& device) try {
    if (!skipped.empty()) return std::nullopt;
    return device.read(target.address, view_to_read());
  } catch (const CannotRead& error) {
    skipped = error.what();
    return std::nullopt;
  }

  void set_after(decode::Array array) {
    const std::vector<std::byte>& earlier = before.value().bytes;
    has_changed = !earlier.empty() && std::memcmp(array.bytes.data(), earlier.data(), earlier.size()) != 0;
    after = *has_changed ? std::move(array) : decode::Array();
  }

  void cut_to(const Target& known) {
    target = known;
    if (known.view.dense_bytes() > kMaxReadBytes) {
      skipped = kTooLarge;
      before.reset();
    }
    if (!before) return;
    before = known.view.gather(before->bytes);
    if (has_changed.value_or(false)) set_after(known.view.gather(after.bytes));
  }

  void drop_values() {
    before.reset();
    after = {};
  }
};

std::vector<Reading> readings_of(const Launch& launch) {
  std::vector<Reading> readings;
  std::size_t binding = 0;
  for (const Target& target : targets_of(launch)) {
    auto same = std::ranges::find_if(
        readings, [&](const Reading& each) { return each.target.has_elements_of(target); });
    if (same == readings.end()) {
      same = readings.insert(same, {.target = target,
                                    .is_raw = may_be_output(launch, target),
                                    .skipped = target.buffer.is_freed ? kFreedBuffer : ""});
    }
    same->target.is_inferred = same->target.is_inferred && target.is_inferred;
    same->bindings.push_back(binding++);
  }
  return readings;
}

class PointerValues final : public Part {
 public:
  explicit PointerValues(const TraceState& trace) : files_(trace.values) {}

  void before(WatchedCall& call) override {
    under_way_.erase(call.event.tid);
    const Launch* launch = call.launch_to_read();
    if (launch == nullptr) return;
    std::vector<Reading>& readings = under_way_[call.event.tid] = readings_of(*launch);
    ReadingRoom room;
    // Floats come first, so that other bytes never use up their room.
    for (const bool is_floating : {true, false}) {
      for (Reading& reading : readings) {
        if (reading.target.view.type.is_floating() != is_floating) continue;
        if (reading.skipped.empty()) reading.skipped = room.take(reading.view_to_read().dense_bytes());
        reading.before = reading.read(call.device);
      }
    }
  }

  void after(WatchedCall& call) override { conclude(call, true); }

  // After a fault, the record still shows what the launch was given.
  void miss(WatchedCall& call, const std::string& /*reason*/) override { conclude(call, false); }

  void on_refusal(const WatchedCall& call) override { under_way_.erase(call.event.tid); }

  void on_outputs() override { awaiting_.release_returned(); }
  bool is_holding() const override { return !awaiting_.is_empty(); }
  void finish() override { awaiting_.release_all(); }

 private:
  void conclude(WatchedCall& call, bool can_read) {
    const auto begun = under_way_.extract(call.event.tid);
    if (!begun || call.launches.empty() || call.event.moment < wire::Moment::kEnd) return;
    Launch& launch = call.launches.front();
    std::uint64_t held_bytes = 0;
    for (Reading& reading : begun.mapped()) {
      if (auto array = can_read ? reading.read(call.device) : std::nullopt)
        reading.set_after(std::move(*array));
      if (!reading.is_raw) report(launch, reading);
      held_bytes += reading.held_bytes();
    }
    // The thread is inside the launch, so its operator has not returned since before().
    if (!launch.awaits_outputs()) return;
    awaiting_.add(launch, held_bytes, [this, readings = std::move(begun.mapped())](Launch& held) mutable {
      complete(held, readings);
    });
  }

  void complete(Launch& launch, std::vector<Reading>& readings) const {
    const std::vector<Target> targets = targets_of(launch);
    for (Reading& reading : readings) {
      const Target& known = targets[reading.bindings.front()];
      if (reading.is_raw) {
        reading.cut_to(known);
        report(launch, reading);
        continue;
      }
      // The operator may have resized a tensor that it was given.
      for (const std::size_t binding : reading.bindings) {
        record::Data& data = data_at(launch, binding).value();
        if (data.before) data.inferred = known.is_inferred || !known.has_elements_of(reading.target);
      }
    }
  }

  // Gives the reading's pointers their `data`, and frees its values.
  void report(Launch& launch, Reading& reading) const {
    record::Data data{.skipped = reading.skipped};
    if (reading.before) {
      data.dtype = reading.before->type.name();
      data.shape = reading.before->shape;
      data.whole_range = reading.target.is_whole_range;
      data.inferred = reading.target.is_inferred;
      data.before = describe(*reading.before);
      data.changed = reading.has_changed;
      if (data.changed) data.after = *data.changed ? describe(reading.after) : data.before;
    }
    for (const std::size_t binding : reading.bindings) data_at(launch, binding) = data;
    reading.drop_values();
  }

  record::Statistics describe(const decode::Array& array) const {
    return describe_values(array, array.statistics(), files_);
  }

  static std::optional<record::Data>& data_at(Launch& launch, std::size_t binding) {
    return launch.observe().pointers[launch.bindings[binding].offset].data;
  }

  const collect::SavedFiles& files_;
  std::unordered_map<std::uint32_t, std::vector<Reading>> under_way_;  // By thread.
  AwaitingOutputs awaiting_{kMaxAwaitingBytes};
};

}  // namespace

std::unique_ptr<Part> make_pointer_values(const TraceState& trace) {
  return std::make_unique<PointerValues>(trace);
}

}  // namespace kspy::watch
