#include "watch/scans.h"

#include <bit>

#include "base/system.h"
#include "log/headway.h"
#include "wire/watch.h"

namespace kspy::watch {
namespace {

using wire::Tally;

constexpr std::uint32_t kLeastFilterBits = 8 * wire::kScanAlignment;
constexpr std::uint32_t kMostFilterBits = 1U << 19;
// Of one job. A graph's filters shrink to fit.
constexpr std::uint64_t kMostFilterBytes = wire::kScanMemoryBytes / 6;

// The least magnitudes that are not finite, and that are NaN.
std::optional<std::pair<std::uint64_t, std::uint64_t>> least_bad_of(decode::Scalar format) {
  const auto behind_exponent = [&](unsigned exponent_bits) {
    const std::uint64_t infinity = ((std::uint64_t{1} << exponent_bits) - 1) << (63 - exponent_bits);
    return std::pair(infinity, infinity + (std::uint64_t{1} << (64 - 8 * format.size)));
  };
  switch (format.encoding) {
    case decode::Encoding::kFloat: return behind_exponent(format.size == 2 ? 5 : format.size == 4 ? 8 : 11);
    case decode::Encoding::kBfloat16: return behind_exponent(8);
    case decode::Encoding::kE5m2: return behind_exponent(5);
    case decode::Encoding::kE4m3: return std::pair(behind_exponent(7).first, behind_exponent(7).first);
    default: return std::nullopt;
  }
}

double value_of_order(std::uint64_t order, decode::Scalar format) {
  const std::uint64_t bits = wire::bits_of_order(order) >> (64 - 8 * format.size);
  if (format.size == sizeof(double)) return std::bit_cast<double>(bits);
  return decode::load_float(reinterpret_cast<const std::byte*>(&bits), format);
}

std::uint32_t filter_bits_within(const wire::ScanRegion& region, std::uint32_t most_bits) {
  return std::min(region.filter_bits, most_bits);
}

std::uint32_t device_bytes_of(const wire::ScanJob& header) { return header.bytes + header.filter_bytes; }

}  // namespace

Tallied::Tallied(const Tally& tally, decode::Scalar format)
    : count{tally.sums[Tally::kNans], tally.sums[Tally::kInfinities]},
      fresh{tally.sums[Tally::kNewNans], tally.sums[Tally::kNewInfinities]},
      first{~tally.maxima[Tally::kFirstNan], ~tally.maxima[Tally::kFirstInfinity]},
      first_fresh{~tally.maxima[Tally::kFirstNewNan], ~tally.maxima[Tally::kFirstNewInfinity]},
      replaced_nans(tally.sums[Tally::kReplacedNans]),
      negative_infinities(tally.sums[Tally::kNegativeInfinities]),
      end_of_bad(tally.maxima[Tally::kEndOfBad]),
      checksum(tally.sums[Tally::kChecksum]),
      bad_checksum(tally.sums[Tally::kBadChecksum]) {
  if (tally.maxima[Tally::kGreatest] == 0) return;
  min = value_of_order(~tally.maxima[Tally::kLeast], format);
  max = value_of_order(tally.maxima[Tally::kGreatest], format);
}

std::optional<wire::ScanRegion> scan_region_of(std::uint64_t address, const View& view) {
  const decode::Scalar format = view.type.scalar;
  const auto least = least_bad_of(format);
  if (!least || address % format.size != 0 || view.dense_bytes() == 0 ||
      view.span_bytes() > wire::kMaxRegionBytes)
    return std::nullopt;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> axes;  // Strides in bytes, and sizes.
  axes.reserve(view.shape.size());
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1) axes.emplace_back(view.strides[axis] * view.type.size(), view.shape[axis]);
  }
  std::ranges::sort(axes);

  wire::ScanRegion region{.address = address,
                          .row_bytes = view.type.size(),
                          .sizes = {1, 1, 1, 1},
                          .least_bad = least->first,
                          .least_nan = least->second,
                          .width = static_cast<std::uint8_t>(format.size)};
  std::size_t used = 0;
  std::uint64_t rows = 1;
  for (const auto& [stride, size] : axes) {
    if (stride <= region.row_bytes) {
      region.row_bytes += (size - 1) * stride;
      continue;
    }
    if (size > UINT32_MAX / rows) return std::nullopt;
    rows *= size;
    if (used == 0 || stride != region.strides[used - 1] * region.sizes[used - 1]) {
      if (used == wire::kScanAxes) return std::nullopt;
      region.strides[used++] = stride;
    }
    region.sizes[used - 1] *= static_cast<std::uint32_t>(size);
  }
  return region;
}

void add_filter(wire::ScanRegion& region) {
  const std::uint64_t elements = (region.last_byte() + 1 - region.address) / region.width;
  region.filter_bits = static_cast<std::uint32_t>(std::clamp<std::uint64_t>(
      std::bit_ceil(elements * wire::kFilterClasses), kLeastFilterBits, kMostFilterBits));
}

std::optional<std::uint32_t> ScanQueue::Arena::find(std::uint32_t bytes, std::uint32_t holds) const {
  if (bytes > free_ || (holds > 0 && holds + bytes > free_ - bytes)) return std::nullopt;
  for (std::uint32_t start : {next_, 0U}) {
    for (auto taken = end_by_start_.lower_bound(start);
         taken != end_by_start_.end() && taken->first < start + bytes; ++taken)
      start = taken->second;
    if (bytes <= size_ - start) return start;
  }
  return std::nullopt;
}

