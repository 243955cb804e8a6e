#include "analyze/source_text.h"

#include <sys/stat.h>

#include "binary/mapped_file.h"
#include "log/diagnostics.h"

namespace kspy::analyze {
namespace {

constexpr off_t kMaxSourceBytes = off_t{64} << 20;

struct SourceOnDisk {
  explicit SourceOnDisk(const std::string& path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) throw log::system_failure("cannot open " + path);
    if (!S_ISREG(status.st_mode) || status.st_size > kMaxSourceBytes)
      throw std::runtime_error(path + " is not a file of up to 64 MiB");
    text = binary::as_text(binary::MappedFile(path).bytes());
    modified_s = status.st_mtim.tv_sec;
    modified_us = modified_s * 1'000'000 + status.st_mtim.tv_nsec / 1000;
  }

  std::string text;
  std::int64_t modified_s = 0;
  std::int64_t modified_us = 0;
};

// A compiler puts its working folder in front of a relative name.
bool is_called(const std::string& path, const std::string& name) {
  const std::string whole = std::filesystem::path(path).lexically_normal();
  const std::string tail = std::filesystem::path(name).lexically_normal();
  return path.ends_with('/' + name) || whole == tail || whole.ends_with('/' + tail);
}

const LoggedKernel::Source* saved_copy(const std::string& path, const LoggedKernel& kernel) {
  const LoggedKernel::Source* best = nullptr;
  for (const LoggedKernel::Source& source : kernel.sources) {
    const bool is_closer = best == nullptr || source.name.size() > best->name.size();
    // NVRTC was given its own sources as text, so a file that has the same name on disk is a stranger.
    if (kernel.nvrtc && source.name == kernel.nvrtc->name && is_called(path, source.name)) return &source;
    if (is_closer && is_called(path, source.name)) best = &source;
  }
  return best;
}

}  // namespace

std::string read_source(const binary::SourceFile& file, const LoggedKernel* logged) {
  const auto changed = [&](const char* since) {
    return std::runtime_error(file.path + " has changed since " + since);
  };
  const auto has_other_size = [&](const std::string& text) {
    return file.size != 0 && text.size() != file.size;
  };
  const bool is_nvrtc_program =
      logged != nullptr && logged->nvrtc && is_called(file.path, logged->nvrtc->name);
  if (const LoggedKernel::Source* saved = logged != nullptr ? saved_copy(file.path, *logged) : nullptr) {
    SourceOnDisk copy(saved->copy);
    if (!is_nvrtc_program && has_other_size(copy.text)) throw changed("the kernel was compiled");
    return std::move(copy.text);
  }
  if (is_nvrtc_program)
    throw std::runtime_error(logged->nvrtc->name + " was a string in the program, which only --code saves");

  SourceOnDisk source(file.path);
  if (has_other_size(source.text) ||
      (file.modified_s != 0 && !std::cmp_equal(source.modified_s, file.modified_s))) {
    throw changed("the kernel was compiled");
  }
  // Some compilers record neither size nor time.
  if (file.modified_s == 0 && logged != nullptr && source.modified_us > logged->time_us.value_or(INT64_MAX))
    throw changed("the run");
  return std::move(source.text);
}

}  // namespace kspy::analyze
