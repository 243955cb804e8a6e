// Gets a program's device code to the collector, by reference if it is in a file and by copy if not.
#pragma once

#include <cstdint>
#include <string>

#include <memory>
#include <vector>

#include "shim/cold_section.h"
#include "shim/loaded_objects.h"
#include "wire/ring_writer.h"

namespace kspy::shim {

struct ImageBytes {
  wire::Bytes bytes;
  std::shared_ptr<const std::vector<std::byte>> copy;  // Holds them, unless they are the program's.
};

class Image {
 public:
  // `code` is a fatbin wrapper, a fatbin, a cubin or PTX. If it is not in a library's file, it is
  // sent now, because the program may free it. `loader` is in the library that loads it, which may hold the
  // original.
  static Image from_memory(const ColdSection& cold, const void* code, const void* loader = nullptr);

  // Sent now, because the program may delete it.
  static Image from_file(const ColdSection& cold, const char* path);

  // For other bytes that the collector is to keep as it does an image. Returns their id.
  static std::uint32_t send_copy(const ColdSection& cold, wire::RingWriter& ring, wire::Bytes bytes);
  // From now on, an image that is not in a library's file is also copied within the process.
  static void keep_copies();

  // For an image that the program is known to hold still, as it does a registered one.
  ImageBytes loaded_bytes() const;
  // Empty if the program may have freed it.
  ImageBytes lasting_bytes() const { return file_ != nullptr && is_still_mapped() ? loaded_bytes() : copy_; }

  bool is_device_linked() const { return device_linked_; }

  // The id by which the collector knows it, or wire::kUnknownImage. Arguments are copied by the
  // sizes that an image gives, so for that use the collector gets the bytes that are really loaded.
  std::uint32_t announce(wire::RingWriter& ring, bool for_layout);

  void retire() const;

 private:
  struct File;

  static const File& file_of(const ColdSection& cold, const LoadedObject& object);
  bool is_still_mapped() const;
  void take(wire::Bytes bytes);
  void send_reference(wire::RingWriter& ring, const File& file,
                      wire::EventKind kind = wire::EventKind::kImageFile);
  void send_bytes(wire::RingWriter& ring, wire::Bytes bytes);

  std::uint32_t id_ = wire::kUnknownImage;
  const void* address_ = nullptr;
  const File* file_ = nullptr;
  ImageBytes copy_;
  std::uint64_t offset_ = 0;
  std::uint32_t referenced_in_ = 0;  // Connection numbers.
  std::uint32_t copied_in_ = 0;
  bool device_linked_ = false;
};

}  // namespace kspy::shim
