#include "collect/kernels/images.h"

#include <fcntl.h>
#include <zstd.h>

#include <algorithm>
#include <stdexcept>

#include "base/messages.h"
#include "log/content_store.h"
#include "wire/events.h"
#include "wire/ring.h"
#include "wire/triton.h"

namespace kspy::collect {
namespace {

constexpr std::size_t kMaxInflatedImages = 4;
constexpr std::uint64_t kMaxInflatedBytes = std::uint64_t{64} << 20;

std::vector<std::byte> compress(binary::Bytes piece) {
  std::vector<std::byte> frame(ZSTD_compressBound(piece.size()));
  const std::size_t size = ZSTD_compress(frame.data(), frame.size(), piece.data(), piece.size(), 1);
  if (ZSTD_isError(size) != 0) throw std::bad_alloc();
  frame.resize(size);
  frame.shrink_to_fit();
  return frame;
}

}  // namespace

void ImageCopies::add(const wire::ImageBytesEvent& event, binary::Bytes piece) {
  if (event.offset == 0 && event.total <= wire::kMaxImageBytes) {
    remove(event.id);
    copies_[event.id] = {.size = event.total, .place = by_use_.insert(by_use_.end(), event.id)};
  }
  const auto found = copies_.find(event.id);
  if (found == copies_.end()) return;
  Copy& copy = found->second;
  if (copy.is_dropped || event.offset != copy.received || piece.size() > copy.size - copy.received) return;
  kept_bytes_ += copy.frames.emplace_back(compress(piece)).size();
  copy.received += piece.size();
  by_use_.splice(by_use_.end(), by_use_, copy.place);
  while (kept_bytes_ > limit_ && by_use_.size() > 1) drop(copies_.at(by_use_.front()));
}

void ImageCopies::drop(Copy& copy) {
  if (std::exchange(copy.is_dropped, true)) return;
  for (const auto& frame : std::exchange(copy.frames, {})) kept_bytes_ -= frame.size();
  by_use_.erase(copy.place);
}

void ImageCopies::remove(std::uint32_t id) {
  if (const auto copy = copies_.extract(id)) drop(copy.mapped());
  inflated_.remove_if([&](const Inflated& each) { return each.id == id; });
}

void ImageCopies::inflate(std::uint32_t id, const Copy& copy) {
  std::uint64_t total = copy.size;
  for (const Inflated& each : inflated_) total += each.bytes.size();
  while (!inflated_.empty() && (total > kMaxInflatedBytes || inflated_.size() >= kMaxInflatedImages)) {
    total -= inflated_.front().bytes.size();
    inflated_.pop_front();
  }
  std::vector<std::byte> bytes(copy.size);
  std::span<std::byte> rest = bytes;
  for (const auto& frame : copy.frames) {
    const std::size_t size = ZSTD_decompress(rest.data(), rest.size(), frame.data(), frame.size());
    if (ZSTD_isError(size) != 0) throw std::bad_alloc();
    rest = rest.subspan(size);
  }
  inflated_.push_back({id, std::move(bytes)});
}

binary::Bytes ImageCopies::open(std::uint32_t id) {
  const Copy& copy = copies_.at(id);
  if (copy.received < copy.size) throw binary::FormatError("the image is shorter than it claims");
  by_use_.splice(by_use_.end(), by_use_, copy.place);
  if (const auto ready = std::ranges::find(inflated_, id, &Inflated::id); ready != inflated_.end()) {
    inflated_.splice(inflated_.end(), inflated_, ready);
  } else {
    inflate(id, copy);
  }
  return inflated_.back().bytes;
}

void ImageStore::apply(wire::EventKind kind, wire::Bytes bytes) {
  if (kind == wire::EventKind::kImageGone) {
    if (const auto gone = wire::take<wire::ImageGoneEvent>(bytes)) remove(gone->id);
  } else if (kind == wire::EventKind::kImageFile || kind == wire::EventKind::kImageLoader) {
    auto& files = kind == wire::EventKind::kImageFile ? files_ : loaders_;
    const auto file = wire::take<wire::ImageFileEvent>(bytes);
    if (file && file->path_size <= bytes.size())
      files[file->id] = {std::string(binary::as_text(bytes.first(file->path_size))), file->file,
                         file->offset};
  } else if (kind == wire::EventKind::kImageTriton) {
    const auto event = wire::take<wire::TritonEvent>(bytes);
    const wire::Bytes values = wire::take_part(bytes, event ? event->size : 0);
    if (event && is_copy(event->image)) triton_values_[event->image].assign(values.begin(), values.end());
  } else if (const auto piece = wire::take<wire::ImageBytesEvent>(bytes);
             piece && piece->size <= bytes.size()) {
    if (opened_ == piece->id) close_last();
    copies_.add(*piece, bytes.first(piece->size));
  }
}

void ImageStore::remove(std::uint32_t id) {
  if (opened_ == id) close_last();
  copies_.remove(id);
  files_.erase(id);
  loaders_.erase(id);
  triton_values_.erase(id);
}

const ImageFile* ImageStore::file_of(std::uint32_t id) const {
  return files_.contains(id) ? &files_.at(id) : nullptr;
}

const ImageFile* ImageStore::loader_of(std::uint32_t id) const {
  return loaders_.contains(id) ? &loaders_.at(id) : nullptr;
}

std::optional<wire::Bytes> ImageStore::triton_values_of(std::uint32_t id) const {
  return triton_values_.contains(id) ? std::optional<wire::Bytes>(triton_values_.at(id)) : std::nullopt;
}

binary::Bytes ImageStore::map(const ImageFile& file) {
  const Fd opened(::open(file.path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!opened || fstat(opened.get(), &status) != 0) throw system_failure("cannot read " + file.path);
  if (wire::identity_of(status) != file.identity || file.offset >= file.identity.size) {
    throw std::runtime_error(file.path + " has changed since the program loaded it");
  }
  return mapping_.emplace(opened.get(), file.offset, file.identity.size - file.offset).bytes();
}

binary::Bytes ImageStore::find_bytes(std::uint32_t id) try {
  if (is_copy(id) && !copies_.is_dropped(id)) return copies_.open(id);
  if (const ImageFile* file = file_of(id)) return map(*file);
  throw std::runtime_error(
      fmt::format("the program holds more device code that it made in memory than the {} MiB, compressed, "
                  "that kspy keeps",
                  ImageCopies::kDefaultLimit >> 20));
} catch (const std::runtime_error& error) {
  failures_.emplace(error.what());
  throw;
}

binary::Bytes ImageStore::bytes(std::uint32_t id) {
  if (bytes_ && opened_ == id) return *bytes_;
  close_last();
  if (!is_copy(id) && file_of(id) == nullptr)
    throw std::runtime_error("the kernel's image was not seen, or could not be read");
  opened_ = id;
  return bytes_.emplace(find_bytes(id));
}

binary::Image& ImageStore::open(std::uint32_t id) {
  const binary::Bytes mapped = bytes(id);
  return image_ ? *image_ : image_.emplace(mapped);
}

void ImageStore::close_last() {
  image_.reset();
  bytes_.reset();
  mapping_.reset();
}

void ImageStore::close() {
  close_last();
  copies_.rest();
}

namespace {

using wire::PartKind;

// A program loads what it compiles at once, so a job that keeps compiling can forget the oldest.
constexpr std::uint64_t kMaxKeptBytes = std::uint64_t{1} << 30;
constexpr std::size_t kMaxKept = 10'000;

template <typename Visit>
void for_each_part(binary::Bytes bytes, Visit visit) {
  while (const auto header = wire::take<wire::PartHeader>(bytes)) {
    visit(header->kind, binary::slice(bytes, 0, header->size, "a part of a compilation"));
    bytes = bytes.subspan(header->size);
  }
}

// Programs load code with or without what trails it, such as the NUL behind PTX.
std::string hash_of_code(binary::Bytes code) { return log::content_hash(binary::whole_image(code)); }

}  // namespace

void Compilations::add(std::uint32_t parts) try {
  const binary::Bytes bytes = images_.bytes(parts);
  Kept kept{parts, bytes.size(), {}};
  for_each_part(bytes, [&](PartKind kind, binary::Bytes part) {
    if ((kind == PartKind::kPtx || kind == PartKind::kCubin) && part.size() > 1)
      kept.output_hashes.insert(hash_of_code(part));
  });
  kept_bytes_ += kept.size;
  kept_.push_front(std::move(kept));
  for (; kept_.size() > kMaxKept || kept_bytes_ > kMaxKeptBytes; kept_.pop_back()) {
    images_.remove(kept_.back().parts);
    kept_bytes_ -= kept_.back().size;
  }
} catch (const std::runtime_error&) {
  images_.remove(parts);
}

std::optional<Compilation> Compilations::source_of(std::uint32_t image) try {
  if (kept_.empty() || !images_.is_copy(image)) return std::nullopt;
  const std::string hash = hash_of_code(images_.bytes(image));
  const auto found =
      std::ranges::find_if(kept_, [&](const Kept& each) { return each.output_hashes.contains(hash); });
  if (found == kept_.end()) return std::nullopt;

  Compilation compilation;
  for_each_part(images_.bytes(found->parts), [&](PartKind kind, binary::Bytes part) {
    const std::string_view text = binary::c_string(part, 0, "a part of a compilation");
    if (kind == PartKind::kVersion) compilation.version = text;
    if (kind == PartKind::kOption) compilation.options.emplace_back(text);
    if (kind == PartKind::kAddedOption) compilation.added_options.emplace_back(text);
    if (kind == PartKind::kSourceName) compilation.sources.push_back({std::string(text), ""});
    if (kind == PartKind::kSourceText && !compilation.sources.empty()) compilation.sources.back().text = text;
    if (kind == PartKind::kPtx) compilation.ptx = text;
  });
  return compilation;
} catch (const std::runtime_error&) {
  return std::nullopt;
}

}  // namespace kspy::collect
