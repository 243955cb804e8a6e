// Collects each process's capture records, and refuses whatever would take a replay out of bounds.
#include "record/captured.h"

#include <fmt/format.h>

#include <bit>
#include <charconv>
#include <set>

#include "base/text.h"
#include "binary/mapped_file.h"
#include "log/content_store.h"
#include "log/line_reader.h"
#include "record/attributes.h"
#include "record/reader.h"

namespace kspy::record {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kMaxSize = std::uint64_t{1} << 40;
constexpr Address kAddressLimit{std::uint64_t{1} << 57};
constexpr std::uint64_t kMaxPackedBytes = 65536;
constexpr std::size_t kMaxParamBytes = 33 * 1024;
constexpr std::size_t kMaxBlindSpotsListed = 5;

std::runtime_error damaged(const std::string& how) {
  return std::runtime_error("the capture is damaged: " + how);
}

bool is_packed(const Piece& piece) { return piece.rows.has_value(); }

// Each has its hash, even if it is zeros. If the whole is damaged, they get its hash, which none of them has.
std::vector<Piece> rows_of(const Piece& whole, binary::Bytes memory_file) {
  const std::vector<std::byte> zeros(whole.at ? 0 : whole.size);
  const binary::Bytes bytes = whole.at ? memory_file.subspan(*whole.at, whole.size) : binary::Bytes(zeros);
  const bool is_intact = !whole.at || log::content_hash(bytes) == whole.hash;
  const std::uint64_t size = whole.size / *whole.rows;
  std::vector<Piece> rows(*whole.rows);
  for (std::uint64_t row = 0; row < rows.size(); ++row) {
    rows[row] = {{Address(whole.bytes().address + row * *whole.pitch), size},
                 whole.at ? std::optional(*whole.at + row * size) : std::nullopt,
                 is_intact ? log::content_hash(bytes.subspan(row * size, size)) : whole.hash};
  }
  return rows;
}

void unpack_rows(Captured& capture) {
  const binary::MappedFile file(capture.memory_file);
  for (Captured::Event& event : capture.events) {
    if (auto* contents = std::get_if<Contents>(&event)) {
      for (const Piece& piece : std::exchange(contents->pieces, {}))
        std::ranges::move(is_packed(piece) ? rows_of(piece, file.bytes()) : std::vector{piece},
                          std::back_inserter(contents->pieces));
    }
    auto* step = std::get_if<Step>(&event);
    if (step == nullptr) continue;
    for (Result& result : std::exchange(step->results, {})) {
      if (!result.pieces || std::ranges::none_of(*result.pieces, is_packed)) {
        step->results.push_back(std::move(result));
        continue;
      }
      for (const Piece& row : rows_of(result.pieces->front(), file.bytes()))
        step->results.push_back({{row.address, row.size}, row.hash, {{row}}});
    }
  }
}

// What the log says of one process.
class CapturedProcess {
 public:
  explicit CapturedProcess(const Reader& reader) : reader_(reader) {}

  std::string pid;  // Empty if the process has no capture.

  void take(const Record& record) {
    if (const auto* launch = record.as<Launch>()) {
      if (launch->seq && (launch->status == "ok" || launch->status == "unfinished"))
        launched_.insert(*launch->seq);
    } else if (const auto* kernel = record.as<Kernel>()) {
      capture_.kernels[kernel->id] = {kernel->symbol, kernel->architecture,
                                      kernel->cubin.empty() ? kernel->ptx : kernel->cubin};
    } else if (const auto* opening = record.as<Capture>()) {
      if (opening->format > kCaptureFormat) reader_.fail("the capture is of a newer format. Upgrade kspy");
      capture_.memory_file = opening->file;
      if (!opening->file.empty()) pid = std::to_string(opening->pid);
    } else if (const auto* region = record.as<Region>()) {
      check(add(*region));
    } else if (const auto* contents = record.as<Contents>()) {
      check(add(*contents).pieces);
    } else if (const auto* step = record.as<Step>()) {
      complete(add(*step));
    } else if (const auto* obstacle = record.as<Obstacle>()) {
      capture_.obstacles.push_back(obstacle->message);
    } else {
      take_ending_or_loss(record);
    }
  }

