#include "replay/opening.h"

#include "binary/kernel_query.h"
#include "binary/mapped_file.h"
#include "log/content_store.h"
#include "replay/address_space.h"

namespace kspy::replay {
namespace {

void require_replayable(const Captured& capture, const CaptureOptions& options) {
  if (!capture.obstacles.empty())
    throw cannot_replay(options, fmt::to_string(fmt::join(capture.obstacles, "; ")));
  const std::vector<const Step*> steps = capture.all<Step>();
  // A fault ends a capture, which then has all that there was.
  const bool ends_in_fault = !steps.empty() && !steps.back()->fault.empty();
  if (!capture.cut.empty() && !options.is_partial && !ends_in_fault) {
    throw std::runtime_error(
        fmt::format("{} was cut short: {}. --partial replays what it has", options.folder, capture.cut));
  }
  if (steps.empty()) throw std::runtime_error(options.folder + " holds no launch to replay");
}

// Anything else would be written to, or read from, memory that is not the replay's.
void require_within_regions(const Captured& capture) {
  std::vector<ByteRange> regions;
  for (const record::Region* region : capture.all<record::Region>()) regions.push_back(region->bytes());
  const auto require = [held = Cover(std::move(regions), 1)](const ByteRange& range) {
    if (held.contains(range)) return;
    throw std::runtime_error(
        fmt::format("the capture is damaged: it uses memory at {:#x} that it does not hold", range.address));
  };
  for (const record::Piece* piece : capture.pieces()) require(piece->bytes());
  for (const Step* step : capture.all<Step>()) {
    for (const Operation& operation : step->operations) {
      if (operation.is_launch() || operation.is_upload()) continue;
      require(extent_of(operation, *operation.destination));
      if (operation.source) require(extent_of(operation, *operation.source));
    }
    for (const Result& result : expected_of(*step)) require(result.bytes());
  }
}

}  // namespace

std::vector<Result> expected_of(const Step& step) {
  std::vector<Result> all = step.results;
  all.insert(all.end(), step.checks.begin(), step.checks.end());
  return all;
}

std::runtime_error cannot_replay(const CaptureOptions& options, const std::string& cause) {
  return std::runtime_error(
      fmt::format("{} cannot be replayed: {}. Leave such launches out with --exclude, --kernel or --seq",
                  options.folder, cause));
}

Captured open_capture(const CaptureOptions& options) {
  Captured capture = Captured::read(options.folder, options.process);
  require_replayable(capture, options);
  require_within_regions(capture);
  return capture;
}

void require_intact(const Captured& capture, const CaptureOptions& options, binary::Bytes memory_file) {
  if (options.is_edited) return;
  const auto damage = [](const std::string& what) {
    return std::runtime_error("the capture is damaged: " + what +
                              " does not have its hash. If you changed it on purpose, add --edited");
  };
  const Progress progress("checking the capture");
  // Pieces that are alike share their bytes.
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::string> hashes;
  for (const record::Piece* piece : capture.pieces()) {
    Progress::advance(1);
    if (!piece->at) continue;
    std::string& hash = hashes[{*piece->at, piece->size}];
    if (hash.empty()) hash = log::content_hash(memory_file.subspan(*piece->at, piece->size));
    if (hash != piece->hash)
      throw damage(fmt::format("the data at byte {} of {}", *piece->at, capture.memory_file.string()));
  }
  std::set<std::filesystem::path> images;
  for (const auto& [id, code] : capture.kernels) {
    if (!code.image.empty() && images.insert(code.image).second &&
        log::content_hash(binary::MappedFile(code.image).bytes()) != code.image.stem())
      throw damage(code.image);
  }
}

const Operation* blamed_in(const Captured& capture, const Step& step) {
  if (step.fault.empty() || !capture.blamed) return nullptr;
  const auto found = std::ranges::find(step.operations, capture.blamed, &Operation::seq);
  return found != step.operations.end() && found->is_launch() ? &*found : nullptr;
}

std::vector<const Operation*> selected_launches(const Captured& capture, const CaptureOptions& options) {
  std::vector<const Operation*> launches = capture.launches();
  if (launches.empty()) throw std::runtime_error(options.folder + " holds no launch");
  const std::string held =
      fmt::format("Its launches are from {} to {}", *launches.front()->seq, *launches.back()->seq);
  if (options.seq)
    std::erase_if(launches, [&](const Operation* launch) { return launch->seq != options.seq; });
  if (launches.empty())
    throw std::runtime_error(
        fmt::format("{} does not hold launch {}. {}", options.folder, *options.seq, held));
  if (options.kernel.empty()) return launches;
  const auto symbol_of = [&](const Operation* launch) -> std::string_view {
    return capture.kernels.at(*launch->kernel_id).symbol;
  };
  std::vector<std::string_view> symbols(launches.size());
  std::ranges::transform(launches, symbols.begin(), symbol_of);
  const std::string chosen = binary::KernelQuery(options.kernel).choose(symbols, options.folder);
  std::erase_if(launches, [&](const Operation* launch) { return symbol_of(launch) != chosen; });
  return launches;
}

}  // namespace kspy::replay
