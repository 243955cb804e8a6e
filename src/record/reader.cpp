#include "record/reader.h"

#include <fmt/format.h>
#include <simdjson.h>

#include <charconv>
#include <cmath>
#include <map>

#include "log/line_reader.h"
#include "record/capture.h"
#include "record/salvage.h"
#include "record/writer.h"

namespace kspy::record {
namespace {

using log::kMaxRecordBytes;
using log::LineReader;
using Json = simdjson::dom::element;

static_assert(LineReader::kPadding >= simdjson::SIMDJSON_PADDING);

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kArrayAdvice =
    "this is a JSON array, not one record a line. Convert it with jq -c '.[]'";

std::string_view trim_end(std::string_view line) {
  return line.substr(0, line.find_last_not_of(" \t\r") + 1);
}

std::string_view padded(std::string& text) {
  const std::size_t size = text.size();
  return std::string_view(text.append(LineReader::kPadding, ' ')).substr(0, size);
}

// Where the list that opens at `open` closes. memchr finds brackets several times as fast as a parser would.
std::size_t end_of_list(std::string_view text, std::size_t open) {
  std::size_t close = text.find(']', open);
  for (open = text.find('[', open + 1); open < close && close != std::string_view::npos;
       open = text.find('[', open + 1))
    close = text.find(']', close + 1);
  return close;
}

bool is_negative_zero_at(std::string_view text, std::size_t at) {
  return at > 0 && at + 2 < text.size() && text[at] == '-' && text[at + 1] == '0' &&
         std::string_view(":,[ \t").find(text[at - 1]) != std::string_view::npos &&
         std::string_view(",]} \t\r").find(text[at + 2]) != std::string_view::npos;
}

std::string_view with_real_zeros(std::string_view text, std::string& respelled) {
  std::size_t first = text.find("-0");
  while (first != std::string_view::npos && !is_negative_zero_at(text, first))
    first = text.find("-0", first + 1);
  if (first == std::string_view::npos) return text;
  respelled.clear();
  bool is_in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    respelled += text[at];
    if (text[at] == '"') is_in_string = !is_in_string;
    if (is_in_string && text[at] == '\\' && at + 1 < text.size()) respelled += text[++at];
    if (!is_in_string && is_negative_zero_at(text, at)) respelled += "0.";
  }
  return padded(respelled);
}

template <typename T>
bool get(Json json, void* value) {
  T got{};
  if (json.get(got) != simdjson::SUCCESS) return false;
  *static_cast<T*>(value) = got;
  return true;
}

// "NaN" is text in kspy's own logs, and some tables quote all their numbers.
[[gnu::noinline]] std::optional<double> real_of(Json json) {
  double real = 0;
  std::string_view word;
  if (get<double>(json, &real)) return real;
  if (!get<std::string_view>(json, &word)) return std::nullopt;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), real);
  return error == std::errc() && end == word.end() ? std::optional(real) : std::nullopt;
}

// pandas writes 7 as 7.0 in a column that has gaps.
bool read_integer(Json json, bool is_signed, std::size_t size, void* value) {
  std::int64_t number = 0;
  if (!get<std::int64_t>(json, &number)) {
    const std::optional<double> real = real_of(json);
    if (!real || std::abs(*real) >= 0x1p53 || *real != std::trunc(*real)) return false;
    number = static_cast<std::int64_t>(*real);
  }
  const int bits = static_cast<int>(8 * size) - (is_signed ? 1 : 0);
  if (number < 0 && !is_signed) return false;
  if (bits < 63 && (number < 0 ? ~number : number) >> bits != 0) return false;
  // A copy of a constant size needs no call.
  if (size == 8) return std::memcpy(value, &number, 8), true;
  size == 4 ? std::memcpy(value, &number, 4) : std::memcpy(value, &number, size);
  return true;
}

// pandas writes false as 0.0 in such a column.
bool read_bool(Json json, void* value) {
  if (get<bool>(json, value)) return true;
  const std::optional<double> real = real_of(json);
  if (real != 0.0 && real != 1.0) return false;
  *static_cast<bool*>(value) = real == 1.0;
  return true;
}

