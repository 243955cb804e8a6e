#include "replay/extract/source.h"

#include "base/text.h"
#include "decode/descriptors.h"
#include "replay/machine.h"

namespace kspy::replay {
namespace {

// A question mark could start a trigraph.
bool is_plain(char c) { return c >= ' ' && c <= '~' && c != '\\' && c != '?'; }

std::string literal(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text)
    quoted +=
        is_plain(c) && c != '"' ? std::string(1, c) : fmt::format("\\{:03o}", static_cast<unsigned char>(c));
  return quoted + '"';
}

std::string comment(std::string text) {
  std::ranges::replace_if(text, [](char c) { return !is_plain(c); }, '_');
  return text;
}

std::string type_in_source(const Part& part) {
  const std::string name = part.has_type ? part.view.type.name() : "raw";
  return "dtype::" + (name == "bool" ? "bool8" : name);
}

// As in `<int32_t>(8, 1008)`. Empty if C++ has no plain way to write it.
std::string typed_value(const Entry& entry, const std::byte* bytes) {
  using enum decode::Encoding;
  const std::optional<decode::Scalar> scalar = entry.scalar();
  if (!scalar) return "";
  const auto call = [&](std::string_view type, const std::string& value) {
    return fmt::format("<{}>({}, {})", type, entry.offset, value);
  };
  const auto real = [&](std::string_view type, auto value, std::string_view suffix) {
    const std::string digits = fmt::to_string(value);
    return std::isfinite(value)
               ? call(type, fmt::format("{}{}{}", digits,
                                        digits.find_first_of(".e") == std::string::npos ? ".0" : "", suffix))
               : "";
  };
  if (*scalar == decode::Scalar{kFloat, sizeof(float)}) return real("float", decode::load<float>(bytes), "F");
  if (*scalar == decode::Scalar{kFloat, sizeof(double)})
    return real("double", decode::load<double>(bytes), "");
  const std::int64_t number = decode::load_signed(bytes, scalar->size);
  if ((scalar->encoding == kSigned || scalar->encoding == kSignless) && number != INT64_MIN)
    return call(fmt::format("int{}_t", 8 * scalar->size), std::to_string(number));
  const std::uint64_t bits = decode::load_unsigned(bytes, scalar->size);
  const bool is_count = scalar->encoding <= kBool && bits <= INT64_MAX;
  return call(fmt::format("uint{}_t", 8 * scalar->size),
              is_count ? std::to_string(bits) : fmt::format("{:#x}", bits));
}

class SourceWriter {
 public:
  explicit SourceWriter(const Reproducer& reproducer)
      : it_(reproducer), params_(params_of(reproducer.launch)) {}

  std::string write() {
    line("// Launch {} of {}, with its captured inputs. run.sh builds and runs this.", *it_.launch.seq,
         comment(binary::KernelName(it_.code.symbol).label));
    line("#include \"reproducer.h\"\n\nint main(int argc, char** argv) {{");
    line("  Launch launch({}, {}, /*param_bytes=*/{});", literal(it_.code_file()), literal(it_.code.symbol),
         params_.size());
    write_shape();
    line(
        "\n  // A tensor has the name of its file, its offset in bytes, its type, its shape and its "
        "strides.");
    std::size_t initial = 0;
    for (std::size_t area = 0; area < it_.footprint.areas.size(); ++area) {
      if (it_.footprint.areas[area].symbol.empty() ||
          std::ranges::count(it_.parts, area, &SavedPart::area) > 0) {
        write_buffer(area);
      } else {
        ++initial;
      }
    }
    if (initial > 0)
      line("  // {} as the module loads {}.", counted(initial, "other variable is", "other variables are"),
           initial == 1 ? "it" : "them");
    line("");
    write_params();
    line("  return launch.run(argc, argv);\n}}");
    return std::move(text_);
  }

 private:
  template <typename... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    text_ += fmt::format(format, std::forward<Arguments>(arguments)...) + '\n';
  }

