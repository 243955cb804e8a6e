#include "collect/kernels/triton.h"

#include <fmt/format.h>

#include <bit>
#include <map>

#include "collect/tensors/values.h"

namespace kspy::collect {
namespace {

using record::NamedValue;

constexpr std::uint32_t kDescriptorBytes = 128;
constexpr std::size_t kMaxConstantTextBytes = 4096;

NamedValue read_python_value(binary::Cursor& cursor, int depth) {
  using enum wire::PythonKind;
  const auto header = cursor.fixed<wire::PythonValue>();
  NamedValue read{.name = std::string(binary::as_text(cursor.take(header.name_size)))};
  const auto count = static_cast<std::uint64_t>(header.bits);
  switch (header.kind) {
    case kBool: read.value = header.bits != 0; break;
    case kInt: read.value = header.bits; break;
    case kFloat: read.value = std::bit_cast<double>(header.bits); break;
    case kText: read.value = std::string(binary::as_text(cursor.take(count))); break;
    case kList:
      if (depth >= wire::kMaxPythonDepth) throw binary::FormatError("Triton's values are nested too deeply");
      for (auto& members = read.members.emplace(); members.size() < count;)
        members.push_back(read_python_value(cursor, depth + 1));
      break;
    default: break;
  }
  return read;
}

std::span<const NamedValue> items_of(const NamedValue& list) {
  return list.members ? std::span(*list.members) : std::span<const NamedValue>();
}

const NamedValue* find_item(const NamedValue& dict, std::string_view key) {
  const std::span items = items_of(dict);
  const auto found = std::ranges::find(items, key, &NamedValue::name);
  return found != items.end() ? &*found : nullptr;
}

// None if there is no such item.
const NamedValue& item_of(const NamedValue& dict, std::string_view key) {
  static const NamedValue none;
  const NamedValue* found = find_item(dict, key);
  return found != nullptr ? *found : none;
}

std::string_view str_of(const NamedValue& value) {
  const auto* text = std::get_if<std::string>(&value.value);
  return text != nullptr ? std::string_view(*text) : std::string_view();
}

bool is_scalar(const NamedValue& value) { return value.value.index() != 0; }

// In the form of `op_args`.
NamedValue as_constant(NamedValue value, std::size_t most_elements) {
  if (str_of(value).size() > kMaxConstantTextBytes) value.value = std::string("<str>");
  if (!value.members) return value;
  for (NamedValue& member : *value.members) member = as_constant(std::move(member), most_elements);
  NamedValue list = list_of(std::move(*value.members), most_elements);
  list.name = std::move(value.name);
  return list;
}

// The arguments in the kernel's source, with each tuple taken apart.
class TritonArguments {
 public:
  struct Passed {
    std::string name;
    std::string_view type;
  };

  std::vector<Passed> passed;
  std::vector<NamedValue> constants;

  // Releases differ in whether a key is an argument's name or its index.
  explicit TritonArguments(const NamedValue& values) : constants_(item_of(values, "constants")) {
    const NamedValue& signature = item_of(values, "signature");
    std::size_t count = 0;
    for (const NamedValue& each : items_of(item_of(values, "arg_names"))) {
      const std::string name(str_of(each));
      const std::string index = std::to_string(count++);
      const NamedValue* type = find_item(signature, name);
      add(name, find_item(constants_, name) != nullptr ? name : index,
          type != nullptr ? *type : item_of(signature, index));
    }
  }

 private:
  void add(const std::string& name, const std::string& key, const NamedValue& type) {
    if (const NamedValue* constant = find_item(constants_, key)) {
      constants.emplace_back(*constant).name = name;
      return;
    }
    if (is_scalar(type) && !str_of(type).starts_with("constexpr")) passed.push_back({name, str_of(type)});
    for (std::size_t index = 0; const NamedValue& element : items_of(type)) {
      add(element.name.empty() ? fmt::format("{}[{}]", name, index) : name + '.' + element.name,
          fmt::format("{}.{}", key, index), element);
      ++index;
    }
  }