template <typename T>
bool read_real(Json json, void* value) {
  const std::optional<double> real = real_of(json);
  if (real) *static_cast<T*>(value) = *real;
  return real.has_value();
}

bool read_address(Json json, void* value) {
  std::string_view digits;
  std::uint64_t address = 0;
  if (!get<std::string_view>(json, &digits) || !digits.starts_with("0x")) return false;
  const auto [end, error] = std::from_chars(digits.begin() + 2, digits.end(), address, 16);
  if (error != std::errc() || end != digits.end()) return false;
  *static_cast<Address*>(value) = Address{address};
  return true;
}

template <typename String>
bool read_scalar(Json json, auto& scalar) {
  using enum simdjson::dom::element_type;
  switch (json.type()) {
    case BOOL: scalar = json.get_bool().value_unsafe(); return true;
    case INT64: scalar = json.get_int64().value_unsafe(); return true;
    case STRING: scalar = String(json.get_string().value_unsafe()); return true;
    default: return json.is_number() && get<double>(json, &scalar.template emplace<double>());
  }
}

// A call of memcmp for each key would take a tenth of the time of reading a log.
bool is_same_key(std::string_view a, std::string_view b) {
  const auto are_ends_same = [&](std::size_t size) {
    return std::memcmp(a.data(), b.data(), size) == 0 &&
           std::memcmp(a.end() - size, b.end() - size, size) == 0;
  };
  if (a.size() != b.size()) return false;
  if (a.size() > 16 || a.size() < 2) return a == b;
  return a.size() >= 8 ? are_ends_same(8) : a.size() >= 4 ? are_ends_same(4) : are_ends_same(2);
}

// Why a line is no record. It is the error if the input has no record at all.
std::string why_refused(std::string_view text, simdjson::error_code error) {
  if (text == "[") return std::string(kArrayAdvice);
  if (error == simdjson::SUCCESS) return lack_of(name_of<Record>(&Record::type));
  if (text.starts_with('{') && text.find(": NaN") != std::string_view::npos)
    return R"(a bare NaN is not JSON. Write null for a missing field, and "NaN" for the number)";
  if (text.starts_with("\177ELF"))
    return "not a kspy record, but a binary. kspy run traces a program, and kspy kernels lists its kernels";
  if (!text.starts_with('{')) return "not a kspy record. A log is JSON Lines, as kspy run -o FILE writes it";
  return fmt::format("not a kspy record ({})", simdjson::error_message(error));
}

}  // namespace

template const Form& form_of<Launch>();
template const Form& form_of<Copy>();

// A Form whose parts have been looked up, and which learns the order of its keys.
struct ResolvedForm {
  struct Field {
    std::string_view name;
    std::size_t offset;
    ResolvedForm* resolved;  // Null if the field is to be skipped.
    Field* next = nullptr;   // The one that came after it the last time.
  };

  const Form& form;
  ResolvedForm* inner = nullptr;
  std::vector<Field> fields;
  Field* first = nullptr;

  // Null if there is none. Objects of one form mostly have the same keys, so the guess is mostly right.
  Field* find(std::string_view key, Field*& guess) {
    if (guess != nullptr && is_same_key(guess->name, key)) return guess;
    for (Field& field : fields) {
      if (is_same_key(field.name, key)) return guess = &field;
    }
    return nullptr;
  }
};

// Only objects and lists cost a call: the scalars of a launch are most of what `summary` waits for.
class Filler {
 public:
  std::string_view misfit;
  std::size_t list_bytes = 0;

  // Three bytes of text can stand for a struct of hundreds, so a line's length is no bound.
  bool is_too_large() const { return list_bytes > std::size_t{256} << 20; }

