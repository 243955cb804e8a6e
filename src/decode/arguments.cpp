// Describes a kernel's parameters from the best source at hand: its symbol, DWARF, layouts, and then PTX.
#include "decode/arguments.h"

#include <bit>
#include <cmath>
#include <utility>

namespace kspy::decode {
namespace {

using binary::align_up;
using binary::DebugValue;
using binary::leading_number;  // A template argument may have a suffix, as in 2ul.

constexpr int kMaxDepth = 16;
constexpr std::size_t kMaxTypeBytes = std::size_t{1} << 20;
constexpr std::size_t kMaxReadings = 16;

// Types of this namespace exist only in layouts, so their names are never shown.
constexpr std::string_view kHelperPrefix = "kspy::";

// `path` is a name, or names joined by dots.
const Field* find_field(const std::vector<Field>& fields, std::string_view path) {
  const std::string_view name = path.substr(0, path.find('.'));
  const auto found = std::ranges::find(fields, name, &Field::name);
  if (found == fields.end()) return nullptr;
  return name.size() == path.size() ? &*found : find_field(found->children, path.substr(name.size() + 1));
}

std::optional<Extent> read_extent(std::string_view text, const std::vector<Field>& siblings) {
  using enum Extent::Source;
  if (text.empty()) return Extent();
  if (text == "grid.x" || text == "grid.y") return Extent{text == "grid.x" ? kGridX : kGridY};
  if (const auto number = leading_number(text)) return Extent{.source = kConstant, .count = *number};
  const bool is_max = text.starts_with("max(") && text.ends_with(")+1");
  const Field* field = find_field(siblings, is_max ? text.substr(4, text.size() - 7) : text);
  if (field == nullptr || !field->is_integer()) return std::nullopt;
  return Extent{is_max ? kAboveMax : kField, field->offset, field->numeric.element, field->numeric.count};
}

void set_used(Field& array, std::size_t dimension, const Extent& extent) {
  if (dimension == 0) array.used = extent;
  for (std::size_t index = 0; dimension > 0 && index < array.children.size(); ++index)
    set_used(array.children[index], dimension - 1, extent);
}

void gather_pointers(Field& field, std::vector<Field*>& pointers) {
  if (field.is_pointer()) pointers.push_back(&field);
  for (Field& child : field.children) gather_pointers(child, pointers);
}

// The arrays that `paths` name give one code after another to the pointers.
bool apply_codes(const std::vector<std::string>& paths, const std::vector<Field>& siblings,
                 const std::vector<Field*>& pointers) {
  auto pointer = pointers.begin();
  for (const std::string& path : paths) {
    const Field* codes = find_field(siblings, path);
    if (codes == nullptr || !codes->codes || !codes->is_integer()) return false;
    for (std::uint32_t index = 0; index < codes->numeric.count && pointer != pointers.end();
         ++index, ++pointer) {
      (*pointer)->pointee.codes = codes->codes;
      (*pointer)->pointee.code_offset = codes->offset + index * codes->numeric.element.size;
    }
  }
  return true;
}

// Whether `choice`, which is an index or A:B, includes `index`. Nothing if it is neither.
std::optional<bool> includes(std::string_view choice, std::size_t index) {
  const std::size_t colon = choice.find(':');
  const auto first = colon == 0 ? 0 : leading_number(choice);
  if (!first) return std::nullopt;
  if (colon == std::string_view::npos) return index == *first;
  const auto end = colon + 1 == choice.size() ? UINT32_MAX : leading_number(choice.substr(colon + 1));
  return end ? std::optional(index >= *first && index < *end) : std::nullopt;
}

// The elements of the outermost arrays that hold pointers, and the pointers that are in no array.
void gather_operands(Field& field, std::vector<std::vector<Field*>>& operands) {
  if (field.is_pointer()) operands.push_back({&field});
  for (Field& child : field.children) {
    if (!child.name.empty()) {
      gather_operands(child, operands);
      continue;
    }
    gather_pointers(child, operands.emplace_back());
    if (operands.back().empty()) operands.pop_back();
  }
}

bool apply_access(const std::string& reads, const std::string& writes, Field& field) {
  if (reads.empty() && writes.empty()) return true;
  std::vector<std::vector<Field*>> operands;
  gather_operands(field, operands);
  for (std::size_t index = 0; index < operands.size(); ++index) {
    const std::optional<bool> is_read = includes(reads.empty() ? ":" : reads, index);
    const std::optional<bool> is_written = includes(writes.empty() ? ":" : writes, index);
    if (!is_read || !is_written) return false;
    for (Field* pointer : operands[index]) {
      pointer->pointee.is_const = pointer->pointee.is_const || !*is_written;
      pointer->pointee.is_output = !*is_read && !pointer->pointee.is_const;
    }
  }
  return true;
}

// Returns false unless each of the names is that of a pointer in `field`.
bool apply_access_by_name(const MemberLayout& member, Field& field) {
  const auto is_pointer = [&](const std::string& name) {
    const auto found = std::ranges::find(field.children, name, &Field::name);
    return found != field.children.end() && found->is_pointer();
  };
  if (member.read_members.empty() && member.written_members.empty()) return true;
  if (!std::ranges::all_of(member.read_members, is_pointer) ||
      !std::ranges::all_of(member.written_members, is_pointer))
    return false;
  for (Field& child : field.children) {
    const bool is_read = std::ranges::count(member.read_members, child.name) > 0;
    const bool is_written = std::ranges::count(member.written_members, child.name) > 0;
    if (!is_read && !is_written) continue;
    child.pointee.is_const = child.pointee.is_const || !is_written;
    child.pointee.is_output = !is_read && !child.pointee.is_const;
  }
  return true;
}

std::optional<Formula> read_formula(std::string_view text, const std::vector<Field>& siblings) {
  return Formula::parse(text, [&](std::string_view path) -> std::optional<Formula::Member> {
    const Field* field = find_field(siblings, path);
    if (field == nullptr || field->kind != Field::Kind::kNumeric || field->numeric.is_vector)
      return std::nullopt;
    if (!field->is_integer() && !field->is_pointer() && field->numeric.element.encoding != Encoding::kBool)
      return std::nullopt;
    return Formula::Member{field->offset, field->numeric.element};
  });
}

// Null if one of its texts is no formula.
std::shared_ptr<const ShapeRule> read_shape_rule(const MemberLayout& member, const Variables& variables,
                                                 const std::vector<Field>& siblings) {
  const auto read_all = [&](const std::vector<std::string>& texts, std::vector<Formula>& formulas) {
    for (const std::string& text : texts) {
      std::optional<Formula> formula = read_formula(substitute(text, variables), siblings);
      if (!formula) return false;
      formulas.push_back(std::move(*formula));
    }
    return true;
  };
  const auto rule = std::make_shared<ShapeRule>();
  const bool is_whole = read_all(member.shape, rule->shape) && read_all(member.strides, rule->strides) &&
                        read_all(member.shape_conditions, rule->conditions);
  return is_whole ? rule : nullptr;
}

// Turns layouts into the fields of one kernel. Its work is bounded, whatever the layouts say.
class LayoutResolver {
 public:
  explicit LayoutResolver(const Layouts& layouts) : layouts_(layouts) {}

