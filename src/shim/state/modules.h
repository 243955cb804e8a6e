// The program's device code: its images, the driver's modules, and the kernels that nvcc's code registers.
#pragma once

#include <driver_types.h>

#include <map>
#include <memory>

#include "shim/loader/objects.h"
#include "shim/state/locks.h"

namespace kspy::shim {

struct ImageBytes {
  wire::Bytes bytes;
  std::shared_ptr<const std::vector<std::byte>> copy;  // Owns the bytes, unless the program does.
};

// Gets device code to the collector, by reference if it is in a file and by copy if not.
class Image {
 public:
  // `code` is a fatbin wrapper, a fatbin, a cubin or PTX. If it is not in a library's file, it is
  // sent now, because the program may free it. `loader` is in the library that loads it, which may hold the
  // original.
  static Image from_memory(const ColdSection& cold, const void* code, const void* loader = nullptr);

  // Sends the file now, because the program may delete it.
  static Image from_file(const ColdSection& cold, const char* path);

  // Sends other large data the way an image is sent, and returns its id.
  static std::uint32_t send_copy(const ColdSection& cold, wire::RingWriter& ring, wire::Bytes bytes);
  // From now on, an image that is not in a library's file is also copied within the process.
  static void keep_copies();
  // Call this after an unload: a library may be rebuilt, and then loaded again under the same name and
  // address.
  static void forget_unloaded_files();

  // The program's own bytes. Call this only if they cannot have been freed, as for a registered image.
  ImageBytes loaded_bytes() const;
  // Bytes that stay valid. Empty if the program may have freed the image.
  ImageBytes lasting_bytes() const { return file_ != nullptr && is_still_mapped() ? loaded_bytes() : copy_; }

  bool is_device_linked() const { return device_linked_; }

  // Returns the id by which the collector knows the image, or wire::kUnknownImage. Arguments are copied by
  // the sizes that an image gives, so for that use the collector gets the bytes that are really loaded.
  std::uint32_t announce(wire::RingWriter& ring, bool for_layout);

  // Lets the collector forget the image.
  void retire() const;

 private:
  struct File;
  using Files = std::map<std::pair<std::uintptr_t, std::string>, std::shared_ptr<const File>>;

  static std::shared_ptr<const File> file_of(const ColdSection& cold, const LoadedObject& object);
  bool is_still_mapped() const;
  void take(wire::Bytes bytes);
  void send_reference(wire::RingWriter& ring, const File& file,
                      wire::EventKind kind = wire::EventKind::kImageFile);
  void send_bytes(wire::RingWriter& ring, wire::Bytes bytes);

  std::uint32_t id_ = wire::kUnknownImage;
  const void* address_ = nullptr;
  std::shared_ptr<const File> file_;
  ImageBytes copy_;
  std::uint64_t offset_ = 0;
  std::uint32_t referenced_in_ = 0;  // Connection numbers.
  std::uint32_t copied_in_ = 0;
  bool device_linked_ = false;
};

// A library belongs to no context.
void add_module(const ColdSection& cold, const void* module, const Image& image, const void* context);
void remove_module(const ColdSection& cold, const void* module);

// Removes the modules of a context that has ended. `loaded` is what modules_loaded() gave before that,
// because another thread may already be loading into a new context with the same handle.
std::uint64_t modules_loaded(const ColdSection& cold);
void remove_modules_of(const ColdSection& cold, const void* context, std::uint64_t loaded);

// A member is a function, a kernel or a library's module. Its name matters only if the driver cannot give it.
void add_member(const ColdSection& cold, const void* member, const void* parent, std::string_view name);

// Where a kernel's code is. Both members are valid only while the ColdSection lasts.
struct KernelCode {
  Image* image = nullptr;
  std::string_view name;
};

// For a module or any of its members.
KernelCode find_loaded(const ColdSection& cold, const void* handle);
// For a host function, or a handle that the runtime gave for one. The image is null if there is no such
// kernel.
KernelCode find_registered(const ColdSection& cold, const void* function);

// Hooks on the calls with which nvcc's code tells the runtime which host function stands for which kernel.
void** register_fatbin(RealOf<void**> real, void* wrapper);
void unregister_fatbin(void (*real)(void**), void** handle);
void register_function(RealOf<void> real, void** handle, const void* host_function, char*, const char* name);
cudaError_t get_runtime_kernel(RealOf<cudaError_t> real, void** kernel, const void* host_function);

// These report code that the driver has refused, and do nothing unless `result` blames the code. A static
// runtime then refuses the launch without calling the driver, so kspy sees nothing else of that launch.
void report_if_refused(CUresult result, const char* symbol, const char* path,
                       FunctionRef<Image*, const ColdSection&> find_image);
[[gnu::cold, gnu::noinline]] void report_if_module_refused(CUresult result, const void* module,
                                                           const char* symbol = nullptr);
[[gnu::cold, gnu::noinline]] void report_if_kernel_refused(CUresult result, const void* kernel);

}  // namespace kspy::shim