  void add_blind_spot(const std::string& message) {
    if (blind_spots_.size() < kMaxBlindSpotsListed && blind_spots_.insert(message).second)
      capture_.missing.push_back("the launches in a blind spot: " + message);
  }

  Captured finish(const fs::path& folder) {
    if (!has_ended_ && capture_.cut.empty()) capture_.cut = "its log has no end";
    capture_.memory_file = log::file_within(folder, capture_.memory_file.native());
    for (auto& [id, code] : capture_.kernels) {
      if (!code.image.empty()) code.image = log::file_within(folder, code.image.native());
    }
    check_count();
    const std::uint64_t file_size = fs::file_size(capture_.memory_file);
    for (const Piece* piece : capture_.pieces()) {
      if (piece->at && *piece->at + piece->size > file_size)
        throw damaged(capture_.memory_file.string() + " is cut short");
    }
    check_launches();
    if (packed_rows_ > 0) unpack_rows(capture_);
    return std::move(capture_);
  }

 private:
  template <typename Kind>
  Kind& add(const Kind& record) {
    Kind& kept = std::get<Kind>(capture_.events.emplace_back(record));
    static_cast<Record&>(kept) = {.type = Kind::kType};  // The reader reuses the text of the other fields.
    return kept;
  }

  template <auto Member>
  void require(bool is_valid) const {
    constexpr std::string_view kField = []<typename Value, typename Owner>(Value Owner::*) consteval {
      return name_of<Owner>(Member);
    }(Member);
    if (!is_valid) reader_.fail_for_lack_of(kField);
  }

  template <auto... Members>
  void require_all(const Operation& operation) const {
    (require<Members>((operation.*Members).has_value()), ...);
  }

  void check(const Range& range) const {
    require<&Range::address>(range.address < kAddressLimit);
    require<&Range::size>(range.size <= kMaxSize);
  }

  void check(const std::vector<Piece>& pieces) {
    for (const Piece& piece : pieces) {
      check(piece);
      require<&Piece::at>(piece.at <= kMaxSize);
      if (!piece.rows) continue;
      require<&Piece::rows>(piece.rows > 0U && piece.rows <= piece.size && piece.size % *piece.rows == 0 &&
                            piece.size <= kMaxPackedBytes && *piece.rows <= kMaxPackedRows - packed_rows_);
      require<&Piece::pitch>(piece.pitch >= piece.size / *piece.rows && piece.pitch <= UINT32_MAX);
      packed_rows_ += *piece.rows;
    }
  }

  void check_launch(const Operation& launch) const {
    require_all<&Operation::seq, &Operation::kernel_id, &Operation::module, &Operation::grid,
                &Operation::block, &Operation::shared_bytes, &Operation::attributes, &Operation::hex>(launch);
    require<&Operation::hex>(launch.hex->size() % 2 == 0 && launch.hex->size() <= 2 * kMaxParamBytes &&
                             launch.hex->find_first_not_of("0123456789abcdefABCDEF") == std::string::npos);
    std::string_view misfit;
    if (launch.launch_attributes) cuda_attributes_of(*launch.launch_attributes, &misfit);
    if (!misfit.empty()) reader_.fail_for_lack_of(misfit);
  }

  void complete(Side& side) const {
    side.pitch = side.pitch.value_or(0);
    side.slice_pitch = side.slice_pitch.value_or(0);
    require<&Pointer::value>(side.value < kAddressLimit);
    require<&Side::pitch>(side.pitch <= UINT32_MAX);
    require<&Side::slice_pitch>(side.slice_pitch <= kMaxSize);
  }

