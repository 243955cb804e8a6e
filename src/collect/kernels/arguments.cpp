#include "collect/kernels/arguments.h"

#include <fmt/format.h>

#include "binary/ptx.h"
#include "collect/kernels/images.h"
#include "decode/descriptors.h"
#include "log/content_store.h"
#include "record/writer.h"

namespace kspy::collect {
namespace {

using decode::Encoding;
using decode::Field;
using record::Argument;
using record::key;

constexpr std::uint32_t kWord = sizeof(std::uint64_t);
constexpr std::size_t kHashDigits = 16;

// Where `--args short` cuts `hex` and `values`.
constexpr std::uint32_t kShortHexBytes = 32;
constexpr std::uint32_t kShortValues = 16;

// Appends a flag that is true.
template <auto Member>
void write_flag(Text& text) {
  text << key<Member> << "true";
}

void write_wide_integer(Text& text, const std::byte* bytes, bool is_signed) {
  const auto bits = decode::load<__uint128_t>(bytes);
  const auto value = static_cast<__int128_t>(bits);
  if (value >= (is_signed ? INT64_MIN : 0) && value <= INT64_MAX)
    return text.integer(static_cast<std::int64_t>(value));
  text << '"' << (is_signed ? fmt::to_string(value) : fmt::to_string(bits)) << '"';
}

void write_scalar(Text& text, const std::byte* bytes, decode::Scalar scalar) {
  if (scalar.size == 16) return write_wide_integer(text, bytes, scalar.encoding == Encoding::kSigned);
  switch (scalar.encoding) {
    case Encoding::kPointer: return text.pointer(decode::load<std::uint64_t>(bytes));
    case Encoding::kUnsigned: return text.integer(decode::load_unsigned(bytes, scalar.size));
    case Encoding::kSigned:
    case Encoding::kSignless: return text.integer(decode::load_signed(bytes, scalar.size));
    case Encoding::kBool: text << std::string_view(*bytes != std::byte{0} ? "true" : "false"); return;
    default:
      return scalar.size == 8 ? text.real(decode::load<double>(bytes))
                              : text.real(decode::load_float(bytes, scalar));
  }
}

// Most launches have several, so their fields are inlined.
[[gnu::flatten]] void write_buffer(Text& text, const Buffer& buffer, std::uint64_t pointer) {
  char separator = '{';
  record::write_fields(text << key<&Argument::buffer>, buffer.describe(pointer), separator);
  text << '}';
}

bool may_hold_pointers(const Field& field) {
  if (field.kind == Field::Kind::kComposite) return std::ranges::any_of(field.children, may_hold_pointers);
  // PTX declares a pointer and a long alike.
  return field.is_pointer() || field.kind == Field::Kind::kOpaque ||
         (field.numeric.element == decode::Scalar{Encoding::kSignless, kWord} && !field.numeric.is_vector);
}

void bind_words(const Field& field, const std::byte* params, const BufferMap& buffers,
                std::vector<Binding>& bindings) {
  const bool is_typed = field.is_pointer();
  const std::uint32_t first = is_typed ? field.offset : (field.offset + kWord - 1) / kWord * kWord;
  const std::uint32_t end = field.offset + field.size;
  for (std::uint32_t offset = first; offset + kWord <= end; offset += kWord) {
    // Unused members hold stale pointers, so a guess at freed memory would be a false alarm.
    const Buffer* buffer = buffers.find(decode::load<std::uint64_t>(params + offset));
    if (buffer != nullptr && (is_typed || !buffer->is_freed)) bindings.emplace_back(offset, *buffer);
  }
}

bool shows_a_tensor(const Field& field) {
  const bool may_hold_descriptor =
      field.kind == Field::Kind::kOpaque && field.size >= decode::kTensorMapBytes;
  return field.pointee.is_tensor || may_hold_descriptor ||
         std::ranges::any_of(field.children, shows_a_tensor);
}

// An integer from PTX or an enum may be unsigned, and one from PTX may be a pointer.
bool has_two_readings(const std::byte* bytes, decode::Scalar scalar) {
  if (scalar.encoding != Encoding::kSignless) return false;
  const std::int64_t value = decode::load_signed(bytes, scalar.size);
  return value < 0 || decode::looks_like_an_address(value);
}

// Integers that look like addresses differ between equal runs, except in their alignment.
std::string hash_of_values(std::span<const std::byte> bytes, decode::Scalar scalar) {
  if (scalar.size != kWord || scalar.encoding == Encoding::kFloat)
    return log::content_hash(bytes).substr(0, kHashDigits);
  std::vector<std::uint64_t> words(bytes.size() / kWord);
  std::memcpy(words.data(), bytes.data(), bytes.size());
  for (std::uint64_t& word : words) {
    if (decode::looks_like_an_address(word)) word = decode::kLowestAddress + word % kWord;
  }
  return log::content_hash(std::as_bytes(std::span(words))).substr(0, kHashDigits);
}

}  // namespace

// Meets the fields in the order in which bind() did, so the next binding is always the first.
class ArgumentFormat::Writer {
 public:
  Text& text;
  const decode::Arguments& arguments;
  std::span<const Binding> bindings;
  std::span<const PointerTensor> tensors;
  const PointerData* data;
  bool is_full;

