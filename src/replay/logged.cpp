#include "replay/logged.h"

#include <fmt/format.h>

#include "log/line_reader.h"
#include "record/reader.h"
#include "record/view.h"

namespace kspy::replay {
namespace {

std::optional<ByteRange> buffer_of(const record::Argument& argument) {
  const auto* text = std::get_if<std::string_view>(&argument.value);
  if (!argument.buffer || argument.buffer->freed || text == nullptr || !text->starts_with("0x"))
    return std::nullopt;
  const auto address = binary::leading_number<std::uint64_t>(text->substr(2), 16);
  if (!address || argument.buffer->offset > *address || argument.buffer->size > decode::kAddressesEnd)
    return std::nullopt;
  return ByteRange{*address - argument.buffer->offset, argument.buffer->size};
}

ByteRange range_of(const record::BufferChange& change) {
  return {change.address(), std::min(change.buffer->size, decode::kAddressesEnd)};
}

void add_entries(const record::Argument& argument, const std::string& name,
                 std::optional<std::size_t> position, std::vector<Entry>& entries) {
  if (!argument.members) {
    entries.push_back(
        {name, std::string(argument.type), argument.offset, argument.size, position, buffer_of(argument)});
    if (argument.tensor) entries.back().tensor = *argument.tensor;
    entries.back().is_guess = argument.inferred;
    return;
  }
  for (std::size_t index = 0; const record::Argument& member : *argument.members) {
    // The members of an opaque struct are only its pointers.
    const std::uint32_t distance = member.offset - argument.offset;
    const std::string own = !member.name.empty() ? fmt::format(".{}", member.name)
                            : !argument.hex      ? fmt::format("[{}]", index)
                            : distance > 0       ? fmt::format("+{}", distance)
                                                 : "";
    add_entries(member, name + own, std::nullopt, entries);
    // Such as a TMA descriptor, whose type is that of the whole.
    if (own.empty()) entries.back().type = argument.type;
    ++index;
  }
}

Logged::Launch describe(const record::Launch& launch) {
  Logged::Launch described;
  for (std::size_t index = 0; launch.args && index < launch.args->size(); ++index) {
    const record::Argument& argument = (*launch.args)[index];
    add_entries(argument, argument.name.empty() ? fmt::format("arg{}", index) : std::string(argument.name),
                index, described.entries);
  }
  if (!launch.gemm) return described;
  const record::Gemm& gemm = *launch.gemm;
  const auto add = [&](const char* name, const std::optional<record::Operand>& operand) {
    if (operand && !operand->pointer_array)
      described.matrices.try_emplace(operand->address(),
                                     record::Tensor{operand->dtype, operand->shape, operand->strides, name});
  };
  add("result", gemm.result);
  add("a", gemm.a);
  add("b", gemm.b);
  add("c", gemm.c);
  add("bias", gemm.bias);
  add("aux", gemm.aux);
  return described;
}

// An edit that moves its data as `uint4` says nothing of the numbers.
bool is_packed_integers(const std::string& type) {
  const auto pointee =
      type.ends_with('*') ? decode::numeric_type(type.substr(0, type.size() - 1)) : std::nullopt;
  return pointee && pointee->is_vector && !decode::ElementType{pointee->element}.is_floating();
}

void add_declared(const binary::DebugValue& value, const std::string& name, std::uint32_t offset,
                  std::uint32_t end, std::vector<Entry>& leaves) {
  using Kind = binary::DebugValue::Kind;
  constexpr std::size_t kMostLeaves = 4096;
  if (value.size == 0 || std::uint64_t{offset} + value.size > end || leaves.size() == kMostLeaves) return;
  if (value.kind == Kind::kStruct) {
    for (const binary::DebugValue& member : value.members)
      add_declared(member, member.name.empty() ? name : name + "." + member.name, offset + member.offset, end,
                   leaves);
  } else if (value.kind == Kind::kArray) {
    for (std::uint32_t index = 0; index < std::min(value.count, value.size) && !value.members.empty();
         ++index)
      add_declared(value.members[0], fmt::format("{}[{}]", name, index),
                   offset + index * value.members[0].size, end, leaves);
  } else {
    leaves.push_back({name, is_packed_integers(value.type) ? "void*" : value.type, offset, value.size});
  }
}

}  // namespace

void describe_by_source(std::vector<Entry>& entries, const binary::DebugValue& param, std::uint32_t offset) {
  const auto is_named_within = [&](const Entry& entry) {
    return entry.offset - offset < param.size && entry.has_name();
  };
  if (param.name.empty() || std::ranges::any_of(entries, is_named_within)) return;
  std::vector<Entry> leaves;
  add_declared(param, param.name, offset, offset + param.size, leaves);
  for (Entry& leaf : leaves) {
    const auto logged = std::ranges::find_if(
        entries, [&](const Entry& entry) { return entry.offset == leaf.offset && entry.size == leaf.size; });
    if (logged == entries.end()) {
      entries.push_back(std::move(leaf));
      continue;
    }
    // A union's first member stands for it.
    if (logged->has_name()) continue;
    logged->logged_name = std::exchange(logged->name, leaf.name);
    if (logged->element_type(nullptr)) continue;
    logged->type = leaf.type;
    logged->is_guess = false;
  }
}

std::optional<decode::Scalar> Entry::scalar() const {
  std::optional<decode::NumericType> known = decode::numeric_type(type);
  if (!known) known = decode::numeric_type(type + "_t");
  if (!known || known->is_vector || known->size() != size || size > sizeof(std::uint64_t))
    return std::nullopt;
  // That is how a log spells the integers of PTX.
  if (type.starts_with("int") && binary::is_digit(type.back()))
    known->element.encoding = decode::Encoding::kSignless;
  return known->element;
}

// `char*` and `void*` say nothing, and neither does an unsigned type that was inferred, as from a descriptor.
std::optional<decode::ElementType> Entry::element_type(const record::Tensor* known) const {
  if (const auto named = known != nullptr ? record::element_type_named(known->dtype) : std::nullopt) {
    if (!known->inferred || named->scalar.encoding != decode::Encoding::kUnsigned) return named;
  }
  if (!type.ends_with('*')) return std::nullopt;
  const std::string pointee = type.substr(0, type.size() - 1);
  const std::optional<decode::NumericType> numeric = decode::numeric_type(pointee);
  if (!numeric || numeric->element.size > kPointerBytes ||
      (numeric->element.size == 1 && binary::has_text(pointee, "char")))
    return std::nullopt;
  return record::element_type_named(decode::ElementType{numeric->element}.name());
}

bool Entry::is_called(std::string_view wanted) const {
  return name == wanted || (!logged_name.empty() && logged_name == wanted) ||
         name.ends_with(fmt::format(".{}", wanted)) || (position && wanted == std::to_string(*position));
}

Logged::Logged(const std::filesystem::path& folder, const record::Captured& capture,
               const std::vector<const record::Operation*>& wanted) {
  for (const record::Operation* launch : wanted) launches[*launch->seq];
  record::Reader reader(log::file_within(folder, "log.jsonl"), {.defers_arguments = true, .is_quiet = true});
  while (const record::Record* record = reader.next()) {
    if (capture.memory_file.filename() != fmt::format("memory-{}.bin", record->process)) continue;
    if (const auto* kernel = record->as<record::Kernel>()) {
      static_cast<record::Record&>(kernels[kernel->id] = *kernel) = {};
    } else if (const auto* alloc = record->as<record::Alloc>(); alloc != nullptr && alloc->buffer) {
      allocations.push_back({alloc->seq, range_of(*alloc)});
    } else if (const auto* gone = record->as<record::Free>(); gone != nullptr && gone->buffer) {
      if (gone->buffer->kind == record::Buffer::kAllocation)
        allocations.push_back({gone->seq, range_of(*gone), true});
    } else if (const auto* launch = record->as<record::Launch>();
               launch != nullptr && launch->seq && launches.contains(*launch->seq)) {
      reader.read_arguments();
      launches[*launch->seq] = describe(*launch);
    }
  }
  for (const record::Operation* launch : wanted) {
    std::vector<Entry>& entries = launches[*launch->seq].entries;
    const std::vector<record::Param> params =
        kernels[*launch->kernel_id].params.value_or(std::vector<record::Param>());
    // Under --args none.
    for (std::size_t index = 0, count = entries.empty() ? params.size() : 0; index < count; ++index)
      entries.push_back({fmt::format("arg{}", index), "", params[index].offset, params[index].size, index});
    const auto is_outside = [&](const auto& each) {
      return std::uint64_t{each.offset} + each.size > launch->hex->size() / 2;
    };
    if (std::ranges::any_of(params, is_outside) || std::ranges::any_of(entries, is_outside))
      throw std::runtime_error(
          fmt::format("the capture is damaged: launch {} lacks some of its parameters", *launch->seq));
  }
}

}  // namespace kspy::replay
