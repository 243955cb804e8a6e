// The device code of one process: references into its libraries, and copies of what it made in memory.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "binary/image.h"
#include "binary/mapped_file.h"
#include "wire/events.h"

namespace kspy::collect {

// The images that a program made in memory. They are kept compressed in the collector's memory, within a
// limit, so they take none of the program's disk space.
class ImageCopies {
 public:
  static constexpr std::uint64_t kDefaultLimit = std::uint64_t{128} << 20;

  // Past `limit` compressed bytes, the copies that were used longest ago are dropped. The newest always
  // stays.
  explicit ImageCopies(std::uint64_t limit = kDefaultLimit) : limit_(limit) {}

  void add(const wire::ImageBytesEvent& event, binary::Bytes piece);
  void remove(std::uint32_t id);

  // True for a dropped copy too.
  bool contains(std::uint32_t id) const { return copies_.contains(id); }
  bool is_dropped(std::uint32_t id) const { return copies_.at(id).is_dropped; }

  // For a copy that is not dropped. The bytes are valid until the next call of open() or rest(), or its
  // removal. Throws binary::FormatError if a part of the image never came.
  binary::Bytes open(std::uint32_t id);

  // Lets go of everything that open() has inflated.
  void rest() { inflated_.clear(); }

 private:
  struct Copy {
    std::uint64_t size = 0;
    std::uint64_t received = 0;
    std::vector<std::vector<std::byte>> frames;
    std::list<std::uint32_t>::iterator place;  // In by_use_, unless it is dropped.
    bool is_dropped = false;
  };

  struct Inflated {
    std::uint32_t id;
    std::vector<std::byte> bytes;
  };

  void drop(Copy& copy);
  void inflate(std::uint32_t id, const Copy& copy);

  std::uint64_t limit_;
  std::uint64_t kept_bytes_ = 0;
  std::unordered_map<std::uint32_t, Copy> copies_;
  std::list<std::uint32_t> by_use_;  // The most recent is last.
  std::list<Inflated> inflated_;     // Likewise. A burst of new kernels takes turns among a few images.
};

// Where an image is in a file, and what that file was like.
struct ImageFile {
  std::string path;
  wire::FileIdentity identity{};
  std::uint64_t offset = 0;
};

class ImageStore {
 public:
  // For the kinds of event about images.
  void apply(wire::EventKind kind, wire::Bytes bytes);
  void remove(std::uint32_t id);

  bool is_copy(std::uint32_t id) const { return copies_.contains(id); }
  // Null for an image that the program made in memory.
  const ImageFile* file_of(std::uint32_t id) const;
  // For such an image, the library that loaded it. Null if that is unknown.
  const ImageFile* loader_of(std::uint32_t id) const;
  // The values of its TritonEvent. Nothing unless Triton or Inductor loaded it.
  std::optional<wire::Bytes> triton_values_of(std::uint32_t id) const;

  // Both are valid until another image is opened or removed, and throw, saying why the image cannot be had.
  binary::Image& open(std::uint32_t id);
  // The bytes of an image that is not a copy run on to the end of its file.
  binary::Bytes bytes(std::uint32_t id);
  // Lets go of the last images, and of what was inflated from them.
  void close();

  // Why images that the process has loaded could not be had.
  std::set<std::string> take_failures() { return std::exchange(failures_, {}); }

 private:
  void close_last();
  binary::Bytes find_bytes(std::uint32_t id);
  binary::Bytes map(const ImageFile& file);

  std::unordered_map<std::uint32_t, ImageFile> files_;
  std::unordered_map<std::uint32_t, ImageFile> loaders_;
  std::unordered_map<std::uint32_t, std::vector<std::byte>> triton_values_;
  ImageCopies copies_;
  std::uint32_t opened_ = wire::kUnknownImage;
  std::optional<binary::Bytes> bytes_;
  std::optional<binary::MappedFile> mapping_;
  std::optional<binary::Image> image_;
  std::set<std::string> failures_;
};

struct Compilation {
  struct Source {
    std::string name;
    std::string text;
  };

  std::string version;
  std::vector<std::string> options;
  std::vector<std::string> added_options;
  std::vector<Source> sources;  // The program, and then its headers.
  std::string ptx;
};

// The programs that NVRTC has compiled in one process, found by the code that they gave.
class Compilations {
 public:
  explicit Compilations(ImageStore& images) : images_(images) {}

  // `parts` is the id under which the store has the compilation.
  void add(std::uint32_t parts);
  // The compilation whose cubin or PTX is this very image. Code that was linked afterwards has none.
  std::optional<Compilation> source_of(std::uint32_t image);

 private:
  struct Kept {
    std::uint32_t parts;
    std::uint64_t size;
    std::set<std::string> output_hashes;
  };

  ImageStore& images_;
  std::deque<Kept> kept_;  // The newest first, since a later compilation may give the same code.
  std::uint64_t kept_bytes_ = 0;
};

}  // namespace kspy::collect