  void complete_transfer(Operation& transfer) const {
    require_all<&Transfer::destination, &Transfer::size>(transfer);
    complete(*transfer.destination);
    transfer.rows = transfer.rows.value_or(1);
    transfer.slices = transfer.slices.value_or(1);
    require<&Transfer::size>(transfer.size <= kMaxSize);
    require<&Transfer::slices>(transfer.slices <= std::uint64_t{UINT16_MAX});
    require<&Transfer::rows>(transfer.rows > 0U && transfer.rows <= UINT32_MAX && transfer.slices > 0U);
    if (transfer.kind == Operation::kCopy) {
      require_all<&Transfer::source>(transfer);
      complete(*transfer.source);
      transfer.element_size = 1;
    } else {
      require<&Operation::kind>(transfer.kind == Operation::kMemset);
      require_all<&Transfer::value, &Transfer::element_size>(transfer);
      require<&Transfer::element_size>(transfer.element_size <= 4U &&
                                       std::has_single_bit(*transfer.element_size));
      transfer.source.reset();
    }
  }

  void complete(Step& step) {
    for (Operation& operation : step.operations) {
      if (operation.is_launch()) {
        check_launch(operation);
      } else if (operation.is_upload()) {
        require_all<&Operation::pieces>(operation);
        check(*operation.pieces);
        require<&Operation::pieces>(std::ranges::none_of(*operation.pieces, is_packed));
      } else {
        complete_transfer(operation);
      }
    }
    for (const Range& buffer : step.buffers) check(buffer);
    for (const Result& result : step.results) {
      check(result);
      if (!result.pieces) continue;
      check(*result.pieces);
      require<&Result::pieces>(result.pieces->size() == 1 || std::ranges::none_of(*result.pieces, is_packed));
    }
    for (const Result& result : step.checks) check(result);
  }

  void take_ending_or_loss(const Record& record) {
    if (const auto* cut = record.as<CaptureCut>()) {
      capture_.cut = cut->message;
    } else if (const auto* finding = record.as<Finding>(); finding != nullptr && finding->kind == "fault") {
      capture_.blamed = finding->seq;
    } else if (const auto* whole = record.as<CaptureEnd>()) {
      event_count_ = whole->count;
    } else if (const auto* gap = record.as<Gap>(); gap != nullptr && !events_before_gap_) {
      events_before_gap_ = capture_.events.size();
      capture_.missing.push_back("the launches in a gap of the log: " + gap->reason);
    } else if (const auto* spot = record.as<BlindSpot>(); spot != nullptr && spot->kind != "device_launch") {
      // A kernel's children run in the replay too, and their writes are among its results.
      add_blind_spot(spot->message);
    } else if (const auto* end = record.as<End>()) {
      has_ended_ = true;
      const bool lost_only_launches = events_before_gap_ && event_count_ == capture_.events.size() &&
                                      (end->reason == "exit" || end->reason == "gone");
      if (capture_.cut.empty() && !end->complete && !lost_only_launches)
        capture_.cut = "its log is incomplete (" + end->reason + ")";
    }
  }

  // A step cannot be replayed without all that came before it, so a gap that may have taken any ends the
  // capture.
  void check_count() {
    if (event_count_ == capture_.events.size()) return;
    if (events_before_gap_) {
      capture_.events.resize(*events_before_gap_);
      if (capture_.cut.empty()) capture_.cut = "its log has a gap";
    } else if (event_count_ || capture_.cut.empty()) {
      throw damaged("lines are missing from its log, or have been added");
    }
  }

  void check_launches() {
    std::set<std::string> without_code;
    for (const Operation* launch : capture_.launches()) {
      launched_.erase(*launch->seq);
      const auto kernel = capture_.kernels.find(*launch->kernel_id);
      // A kernel record has no symbol if the driver refused a handle, and then no step has its launch.
      if (kernel == capture_.kernels.end() || kernel->second.symbol.empty())
        throw damaged(fmt::format("launch {} has no kernel record", *launch->seq));
      if (kernel->second.image.empty()) without_code.insert(kernel->second.symbol);
    }
    for (const std::string& symbol : without_code)
      capture_.obstacles.push_back("the code of " + symbol + " was not saved");
    if (launched_.empty() || !capture_.cut.empty()) return;
    capture_.missing.push_back(fmt::format("{} that the log has and the capture lacks, from seq {}",
                                           counted(launched_.size(), "launch", "launches"),
                                           *launched_.begin()));
  }