  void write_shape() {
    const Operation& launch = it_.launch;
    line("  launch.grid = {{{}}};\n  launch.block = {{{}}};", fmt::join(*launch.grid, ", "),
         fmt::join(*launch.block, ", "));
    line("  launch.shared_bytes = {};", *launch.shared_bytes);
    for (const auto& [id, name, value] : launch.attributes->settings()) {
      const bool is_default =
          id == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT ? value == -1 : value == 0;
      if (!is_default) line("  launch.function_attribute({}, {});  // {}", id, value, name);
    }
    for (const auto& [id, value] : all_attributes_of(launch)) {
      const char* name = id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE         ? "  // cooperative"
                         : id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ? "  // cluster"
                                                                       : "";
      line("  launch.launch_attribute({}, {{{}}});{}", id, fmt::join(value, ", "), name);
    }
    if (it_.tolerance)
      line("  launch.rtol = {};\n  launch.atol = {};", it_.tolerance->relative, it_.tolerance->absolute);
    if (!it_.fault.empty()) line("  launch.captured_fault = {};", literal(it_.fault));
  }

  void write_buffer(std::size_t index) {
    const Area& area = it_.footprint.areas[index];
    const std::size_t number = number_of_area_.emplace(index, number_of_area_.size()).first->second;
    line("  Buffer& buf{} = launch.buffer({:#x}, {}{});", number, area.range.address, area.range.size,
         area.symbol.empty() ? "" : ", " + literal(area.symbol));
    if (area.idle_bytes > 0) line("  buf{}.unsaved_size = {};", number, area.idle_bytes);
    if (area.holds_pointers) line("  buf{}.holds_pointers = true;", number);
    if (area.is_scratch) line("  buf{}.is_scratch = true;", number);
    for (const SavedPart& saved : it_.parts) {
      if (saved.area != index) continue;
      const Part& part = *saved.part;
      const std::string tensor = fmt::format(
          "{{{}, {}, {}, {{{}}}, {{{}}}}}", literal(saved.file), part.offset, type_in_source(part),
          fmt::join(part.view.shape, ", "), fmt::join(part.view.strides, ", "));
      if (saved.is_input) line("  buf{}.input({});", number, tensor);
      if (saved.is_output) line("  buf{}.output({});", number, tensor);
    }
  }

  // Each byte is written once: as a pointer, as a number, or else in hex.
  void write_params() {
    std::map<std::uint32_t, std::string> lines;
    std::vector<bool> is_taken(params_.size());
    const auto take = [&](std::uint32_t offset, std::uint32_t size, const std::string& code,
                          const std::string& remark) {
      std::fill_n(is_taken.begin() + offset, size, true);
      lines[offset] = fmt::format("  launch.{};{}", code, remark.empty() ? "" : "  // " + comment(remark));
    };
    for (const auto& [offset, area, distance] : it_.footprint.pointers) {
      const auto entry = std::ranges::find(it_.entries, offset, &Entry::offset);
      const std::uint64_t room = it_.footprint.areas[area].range.size - static_cast<std::uint64_t>(distance);
      const bool is_map =
          offset % 16 == 0 && decode::read_tensor_map(std::span(params_).subspan(offset), room);
      take(offset, decode::kAddressSize,
           fmt::format("pointer({}, buf{}{})", offset, number_of_area_.at(area),
                       distance != 0 ? fmt::format(", {}", distance) : ""),
           (entry != it_.entries.end() ? entry->name : "") +
               (is_map ? ": a TMA descriptor starts with its tensor's address" : ""));
    }
    for (const Entry& entry : it_.entries) {
      const std::string value = entry.size > 0 ? typed_value(entry, &params_[entry.offset]) : "";
      if (value.empty() ||
          std::count(is_taken.begin() + entry.offset, is_taken.begin() + entry.offset + entry.size, true) > 0)
        continue;
      if (entry.position || decode::load_unsigned(&params_[entry.offset], entry.size) != 0)
        take(entry.offset, entry.size, "set" + value, entry.name);
    }
    constexpr std::uint32_t kBytesInLine = 40;
    for (std::uint32_t offset = 0; offset < params_.size(); ++offset) {
      if (is_taken[offset] || params_[offset] == std::byte{0}) continue;
      std::uint32_t size = 1;
      while (size < kBytesInLine && offset + size < params_.size() && !is_taken[offset + size]) ++size;
      take(offset, size, fmt::format("hex({}, \"{}\")", offset, it_.launch.hex->substr(2 * offset, 2 * size)),
           "");
    }
    for (const auto& [offset, code] : lines) line("{}", code);
  }

  const Reproducer& it_;
  std::vector<std::byte> params_;
  std::map<std::size_t, std::size_t> number_of_area_;
  std::string text_;
};

}  // namespace

std::string Reproducer::source() const { return SourceWriter(*this).write(); }

}  // namespace kspy::replay