  ResolvedForm& resolve(const Form& form) {
    // It is entered first, since an argument's members are arguments.
    const auto [entry, is_new] = resolved_forms_.try_emplace(&form, ResolvedForm{form});
    ResolvedForm& resolved = entry->second;
    if (!is_new) return resolved;
    if (form.inner != nullptr) resolved.inner = &resolve(form.inner());
    for (const Form::Field& field : form.fields)
      resolved.fields.push_back({field.name, field.offset, &resolve(field.form())});
    return resolved;
  }

  // Of the fields that are kNeeded, it returns the first that is missing.
  [[gnu::flatten, gnu::noinline]] std::string_view fill_object(simdjson::dom::object object,
                                                               ResolvedForm& resolved, void* value) {
    std::array<bool, kMaxFields> filled{};
    ResolvedForm::Field** guess = &resolved.first;
    for (const simdjson::dom::key_value_pair each : object) {
      ResolvedForm::Field* const field = resolved.find(each.key, *guess);
      if (field == nullptr) continue;
      guess = &field->next;
      // A table writes null for each field that a record lacked.
      if (field->resolved == nullptr || each.value.is_null()) continue;
      bool& is_filled = filled[static_cast<std::size_t>(field - resolved.fields.data())];
      // The first `type` has chosen the struct, and Record::as() trusts it.
      if (is_filled && field->name == "type") continue;
      is_filled = fill(each.value, *field->resolved, static_cast<char*>(value) + field->offset);
      if (!is_filled && misfit.empty()) misfit = field->name;
    }
    for (const std::size_t at : resolved.form.needed) {
      if (!filled[at]) return resolved.fields[at].name;
    }
    return {};
  }

  bool fill(Json json, ResolvedForm& resolved, void* value) {
    const bool is_optional = resolved.form.kind == Form::kOptional;
    const bool fits = fill_value(json, is_optional ? *resolved.inner : resolved,
                                 is_optional ? resolved.form.add(value) : value);
    if (is_optional && !fits) resolved.form.clear(value);
    return fits;
  }

 private:
  static constexpr std::size_t kMaxFields = 128;

  bool fill_value(Json json, ResolvedForm& resolved, void* value) {
    const Form& form = resolved.form;
    std::string_view text;
    switch (form.kind) {
      case Form::kBool: return read_bool(json, value);
      case Form::kUnsigned:
      case Form::kSigned: return read_integer(json, form.kind == Form::kSigned, form.size, value);
      case Form::kReal: return read_real<double>(json, value);
      case Form::kString:
        if (!get<std::string_view>(json, &text)) return false;
        *static_cast<std::string*>(value) = text;
        return true;
      case Form::kView: return get<std::string_view>(json, value);
      case Form::kAddress: return read_address(json, value);
      case Form::kScalar: return read_scalar<std::string_view>(json, *static_cast<Scalar*>(value));
      case Form::kValue: return read_scalar<std::string>(json, *static_cast<Value*>(value));
      case Form::kNumber:
        return json.is_int64()
                   ? get<std::int64_t>(json, &static_cast<Number*>(value)->emplace<std::int64_t>())
                   : read_real<Number>(json, value);
      case Form::kOptional: return false;  // No struct that is read has one within another.
      case Form::kDim3:
      case Form::kList: return json.is_array() && fill_list(simdjson::dom::array(json), resolved, value);
      case Form::kObject: break;
    }
    if (!json.is_object()) return false;
    text = fill_object(simdjson::dom::object(json), resolved, value);
    if (misfit.empty()) misfit = text;
    return text.empty();
  }

  // An element that does not fit keeps its place.
  [[gnu::flatten, gnu::noinline]] bool fill_list(simdjson::dom::array list, ResolvedForm& resolved,
                                                 void* value) {
    const Form& form = resolved.form;
    if (form.kind == Form::kDim3) {
      auto* extent = static_cast<std::uint32_t*>(value);
      return list.size() == 3 && std::all_of(list.begin(), list.end(), [&](Json each) {
               return read_integer(each, false, 4, extent++);
             });
    }
    // The parser stops counting at 2^24, which is then too many.
    list_bytes += list.size() * std::max<std::size_t>(resolved.inner->form.size, 32);
    if (is_too_large()) return false;
    form.reserve(value, list.size());
    bool fits = true;
    for (const Json each : list) fits &= fill(each, *resolved.inner, form.add(value));
    return fits;
  }