  const Reader& reader_;
  Captured capture_;  // Its paths are as the records give them, until finish().
  bool has_ended_ = false;
  std::uint64_t packed_rows_ = 0;
  std::optional<std::uint64_t> event_count_;
  std::optional<std::size_t> events_before_gap_;
  std::set<std::uint64_t> launched_;  // The `seq` of each launch that may have run.
  std::set<std::string> blind_spots_;
};

}  // namespace

Captured Captured::read(const fs::path& folder, const std::string& process) {
  if (!fs::exists(folder / "log.jsonl"))
    throw std::runtime_error(
        folder.string() +
        " is not a capture: it is no folder with a log.jsonl. kspy run --capture DIR makes one");
  Reader reader(log::file_within(folder, "log.jsonl"), {.skips_arguments = true, .is_strict = true});
  std::map<std::string, CapturedProcess> processes;
  std::string untraced;  // It may have written memory that the captured process shares.
  while (const Record* record = reader.next()) {
    if (const auto* spot = record->as<BlindSpot>(); spot != nullptr && spot->kind == "untraced_process")
      untraced = spot->message;
    if (record->process.empty()) reader.fail_for_lack_of(name_of<Record>(&Record::process));
    processes.try_emplace(std::string(record->process), reader).first->second.take(*record);
  }

  // A pid can be that of several processes: it outlasts an exec, and other machines have it too.
  std::vector<CapturedProcess*> fitting;
  std::vector<std::string> choices;
  for (auto& [id, each] : processes) {
    if (each.pid.empty()) continue;
    if (process.empty() || process == id || process == each.pid) fitting.push_back(&each);
    choices.push_back(fmt::format("{} (pid {})", id, each.pid));
  }
  if (choices.empty()) throw std::runtime_error(folder.string() + " holds no captured launch");
  if (fitting.size() != 1) {
    throw std::runtime_error(fmt::format("choose one of the processes in {} with --process: {}",
                                         folder.string(), fmt::join(choices, ", ")));
  }
  if (!untraced.empty()) fitting.front()->add_blind_spot(untraced);
  return fitting.front()->finish(folder);
}

std::vector<const Operation*> Captured::launches() const {
  std::vector<const Operation*> found;
  for (const Step* step : all<Step>()) {
    for (const Operation& operation : step->operations) {
      if (operation.is_launch()) found.push_back(&operation);
    }
  }
  return found;
}

std::vector<const Piece*> Captured::pieces(const Step* end) const {
  std::vector<const Piece*> found;
  const auto add = [&](const std::vector<Piece>& pieces) {
    for (const Piece& piece : pieces) found.push_back(&piece);
  };
  for (const Event& event : events) {
    if (const auto* contents = std::get_if<Contents>(&event)) add(contents->pieces);
    const auto* step = std::get_if<Step>(&event);
    if (step == nullptr) continue;
    if (step == end) break;
    for (const Operation& operation : step->operations) {
      if (operation.is_upload()) add(*operation.pieces);
    }
    for (const Result& result : step->results) {
      if (result.pieces) add(*result.pieces);
    }
  }
  return found;
}

std::vector<std::byte> params_of(const Operation& launch) {
  std::vector<std::byte> bytes(launch.hex->size() / 2);
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    const char* digits = launch.hex->data() + 2 * index;
    std::from_chars(digits, digits + 2, reinterpret_cast<std::uint8_t&>(bytes[index]), 16);
  }
  return bytes;
}

ByteRange extent_of(const Operation& transfer, const Side& side) {
  return {side.address(),
          (*transfer.slices - 1) * *side.slice_pitch + (*transfer.rows - 1) * *side.pitch + *transfer.size};
}

}  // namespace kspy::record