  void write_list(std::span<const Entry> entries) {
    text << '[';
    std::size_t skipped_commas = 1;
    for (const Entry& entry : entries) {
      const Field& field = *entry.field;
      if (!field.is_in_use(arguments)) continue;
      text << std::string_view(entry.opening).substr(std::exchange(skipped_commas, 0));
      if (field.kind == Field::Kind::kComposite) {
        write_list(entry.children_in_use(arguments));
      } else if (field.kind == Field::Kind::kOpaque) {
        entry.may_be_scalar ? write_guess(field) : write_pointers_in(field);
        write_hex(field);
      } else {
        field.numeric.is_vector ? write_values(field) : write_value(field);
      }
      text << '}';
    }
    text << ']';
  }

 private:
  const std::byte* at(std::uint32_t offset) const { return arguments.bytes + offset; }
  bool is_bound(const Field& field) const {
    return !bindings.empty() && bindings[0].offset - field.offset < field.size;
  }

  void write_bound_pointer() {
    const auto& [offset, buffer] = bindings[0];
    bindings = bindings.subspan(1);
    const auto pointer = decode::load<std::uint64_t>(at(offset));
    text.pointer(pointer);
    write_buffer(text, buffer, pointer);
    if (!tensors.empty()) {
      if (tensors[0].tensor) record::write(text << key<&Argument::tensor>, tensors[0].tensor);
      if (!tensors[0].access.empty()) (text << key<&Argument::access>).quoted(tensors[0].access);
      if (tensors[0].is_workspace) write_flag<&Argument::workspace>(text);
      tensors = tensors.subspan(1);
    }
    if (data == nullptr || !data->contains(offset)) return;
    const WatchedPointer& watched = data->at(offset);
    if (!watched.hash.empty()) record::write(text << key<&Argument::hash>, watched.hash);
    if (watched.data) record::write(text << key<&Argument::data>, watched.data);
  }

  void write_hex(const Field& field) {
    const std::uint32_t shown = is_full ? field.size : std::min(field.size, kShortHexBytes);
    (text << key<&Argument::hex> << '"').hex({at(field.offset), shown});
    text << '"';
    if (shown < field.size) write_flag<&Argument::truncated>(text);
  }

  void write_value(const Field& field) {
    const decode::Scalar scalar = field.numeric.element;
    const bool is_pointer = is_bound(field);
    is_pointer ? write_bound_pointer() : write_scalar(text, at(field.offset), scalar);
    if ((is_pointer && scalar.encoding == Encoding::kSignless) ||
        has_two_readings(at(field.offset), scalar)) {
      write_flag<&Argument::inferred>(text);
      write_hex(field);
    }
  }

