#include "shim/loader/imports.h"

#include <sys/mman.h>

namespace kspy::shim {
namespace {

constexpr std::uintptr_t kPageBytes = 4096;

// The loader makes the whole pages of this segment read-only once it has filled them in.
bool is_in_relro(const LoadedObject& object, std::uintptr_t page) {
  return std::ranges::any_of(object.headers(), [&](const ElfW(Phdr) & segment) {
    const std::uintptr_t begin = object.bias() + segment.p_vaddr;
    return segment.p_type == PT_GNU_RELRO && page >= (begin & -kPageBytes) &&
           page < ((begin + segment.p_memsz) & -kPageBytes);
  });
}

}  // namespace

std::vector<Import> imports_of(const LoadedObject& object, FunctionRef<bool, const char*> is_wanted) {
  const auto* symbols = object.dynamic_table<ElfW(Sym)>(DT_SYMTAB);
  const auto* names = object.dynamic_table<char>(DT_STRTAB);
  std::vector<Import> imports;
  for (const auto& [table, size] : {std::pair(DT_RELA, DT_RELASZ), std::pair(DT_JMPREL, DT_PLTRELSZ)}) {
    for (const ElfW(Rela) & relocation : std::span(object.dynamic_table<ElfW(Rela)>(table),
                                                   object.dynamic_value(size) / sizeof(ElfW(Rela)))) {
      const auto type = ELF64_R_TYPE(relocation.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT && type != R_X86_64_64) continue;
      const std::size_t index = ELF64_R_SYM(relocation.r_info);
      const char* symbol = names + symbols[index].st_name;
      if (relocation.r_addend != 0 || !is_wanted(symbol)) continue;
      imports.push_back({symbol, object.needed_version(index),
                         reinterpret_cast<void**>(object.bias() + relocation.r_offset)});
    }
  }
  return imports;
}

bool rebind(const LoadedObject& object, const Import& import, void* function) {
  const void* slot = import.slot;
  const auto has_slot = [&](wire::Bytes segment) {
    return slot >= segment.data() && slot < segment.data() + segment.size();
  };
  if (std::ranges::none_of(object.segments_with(PF_W), has_slot)) return false;
  const std::uintptr_t page = number_of(import.slot) & -kPageBytes;
  const bool is_protected = is_in_relro(object, page);
  if (is_protected && mprotect(reinterpret_cast<void*>(page), kPageBytes, PROT_READ | PROT_WRITE) != 0)
    return false;
  std::atomic_ref(*import.slot).store(function);
  if (is_protected) mprotect(reinterpret_cast<void*>(page), kPageBytes, PROT_READ);
  return true;
}

}  // namespace kspy::shim