  // What has happened since take_attempt() was last called.
  struct Attempt {
    std::string problem;  // Why a reading first failed.
    bool met_users_layout = false;
    bool met_partial_layout = false;
    bool is_ambiguous = false;
  };
  Attempt take_attempt() { return std::exchange(attempt_, {}); }

  // Each way in which the layouts can read `type` at offset 0, best first. No two have one size. Where
  // two built-in ones would, nothing says which is right, and the reading is opaque.
  std::vector<Field> readings_of(const std::string& type, int depth = 0) {
    if (std::optional<Field> number = Field::named(type)) return {std::move(*number)};
    std::vector<Field> readings;
    budget_ -= 1 + static_cast<std::int64_t>(type.size() / 4096);
    if (const std::string_view problem = why_unreadable(type, depth); !problem.empty()) {
      if (attempt_.problem.empty()) attempt_.problem = problem;
      return readings;
    }
    open_types_.push_back(type);
    const Spelling spelling(binary::without_qualifiers(type));
    std::optional<std::size_t> built_in_entry;
    for (const TypeLayout& layout : layouts_.types) {
      if (built_in_entry && layout.entry != *built_in_entry) break;
      const std::optional<Variables> variables = layout.pattern.match(spelling);
      if (!variables) continue;
      if (layout.is_built_in) built_in_entry = layout.entry;
      attempt_.met_users_layout = attempt_.met_users_layout || !layout.is_built_in;
      attempt_.met_partial_layout = attempt_.met_partial_layout || layout.is_partial;
      for (Field& field : structs_of(layout, *variables, depth)) {
        if (!type.starts_with(kHelperPrefix)) field.type = type;
        if (layout.codes) field.codes = layout.codes;
        add_reading(readings, std::move(field));
      }
    }
    open_types_.pop_back();
    return readings;
  }

