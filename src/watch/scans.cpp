#include "watch/scans.h"

#include <bit>
#include <numeric>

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

wire::ScanJob& ScanQueue::header_of(const Job& job) const {
  return *reinterpret_cast<wire::ScanJob*>(&area_.scans[job.offset]);
}

std::span<wire::ScanRegion> ScanQueue::regions_of(const Job& job) const {
  const std::uint32_t start = wire::ScanJob::regions_offset(job.header.steps);
  return {reinterpret_cast<wire::ScanRegion*>(area_.scans.data() + job.offset + start),
          (job.header.bytes - start) / sizeof(wire::ScanRegion)};
}

std::shared_ptr<const ScanQueue::Job> ScanQueue::submit(const wire::Call& call, const ScanRequest& request) {
  auto regions = request.pieces | std::views::transform(&ScanRequest::Piece::regions) | std::views::join;
  const auto step_count = static_cast<std::uint32_t>(request.steps);
  std::uint64_t bytes = wire::ScanJob::regions_offset(step_count), copied_bytes = 0;
  for (const wire::ScanRegion& region : regions) {
    bytes += sizeof region;
    copied_bytes += region.copied_bytes();
  }
  if (bytes > sizeof area_.scans || bytes + copied_bytes > wire::kScanMemoryBytes) return nullptr;
  std::uint32_t most_bits = 2 * kMostFilterBits;
  std::uint64_t filter_bytes = 0;
  do {
    most_bits /= 2;
    filter_bytes = 0;
    for (const wire::ScanRegion& region : regions) filter_bytes += filter_bits_within(region, most_bits) / 8;
  } while (filter_bytes > kMostFilterBytes);

  const auto job = std::make_shared<Job>(
      Job{.lane = {call.stream, call.tid},
          .header = {.state = wire::ScanState::kPlanned,
                     .steps = step_count,
                     .bytes = static_cast<std::uint32_t>(bytes),
                     .filter_bytes = static_cast<std::uint32_t>(filter_bytes + copied_bytes)}});
  if (!reserve(*job) && !await_room(*job)) return nullptr;
  Lane& lane = lanes_[job->lane];
  if (lane.jobs.empty()) lane.moved_ns = now_ns();
  lane.jobs.push_back(job);
  lane.pinned_bytes += job->header.bytes;
  lane.device_bytes += device_bytes_of(job->header);
  write(*job, request, most_bits);
  return job;
}

void ScanQueue::write(Job& job, const ScanRequest& request, std::uint32_t most_bits) const {
  std::vector<std::uint32_t> next(request.steps + 1);  // Each step's next region.
  for (const auto& [step, regions] : request.pieces)
    next[step + 1] += static_cast<std::uint32_t>(regions.size());
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next,
                    reinterpret_cast<std::uint32_t*>(new (&header_of(job)) wire::ScanJob(job.header) + 1));
  std::uint32_t filter_offset = job.header.bytes;
  job.pieces.reserve(request.pieces.size());
  for (const auto& [step, regions] : request.pieces) {
    job.pieces.emplace_back(next[step], static_cast<std::uint32_t>(regions.size()));
    for (const wire::ScanRegion& planned : regions) {
      wire::ScanRegion& region = regions_of(job)[next[step]++] = planned;
      region.filter_bits = filter_bits_within(planned, most_bits);
      region.filter_offset = filter_offset;
      filter_offset += region.filter_bits / 8 + static_cast<std::uint32_t>(planned.copied_bytes());
    }
  }
}

// False if the job has not finished.
bool ScanQueue::take_results(Job& job) const {
  job.state = std::atomic_ref(header_of(job).state).load(std::memory_order_acquire);
  if (job.state == wire::ScanState::kDone && job.is_revoked) job.state = wire::ScanState::kNotScanned;
  if (job.state != wire::ScanState::kDone) return job.state != wire::ScanState::kPlanned;
  job.has_branches = header_of(job).has_branches;
  job.results.reserve(regions_of(job).size());
  for (const wire::ScanRegion& region : regions_of(job))
    job.results.push_back({region.before, region.after, region.is_unreadable});
  return true;
}

void ScanQueue::harvest() {
  for (auto& [id, lane] : lanes_) {
    for (; !lane.jobs.empty() && take_results(*lane.jobs.front()); lane.jobs.pop_front()) {
      const Job& job = *lane.jobs.front();
      pinned_.release(job.offset);
      if (!job.keeps_room) device_.release(job.header.device_offset);
      lane.pinned_bytes -= job.header.bytes;
      lane.device_bytes -= device_bytes_of(job.header);
      lane.moved_ns = now_ns();
    }
  }
  std::erase_if(lanes_, [](const auto& each) { return each.second.jobs.empty(); });
  // The start is still in the processor's cache.
  if (!lanes_.empty()) return;
  pinned_.rewind();
  device_.rewind();
}

void ScanQueue::note_free(ByteRange freed) {
  // A guard can lie in the bytes by which an allocation was rounded up.
  freed.size = round_up(freed.end(), wire::kAllocationGrain) - freed.address;
  const auto is_freed = [&](const wire::ScanRegion& region) {
    return region.address < freed.end() && region.last_byte() >= freed.address;
  };
  harvest();
  for (const auto& [id, lane] : lanes_) {
    for (const std::shared_ptr<Job>& job : lane.jobs)
      job->is_in_way = job->is_in_way || std::ranges::any_of(regions_of(*job), is_freed);
  }
}

std::vector<ScanQueue::Job*> ScanQueue::in_way_of_free(const LaneId& ordered) {
  harvest();
  std::vector<Job*> found;
  for (const auto& [id, lane] : lanes_) {
    for (const std::shared_ptr<Job>& job : lane.jobs) {
      if (job->is_in_way && !job->is_revoked && id != ordered) found.push_back(job.get());
    }
  }
  return found;
}

void ScanQueue::revoke(Job& job) {
  job.is_revoked = true;
  std::atomic_ref(header_of(job).is_revoked).store(1);
}

}  // namespace kspy::watch
