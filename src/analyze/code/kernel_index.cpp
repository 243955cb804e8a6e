// Tells a log from a file of code, indexes its kernels, and chooses among their variants.
#include "analyze/code/kernel_index.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/files.h"
#include "base/messages.h"
#include "base/parallel.h"
#include "base/text.h"
#include "log/line_reader.h"
#include "record/reader.h"
#include "record/writer.h"

namespace kspy::analyze {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kPeekBytes = 65536;
constexpr std::string_view kZipMagic = "PK\3\4";

// Sorted, so that a listing does not depend on how the file was linked.
using ImagesBySymbol = std::map<std::string, std::vector<KernelImage>>;

// Such a start saves a search of the whole log for code. The forms that the log reader refuses count too,
// since the reader says what to do about each.
bool starts_like_a_log(std::string_view start) {
  if (start.starts_with(kZipMagic)) return false;  // A zip file is more likely a wheel.
  if (log::starts_like_zstd(start) || log::advice_on_form(start)) return true;
  const std::size_t first = start.find_first_not_of(std::string_view(" \t\r\n\xEF\xBB\xBF\0", 8));
  if (first == std::string_view::npos || start[first] == '{' || start[first] == '[') return true;
  // A program's own text can come first.
  return start.find('\0') == std::string_view::npos &&
         binary::has_text(start, std::string(record::key<&record::Record::process>) + '"');
}

// For a file with no code in it, the reader has the last word: it finds records behind any junk.
bool reads_as_a_log(const std::string& from, std::string_view bytes) try {
  // A program or an archive, such as kspy's own, may quote a record.
  if (bytes.starts_with(ELFMAG) || bytes.starts_with("!<")) return false;
  if (from == "-") lseek(STDIN_FILENO, 0, SEEK_SET);
  record::Reader(from, {.is_raw = true, .is_quiet = true}).next();
  if (from == "-") lseek(STDIN_FILENO, 0, SEEK_SET);
  return true;
} catch (const std::runtime_error&) {
  return false;
}

// Leaves the bytes in stdin, so that a log can still be read as a stream. Empty for a terminal.
std::string peek_at_stdin() {
  std::string start(kPeekBytes, '\0');
  ssize_t size = pread(STDIN_FILENO, start.data(), start.size(), 0);
  if (std::array<int, 2> copy{}; size < 0 && pipe(copy.data()) == 0) {
    size = tee(STDIN_FILENO, copy[1], start.size(), 0);
    if (size > 0) size = read(copy[0], start.data(), start.size());
    std::ranges::for_each(copy, close);
  }
  return start.substr(0, static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
}

// The copy then takes the place of stdin, in case it turns out to be a log.
const binary::MappedFile& map_stdin(MappedFiles& files) {
  constexpr std::uint64_t kMaxBytes = std::uint64_t{2} << 30;
  const Fd copy = temporary_file();
  std::array<char, 65536> block{};
  std::uint64_t size = 0;
  while (const std::size_t count = std::fread(block.data(), 1, block.size(), stdin)) {
    size += count;
    if (size > kMaxBytes) throw std::runtime_error("stdin has over 2 GiB of code. Name the file instead");
    if (!write_all(copy.get(), {block.data(), count}))
      throw system_failure("cannot copy stdin to a temporary file");
  }
  dup2(copy.get(), STDIN_FILENO);
  return files.try_emplace("-", copy.get(), 0, size).first->second;
}

// Null if `from` is plainly a log or a capture.
const binary::MappedFile* map_code(const std::string& from, MappedFiles& files) {
  if (from == "-") return starts_like_a_log(peek_at_stdin()) ? nullptr : &map_stdin(files);
  if (fs::is_directory(from) && !fs::exists(from + "/log.jsonl")) {
    throw std::runtime_error(from +
                             " is a folder, and not a capture: it has no log.jsonl. A build folder needs a "
                             "compile_commands.json or a build.ninja");
  }
  if (!fs::is_regular_file(from)) return nullptr;
  const binary::MappedFile& file = files.try_emplace(from, from).first->second;
  if (file.bytes().empty()) throw std::runtime_error(from + " is empty");
  return starts_like_a_log(binary::as_text(file.bytes()).substr(0, kPeekBytes)) ? nullptr : &file;
}

std::vector<std::string> unread_kinds(std::span<const binary::FoundImage> images) {
  std::set<std::string> kinds;
  for (const binary::FoundImage& image : images) {
    for (const binary::FatbinEntry& entry : image.entries) {
      if (!entry.is_readable()) kinds.insert(entry.kind_name());
    }
  }
  return {kinds.begin(), kinds.end()};
}

std::string why_no_kernels(std::string_view bytes, std::span<const binary::FoundImage> images) {
  if (bytes.starts_with("!<thin>"))
    return "is a thin archive, which only names its objects. Name one of those";
  if (bytes.starts_with(kZipMagic))
    return "is a zip file, such as a wheel. Unpack it, and name a library in it";
  if (std::ranges::all_of(images, [](const auto& image) { return image.entries.empty(); }))
    return "holds no CUDA code: it is not PTX or a log, and has no fatbin or cubin in it";
  const std::vector<std::string> kinds = unread_kinds(images);
  if (kinds.empty()) return "holds CUDA code, but no kernels";
  const bool is_lto = binary::is_among(binary::FatbinEntry{binary::CodeKind::kLtoIr}.kind_name(), kinds);
  return fmt::format("has kernels only as {}, if at all, which cannot be read{}", fmt::join(kinds, " or "),
                     is_lto ? ". Name the linked program" : "");
}

// Also sets the index's `damage` and `unread`. Empty if `from` is a log or a capture.
ImagesBySymbol images_of_file(const std::string& from, bool with_packed_cubins, KernelIndex& index) {
  const binary::MappedFile* file = map_code(from, index.files);
  if (file == nullptr) return {};
  const TickingProgress progress("scanning " + index.name);
  auto [found, damage] = binary::scan_file(*file, with_packed_cubins);
  if (found.empty() && reads_as_a_log(from, binary::as_text(file->bytes()))) return {};
  ImagesBySymbol by_symbol;
  for (binary::FoundImage& image : found) {
    const std::string place = fmt::format("{} at byte {}", index.name, image.offset);
    const std::vector<std::string> unread = unread_kinds({&image, 1});
    for (const std::string& reason : image.damage)
      damage.push_back(fmt::format("the code at byte {}: {}", image.offset, reason));
    for (Variant& kernel : std::exchange(image.kernels, {})) {
      std::vector<KernelImage>& images = by_symbol[kernel.symbol];
      if (images.empty() || images.back().place != place)
        images.push_back({.place = place, .unread = unread});
      images.back().variants.push_back(std::move(kernel));
    }
  }
  index.unread = fmt::to_string(fmt::join(unread_kinds(found), ", "));
  if (!damage.empty()) index.damage = fmt::format("{} is damaged: {}", index.name, damage[0]);
  if (damage.size() > 1) index.damage += fmt::format(" (and {} more)", damage.size() - 1);
  if (!by_symbol.empty()) return by_symbol;
  if (!damage.empty()) throw std::runtime_error(index.damage);
  throw std::runtime_error(index.name + " " + why_no_kernels(binary::as_text(file->bytes()), found));
}

// Throws if the query matches none.
std::vector<Kernel> best_kernels(ImagesBySymbol by_symbol, const std::optional<binary::KernelQuery>& query,
                                 const KernelIndex& index) {
  std::vector<ImagesBySymbol::value_type*> all;
  for (auto& entry : by_symbol) all.push_back(&entry);
  std::vector<binary::KernelName> names(all.size());
  for_each_in_parallel(all.size(), [&](std::size_t at) { names[at] = binary::KernelName(all[at]->first); });
  std::vector<Kernel> kernels;
  const auto keep = [&](std::size_t at) {
    kernels.push_back({std::move(names[at]), std::move(all[at]->second)});
  };
  if (query) std::ranges::for_each(query->best_of(names), keep);
  for (std::size_t at = 0; !query && at < all.size(); ++at) keep(at);
  if (!query || !kernels.empty()) return kernels;
  const std::string doubt = index.damage.empty() && !index.unread.empty()
                                ? "it has code that cannot be read: " + index.unread
                                : index.damage;
  throw std::runtime_error(fmt::format("no kernel of {} matches '{}'{}{}. {}", index.name, query->text(),
                                       doubt.empty() ? "" : ", but ", doubt, query->hint_among(names)));
}

std::optional<Choice::Rank> rank_of(const Variant& variant, const KernelImage& image,
                                    const Preference& preference) {
  const auto& [form, asked] = preference;
  const binary::Architecture& built = variant.architecture;
  const std::optional<binary::Architecture> target = asked ? asked : image.device();
  const bool wants_ptx = form == CodeForm::kPtx || (form == CodeForm::kEither && target && target->is_ptx);
  const bool has_form = wants_ptx ? built.is_ptx || (variant.keeps_ptx && form == CodeForm::kPtx)
                                  : !built.is_ptx || form == CodeForm::kEither;
  if (!has_form || built.is_tile_ir || (target && !built.runs_on(target->number))) return std::nullopt;
  // The driver takes any cubin before it compiles PTX. A cubin's copy of its PTX is the less readable one.
  const bool is_preferred_form = wants_ptx ? built.is_ptx || (target && !target->is_ptx) : !built.is_ptx;
  const bool has_asked_suffix = asked && built.suffix == asked->suffix;
  return Choice::Rank(is_preferred_form, built.number, has_asked_suffix, built.rank(), built.is_ptx,
                      !variant.is_relocatable);
}

}  // namespace

KernelIndex::KernelIndex(const std::string& from, const std::optional<binary::KernelQuery>& query)
    : name(from == "-" ? "stdin" : from) {
  ImagesBySymbol by_symbol = images_of_file(from, query.has_value(), *this);
  const bool is_log = by_symbol.empty();
  if (is_log) {
    for (const LoggedKernel& kernel : read_logged_kernels(from))
      by_symbol[kernel.symbol].push_back({.logged = std::make_shared<LoggedKernel>(kernel)});
    if (by_symbol.empty()) throw std::runtime_error(name + " is a log with no kernels in it");
  }
  kernels = best_kernels(std::move(by_symbol), query, *this);
  if (!is_log) return;
  // This comes last, so that no library is read for a kernel that was not asked for.
  const TickingProgress progress("looking for the code of " + name);
  find_logged_code(kernels, files);
}

std::string KernelImage::describe() const {
  if (!logged) return place;
  std::string text = counted(logged->launches, "launch", "launches");
  if (logged->device) text += " on " + logged->device->name();
  if (logged->first_seq) text += fmt::format(" from seq {}", *logged->first_seq);
  return place.empty() ? text : text + ", " + place;
}

Choice choice_in(const Kernel& kernel, std::size_t image_number, const Preference& preference) {
  Choice best{image_number, &kernel.images.at(image_number - 1)};
  for (const Variant& variant : best.image->variants) {
    const std::optional<Choice::Rank> rank = rank_of(variant, *best.image, preference);
    if (rank > best.rank) best = {image_number, best.image, &variant, rank};
  }
  return best;
}

std::vector<Choice> choices_for(const Kernel& kernel, const Preference& preference) {
  std::vector<Choice> choices;
  for (std::size_t number = 1; number <= kernel.images.size(); ++number)
    choices.push_back(choice_in(kernel, number, preference));
  const Choice best = std::ranges::max(choices, {}, &Choice::rank);
  std::erase_if(choices, [&](const Choice& each) { return !each.image->logged && each.rank < best.rank; });
  return choices;
}

std::vector<std::string> architectures_of(std::span<const KernelImage> images) {
  std::map<std::tuple<bool, bool, std::uint32_t, char>, std::string> sorted;
  for (const KernelImage& image : images) {
    for (const Variant& variant : image.variants) {
      const binary::Architecture& built = variant.architecture;
      sorted[{built.is_tile_ir, built.is_ptx, built.number, built.suffix}] = built.name();
    }
  }
  const auto names = std::views::values(sorted);
  return {names.begin(), names.end()};
}

}  // namespace kspy::analyze