  std::vector<Field> readings_of(const MemberLayout& member, const Variables& variables, int depth = 0) {
    std::vector<Field> readings;
    for (Field& element : readings_of(substitute(member.type, variables), depth + 1)) {
      std::optional<Field> field = std::move(element);
      for (auto count = member.count.rbegin(); field && count != member.count.rend(); ++count)
        field = Field::array_of(*field, leading_number(substitute(*count, variables)).value_or(0));
      if (!field) {
        fail(member, R"(has a "count" that is no number, or too large)");
        continue;
      }
      field->name = member.name;
      budget_ -= field->children.empty() ? 0 : field->size / 256;
      readings.push_back(std::move(*field));
    }
    if (readings.empty()) fail(member, "has the unknown type " + substitute(member.type, variables));
    return readings;
  }

  // Applies what `member` says about use and pointers to fields[index], whose siblings it may name.
  // Returns false if it names one that is not there.
  bool annotate(std::vector<Field>& fields, std::size_t index, const MemberLayout& member,
                const Variables& variables) {
    for (std::size_t dimension = 0; dimension < member.used.size(); ++dimension) {
      const std::optional<Extent> used = read_extent(substitute(member.used[dimension], variables), fields);
      if (!used) return fail(member, R"(has a "used" that names no integer beside it)");
      set_used(fields[index], dimension, *used);
    }
    std::vector<Field*> pointers;
    gather_pointers(fields[index], pointers);
    const std::optional<Extent> length = read_extent(substitute(member.length, variables), fields);
    if (!length) return fail(member, R"(has a "length" that names no integer beside it)");
    if (!apply_codes(member.element_codes, fields, pointers))
      return fail(member, R"(has "element_codes" that name no codes)");
    if (!apply_access(substitute(member.reads, variables), substitute(member.writes, variables),
                      fields[index]))
      return fail(member, R"(has a "reads" or "writes" that is neither an index nor A:B)");
    for (Field* pointer : pointers) {
      if (!member.length.empty()) pointer->pointee.length = *length;
      if (!member.elements.empty())
        pointer->pointee.element = numeric_type(substitute(member.elements, variables));
    }
    if (!apply_access_by_name(member, fields[index]))
      return fail(member, R"(has a "reads" or "writes" that names no pointer in it)");
    if (!apply_formulas(fields, index, member, variables, pointers)) return false;
    if (member.operands_of.empty() || apply_operands(substitute(member.operands_of, variables), pointers))
      return true;
    return attempt_.met_users_layout ||
           fail(member, "does not have one pointer for each operand of its functor");
  }

 private:
  std::string_view why_unreadable(std::string_view type, int depth) const {
    if (depth > kMaxDepth) return "its types nest more than 16 deep";
    if (type.size() > kMaxTypeBytes || budget_ < 0) return "its types are too large";
    return binary::is_among(type, open_types_) ? "a type contains itself" : "";
  }

  bool fail(const MemberLayout& member, const std::string& problem) {
    if (attempt_.problem.empty()) attempt_.problem = '"' + member.name + "\" " + problem;
    return false;
  }

  bool apply_formulas(std::vector<Field>& fields, std::size_t index, const MemberLayout& member,
                      const Variables& variables, const std::vector<Field*>& pointers) {
    if (!member.condition.empty()) {
      std::optional<Formula> condition = read_formula(substitute(member.condition, variables), fields);
      if (!condition) return fail(member, R"(has an "if" that is no formula of the members beside it)");
      fields[index].condition = std::make_shared<Formula>(std::move(*condition));
      fields[index].condition_origin = 0;
    }
    if (member.shape.empty()) return true;
    if (pointers.empty()) return fail(member, R"(has a "shape" and is no pointer)");
    const std::shared_ptr<const ShapeRule> rule = read_shape_rule(member, variables, fields);
    if (!rule)
      return fail(member,
                  R"(has a "shape", "strides" or "shape_if" that is no formula of the members beside it)");
    for (Field* pointer : pointers) {
      pointer->pointee.is_tensor = true;
      pointer->pointee.shape_rule = rule;
      pointer->pointee.shape_origin = 0;
    }
    return true;
  }

