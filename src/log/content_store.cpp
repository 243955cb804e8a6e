#include "log/content_store.h"

#include <xxhash.h>

#include <algorithm>

#include "base/text.h"
#include "log/headway.h"

namespace kspy::log {
namespace {

std::string in_hex(XXH128_hash_t hash) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, hash);
  Text text;
  text.hex(std::as_bytes(std::span(canonical.digest)));
  return std::string(text.view());
}

bool write_in_pieces(int fd, std::span<const std::byte> bytes) {
  constexpr std::size_t kPieceBytes = std::size_t{1} << 20;
  for (std::size_t size = 0; !bytes.empty(); bytes = bytes.subspan(size)) {
    size = std::min(bytes.size(), kPieceBytes);
    if (!write_all(fd, {reinterpret_cast<const char*>(bytes.data()), size})) return false;
    ++Headway::of_thread()->pieces;
  }
  return true;
}

}  // namespace

std::string content_hash(std::span<const std::byte> body, std::string_view header) {
  return in_hex(XXH3_128bits_withSeed(body.data(), body.size(),
                                      header.empty() ? 0 : XXH3_64bits(header.data(), header.size())));
}

ContentHasher::ContentHasher() : state_(XXH3_createState(), XXH3_freeState) {
  XXH3_128bits_reset(state_.get());
}

void ContentHasher::add(std::span<const std::byte> bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string ContentHasher::hash() const { return in_hex(XXH3_128bits_digest(state_.get())); }

ContentStore::ContentStore(const std::string& folder, Limit limit)
    : folder_(std::filesystem::absolute(folder)), limit_(std::move(limit)) {
  std::error_code error;
  if (std::filesystem::create_directories(folder_, error))
    std::filesystem::permissions(folder_, std::filesystem::perms::owner_all);
  if (error) throw std::system_error(error, "cannot create " + folder);
  if (access(folder_.c_str(), W_OK) != 0) throw system_failure("cannot write to " + folder);
}

std::filesystem::path ContentStore::folder_from(const Sink& log) const {
  const bool has_folder = log.is_file() && !log.is_stdout();
  return std::filesystem::proximate(folder_, has_folder ? std::filesystem::absolute(log.name()).parent_path()
                                                        : std::filesystem::current_path());
}

// The caller holds the lock.
void ContentStore::refuse(const std::string& reason, bool is_final) {
  if (has_stopped_) return;
  if (is_final || stop_reason_.empty())
    say("{}. {}{}", reason, limit_.consequence, is_final ? "" : ", until there is room");
  stop_reason_ = reason;
  has_stopped_ = is_final;
}

std::string ContentStore::stop_reason() const {
  const std::lock_guard lock(mutex_);
  return stop_reason_;
}

// Writes under another name first, so that a file with the right name is always whole.
void ContentStore::write(const std::filesystem::path& path, std::string_view header,
                         std::span<const std::byte> body) const {
  std::string partial = folder_ / ".partial-XXXXXX";
  const Fd file(mkstemp(partial.data()));
  if (!file) throw system_failure("cannot write to " + folder_.string());
  const bool has_room = take_disk_room(file.get(), header.size() + body.size(), limit_.disk_use);
  if (has_room && write_all(file.get(), header) && write_in_pieces(file.get(), body) &&
      std::rename(partial.c_str(), path.c_str()) == 0)
    return;
  const int error = errno;
  unlink(partial.c_str());
  if (!has_room) throw std::runtime_error(short_of_space(folder_.string()));
  throw std::system_error(error, std::generic_category(), "cannot write to " + folder_.string());
}

std::optional<std::string> ContentStore::save(std::span<const std::byte> body, std::string_view extension,
                                              std::string_view header) {
  std::string name = content_hash(body, header).append(extension);
  if (access((folder_ / name).c_str(), F_OK) == 0) return name;
  const std::uint64_t size = header.size() + body.size();
  std::unique_lock lock(mutex_);
  if (has_stopped_ || size > limit_.bytes - spent_) {
    refuse(fmt::format("{} has reached {} ({} bytes)", folder_.string(), limit_.option, limit_.bytes), true);
    return std::nullopt;
  }
  spent_ += size;
  lock.unlock();
  try {
    write(folder_ / name, header, body);
    return name;
  } catch (const std::runtime_error& error) {
    lock.lock();
    spent_ -= size;
    refuse(error.what(), false);
    return std::nullopt;
  }
}

}  // namespace kspy::log