void ScanQueue::Arena::take(std::uint32_t start, std::uint32_t bytes) {
  next_ = end_by_start_[start] = start + bytes;
  free_ -= bytes;
}

void ScanQueue::Arena::release(std::uint32_t start) {
  free_ += end_by_start_.extract(start).mapped() - start;
  // The start is still in the processor's cache.
  if (end_by_start_.empty()) next_ = 0;
}

bool ScanQueue::is_stuck(const LaneId& id) const {
  const auto lane = lanes_.find(id);
  return lane != lanes_.end() && now_ns() - lane->second.moved_ns > wire::kWaitLimit;
}

bool ScanQueue::reserve(Job& job) {
  const auto own = lanes_.find(job.lane);
  const bool has_jobs = own != lanes_.end();
  const auto in_pinned = pinned_.find(job.header.bytes, has_jobs ? own->second.pinned_bytes : 0);
  const auto on_device = device_.find(device_bytes_of(job.header), has_jobs ? own->second.device_bytes : 0);
  if (!in_pinned || !on_device) return false;
  pinned_.take(job.offset = *in_pinned, job.header.bytes);
  device_.take(job.header.device_offset = *on_device, device_bytes_of(job.header));
  return true;
}

bool ScanQueue::await_room(Job& job) {
  constexpr std::int64_t kLookEvery = kMillisecond / 20;
  const auto is_moving = [&](const auto& lane) { return !is_stuck(lane.first); };
  for (const std::int64_t start = now_ns();; sleep_for(kLookEvery)) {
    harvest();
    if (reserve(job)) return true;
    if (is_stuck(job.lane) || std::ranges::none_of(lanes_, is_moving) || now_ns() - start > wire::kWaitLimit)
      return false;
    ++log::Headway::of_thread()->pieces;
  }
}

wire::ScanRegion* ScanQueue::regions_of(const Job& job) const {
  return reinterpret_cast<wire::ScanRegion*>(area_.scans.data() + job.offset +
                                             wire::ScanJob::regions_offset(job.header.steps));
}

std::shared_ptr<const ScanQueue::Job> ScanQueue::submit(
    const wire::Call& call, std::span<const std::span<const wire::ScanRegion>> steps) {
  const auto regions = steps | std::views::join;
  const auto count = static_cast<std::uint64_t>(std::ranges::distance(regions));
  const auto step_count = static_cast<std::uint32_t>(steps.size());
  const std::uint64_t bytes = wire::ScanJob::regions_offset(step_count) + count * sizeof(wire::ScanRegion);
  if (bytes > sizeof area_.scans) return nullptr;
  std::uint32_t most_bits = 2 * kMostFilterBits;
  std::uint64_t filter_bytes = 0;
  do {
    most_bits /= 2;
    filter_bytes = 0;
    for (const wire::ScanRegion& region : regions) filter_bytes += filter_bits_within(region, most_bits) / 8;
  } while (filter_bytes > kMostFilterBytes);

  const auto job =
      std::make_shared<Job>(Job{.lane = {call.stream, call.tid},
                                .header = {.state = wire::ScanState::kPlanned,
                                           .steps = step_count,
                                           .bytes = static_cast<std::uint32_t>(bytes),
                                           .filter_bytes = static_cast<std::uint32_t>(filter_bytes)}});
  if (!reserve(*job) && !await_room(*job)) return nullptr;
  Lane& lane = lanes_[job->lane];
  if (lane.jobs.empty()) lane.moved_ns = now_ns();
  lane.jobs.push_back(job);
  lane.pinned_bytes += job->header.bytes;
  lane.device_bytes += device_bytes_of(job->header);

  auto* firsts =
      reinterpret_cast<std::uint32_t*>(new (&area_.scans[job->offset]) wire::ScanJob(job->header) + 1);
  std::uint32_t index = 0, filter_offset = job->header.bytes;
  for (const std::span<const wire::ScanRegion> step : steps) {
    *firsts++ = index;
    for (const wire::ScanRegion& planned : step) {
      wire::ScanRegion& region = regions_of(*job)[index++] = planned;
      region.filter_bits = filter_bits_within(planned, most_bits);
      region.filter_offset = std::exchange(filter_offset, filter_offset + region.filter_bits / 8);
    }
  }
  *firsts = index;
  return job;
}

// False if the job has not finished.
bool ScanQueue::take_results(Job& job) const {
  auto& header = *reinterpret_cast<wire::ScanJob*>(&area_.scans[job.offset]);
  job.state = std::atomic_ref(header.state).load(std::memory_order_acquire);
  if (job.state != wire::ScanState::kDone) return job.state != wire::ScanState::kPlanned;
  const std::size_t count =
      (job.header.bytes - wire::ScanJob::regions_offset(job.header.steps)) / sizeof(wire::ScanRegion);
  job.results.reserve(count);
  for (const wire::ScanRegion& region : std::span(regions_of(job), count))
    job.results.push_back({region.before, region.after, region.is_unreadable});
  return true;
}

void ScanQueue::harvest() {
  for (auto& [id, lane] : lanes_) {
    for (; !lane.jobs.empty() && take_results(*lane.jobs.front()); lane.jobs.pop_front()) {
      const Job& job = *lane.jobs.front();
      pinned_.release(job.offset);
      device_.release(job.header.device_offset);
      lane.pinned_bytes -= job.header.bytes;
      lane.device_bytes -= device_bytes_of(job.header);
      lane.moved_ns = now_ns();
    }
  }
  std::erase_if(lanes_, [](const auto& each) { return each.second.jobs.empty(); });
}

}  // namespace kspy::watch