  const NamedValue& constants_;
};

// As a C++ kernel would have it. Empty if kspy has no such type.
std::string cpp_type_of(std::string_view type) {
  static const std::map<std::string_view, std::string_view> types = {{"i1", "bool"},
                                                                     {"u1", "bool"},
                                                                     {"i8", "signed char"},
                                                                     {"i16", "short"},
                                                                     {"i32", "int"},
                                                                     {"i64", "long"},
                                                                     {"u8", "unsigned char"},
                                                                     {"u16", "unsigned short"},
                                                                     {"u32", "unsigned int"},
                                                                     {"u64", "unsigned long"},
                                                                     {"fp16", "__half"},
                                                                     {"bf16", "__nv_bfloat16"},
                                                                     {"fp32", "float"},
                                                                     {"fp64", "double"},
                                                                     {"fp8e4nv", "__nv_fp8_e4m3"},
                                                                     {"fp8e5", "__nv_fp8_e5m2"},
                                                                     {"fp8e4b8", "c10::Float8_e4m3fnuz"},
                                                                     {"fp8e5b16", "c10::Float8_e5m2fnuz"}};
  if (!type.starts_with('*')) return std::string(types.contains(type) ? types.at(type) : "");
  const bool is_const = type.starts_with("*k");
  const auto element = types.find(type.substr(is_const ? 2 : 1));
  return fmt::format("{}{}*", element != types.end() ? element->second : "void", is_const ? " const" : "");
}

// Works out the parameters that the arguments become. One that is left opaque is a tensor map.
class TritonParameters {
 public:
  explicit TritonParameters(const std::vector<decode::Field>& real) : real_(real) {}

  std::vector<decode::Field> fields;

  void add(std::string name, std::string_view type) {
    if (type.starts_with("tensordesc")) return add_descriptor(name, type);
    // A type that kspy does not know has no size, and so fits no parameter.
    decode::Field field = decode::Field::named(cpp_type_of(type))
                              .value_or(decode::Field{.size = type == "nvTmaDesc" ? kDescriptorBytes : 0});
    field.name = std::move(name);
    field.pointee.is_tensor = field.pointee.element.has_value();
    fields.push_back(std::move(field));
  }

 private:
  bool is_next(std::uint32_t size) const {
    return fields.size() < real_.size() && real_[fields.size()].size == size;
  }

  void add_each(const std::string& name, std::size_t rank, std::string_view type) {
    for (std::size_t axis = 0; axis < rank; ++axis) add(fmt::format("{}[{}]", name, axis), type);
  }

  // The type is like `tensordesc<fp16[64, 32]>`. Where no TMA is used, the map's contents take its place.
  void add_descriptor(const std::string& name, std::string_view type) {
    constexpr std::string_view kRank = "input_rank=";
    const std::string_view block = type.substr(0, type.find(']'));
    const std::string_view head = block.substr(0, block.find('['));
    const std::string_view element = head.substr(head.find('<') + 1);
    std::size_t rank = 1 + std::ranges::count(block, ',');
    if (const std::size_t at = type.find(kRank); at != std::string_view::npos)
      rank = binary::leading_number(type.substr(at + kRank.size())).value_or(0);
    rank = std::min(rank, real_.size());
    if (is_next(kDescriptorBytes)) {
      add(name, "nvTmaDesc");
      fields.back().type = type;
    } else {
      add(name + ".base", fmt::format("*{}", element));
      add_each(name + ".base_shape", rank, "i64");
      add_each(name + ".base_strides", rank, "i64");
      // Later releases have more of these.
      for (const char* flag : {".pads_with_nan", ".round_f32_to_tf32"}) {
        if (is_next(1)) add(name + flag, "i1");
      }
    }
    add_each(name + ".shape", rank, "i32");
    add_each(name + ".strides", rank, "i64");
  }

