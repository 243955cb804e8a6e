#include "log/line_reader.h"

#include <poll.h>
#include <sys/file.h>

#include <algorithm>

namespace kspy::log {
namespace {

using namespace std::string_view_literals;

struct Packing {
  std::string_view magic;
  std::string_view name;
  std::string_view unpacker;
};

constexpr std::array kPackings = {
    Packing{"\x1F\x8B", "gzip", "zcat"},
    Packing{"\xFD\x37zXZ", "xz", "xzcat"},
    Packing{"\x5D\0\0"sv, "lzma", "xzcat"},
    Packing{"BZh", "bzip2", "bzcat"},
    Packing{"\x04\x22\x4D\x18", "lz4", "lz4cat"},
    Packing{"PK\x03\x04", "a zip archive", "unzip -p"},
    Packing{"7z\xBC\xAF", "a 7z archive", "7z x -so"},
};

// Whatever writes a stream may be printing to the same terminal.
Progress progress_through(int fd, const std::string& name) {
  struct stat file{};
  if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode)) return Progress();
  return Progress("reading " + name, static_cast<std::uint64_t>(file.st_size));
}

// A capture stands for its log.
std::string log_file_of(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return path;
  if (!std::filesystem::exists(path + "/log.jsonl", ignored))
    throw std::runtime_error(path +
                             " is a folder, and not a capture: it has no log.jsonl. Name the logs in it");
  return file_within(path, "log.jsonl");
}

Fd open_log(const std::string& path, const std::string& name) {
  Fd file(path == "-" ? dup(STDIN_FILENO) : open(log_file_of(path).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) throw system_failure("cannot open " + name);
  return file;
}

}  // namespace

std::filesystem::path file_within(const std::filesystem::path& folder, std::string_view name) {
  const std::filesystem::path root = std::filesystem::canonical(folder);
  std::filesystem::path file = std::filesystem::weakly_canonical(root / name);
  if (std::ranges::mismatch(root, file).in1 != root.end())
    throw std::runtime_error(fmt::format("the capture names a file outside its folder: {}", name));
  if (!std::filesystem::is_regular_file(file))
    throw std::runtime_error(fmt::format("the capture is damaged: {} is missing", (folder / name).string()));
  return file;
}

Progress begin_reading(const std::vector<std::string>& paths) {
  if (std::ranges::count(paths, "-") > 1)
    throw std::runtime_error("only one of the logs can come from stdin");
  std::uint64_t bytes = 0;
  bool has_stream = false;
  for (const std::string& path : paths) {
    struct stat status{};
    if (path == "-") {
      fstat(STDIN_FILENO, &status);
    } else if (const std::string file = log_file_of(path);
               access(file.c_str(), R_OK) != 0 || stat(file.c_str(), &status) != 0) {
      throw system_failure("cannot open " + path);
    }
    bytes += static_cast<std::uint64_t>(status.st_size);
    has_stream |= !S_ISREG(status.st_mode);
  }
  if (has_stream) return Progress();
  return Progress(paths.size() == 1 ? "reading " + paths[0] : fmt::format("reading {} logs", paths.size()),
                  bytes);
}

std::optional<std::string> advice_on_form(std::string_view start) {
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF"))
    return "this is UTF-16. Save it as UTF-8";
  for (const Packing& packing : kPackings) {
    if (start.starts_with(packing.magic))
      return fmt::format("this is {}. Pipe it through {}, and name - as the log", packing.name,
                         packing.unpacker);
  }
  return std::nullopt;
}

LineReader::LineReader(const std::string& path, std::function<void()> before_waiting)
    : name_(path == "-" ? "stdin" : path),
      before_waiting_(std::move(before_waiting)),
      file_(open_log(path, name_)),
      progress_(progress_through(file_.get(), name_)),
      text_(name_, [this](char* destination, std::size_t size) { return read_raw(destination, size); }),
      buffer_(kPadding) {}

bool LineReader::is_being_written() const {
  return flock(file_.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

bool LineReader::stays_idle_until(std::chrono::steady_clock::time_point deadline) const {
  const auto milliseconds_left = [&] {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    return std::max(0, static_cast<int>(left.count()));
  };
  pollfd input{file_.get(), POLLIN, 0};
  return TEMP_FAILURE_RETRY(poll(&input, 1, milliseconds_left())) == 0;
}

std::size_t LineReader::read_raw(char* destination, std::size_t size) {
  before_waiting_();
  const ssize_t count = TEMP_FAILURE_RETRY(read(file_.get(), destination, size));
  if (count < 0) throw system_failure("cannot read " + name_);
  Progress::advance(static_cast<std::uint64_t>(count));
  return static_cast<std::size_t>(count);
}

bool LineReader::fill() {
  if (end_ - begin_ > kMaxRecordBytes) {
    throw std::runtime_error(fmt::format("{}:{}: the line is longer than 64 MiB", name_, line_number_ + 1));
  }
  if (begin_ > 0) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  const std::string_view text = text_.next();
  if (line_number_ == 0 && end_ == 0) {
    if (const auto advice = advice_on_form(text)) throw std::runtime_error(name_ + ": " + *advice);
  }
  buffer_.resize(std::max(buffer_.size(), end_ + text.size() + kPadding));
  char* const added = buffer_.data() + end_;
  char* added_end = added + text.copy(added, text.size());
  // A crash can leave gigabytes of NULs, with no newline among them.
  if (text.find('\0') != std::string_view::npos) {
    added_end = std::unique(end_ > 0 ? added - 1 : added, added_end,
                            [](char first, char second) { return first == '\0' && second == '\0'; });
  }
  end_ = static_cast<std::size_t>(added_end - buffer_.data());
  return !text.empty();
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
