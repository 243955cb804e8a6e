#include "decode/arguments.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "decode/layout_resolver.h"

namespace kspy::decode {
namespace {

using binary::DebugValue;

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

// Returns why none does.
std::string adopt_first_that_fits(Field& param, std::vector<Field> readings) {
  const auto fitting = std::ranges::find(readings, param.size, &Field::size);
  if (readings.empty() || (fitting != readings.end() && adopt(param, std::move(*fitting)))) return "";
  return "it has " + std::to_string(readings[0].size) + " bytes, and the parameter " +
         std::to_string(param.size);
}

// Null if none matches.
const KernelLayout* find_kernel_layout(const binary::KernelName& kernel, std::size_t param_count,
                                       const Layouts& layouts, Variables& variables) {
  const Spelling instance(kernel.instance);
  const Spelling name(kernel.name);
  for (const KernelLayout& layout : layouts.kernels) {
    if (layout.params.size() != param_count) continue;
    std::optional<Variables> match = layout.pattern.match(instance);
    if (!match) match = layout.pattern.match(name);
    if (!match) continue;
    variables = std::move(*match);
    return &layout;
  }
  return nullptr;
}

void apply_layouts(std::vector<Field>& fields, const binary::KernelName& kernel, const TypeSources& sources) {
  Variables variables;
  const KernelLayout* chosen = find_kernel_layout(kernel, fields.size(), sources.layouts, variables);
  LayoutResolver resolver(sources.layouts);
  const bool is_users = chosen != nullptr && !chosen->is_built_in;
  const auto complain = [&](std::size_t index, const std::string& problem) {
    sources.complain("your layout does not apply to parameter " + std::to_string(index + 1) + " of " +
                     kernel.label + ": " + problem);
  };
  for (std::size_t index = 0; index < fields.size(); ++index) {
    Field& field = fields[index];
    const MemberLayout* param = chosen != nullptr ? &chosen->params[index] : nullptr;
    if (param != nullptr && field.name.empty()) field.name = param->name;
    const bool is_retyped = field.kind == Field::Kind::kOpaque && param != nullptr && !param->type.empty();
    std::string misfit =
        is_retyped ? adopt_first_that_fits(field, resolver.readings_of(*param, variables)) : "";
    if (field.kind == Field::Kind::kOpaque && !field.type.empty()) {
      const std::string own_misfit = adopt_first_that_fits(field, resolver.readings_of(field.type));
      if (misfit.empty()) misfit = own_misfit;
    }
    const LayoutResolver::Attempt attempt = resolver.take_attempt();
    if (field.kind == Field::Kind::kOpaque && (attempt.met_users_layout || (is_retyped && is_users)))
      complain(index, misfit.empty() ? attempt.problem : misfit);
  }
  for (std::size_t index = 0; chosen != nullptr && index < fields.size(); ++index) {
    if (!resolver.annotate(fields, index, chosen->params[index], variables) && is_users)
      complain(index, resolver.take_attempt().problem);
  }
}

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
  apply_layouts(fields, kernel, sources);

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