  // Returns false if the functor is known, and has another number of operands.
  bool apply_operands(const std::string& functor, const std::vector<Field*>& pointers) const {
    const Spelling spelling(functor);
    bool is_known = false;
    for (const FunctorLayout& layout : layouts_.functors) {
      const std::optional<Variables> variables = layout.pattern.match(spelling);
      is_known = is_known || variables;
      if (!variables || layout.operands.size() != pointers.size()) continue;
      for (std::size_t index = 0; index < pointers.size(); ++index) {
        Pointee& pointee = pointers[index]->pointee;
        if (pointee.codes) continue;
        pointee.element = numeric_type(substitute(layout.operands[index], *variables));
        // An unsigned integer is also how ATen moves elements of any type, for more operators in each
        // release.
        const bool is_unsigned = pointee.element && pointee.element->element.encoding == Encoding::kUnsigned;
        pointee.is_inferred = layout.is_result_inferred && (index == 0 || is_unsigned);
      }
      return true;
    }
    return !is_known;
  }

  std::vector<Field> structs_of(const TypeLayout& layout, const Variables& variables, int depth) {
    std::vector<std::vector<Field>> combinations(1);
    for (const MemberLayout& member : layout.fields) {
      const std::vector<Field> readings = readings_of(member, variables, depth);
      std::vector<std::vector<Field>> longer;
      for (std::vector<Field>& members : combinations) {
        for (std::size_t index = 0; index < readings.size() && longer.size() < kMaxReadings; ++index) {
          const bool is_last = index + 1 == readings.size();
          longer.emplace_back(is_last ? std::exchange(members, {}) : members).push_back(readings[index]);
        }
      }
      combinations = std::move(longer);
    }
    std::vector<Field> structs;
    for (std::vector<Field>& members : combinations) {
      if (std::optional<Field> whole = assemble(layout, variables, std::move(members)))
        structs.push_back(std::move(*whole));
    }
    return structs;
  }

  std::optional<Field> assemble(const TypeLayout& layout, const Variables& variables,
                                std::vector<Field> members) {
    Field whole{.alignment = layout.alignment, .kind = Field::Kind::kComposite};
    for (std::size_t index = 0; index < members.size(); ++index) {
      Field& member = members[index];
      const std::uint32_t offset =
          layout.fields[index].offset.value_or(align_up(whole.size, member.alignment));
      if (offset < whole.size || offset + member.size > kMaxParamBytes) {
        fail(layout.fields[index], "overlaps the member before it, or ends past 32,764 bytes");
        return std::nullopt;
      }
      member.move_by(offset);
      whole.size = offset + member.size;
      whole.alignment = std::max(whole.alignment, member.alignment);
    }
    for (std::size_t index = 0; index < members.size(); ++index) {
      if (!annotate(members, index, layout.fields[index], variables)) return std::nullopt;
    }
    if (layout.is_alias) return members[0].offset == 0 ? std::optional(std::move(members[0])) : std::nullopt;
    for (std::size_t index = 0; index < members.size(); ++index) {
      if (!layout.fields[index].is_hidden) whole.children.push_back(std::move(members[index]));
    }
    whole.size = align_up(std::max(whole.size, 1U), whole.alignment);
    return whole;
  }

  // Size is what chooses among readings. A user's order breaks a tie, but kspy's own order is no evidence.
  void add_reading(std::vector<Field>& readings, Field reading) {
    const auto rival = std::ranges::find(readings, reading.size, &Field::size);
    if (rival == readings.end()) {
      if (readings.size() < kMaxReadings) readings.push_back(std::move(reading));
    } else if (!attempt_.met_users_layout) {
      *rival = {.type = reading.type, .size = reading.size, .alignment = rival->alignment};
      attempt_.is_ambiguous = true;
    }
  }