  void write_values(const Field& field) {
    const decode::Scalar scalar = field.numeric.element;
    const std::uint64_t used = field.used.within(field.numeric.count, arguments);
    const std::uint64_t shown = is_full ? used : std::min<std::uint64_t>(used, kShortValues);
    text << '[';
    bool is_guess = false;
    for (std::uint32_t index = 0; index < shown; ++index) {
      is_guess |= has_two_readings(at(field.offset + index * scalar.size), scalar);
      write_scalar(index > 0 ? text << ',' : text, at(field.offset + index * scalar.size), scalar);
    }
    text << ']';
    if (shown < used) write_flag<&Argument::truncated>(text);
    if (is_guess) write_flag<&Argument::inferred>(text);
    if (used <= kShortValues) return;
    const std::span rest(at(field.offset + kShortValues * scalar.size), (used - kShortValues) * scalar.size);
    record::write(text << key<&Argument::rest_hash>, hash_of_values(rest, scalar));
  }

  void write_guess(const Field& field) {
    const bool is_pointer = is_bound(field);
    const decode::Scalar guess = decode::guess_scalar(at(field.offset), field.size);
    if (field.type.empty()) {
      const std::string_view name = guess.encoding == Encoding::kFloat
                                        ? (field.size == 4 ? "float" : "double")
                                        : (field.size == 4 ? "int32" : "int64");
      (text << key<&Argument::type>).quoted(is_pointer ? "void*" : name);
    }
    text << key<&Argument::value>;
    is_pointer ? write_bound_pointer() : write_scalar(text, at(field.offset), guess);
    write_flag<&Argument::inferred>(text);
  }

  // The words of an opaque struct that point into buffers become its members.
  void write_pointers_in(const Field& field) {
    if (!is_bound(field)) return;
    text << key<&Argument::members>;
    for (char separator = '['; is_bound(field); separator = ',') {
      text << separator << '{' << key<&Argument::offset>.substr(1) << bindings[0].offset
           << key<&Argument::size> << kWord << key<&Argument::value>;
      write_bound_pointer();
      write_flag<&Argument::inferred>(text);
      text << '}';
    }
    text << ']';
  }
};

ArgumentFormat::ArgumentFormat(std::vector<Field> fields, ArgumentDetail detail)
    : fields_(std::move(fields)),
      entries_(prepare(fields_)),
      is_full_(detail == ArgumentDetail::kFull),
      describes_tensors_(std::ranges::any_of(fields_, shows_a_tensor)) {
  for (const Field& field : fields_) param_bytes_ = std::max(param_bytes_, field.offset + field.size);
}

std::vector<ArgumentFormat::Entry> ArgumentFormat::prepare(const std::vector<Field>& fields) {
  std::vector<Entry> entries;
  for (const Field& field : fields) {
    Text opening;
    opening << ',';
    char separator = '{';
    record::write_fields(opening, Argument{field.name, field.type, field.offset, field.size}, separator);
    if (field.kind == Field::Kind::kComposite) opening << key<&Argument::members>;
    if (field.kind == Field::Kind::kNumeric)
      opening << (field.numeric.is_vector ? key<&Argument::values> : key<&Argument::value>);
    entries.push_back({&field, std::string(opening.view()), decode::may_be_scalar(field) && field.size >= 4,
                       may_hold_pointers(field), prepare(field.children)});
  }
  return entries;
}

void ArgumentFormat::bind(const decode::Arguments& arguments, const BufferMap& buffers,
                          std::vector<Binding>& bindings) const {
  bind(entries_, arguments, buffers, bindings);
}

void ArgumentFormat::bind(std::span<const Entry> entries, const decode::Arguments& arguments,
                          const BufferMap& buffers, std::vector<Binding>& bindings) {
  for (const Entry& entry : entries) {
    if (!entry.may_hold_pointers || !entry.field->is_in_use(arguments)) continue;
    if (entry.field->kind != Field::Kind::kComposite) {
      bind_words(*entry.field, arguments.bytes, buffers, bindings);
    } else {
      bind(entry.children_in_use(arguments), arguments, buffers, bindings);
    }
  }
}

void ArgumentFormat::write(Text& text, const decode::Arguments& arguments, std::span<const Binding> bindings,
                           std::span<const PointerTensor> tensors, const PointerData* data) const {
  Writer{text, arguments, bindings, tensors, data, is_full_}.write_list(entries_);
}

namespace {

// A file's larger images are inflated only for a kernel that has undecoded bytes.
constexpr std::uint64_t kAlwaysRead = std::uint64_t{1} << 20;
constexpr std::size_t kRememberedLaunches = 64;

// A lambda that captures one byte has the size of one that captures nothing, so no layout can tell them
// apart.
bool is_opaque(const Field& field) {
  return field.kind == Field::Kind::kOpaque ||
         (field.kind == Field::Kind::kComposite && field.children.empty() && field.size == 1 &&
          field.type.ends_with('}'));
}

bool is_signless(const Field& field) {
  return field.kind == Field::Kind::kNumeric && !field.numeric.is_vector &&
         field.numeric.element.encoding == decode::Encoding::kSignless;
}

// Returns whether `args` may show any part of the field as hex.
bool gather_opaque(const Field& field, std::vector<binary::Param>& bytes) {
  if (is_opaque(field)) bytes.push_back({field.offset, field.size});
  bool is_unsure = is_opaque(field) || is_signless(field);
  for (const Field& child : field.children) is_unsure |= gather_opaque(child, bytes);
  return is_unsure;
}

// Line numbers move with every edit of the source, and paths with its folder.
bool is_incidental(std::string_view line) {
  const std::string_view directive = line.substr(0, line.find_first_of(" \t"));
  return directive == ".loc" || directive == ".file" || directive == ".version" || directive == ".target" ||
         (directive == ".global" && binary::is_string_literal(line));
}

void add_statements(log::ContentHasher& hasher, std::string_view ptx) {
  while (!ptx.empty()) {
    std::string_view line = ptx.substr(0, ptx.find('\n'));
    ptx.remove_prefix(std::min(line.size() + 1, ptx.size()));
    line = line.substr(0, line.find("//"));
    line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
    if (line.starts_with(".section")) return;
    if (!is_incidental(line)) hasher.add(binary::as_bytes(line));
  }
}

}  // namespace

class KernelCode::Writer {
 public:
  Writer(Text& text, const decode::Arguments& arguments, const std::vector<UsedRange>* ranges)
      : text_(text), arguments_(arguments), used_ranges_(ranges) {}

