// Reads the program headers and the symbol tables of loaded objects.
#include "shim/loader/objects.h"

#include <dlfcn.h>

// The linker's names for this library's first byte and the end of its code.
extern "C" [[gnu::visibility("hidden")]] const char own_begin asm("__ehdr_start");
extern "C" [[gnu::visibility("hidden")]] const char own_code_end asm("__etext");

namespace kspy::shim {
namespace {

// Stops when `visit` returns true.
template <typename Visit>
void for_each_object(Visit visit) {
  dl_iterate_phdr([](dl_phdr_info* info, std::size_t,
                     void* visitor) { return static_cast<int>((*static_cast<Visit*>(visitor))(*info)); },
                  &visit);
}

std::optional<LoadedObject> find_object(FunctionRef<bool, const LoadedObject&> is_wanted) {
  std::optional<LoadedObject> found;
  for_each_object([&](const dl_phdr_info& info) {
    if (const LoadedObject object(info); is_wanted(object)) found = object;
    return found.has_value();
  });
  return found;
}

// Follows a link in one of the lists of versions. Null at the list's end.
template <typename T>
const T* advance(const void* from, std::size_t bytes) {
  return bytes != 0 ? reinterpret_cast<const T*>(static_cast<const char*>(from) + bytes) : nullptr;
}

// Each of these two gives the first symbol in the name's bucket that `is_wanted` accepts, or STN_UNDEF.
std::uint32_t search_gnu_hash(const std::uint32_t* table, std::string_view name, auto is_wanted) {
  std::uint32_t hash = 5381;
  for (const char c : name) hash = hash * 33 + static_cast<unsigned char>(c);
  const std::uint32_t bucket_count = table[0];
  const std::uint32_t first_hashed = table[1];
  const std::uint32_t* buckets = table + 4 + std::size_t{table[2]} * 2;
  const std::uint32_t* chain = buckets + bucket_count;
  if (bucket_count == 0) return STN_UNDEF;
  for (std::uint32_t index = buckets[hash % bucket_count]; index != 0 && index >= first_hashed; ++index) {
    const std::uint32_t link = chain[index - first_hashed];
    if ((link | 1) == (hash | 1) && is_wanted(index)) return index;
    if ((link & 1) != 0) break;
  }
  return STN_UNDEF;
}

std::uint32_t search_elf_hash(const std::uint32_t* table, std::string_view name, auto is_wanted) {
  std::uint32_t hash = 0;
  for (const char c : name) {
    hash = (hash << 4) + static_cast<unsigned char>(c);
    hash = (hash ^ (hash >> 24 & 0xF0)) & 0x0FFFFFFF;
  }
  const std::uint32_t bucket_count = table[0];
  const std::uint32_t* buckets = table + 2;
  const std::uint32_t* chain = buckets + bucket_count;
  std::uint32_t index = bucket_count != 0 ? buckets[hash % bucket_count] : STN_UNDEF;
  while (index != STN_UNDEF && !is_wanted(index)) index = chain[index];
  return index;
}

}  // namespace

LoadedObject::LoadedObject(const dl_phdr_info& info)
    : name_(info.dlpi_name), bias_(info.dlpi_addr), headers_(info.dlpi_phdr, info.dlpi_phnum) {
  for (const ElfW(Phdr) & segment : headers()) {
    if (segment.p_type == PT_DYNAMIC) dynamic_ = reinterpret_cast<const ElfW(Dyn)*>(bias_ + segment.p_vaddr);
    if (segment.p_type != PT_LOAD) continue;
    begin_ = std::min(begin_, bias_ + segment.p_vaddr);
    end_ = std::max(end_, bias_ + segment.p_vaddr + segment.p_memsz);
  }
}

std::uint64_t LoadedObject::dynamic_value(int tag) const {
  for (const ElfW(Dyn)* entry = dynamic_; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

// glibc relocates a dynamic section's addresses in place, except those of the version lists and those in a
// read-only section such as the vDSO's. The comparison is signed, because gVisor and old kernels link their
// vDSO at 0xFFFFFFFFFF700000.
const void* LoadedObject::dynamic_address(int tag) const {
  const std::uint64_t address = dynamic_value(tag);
  if (address == 0) return nullptr;
  const bool is_relocated = static_cast<std::intptr_t>(address) >= static_cast<std::intptr_t>(bias_);
  return reinterpret_cast<const void*>(is_relocated ? address : address + bias_);
}

std::vector<std::span<const std::byte>> LoadedObject::segments_with(unsigned flags) const {
  std::vector<std::span<const std::byte>> found;
  for (const ElfW(Phdr) & segment : headers()) {
    if (segment.p_type == PT_LOAD && (segment.p_flags & flags) == flags)
      found.emplace_back(reinterpret_cast<const std::byte*>(bias_ + segment.p_vaddr), segment.p_filesz);
  }
  return found;
}

bool LoadedObject::defines(std::uint32_t index, std::string_view symbol) const {
  constexpr ElfW(Versym) kNotTheDefaultVersion = 0x8000;
  const auto* symbols = dynamic_table<ElfW(Sym)>(DT_SYMTAB);
  const auto* names = dynamic_table<char>(DT_STRTAB);
  if (symbols == nullptr || names == nullptr || !is_text(symbol, names + symbols[index].st_name))
    return false;
  const auto* versions = dynamic_table<ElfW(Versym)>(DT_VERSYM);
  const unsigned type = ELF64_ST_TYPE(symbols[index].st_info);
  return symbols[index].st_shndx != SHN_UNDEF && (type == STT_FUNC || type == STT_OBJECT) &&
         (versions == nullptr || (versions[index] & kNotTheDefaultVersion) == 0);
}

std::uint32_t LoadedObject::index_of(std::string_view symbol) const {
  const auto is_wanted = [&](std::uint32_t index) { return defines(index, symbol); };
  if (const auto* table = dynamic_table<std::uint32_t>(DT_GNU_HASH))
    return search_gnu_hash(table, symbol, is_wanted);
  const auto* table = dynamic_table<std::uint32_t>(DT_HASH);
  return table != nullptr ? search_elf_hash(table, symbol, is_wanted) : STN_UNDEF;
}

void* LoadedObject::definition(std::string_view symbol) const {
  const std::uint32_t index = index_of(symbol);
  if (index == STN_UNDEF) return nullptr;
  return reinterpret_cast<void*>(bias_ + dynamic_table<ElfW(Sym)>(DT_SYMTAB)[index].st_value);
}

std::span<const std::byte> LoadedObject::bytes_of(std::string_view symbol) const {
  const std::uint32_t index = index_of(symbol);
  if (index == STN_UNDEF) return {};
  const ElfW(Sym)& entry = dynamic_table<ElfW(Sym)>(DT_SYMTAB)[index];
  return {reinterpret_cast<const std::byte*>(bias_ + entry.st_value), entry.st_size};
}

const char* LoadedObject::version_of(std::string_view symbol) const {
  const std::uint32_t index = index_of(symbol);
  const auto* versions = dynamic_table<ElfW(Versym)>(DT_VERSYM);
  if (index == STN_UNDEF || versions == nullptr || versions[index] <= VER_NDX_GLOBAL) return nullptr;
  for (const auto* version = dynamic_table<ElfW(Verdef)>(DT_VERDEF); version != nullptr;
       version = advance<ElfW(Verdef)>(version, version->vd_next)) {
    if (version->vd_ndx == versions[index])
      return dynamic_table<char>(DT_STRTAB) + advance<ElfW(Verdaux)>(version, version->vd_aux)->vda_name;
  }
  return nullptr;
}

const char* LoadedObject::needed_version(std::size_t index) const {
  const auto* versions = dynamic_table<ElfW(Versym)>(DT_VERSYM);
  if (versions == nullptr) return nullptr;
  for (const auto* file = dynamic_table<ElfW(Verneed)>(DT_VERNEED); file != nullptr;
       file = advance<ElfW(Verneed)>(file, file->vn_next)) {
    for (const auto* need = advance<ElfW(Vernaux)>(file, file->vn_aux); need != nullptr;
         need = advance<ElfW(Vernaux)>(need, need->vna_next)) {
      if (need->vna_other == versions[index]) return dynamic_table<char>(DT_STRTAB) + need->vna_name;
    }
  }
  return nullptr;
}

std::optional<std::uint64_t> LoadedObject::file_offset(const void* address) const {
  for (const ElfW(Phdr) & segment : headers()) {
    const std::uintptr_t into = number_of(address) - bias_ - segment.p_vaddr;
    if (segment.p_type == PT_LOAD && (segment.p_flags & PF_W) == 0 && into < segment.p_filesz) {
      return segment.p_offset + into;
    }
  }
  return std::nullopt;
}

std::optional<LoadedObject> object_at(const void* address) {
  return find_object([&](const LoadedObject& object) { return object.contains(address); });
}

std::optional<LoadedObject> object_with_name_part(std::string_view part) {
  return find_object([&](const LoadedObject& object) {
    return std::string_view(object.name()).find(part) != std::string_view::npos;
  });
}

std::vector<void*> definitions_of(std::string_view symbol) {
  // Reserved, because an allocator that takes backtraces must not run under the loader's lock.
  std::vector<void*> found;
  found.reserve(16);
  bool past_kspy = false;
  for_each_object([&](const dl_phdr_info& info) {
    const LoadedObject object(info);
    if (void* function = past_kspy ? object.definition(symbol) : nullptr) found.push_back(function);
    past_kspy = past_kspy || object.contains(&own_begin);
    return found.size() == found.capacity();
  });
  return found;
}

void* find_first_definition(std::string_view symbol) {
  void* found = nullptr;
  for_each_object([&](const dl_phdr_info& info) {
    if (const LoadedObject object(info); !object.contains(&own_begin)) found = object.definition(symbol);
    return found != nullptr;
  });
  return found;
}

bool is_own_code(const void* address) { return address >= &own_begin && address < &own_code_end; }

bool is_text(std::string_view wanted, const char* text) {
  for (const char letter : wanted) {
    if (letter != *text++) return false;
  }
  return *text == '\0';
}

void* libc_definition(std::string_view symbol) {
  // Not dl_iterate_phdr, which ThreadSanitizer intercepts. The walk ends among the libraries that never go.
  for (const link_map* map = _r_debug.r_map; map != nullptr; map = map->l_next) {
    // Other tools stand in for dlsym, some with glibc's own version, but not for dlinfo.
    using namespace std::string_view_literals;
    if (const LoadedObject object(*map); object.version_of("dlinfo"sv) != nullptr)
      return object.definition(symbol);
  }
  return nullptr;
}

std::vector<LoadedObject> objects_loaded_since(std::uint64_t earlier_load_count) {
  // Reserved, because an allocator that takes backtraces must not run under the loader's lock.
  std::vector<LoadedObject> newest;
  newest.reserve(load_counts().loads - earlier_load_count + 1);
  std::uint64_t added = 0;
  for_each_object([&](const dl_phdr_info& info) {
    added = info.dlpi_adds - earlier_load_count;
    newest.emplace_back(info);
    if (newest.size() > added) newest.erase(newest.begin());
    return false;
  });
  return newest;
}

std::vector<LoadedObject> objects_from(void* handle) {
  std::vector<LoadedObject> objects;
  for (const auto* map = static_cast<const link_map*>(handle); map != nullptr; map = map->l_next) {
    Dl_info place{};
    if (dladdr(map->l_ld, &place) == 0) continue;
    const auto& header = *static_cast<const ElfW(Ehdr)*>(place.dli_fbase);
    const auto* segments = advance<ElfW(Phdr)>(&header, header.e_phoff);
    // patchelf may have moved the program headers out of the first page.
    if (header.e_phoff + header.e_phnum * sizeof(ElfW(Phdr)) <= 4096)
      objects.emplace_back(dl_phdr_info{map->l_addr, map->l_name, segments, header.e_phnum});
  }
  return objects;
}

LoadCounts load_counts() {
  LoadCounts counts{};
  for_each_object([&](const dl_phdr_info& info) {
    counts = {info.dlpi_adds, info.dlpi_subs};
    return true;
  });
  return counts;
}

}  // namespace kspy::shim
