// Reads a cubin's sections, symbols, attributes and notes.
#include "binary/cubin.h"

#include <map>
#include <set>

#include "binary/extent.h"

namespace kspy::binary {
namespace {

// The sections that hold the initial values of __device__ and __constant__ variables.
constexpr std::array kDataSections = {".nv.global.init", ".nv.constant3"};

// .nv.info holds records of this header, and in one format a payload of `value` bytes.
struct InfoRecord {
  std::uint8_t format;
  std::uint8_t attribute;
  std::uint16_t value;
};
constexpr std::uint8_t kFormatWithPayload = 4;
constexpr std::uint8_t kParamInfo = 0x17;
constexpr std::uint8_t kParamBytes = 0x19;
constexpr std::uint8_t kLargeParamInfo = 0x45;  // Replaces kParamInfo above 4,352 bytes of parameters.

struct ParamInfo {
  std::uint32_t reserved;
  std::uint16_t ordinal;
  std::uint16_t offset;
  std::uint32_t packed;
};

}  // namespace

std::optional<Architecture> Architecture::parse(std::string_view text) {
  Architecture parsed;
  parsed.is_ptx = text.starts_with("compute_");
  if (parsed.is_ptx || text.starts_with("sm_")) text.remove_prefix(text.find('_') + 1);
  if (text.ends_with('a') || text.ends_with('f')) {
    parsed.suffix = text.back();
    text.remove_suffix(1);
  }
  std::string digits(text);
  if (digits.size() > 2 && digits[digits.size() - 2] == '.') digits.erase(digits.size() - 2, 1);
  parsed.number = whole_number(digits).value_or(0);
  return parsed.number >= 10 ? std::optional(parsed) : std::nullopt;
}

std::string Architecture::name() const {
  std::string text = is_tile_ir ? "tile_" : is_ptx ? "compute_" : "sm_";
  // Tile IR outside a fatbin is for no architecture in particular.
  text += is_tile_ir && number == 0 ? "ir" : std::to_string(number);
  return suffix == '\0' ? text : text + suffix;
}

bool Architecture::runs_on(std::uint32_t device) const {
  if (suffix == 'a') return number == device;
  return number <= device && (((is_ptx || is_tile_ir) && suffix != 'f') || number / 10 == device / 10);
}

std::vector<Attribute> read_attributes(Bytes section) {
  std::vector<Attribute> attributes;
  for (Cursor cursor(section, "a kernel attribute"); !cursor.is_done();) {
    const auto [format, id, value] = cursor.fixed<InfoRecord>();
    attributes.push_back({id, value, cursor.take(format == kFormatWithPayload ? value : 0)});
  }
  return attributes;
}

Cubin::Cubin(Bytes bytes) : bytes_(bytes), header_(read<Elf64_Ehdr>(bytes, 0, "the cubin's header")) {
  if (read<std::uint32_t>(bytes, 0, "the cubin's header") != kElfMagic || header_.e_machine != EM_CUDA ||
      header_.e_ident[EI_CLASS] != ELFCLASS64) {
    throw FormatError("not a 64-bit cubin");
  }
  const auto first = read<Elf64_Shdr>(bytes, header_.e_shoff, "the cubin's section table");
  const std::uint64_t count = header_.e_shnum != 0 ? header_.e_shnum : first.sh_size & 0xFFFFFF;
  section_table_ = slice(bytes, header_.e_shoff, count * sizeof first, "the cubin's section table");

  // Names that all point into one long string would otherwise cost quadratic time.
  std::size_t name_bytes = 0;
  const auto name_in = [&](Bytes table, std::uint32_t offset) {
    const std::string_view name = c_string(table, offset, "a name");
    name_bytes += name.size();
    if (name_bytes > 16 * bytes.size()) throw FormatError("the cubin's names overlap");
    return name;
  };
  Bytes names = contents(header_at(header_.e_shstrndx == SHN_XINDEX ? first.sh_link : header_.e_shstrndx));
  for (std::uint64_t index = 1; index < count; ++index) {
    const Elf64_Shdr entry = header_at(index);
    sections_.emplace(name_in(names, entry.sh_name), entry);
  }

  const Bytes table = section(".symtab");
  if (table.empty()) return;
  names = contents(header_at(header_of(".symtab").sh_link));
  symbols_.reserve(table.size() / sizeof(Elf64_Sym));
  for (std::size_t offset = 0; offset + sizeof(Elf64_Sym) <= table.size(); offset += sizeof(Elf64_Sym)) {
    Symbol& entry = symbols_.emplace_back(Symbol{read<Elf64_Sym>(table, offset, "a symbol")});
    if (entry.is_function() || entry.is_variable()) entry.name = name_in(names, entry.st_name);
    if (entry.is_kernel()) kernels_.push_back(entry.name);
  }
}

Elf64_Shdr Cubin::header_at(std::uint64_t index) const {
  return read<Elf64_Shdr>(section_table_, index * sizeof(Elf64_Shdr), "a section's header");
}

Elf64_Shdr Cubin::header_of(std::string_view name) const {
  const auto found = sections_.find(name);
  return found == sections_.end() ? Elf64_Shdr() : found->second;
}

Bytes Cubin::contents(const Elf64_Shdr& section) const {
  return occupies_bytes(section) ? slice(bytes_, section.sh_offset, section.sh_size, "a section") : Bytes();
}

// Empty if the image does not hold the symbol's bytes.
Bytes Cubin::contents(const Symbol& symbol) const {
  const std::size_t count = std::min<std::size_t>(section_table_.size() / sizeof(Elf64_Shdr), SHN_LORESERVE);
  if (symbol.st_shndx == SHN_UNDEF || symbol.st_shndx >= count) return {};
  const Bytes whole = contents(header_at(symbol.st_shndx));
  const Bytes rest = whole.subspan(std::min(symbol.st_value, whole.size()));
  return rest.first(std::min(symbol.st_size, rest.size()));
}

std::vector<Relocation> Cubin::relocations_in(const std::string& name) const {
  std::vector<Relocation> found;
  for (const bool has_addend : {false, true}) {
    const Elf64_Shdr table = header_of((has_addend ? ".rela" : ".rel") + name);
    for (Cursor cursor(contents(table), "a relocation"); !cursor.is_done();) {
      const auto [offset, info] = cursor.fixed<Elf64_Rel>();
      found.push_back({table.sh_info, offset, ELF64_R_SYM(info)});
      if (has_addend) found.back().addend = cursor.fixed<std::uint64_t>();
    }
  }
  return found;
}

std::uint32_t Cubin::architecture() const {
  return (header_.e_ident[EI_ABIVERSION] >= 8 ? header_.e_flags >> 8 : header_.e_flags) & 0xFF;
}

std::uint32_t Cubin::symbol_of(std::string_view kernel) const {
  const auto found = std::ranges::find_if(
      symbols_, [kernel](const Symbol& each) { return each.is_kernel() && each.name == kernel; });
  if (found == symbols_.end()) throw FormatError("the cubin does not hold the kernel");
  return static_cast<std::uint32_t>(found - symbols_.begin());
}

const Symbol& Cubin::symbol(std::uint64_t index) const {
  if (index >= symbols_.size()) throw FormatError("a symbol lies outside the image");
  return symbols_[index];
}

bool Cubin::launches_from_device() const {
  return std::ranges::any_of(symbols_, [](const Symbol& each) {
    const bool is_runtime = each.name.starts_with("__cudaCDP2") || each.name.starts_with("cuda");
    return is_runtime && each.is_function() &&
           (has_text(each.name, "LaunchDevice") || each.name == "cudaGraphLaunch");
  });
}

std::vector<Bytes> Cubin::dependencies(std::string_view kernel) const {
  std::vector<Bytes> found;
  for (const Symbol& each : symbols_) {
    if (each.is_variable() && !is_string_literal(each.name)) found.push_back(contents(each));
  }
  // A function's address can also be in data.
  std::vector<std::string> waiting(kDataSections.begin(), kDataSections.end());
  waiting.push_back(".text." + std::string(kernel));
  std::set<std::uint64_t> seen = {symbol_of(kernel)};
  while (!waiting.empty()) {
    const std::vector<Relocation> relocations = relocations_in(waiting.back());
    waiting.pop_back();
    for (const Relocation& each : relocations) {
      const Symbol& target = symbol(each.symbol);
      if (!target.is_function() || !seen.insert(each.symbol).second) continue;
      found.push_back(contents(target));
      waiting.push_back(".text." + std::string(target.name));
    }
  }
  return found;
}

std::vector<Variable> Cubin::variables() const {
  std::set<std::pair<std::uint32_t, std::uint64_t>> relocated;  // A section's index, and an offset in it.
  for (const char* name : kDataSections) {
    for (const Relocation& each : relocations_in(name)) relocated.emplace(each.section, each.offset);
  }
  std::vector<Variable> found;
  for (const Symbol& each : symbols_) {
    if (!each.is_variable() || each.st_size == 0) continue;
    const bool has_address = relocated.lower_bound({each.st_shndx, each.st_value}) !=
                             relocated.lower_bound({each.st_shndx, each.st_value + each.st_size});
    found.push_back({std::string(each.name), has_address, contents(each)});
  }
  return found;
}

std::vector<std::string_view> Cubin::kept_ptx() const {
  std::vector<std::string_view> modules;
  for (const auto& [name, header] : sections_) {
    if (name.starts_with(".nv_debug_ptx_txt")) modules.push_back(as_text(contents(header)));
  }
  return modules;
}

std::vector<Param> Cubin::params(std::string_view kernel) const {
  const Bytes info = section(".nv.info." + std::string(kernel));
  if (info.empty()) throw FormatError("the cubin does not describe the kernel's parameters");
  std::map<std::uint16_t, Param> by_ordinal;
  std::uint32_t declared_end = 0;
  for (const Attribute& attribute : read_attributes(info)) {
    if (attribute.id == kParamBytes) declared_end = attribute.value;
    if (attribute.id != kParamInfo && attribute.id != kLargeParamInfo) continue;
    const auto param = read<ParamInfo>(attribute.payload, 0, "a parameter's description");
    by_ordinal[param.ordinal] = {param.offset,
                                 attribute.id == kParamInfo ? param.packed >> 18 : param.packed & 0xFFFF};
  }

  // The traced process copies by these sizes, so a layout that does not add up must not get out.
  std::vector<Param> params;
  std::uint32_t end = 0;
  for (const auto& [ordinal, param] : by_ordinal) {
    if (ordinal != params.size() || param.offset < end)
      throw FormatError("the cubin's parameters overlap or skip");
    end = param.offset + param.size;
    params.push_back(param);
  }
  if (end != declared_end) throw FormatError("the cubin's parameters do not add up to their declared size");
  return params;
}

std::vector<ToolRun> tool_runs(const Cubin& cubin) {
  constexpr const char* kWhat = "the cubin's note of its tools";
  constexpr std::uint32_t kToolNoteType = 2000;
  // The offsets of texts count from the end of this struct.
  struct ToolNote {
    std::uint32_t version, input, tool, tool_version, build, arguments;
  };
  const Bytes notes = cubin.section(".note.nv.tkinfo");
  std::vector<ToolRun> runs;
  for (std::uint64_t offset = 0; offset < notes.size();) {
    const auto header = read<Elf64_Nhdr>(notes, offset, kWhat);
    offset += sizeof header + align_up<std::uint64_t>(header.n_namesz, 4);
    const Bytes body = slice(notes, offset, header.n_descsz, kWhat);
    offset += align_up(body.size(), 4);
    if (header.n_type != kToolNoteType) continue;
    const auto note = read<ToolNote>(body, 0, kWhat);
    const auto text = [&](std::uint32_t at) { return c_string(body, sizeof note + at, kWhat); };
    runs.push_back({text(note.tool), text(note.tool_version), text(note.arguments)});
  }
  return runs;
}

std::optional<std::uint32_t> toolkit_version(const Cubin& cubin, std::string_view kernel) {
  constexpr std::uint8_t kApiVersion = 0x37;
  for (const Attribute& attribute : read_attributes(cubin.section(".nv.info." + std::string(kernel)))) {
    if (attribute.id == kApiVersion)
      return read<std::uint32_t>(attribute.payload, 0, "the toolkit's version");
  }
  return std::nullopt;
}

Architecture architecture_of(const Cubin& cubin) {
  constexpr std::uint8_t kOneDevice = 9;
  const std::uint32_t one_device_flag = cubin.header().e_ident[EI_ABIVERSION] >= 8 ? 0x8 : 0x800;
  if ((cubin.header().e_flags & one_device_flag) != 0) return {cubin.architecture(), 'a'};
  for (const Attribute& attribute : read_attributes(cubin.section(".nv.compat"))) {
    if (attribute.id == kOneDevice && attribute.value == 1) return {cubin.architecture(), 'a'};
  }
  // Only the tools' arguments tell that a cubin is for a family.
  const Architecture family{cubin.architecture(), 'f'};
  for (const ToolRun& run : tool_runs(cubin)) {
    if (has_text(run.arguments, "-arch " + family.name())) return family;
  }
  return {cubin.architecture()};
}

}  // namespace kspy::binary