  void add(const Field& field) {
    const std::uint32_t end = field.offset + field.size;
    has_hex_ |= field.kind == Field::Kind::kOpaque;
    if (is_signless(field)) {
      // `args` has to guess if the value is negative or a pointer. An integer has no padding, so every byte
      // counts.
      if (field.size == sizeof(std::uint64_t) ||
          decode::load_signed(arguments_.bytes + field.offset, field.size) < 0)
        add({field.offset, end, binary::Use::kLoaded});
    } else if (is_opaque(field) && used_ranges_ != nullptr) {
      auto each = std::ranges::upper_bound(*used_ranges_, field.offset, {}, &UsedRange::end);
      for (; each != used_ranges_->end() && each->begin < end; ++each)
        add({std::max(each->begin, field.offset), std::min(each->end, end), each->use});
    } else if (field.kind == Field::Kind::kOpaque) {
      add({field.offset, end, binary::Use::kNone});
    }
    const std::uint64_t used = field.used.within(field.children.size(), arguments_);
    for (std::uint64_t index = 0; index < used; ++index) add(field.children[index]);
  }

  void finish() {
    flush();
    if (is_open_) {
      text_ << ']';
    } else if (has_hex_) {
      text_ << "[]";
    }
  }

 private:
  void add(const UsedRange& next) {
    if (next.begin == pending_.end && next.use == pending_.use) {
      pending_.end = next.end;
    } else {
      flush();
      pending_ = next;
    }
  }

