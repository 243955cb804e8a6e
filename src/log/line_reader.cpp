#include "log/line_reader.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zstd.h>

#include <cstring>

#include "log/capture.h"
#include "log/diagnostics.h"

namespace kspy::log {
namespace {

constexpr std::size_t kReadBytes = std::size_t{256} << 10;
constexpr std::string_view kZstdMagic = "\x28\xB5\x2F\xFD";

// Whatever writes a stream may be printing to the same terminal.
Progress progress_through(int fd, const std::string& name) {
  struct stat file{};
  if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode)) return Progress();
  return Progress("reading " + name, static_cast<std::uint64_t>(file.st_size));
}

int open_log(const std::string& path, const std::string& name) {
  const int fd = path == "-" ? dup(STDIN_FILENO) : open(log_file_of(path).c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) throw system_failure("cannot open " + name);
  return fd;
}

}  // namespace

std::string log_file_of(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return path;
  if (!std::filesystem::exists(path + "/log.jsonl", ignored))
    throw std::runtime_error(path +
                             " is a folder, and not a capture: it has no log.jsonl. Name the logs in it");
  return file_within(path, "log.jsonl");
}

LineReader::LineReader(const std::string& path, std::function<void()> before_waiting)
    : name_(path == "-" ? "stdin" : path),
      before_waiting_(std::move(before_waiting)),
      fd_(open_log(path, name_)),
      progress_(progress_through(fd_, name_)),
      decompressor_(nullptr, ZSTD_freeDCtx),
      buffer_(kReadBytes + kPadding) {
  // By content, because stdin has no name to go by.
  for (std::size_t count = 1; end_ < kZstdMagic.size() && count > 0; end_ += count) {
    count = read_raw(buffer_.data() + end_, kReadBytes - end_);
  }
  const std::string_view start(buffer_.data(), end_);
  if (!start.empty() && kZstdMagic.starts_with(start.substr(0, kZstdMagic.size()))) {
    decompressor_.reset(ZSTD_createDCtx());
    compressed_ = buffer_;
    unread_compressed_ = {compressed_.data(), std::exchange(end_, 0)};
  }
}

LineReader::~LineReader() { close(fd_); }

bool LineReader::is_being_written() const {
  return flock(fd_, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

bool LineReader::stays_idle_until(std::chrono::steady_clock::time_point deadline) const {
  const auto milliseconds_left = [&] {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    return std::max(0, static_cast<int>(left.count()));
  };
  pollfd input{fd_, POLLIN, 0};
  return TEMP_FAILURE_RETRY(poll(&input, 1, milliseconds_left())) == 0;
}

std::size_t LineReader::read_raw(char* destination, std::size_t size) {
  before_waiting_();
  const ssize_t count = TEMP_FAILURE_RETRY(read(fd_, destination, size));
  if (count < 0) throw system_failure("cannot read " + name_);
  Progress::advance(static_cast<std::uint64_t>(count));
  return static_cast<std::size_t>(count);
}

std::size_t LineReader::read_decompressed(char* destination, std::size_t size) {
  ZSTD_outBuffer output{destination, size, 0};
  while (true) {
    ZSTD_inBuffer input{unread_compressed_.data(), unread_compressed_.size(), 0};
    const std::size_t awaited = ZSTD_decompressStream(decompressor_.get(), &output, &input);
    if (ZSTD_isError(awaited) != 0) {
      throw std::runtime_error(
          fmt::format("{} is damaged after line {}: {}", name_, line_number_, ZSTD_getErrorName(awaited)));
    }
    if (input.pos > 0 || output.pos > 0) inside_frame_ = awaited != 0;
    unread_compressed_.remove_prefix(input.pos);
    if (output.pos > 0) return output.pos;
    if (!unread_compressed_.empty()) continue;
    unread_compressed_ = {compressed_.data(), read_raw(compressed_.data(), compressed_.size())};
    if (unread_compressed_.empty()) return 0;
  }
}

bool LineReader::fill() {
  if (end_ - begin_ > kMaxRecordBytes) {
    throw std::runtime_error(fmt::format("{}:{}: the line is longer than 64 MiB", name_, line_number_ + 1));
  }
  if (begin_ > 0) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  buffer_.resize(std::max(buffer_.size(), end_ + kReadBytes + kPadding));
  char* room = buffer_.data() + end_;
  const std::size_t count = decompressor_ ? read_decompressed(room, kReadBytes) : read_raw(room, kReadBytes);
  end_ += count;
  return count > 0;
}

std::optional<std::string_view> LineReader::next() {
  std::size_t searched = 0;
  std::string_view unread;
  do {
    unread = {buffer_.data() + begin_, end_ - begin_};
    if (const std::size_t size = unread.find('\n', searched); size != std::string_view::npos) {
      begin_ += size + 1;
      ++line_number_;
      return unread.substr(0, size);
    }
    searched = unread.size();
  } while (!lacked_newline_ && fill());
  if (begin_ == end_) return std::nullopt;
  lacked_newline_ = true;
  ++line_number_;
  return std::string_view(buffer_.data() + std::exchange(begin_, end_), searched);
}

}  // namespace kspy::log