  std::map<const Form*, ResolvedForm> resolved_forms_;
};

struct Parser::State {
  simdjson::dom::parser parser;
  Filler filler;
};

Parser::Parser() : state_(std::make_unique<State>()) {}
Parser::~Parser() = default;

bool Parser::read(std::string_view json, const Form& form, void* value) {
  Json root;
  Filler& filler = state_->filler;
  filler.misfit = {};
  filler.list_bytes = 0;
  return state_->parser.parse(json.data(), json.size()).get(root) == simdjson::SUCCESS &&
         filler.fill(root, filler.resolve(form), value);
}

std::string_view Parser::misfit() const { return state_->filler.misfit; }

class Reader::Source {
 public:
  const Options options;
  LineReader lines;
  Ledger ledger;
  simdjson::dom::object object;
  std::string_view unshortened;  // The line, if `object` is a launch without its arguments.
  Filler filler;

  Source(const std::string& path, Options given)
      : options(std::move(given)), lines(path, options.before_waiting) {
    for_each_type([&]<typename T>(const T*) {
      const auto record = std::make_shared<T>();
      types_.push_back({T::kType, filler.resolve(form_of<T>()), record, record.get()});
      return false;
    });
    const auto unknown = std::make_shared<Record>();
    types_.push_back({"", filler.resolve(form_of<Record>()), unknown, unknown.get()});
    constexpr std::array kArguments = {name_of<Launch>(&Launch::args), name_of<Launch>(&Launch::undecoded),
                                       name_of<Launch>(&Launch::first_uses),
                                       name_of<Launch>(&Launch::op_args)};
    const bool skips = options.skips_arguments || options.is_raw;
    for (ResolvedForm::Field& field : types_.front().resolved.fields) {
      if (std::ranges::count(kArguments, field.name) > 0 && (skips || options.defers_arguments))
        field.resolved = nullptr;
      if (field.name == name_of<Launch>(&Launch::gemm) && skips) field.resolved = nullptr;
    }
  }

  const Record* next() {
    // The last record's misfit is noted only now, since read_arguments() can find one too.
    if (const std::string_view misfit = std::exchange(filler.misfit, {});
        !misfit.empty() && !options.is_raw) {
      if (ledger.health.misfits.count == 0) ledger.health.first_misfit = misfit;
      ledger.health.misfits.add(lines.line_number());
    }
    if (!next_object()) {
      if (!std::exchange(has_finished_, true)) finish();
      return nullptr;
    }
    const Type& type =
        *std::find_if(types_.begin(), types_.end() - 1, [&](const Type& each) { return each.name == type_; });
    type.resolved.form.clear(type.whole.get());
    filler.list_bytes = 0;
    std::string_view lacking = filler.fill_object(object, type.resolved, type.whole.get());
    refuse_if_too_large();
    if (options.is_strict && !filler.misfit.empty()) lacking = filler.misfit;
    type.record->type = type_;
    if (const auto* process = type.record->as<Process>(); process != nullptr && process->format > kFormat)
      fail(fmt::format("the log has format {}, and this kspy reads up to {}. Upgrade kspy", process->format,
                       kFormat));
    if (!lacking.empty() && !options.is_raw) fail(lack_of(lacking));
    ledger.note(*type.record);
    return type.record;
  }

  void read_arguments() {
    if (type_ != Launch::kType) return;
    auto& launch = *static_cast<Launch*>(types_.front().record);
    read_deferred(name_of<Launch>(&Launch::op_args), launch.op_args);
    read_deferred(name_of<Launch>(&Launch::args), launch.args);
    refuse_if_too_large();
  }

  [[noreturn]] void fail(const std::string& reason) const {
    throw std::runtime_error(fmt::format("{}:{}: {}", lines.name(), lines.line_number(), reason));
  }