  const Layouts& layouts_;
  Attempt attempt_;
  std::vector<std::string_view> open_types_;  // Those that are being read, outermost first.
  std::int64_t budget_ = 5000;
};

void make_scalar(Field& field, Encoding encoding) {
  field.kind = Field::Kind::kNumeric;
  field.numeric = {{encoding, field.size}};
}

// Puts `reading`, which starts at offset 0, in the place of an opaque parameter of its size.
bool adopt(Field& param, Field reading) {
  if (reading.size != param.size) return false;
  reading.move_by(param.offset);
  if (!param.name.empty()) reading.name = param.name;
  if (!param.type.empty()) reading.type = param.type;
  param = std::move(reading);
  return true;
}

Field from_debug_info(const DebugValue& value) {
  Field field{.type = value.type, .size = value.size};
  // DWARF leaves out a struct's namespace.
  std::optional<Field> known = Field::named(value.type);
  if (!known && value.kind == DebugValue::Kind::kStruct && !value.type.starts_with("complex"))
    known = Field::named("c10::" + value.type);
  if (value.kind == DebugValue::Kind::kArray)
    known = Field::array_of(from_debug_info(value.members.at(0)), value.count);
  if (known && known->size == value.size) {
    field = std::move(*known);
  } else if (value.kind == DebugValue::Kind::kEnum && value.size <= 8 && std::has_single_bit(value.size)) {
    make_scalar(field, Encoding::kSignless);
  } else if (value.kind == DebugValue::Kind::kStruct) {
    field.kind = Field::Kind::kComposite;
    for (const DebugValue& member : value.members)
      field.children.emplace_back(from_debug_info(member)).move_by(member.offset);
  }
  field.name = value.name;
  return field;
}

void apply_debug_info(std::vector<Field>& fields, const std::vector<DebugValue>& params) {
  if (!std::ranges::equal(params, fields, {}, &DebugValue::size, &Field::size)) return;
  for (std::size_t index = 0; index < fields.size(); ++index) {
    fields[index].name = params[index].name;
    if (fields[index].kind == Field::Kind::kOpaque) adopt(fields[index], from_debug_info(params[index]));
  }
}

// Returns why no reading fits.
std::string adopt_first_that_fits(Field& param, std::vector<Field> readings) {
  const auto fitting = std::ranges::find(readings, param.size, &Field::size);
  if (readings.empty() || (fitting != readings.end() && adopt(param, std::move(*fitting)))) return "";
  return "it has " + std::to_string(readings[0].size) + " bytes, and the parameter " +
         std::to_string(param.size);
}

bool has_pointer(const Field& field) {
  return field.is_pointer() || std::ranges::any_of(field.children, has_pointer);
}

// Applies the layouts to one kernel's parameters, and reports those that should have applied and do not.
class LayoutApplier {
 public:
  LayoutApplier(std::vector<Field>& fields, const binary::KernelName& kernel, const TypeSources& sources)
      : fields_(fields),
        kernel_(kernel),
        sources_(sources),
        resolver_(sources.layouts),
        is_aten_(kernel.name.starts_with("at::") || is_pytorch_attention(kernel)) {}

  void apply() {
    const Spelling name(kernel_.name);
    choose_layout(Spelling(kernel_.instance), name);
    const auto covers_kernel = [&](const KernelLayout& layout) {
      return layout.is_built_in && !layout.is_partial && layout.name.match(name);
    };
    if (chosen_ == nullptr && is_aten_ && std::ranges::any_of(sources_.layouts.kernels, covers_kernel))
      sources_.report_misfit(kernel_.label + " has other template arguments or parameters");
    for (std::size_t index = 0; index < fields_.size(); ++index) read_param(index);
    for (std::size_t index = 0; chosen_ != nullptr && index < fields_.size(); ++index) annotate_param(index);
  }

 private:
  void choose_layout(const Spelling& instance, const Spelling& name) {
    for (const KernelLayout& layout : sources_.layouts.kernels) {
      if (layout.params.size() != fields_.size()) continue;
      std::optional<Variables> match = layout.pattern.match(instance);
      if (!match) match = layout.pattern.match(name);
      if (!match) continue;
      variables_ = std::move(*match);
      chosen_ = &layout;
      return;
    }
  }

  void report(std::size_t index, bool is_users, const std::string& problem) const {
    const std::string text =
        "parameter " + std::to_string(index + 1) + " of " + kernel_.label + ": " + problem;
    if (is_users) {
      sources_.complain("your layout does not apply to " + text);
    } else if (is_aten_) {
      sources_.report_misfit(text);
    }
  }