  const std::vector<decode::Field>& real_;
};

// Where a name stands in a function's source.
struct Mentions {
  int loads = 0;
  int stores = 0;
  int others = 0;  // Its declaration is one. Through any other it may be read or written.
};

std::map<std::string_view, Mentions> mentions_in(std::string_view source) {
  std::map<std::string_view, Mentions> mentions;
  for (std::size_t at = 0; at < source.size(); ++at) {
    const std::string_view before = source.substr(0, at);
    while (at < source.size() && binary::is_word(source[at])) ++at;
    const std::string_view after = source.substr(at);
    if (at == before.size() || after.starts_with(".dtype") || after.starts_with(" is ")) continue;
    Mentions& its = mentions[source.substr(before.size(), at - before.size())];
    ++(before.ends_with("tl.load(") ? its.loads : before.ends_with("tl.store(") ? its.stores : its.others);
  }
  return mentions;
}

// Inductor's names alone do not tell: it also loads from an out_ptr, and adds atomically to any pointer.
void mark_access(const NamedValue& values, std::vector<decode::Field>& fields) {
  const std::map<std::string_view, Mentions> mentions = mentions_in(str_of(item_of(values, "source")));
  const bool is_generated = item_of(values, "custom_kernel").value == record::Value(false);
  const std::span mutated = items_of(item_of(values, "mutated_arg_names"));
  for (decode::Field& field : fields) {
    const auto found = mentions.find(field.name);
    if (!field.is_pointer() || found == mentions.end() || found->second.others != 1) continue;
    const Mentions& its = found->second;
    if (its.loads > 0 && its.stores == 0) field.pointee.is_const = true;
    // Other kernels may store to just a part, as into a cache, so that what was there still counts.
    field.pointee.is_output = its.stores > 0 && its.loads == 0 && is_generated &&
                              field.name.starts_with("out_ptr") &&
                              std::ranges::count(mutated, field.name, str_of) == 0;
  }
}

bool has_layout(const decode::Field& field) {
  return !field.name.empty() || field.pointee.element || field.pointee.is_const || field.pointee.is_output;
}

}  // namespace

TritonKernel::TritonKernel(wire::Bytes values) {
  binary::Cursor cursor(values, "Triton's values");
  try {
    values_ = read_python_value(cursor, 0);
  } catch (const binary::FormatError&) {
    values_ = {};
  }
}

bool TritonKernel::describe(std::vector<decode::Field>& fields) const {
  if (!item_of(values_, "arg_names").members || !item_of(values_, "signature").members) return false;
  const TritonArguments arguments(values_);
  TritonParameters parameters(fields);
  for (const auto& [name, type] : arguments.passed) {
    if (parameters.fields.size() > fields.size()) return false;
    parameters.add(name, type);
  }
  mark_access(values_, parameters.fields);
  // From Triton 3.3 and 3.5 on, every kernel has these.
  for (const std::string name : {"global_scratch", "profile_scratch"}) {
    if (is_scalar(item_of(item_of(values_, "options"), name + "_size")) ||
        item_of(values_, "has_" + name).value == record::Value(true))
      parameters.add(name, "*void");
  }
  if (!std::ranges::equal(parameters.fields, fields, {}, &decode::Field::size, &decode::Field::size))
    return false;

  for (std::size_t index = 0; index < fields.size(); ++index) {
    decode::Field& field = fields[index];
    decode::Field& declared = parameters.fields[index];
    if (declared.kind != decode::Field::Kind::kOpaque && !has_layout(field)) {
      declared.move_by(field.offset);
      field = std::move(declared);
    } else if (field.name.empty()) {
      field.name = declared.name;
      if (declared.kind == decode::Field::Kind::kOpaque) field.type = declared.type;
    }
  }
  return true;
}

std::vector<NamedValue> TritonKernel::constants(std::size_t most_elements) const {
  std::vector<NamedValue> constants = TritonArguments(values_).constants;
  for (const char* name : {"num_warps", "num_ctas", "num_stages", "maxnreg", "enable_fp_fusion"}) {
    const NamedValue& option = item_of(item_of(values_, "options"), name);
    // A kernel can also take an option as a constexpr.
    if (is_scalar(option) && std::ranges::count(constants, name, &NamedValue::name) == 0)
      constants.push_back(option);
  }
  for (NamedValue& constant : constants) constant = as_constant(std::move(constant), most_elements);
  return constants;
}

}  // namespace kspy::collect