 private:
  struct Type {
    std::string_view name;
    ResolvedForm& resolved;
    std::shared_ptr<void> whole;
    Record* record;
  };

  void refuse_if_too_large() const {
    if (filler.is_too_large()) fail("the record's lists would take more than 256 MiB of memory");
  }

  template <typename T>
  void read_deferred(std::string_view name, T& value) {
    Json json;
    if (value || object[name].get(json) != simdjson::SUCCESS || json.is_null()) return;
    if (!filler.fill(json, filler.resolve(form_of<T>()), &value) && filler.misfit.empty())
      filler.misfit = name;
  }

  // Only for a launch as kspy lays it out, with the lists about its arguments last.
  std::optional<std::string_view> without_arguments(std::string_view text) {
    constexpr std::size_t kNone = std::string_view::npos;
    if (!text.starts_with(kRecordOpening) || !text.substr(kRecordOpening.size()).starts_with(Launch::kType) ||
        !text.ends_with("]}"))
      return std::nullopt;
    const auto key_before = [&](std::size_t bracket) {
      for (const std::string_view name :
           {key<&Launch::args>, key<&Launch::first_uses>, key<&Launch::undecoded>}) {
        if (bracket != kNone && text.substr(0, bracket).ends_with(name)) return bracket - name.size();
      }
      return kNone;
    };
    // Brackets are rare before these lists, and memchr finds them several times as fast as memmem finds a
    // key.
    std::size_t bracket = text.find('[');
    std::size_t kept_from = 0;
    shortened_.clear();
    while (bracket != kNone && key_before(bracket) == kNone) {
      // `op_args` lies among the other fields. If a bracket in its text ends it early, an odd quote is left,
      // so that the shorter line does not parse.
      if (constexpr std::string_view kKey = key<&Launch::op_args>;
          text.substr(kept_from, bracket - kept_from).ends_with(kKey)) {
        shortened_.append(text.substr(kept_from, bracket - kKey.size() - kept_from));
        bracket = end_of_list(text, bracket);
        if (bracket == kNone) return std::nullopt;
        kept_from = bracket + 1;
      }
      bracket = text.find('[', bracket + 1);
    }
    const std::size_t cut = key_before(bracket);
    // No other field may lie between the lists or after them.
    for (std::size_t next = cut; next != text.size() - 1; bracket = text.find('[', next)) {
      const std::size_t close =
          bracket != kNone && key_before(bracket) == next ? end_of_list(text, bracket) : kNone;
      if (close == kNone) return std::nullopt;
      next = close + 1;
    }
    // The parser would have refused a NUL in what is cut out.
    if (cut < kept_from || text.find('\0', kept_from > 0 ? 0 : cut) != kNone) return std::nullopt;
    shortened_.append(text.substr(kept_from, cut - kept_from)).push_back('}');
    return padded(shortened_);
  }

  // Without -c, jq spreads a record over lines, and closes it in the first column. A program's own text can
  // open a brace and never close it, so a record in one line ends the join too.
  std::string_view join_indented_lines() {
    joined_ = "{";
    while (joined_.size() <= kMaxRecordBytes) {
      const std::optional<std::string_view> line = lines.next();
      is_unfinished_ = !line;
      if (line) joined_ += *line;
      if (!line || line->starts_with('}') || line->find(kRecordOpening) != std::string_view::npos)
        return padded(joined_);
    }
    fail("the record is longer than 64 MiB");
  }