  void read_param(std::size_t index) {
    Field& field = fields_[index];
    const MemberLayout* param = chosen_ != nullptr ? &chosen_->params[index] : nullptr;
    if (param != nullptr && field.name.empty()) field.name = param->name;
    const bool is_retyped = field.kind == Field::Kind::kOpaque && param != nullptr && !param->type.empty();
    std::string misfit =
        is_retyped ? adopt_first_that_fits(field, resolver_.readings_of(*param, variables_)) : "";
    if (field.kind == Field::Kind::kOpaque && !field.type.empty()) {
      const std::string own_misfit = adopt_first_that_fits(field, resolver_.readings_of(field.type));
      if (misfit.empty()) misfit = own_misfit;
    }
    const LayoutResolver::Attempt attempt = resolver_.take_attempt();
    if (attempt.is_ambiguous) return report(index, false, "two layouts have the same size");
    if (field.kind != Field::Kind::kOpaque) return;
    if (attempt.met_users_layout || (is_retyped && !chosen_->is_built_in)) {
      report(index, true, misfit.empty() ? attempt.problem : misfit);
    } else if (!misfit.empty() && !attempt.met_partial_layout) {
      report(index, false, misfit);
    }
  }

  void annotate_param(std::size_t index) {
    const MemberLayout& param = chosen_->params[index];
    const bool describes_pointers = !param.reads.empty() || !param.writes.empty() ||
                                    !param.elements.empty() || !param.read_members.empty();
    if (chosen_->is_built_in && describes_pointers && !has_pointer(fields_[index])) {
      report(index, false, "its type is unknown");
    } else if (!resolver_.annotate(fields_, index, param, variables_)) {
      report(index, !chosen_->is_built_in, resolver_.take_attempt().problem);
    }
  }

  std::vector<Field>& fields_;
  const binary::KernelName& kernel_;
  const TypeSources& sources_;
  Variables variables_;
  const KernelLayout* chosen_ = nullptr;
  LayoutResolver resolver_;
  bool is_aten_;
};

void apply_ptx(Field& field, const binary::PtxParam& declared) {
  const auto adopt_named = [&](const char* type) { adopt(field, Field::named(type).value()); };
  switch (declared.type) {
    case binary::PtxType::kInteger:
      make_scalar(field, Encoding::kSignless);
      if (field.type.empty()) field.type = "int" + std::to_string(8 * field.size);
      break;
    case binary::PtxType::kPointer: return adopt_named("void*");
    case binary::PtxType::kBfloat: return adopt_named("__nv_bfloat16");
    case binary::PtxType::kFloat:
      return adopt_named(field.size == 2 ? "__half" : field.size == 4 ? "float" : "double");
    default: break;
  }
}

}  // namespace

bool is_pytorch_attention(const binary::KernelName& kernel) {
  return kernel.name.starts_with("pytorch_flash::") ||
         (kernel.name.starts_with("fmha_cutlass") &&
          kernel.demangled.find("(PyTorchMemEffAttention::") != std::string::npos);
}

bool may_be_scalar(const Field& field) {
  return field.kind == Field::Kind::kOpaque && field.size <= 8 && std::has_single_bit(field.size) &&
         !field.type.ends_with('}') && !field.type.ends_with('>');
}

Scalar guess_scalar(const std::byte* bytes, std::uint32_t size) {
  // The bits of an everyday integer are a denormal or a NaN, and those of an everyday float a huge integer.
  const double magnitude = std::abs(size == 4 ? load<float>(bytes) : load<double>(bytes));
  return {magnitude > 1e-20 && magnitude < 1e20 ? Encoding::kFloat : Encoding::kSigned, size};
}

std::vector<Field> describe_arguments(const binary::KernelName& kernel,
                                      const std::vector<binary::Param>& params, const TypeSources& sources) {
  const bool has_types = kernel.parameter_types && kernel.parameter_types->size() == params.size();
  std::vector<Field> fields;
  for (const binary::Param& param : params) {
    Field field{.type = has_types ? (*kernel.parameter_types)[fields.size()] : "",
                .offset = param.offset,
                .size = param.size};
    if (const std::optional<Field> number = Field::named(field.type); number && !adopt(field, *number))
      field.type.clear();
    fields.push_back(std::move(field));
  }
  if (sources.debug_info) apply_debug_info(fields, *sources.debug_info);
  LayoutApplier(fields, kernel, sources).apply();

  if (std::ranges::none_of(fields, may_be_scalar)) return fields;
  const auto declared = sources.find_ptx();
  if (!declared || !std::ranges::equal(*declared, fields, {}, &binary::PtxParam::size, &Field::size))
    return fields;
  for (std::size_t index = 0; index < fields.size(); ++index) {
    if (may_be_scalar(fields[index])) apply_ptx(fields[index], (*declared)[index]);
  }
  return fields;
}

}  // namespace kspy::decode