  // Here kNone stands for code that could not be read.
  void flush() {
    constexpr std::array<std::string_view, 3> kUses = {"unknown", "reachable", "loaded"};
    if (pending_.begin == pending_.end) return;
    text_ << (std::exchange(is_open_, true) ? ',' : '[') << '{' << key<&record::Undecoded::offset>.substr(1)
          << pending_.begin;
    (text_ << key<&record::Undecoded::use>).quoted(kUses[static_cast<std::size_t>(pending_.use)]);
    (text_ << key<&record::Undecoded::hex> << '"')
        .hex({arguments_.bytes + pending_.begin, pending_.end - pending_.begin});
    text_ << R"("})";
  }

  Text& text_;
  const decode::Arguments& arguments_;
  const std::vector<UsedRange>* used_ranges_;
  UsedRange pending_{};
  bool has_hex_ = false;
  bool is_open_ = false;
};

KernelCode::KernelCode(const std::vector<Field>& fields) {
  for (const Field& field : fields) {
    params_.push_back({field.offset, field.size});
    if (gather_opaque(field, opaque_bytes_)) unsure_params_.push_back(&field);
  }
}

void KernelCode::read(ImageStore& images, std::uint32_t image_id, const std::string& symbol,
                      std::uint32_t architecture) {
  const bool needs_reads = !opaque_bytes_.empty();
  const auto is_large = [](const binary::FatbinEntry& entry) { return entry.inflated_size > kAlwaysRead; };
  if (!needs_reads && !images.is_copy(image_id) &&
      std::ranges::any_of(binary::read_entries(images.bytes(image_id)), is_large))
    return;
  binary::Image& image = images.open(image_id);
  log::ContentHasher hasher;
  std::string target = "ptx";
  if (const binary::Cubin* cubin = image.cubin_with(symbol, architecture)) {
    const auto kernel = binary::SassKernel::in(*cubin, symbol);
    target = fmt::format("sm_{}", kernel.architecture);
    hasher.add(kernel.code);
    hasher.add(cubin->section(".nv.constant2." + symbol));  // The literals that fit in no instruction.
    for (const binary::Bytes each : cubin->dependencies(symbol)) hasher.add(each);
    if (needs_reads && kernel.params == params_) reads_ = binary::find_reads(kernel);
  } else {
    const std::string_view ptx =
        binary::as_text(image.code_with(binary::CodeKind::kPtx, symbol, architecture));
    const auto kernel = binary::PtxKernel::in(ptx, symbol);
    if (!kernel) return;
    add_statements(hasher, binary::extract_ptx(ptx, symbol));
    if (needs_reads) reads_ = binary::find_reads(*kernel, params_);
  }
  hash_ = fmt::format("{}:{}", target, hasher.hash().substr(0, kHashDigits));
  if (!reads_) return;
  reads_->keep_only(opaque_bytes_);
  deciding_bytes_ = reads_->deciding_bytes();
}

const std::vector<KernelCode::UsedRange>& KernelCode::used_ranges_for(
    const decode::Arguments& arguments) const {
  const binary::Bytes bytes(arguments.bytes, params_.back().offset + params_.back().size);
  key_.clear();
  for (const auto& [offset, size] : deciding_bytes_) {
    if (offset + size <= bytes.size()) key_ += binary::as_text(bytes.subspan(offset, size));
  }
  if (const auto known = used_ranges_.find(key_); known != used_ranges_.end()) return known->second;
  if (used_ranges_.size() == kRememberedLaunches) used_ranges_.clear();
  std::vector<UsedRange>& ranges = used_ranges_[key_];
  const std::vector<binary::Use> uses = reads_.value().uses(bytes);
  for (std::uint32_t at = 0; at < uses.size(); ++at) {
    if (uses[at] == binary::Use::kNone) continue;
    if (at == 0 || uses[at] != uses[at - 1]) ranges.push_back({at, at, uses[at]});
    ++ranges.back().end;
  }
  return ranges;
}

void KernelCode::write_undecoded(Text& text, const decode::Arguments& arguments) const {
  if (unsure_params_.empty()) return;
  Writer writer(text, arguments, reads_ ? &used_ranges_for(arguments) : nullptr);
  for (const Field* param : unsure_params_) writer.add(*param);
  writer.finish();
}

}  // namespace kspy::collect