  std::optional<std::string_view> next_text() {
    while (const std::optional<std::string_view> line = lines.next()) {
      std::string_view text = trim_end(*line);
      if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
      if (text.empty()) continue;
      if (ledger.health.records == 0 && text.starts_with(R"([{")") &&
          text.find(R"("process":")") != std::string_view::npos)
        fail(std::string(kArrayAdvice));
      if (text == "{") return join_indented_lines();
      is_unfinished_ = lines.lacked_newline() && text.starts_with('{') &&
                       (ledger.health.records > 0 || text.starts_with(kRecordOpening.substr(0, text.size())));
      return text;
    }
    return std::nullopt;
  }

  bool parse(std::string_view text) {
    if (options.keeps_negative_zeros) text = with_real_zeros(text, respelled_);
    parse_error_ = parser_.parse(text.data(), text.size(), false).get(object);
    if (parse_error_ == simdjson::MEMALLOC) throw std::bad_alloc();
    return parse_error_ == simdjson::SUCCESS &&
           object[name_of<Record>(&Record::type)].get(type_) == simdjson::SUCCESS;
  }

  // Takes what it can from a line that is not one record, and notes what else the line has.
  void salvage_from(std::string_view text) {
    // A crash can leave nothing of a log but NULs, or the start of its first record.
    const bool is_remnant = is_unfinished_ || text == std::string_view("\0", 1);
    if (first_refusal_.empty() && !is_remnant)
      first_refusal_ = fmt::format("{}: {}", lines.line_number(), why_refused(text, parse_error_));
    // An argument has a `type` too.
    salvaged_ = salvage(text, [&](std::string_view part) {
      return parse(part) && object[name_of<Record>(&Record::process)].is_string();
    });
    using enum Salvage::Rest;
    if (salvaged_.rest == kNothing) return;
    if (is_unfinished_ && salvaged_.rest != kNotText) {
      ledger.health.is_cut = true;
    } else {
      (salvaged_.rest == kOtherText ? ledger.health.other_text : ledger.health.damaged)
          .add(lines.line_number());
    }
  }

  bool next_object() {
    while (salvaged_.records.empty()) {
      const std::optional<std::string_view> text = next_text();
      if (!text) return false;
      const auto shorter = options.skips_arguments ? without_arguments(*text) : std::nullopt;
      unshortened = shorter && parse(*shorter) ? *text : "";
      if (!unshortened.empty() || parse(*text)) return true;
      salvage_from(*text);
    }
    parse(salvaged_.records.front());
    salvaged_.records.pop_front();
    return true;
  }

  void finish() {
    if (ledger.health.records == 0 && !first_refusal_.empty())
      throw std::runtime_error(lines.name() + ':' + first_refusal_);
    ledger.health.is_cut |= lines.ended_inside_frame();
    ledger.close(lines.name(), options.earlier);
    if (options.is_quiet) return;
    const bool is_being_written = ledger.health.is_incomplete() && lines.is_being_written();
    ledger.warn_of_text(lines.name());
    ledger.warn_of_launches(lines.name(), lines.line_number(), is_being_written, options.counts_repeats_once);
  }

  simdjson::dom::parser parser_;
  std::vector<Type> types_;  // One record of each, which is filled again and again.
  std::string_view type_;
  std::string joined_, shortened_, respelled_;
  Salvage salvaged_;  // The records of the last line that are yet to be read.
  simdjson::error_code parse_error_ = simdjson::SUCCESS;
  std::string first_refusal_;   // The error, should the input turn out to be no log.
  bool is_unfinished_ = false;  // The last text may be a record that the input ends in.
  bool has_finished_ = false;
};

Reader::Reader(const std::string& path, Options options)
    : source_(std::make_unique<Source>(path, std::move(options))) {}
Reader::~Reader() = default;

const Record* Reader::next() { return source_->next(); }
void Reader::read_arguments() { source_->read_arguments(); }
std::string Reader::json() const {
  return source_->unshortened.empty() ? simdjson::minify(source_->object) : std::string(source_->unshortened);
}
std::string_view Reader::misfit() const { return source_->filler.misfit; }
const LogHealth& Reader::health() const { return source_->ledger.health; }

bool Reader::stays_idle_until(std::chrono::steady_clock::time_point deadline) const {
  return source_->lines.stays_idle_until(deadline);
}

void Reader::fail(const std::string& reason) const { source_->fail(reason); }

std::string lack_of(std::string_view field) { return fmt::format("the record has no valid \"{}\"", field); }

}  // namespace kspy::record
