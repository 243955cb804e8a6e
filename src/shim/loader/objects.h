// The program and its libraries, read from their own headers. Unlike dlsym and dladdr, this leaves
// dlerror alone and never waits for a library's constructors.
#pragma once

#include <link.h>

#include "shim/support.h"

namespace kspy::shim {

// Valid while the object stays loaded.
class LoadedObject {
 public:
  explicit LoadedObject(const dl_phdr_info& info);
  // Knows only the object's symbols, and none of its segments.
  explicit LoadedObject(const link_map& map) : name_(map.l_name), bias_(map.l_addr), dynamic_(map.l_ld) {}

  // As the loader was given it: possibly relative, and empty for the program itself.
  const char* name() const { return name_; }
  // The same, but with a path for the program too.
  const char* path() const { return *name_ != '\0' ? name_ : "/proc/self/exe"; }
  // What has been added to the addresses in its headers.
  std::uintptr_t bias() const { return bias_; }
  std::uintptr_t begin() const { return begin_; }
  std::uintptr_t end() const { return end_; }
  bool contains(const void* address) const { return number_of(address) - begin_ < end_ - begin_; }

  std::span<const ElfW(Phdr)> headers() const { return headers_; }
  // The loaded segments that have all of these PF_ flags.
  std::vector<std::span<const std::byte>> segments_with(unsigned flags) const;

  // What the dynamic section has under a DT_ tag. 0 or null if it has nothing.
  std::uint64_t dynamic_value(int tag) const;
  template <typename T>
  const T* dynamic_table(int tag) const {
    return static_cast<const T*>(dynamic_address(tag));
  }

  // Null unless this object itself defines the function or variable.
  void* definition(std::string_view symbol) const;
  // The bytes of that definition. Empty if there is none.
  std::span<const std::byte> bytes_of(std::string_view symbol) const;

  // The symbol version that it defines the function with, or null.
  const char* version_of(std::string_view symbol) const;
  // The version in which it imports the symbol with that index. Null if any will do.
  const char* needed_version(std::size_t index) const;

  // Where the byte at `address` is in the object's file. Nothing if the program could have changed it.
  std::optional<std::uint64_t> file_offset(const void* address) const;

 private:
  const void* dynamic_address(int tag) const;
  // The index of the symbol's definition, or STN_UNDEF.
  std::uint32_t index_of(std::string_view symbol) const;
  bool defines(std::uint32_t index, std::string_view symbol) const;

  const char* name_;
  std::uintptr_t bias_;
  const ElfW(Dyn) * dynamic_ = nullptr;
  std::span<const ElfW(Phdr)> headers_;
  std::uintptr_t begin_ = UINTPTR_MAX;
  std::uintptr_t end_ = 0;
};

std::optional<LoadedObject> object_at(const void* address);
std::optional<LoadedObject> object_with_name_part(std::string_view part);

// In load order, from the objects that follow libkspy.so.
std::vector<void*> definitions_of(std::string_view symbol);

// The first of those, or null.
template <typename Function>
Function* next_definition(std::string_view symbol) {
  const std::vector<void*> definitions = definitions_of(symbol);
  return definitions.empty() ? nullptr : reinterpret_cast<Function*>(definitions.front());
}

// From any object but libkspy.so, the program included, and whether or not it is global.
void* find_first_definition(std::string_view symbol);

template <typename T = void>
T* first_definition(std::string_view symbol) {
  return reinterpret_cast<T*>(find_first_definition(symbol));
}

bool is_own_code(const void* address);

// These two call no function of the C library, so they work while a sanitizer is still setting those up.
// The first gives glibc's own definition of a loader function, and never another tool's.
void* libc_definition(std::string_view symbol);
bool is_text(std::string_view wanted, const char* text);

// In load order. If some have been unloaded since, as many older ones come first.
std::vector<LoadedObject> objects_loaded_since(std::uint64_t earlier_load_count);

// The object that dlopen or dlmopen gave this handle for, and those that follow it in its namespace.
std::vector<LoadedObject> objects_from(void* handle);

// How many libraries the process has ever loaded, and unloaded.
struct LoadCounts {
  std::uint64_t loads;
  std::uint64_t unloads;
};
LoadCounts load_counts();

}  // namespace kspy::shim
