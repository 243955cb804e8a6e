// A cubin: an ELF file of machine code for one GPU architecture. All that reads one throws FormatError.
#pragma once

#include <elf.h>

#include <unordered_map>
#include <utility>

#include "binary/bytes.h"

namespace kspy::binary {

// What code was compiled for, or what a device is: sm_90, sm_90a, sm_100f, compute_80, tile_90.
struct Architecture {
  std::uint32_t number = 0;
  char suffix = '\0';  // 'a' is for that very device, and 'f' for its family.
  bool is_ptx = false;
  bool is_tile_ir = false;

  // Also takes 90 and 9.0.
  static std::optional<Architecture> parse(std::string_view text);

  std::string name() const;
  bool runs_on(std::uint32_t device) const;
  // Of the cubins that run on a device, the driver takes the one that ranks highest: the newest, and then
  // the most specific. The same holds for PTX.
  std::pair<std::uint32_t, int> rank() const { return {number, suffix == 'a' ? 2 : suffix == 'f' ? 1 : 0}; }

  friend bool operator==(const Architecture&, const Architecture&) = default;
};

// A module's __device__ or __constant__ variable.
struct Variable {
  std::string name;
  bool is_relocated = false;  // The loader puts the address of a function or of another variable in it.
  Bytes initial = {};         // In a cubin. It is empty for zeros.
};

// By the names that compilers give them.
inline bool is_string_literal(std::string_view name) {
  return has_text(name, "$str") || has_text(name, "__unnamed_");
}

// A record of .nv.info or .nv.compat. It has a value or a payload.
struct Attribute {
  std::uint8_t id = 0;
  std::uint16_t value = 0;
  Bytes payload;
};

std::vector<Attribute> read_attributes(Bytes section);

struct Symbol : Elf64_Sym {
  std::string_view name;  // Only of a function or a variable.

  bool is_function() const { return ELF64_ST_TYPE(st_info) == STT_FUNC; }
  bool is_variable() const { return ELF64_ST_TYPE(st_info) == STT_OBJECT; }
  bool is_kernel() const { return is_function() && (st_other & 0x10) != 0 && st_shndx != SHN_UNDEF; }
};

// A place in a section where the loader puts a symbol's address.
struct Relocation {
  std::uint32_t section = 0;
  std::uint64_t offset = 0;
  std::uint64_t symbol = 0;
  std::optional<std::uint64_t> addend;  // Nothing if the place itself holds it.
};

// A view of bytes that must outlive it.
class Cubin {
 public:
  explicit Cubin(Bytes bytes);

  std::uint32_t architecture() const;
  const std::vector<std::string_view>& kernels() const { return kernels_; }
  bool has_kernel(std::string_view name) const { return is_among(name, kernels_); }
  const Elf64_Ehdr& header() const { return header_; }

  // Where the kernel is in the symbol table.
  std::uint32_t symbol_of(std::string_view kernel) const;
  const Symbol& symbol(std::uint64_t index) const;

  // In declaration order. Offsets are read, never computed: they depend on the architecture.
  std::vector<Param> params(std::string_view kernel) const;

  // Whether it holds the device runtime's code for launching kernels or graphs from the GPU.
  bool launches_from_device() const;

  // Its __device__ and __constant__ variables.
  std::vector<Variable> variables() const;

  // What decides a kernel's results besides its own code: the functions that were linked to it, and the
  // initial values of the module's variables. String literals are left out, since assert() puts paths there.
  std::vector<Bytes> dependencies(std::string_view kernel) const;

  // The PTX that it was compiled from, with NUL for newline, under -lineinfo and -G. A linked cubin has
  // several.
  std::vector<std::string_view> kept_ptx() const;

  // A section that is not there counts as empty. One that describes device memory has a size and no bytes.
  Bytes section(std::string_view name) const { return contents(header_of(name)); }
  std::uint64_t section_size(std::string_view name) const { return header_of(name).sh_size; }
  std::vector<Relocation> relocations_in(const std::string& name) const;

 private:
  Elf64_Shdr header_at(std::uint64_t index) const;
  Elf64_Shdr header_of(std::string_view name) const;
  Bytes contents(const Elf64_Shdr& section) const;
  Bytes contents(const Symbol& symbol) const;

  Bytes bytes_;
  Elf64_Ehdr header_;
  Bytes section_table_;
  std::unordered_map<std::string_view, Elf64_Shdr> sections_;
  std::vector<Symbol> symbols_;
  std::vector<std::string_view> kernels_;
};

struct ToolRun {
  std::string_view tool;  // ptxas or nvlink, never nvcc.
  std::string_view version;
  std::string_view arguments;
};

// None in the older ABI. A linked cubin has nvlink's, and then one for each object.
std::vector<ToolRun> tool_runs(const Cubin& cubin);

// 124 for CUDA 12.4. Older cubins have this too.
std::optional<std::uint32_t> toolkit_version(const Cubin& cubin, std::string_view kernel);

// With its suffix.
Architecture architecture_of(const Cubin& cubin);

}  // namespace kspy::binary
