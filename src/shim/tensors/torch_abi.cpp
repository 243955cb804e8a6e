#include "shim/tensors/torch_abi.h"

#include <bit>

#include "binary/pytorch.h"
#include "shim/loader/objects.h"
#include "shim/python/objects.h"

namespace kspy::shim {
namespace {

namespace torch_symbol = binary::torch_symbol;

constexpr std::int64_t kInlineSizes = 5;

// In words. A TensorImpl, a StorageImpl and a ConstantString each begin with a vtable and their counts.
constexpr std::size_t kFirstMember = 2;
constexpr std::size_t kAutogradMeta = 3;
// From a TensorImpl's rank.
constexpr std::size_t kStorageOffset = 11, kNumel = 12, kTypeAndDevice = 13;

struct TypeAndDevice {
  std::uint16_t type;  // A c10::ScalarType, or one of Caffe2's types above those.
  std::int8_t device_type, device_index;
  std::uint32_t flags;
};

// Tags of an IValue. The later ones have moved between releases, so they count from the list's.
constexpr std::uint32_t kNoneTag = 0, kDoubleTag = 3, kIntTag = 5;
constexpr std::array<std::uint32_t, 2> kListTags = {13, 14};
constexpr std::uint32_t kBoolBeforeList = 4, kStringBeforeList = 2, kDeviceAfterList = 4;

Words words_at(std::int64_t address) { return reinterpret_cast<Words>(address); }

bool has_vtable(Words object, Words vtable) {
  constexpr std::size_t kVtableHeaderWords = 2;
  return words_at(object[0]) == vtable + kVtableHeaderWords;
}

bool is_defined(std::string_view symbol) { return first_definition(symbol) != nullptr; }

// Returns the room for the words that follow it.
std::int64_t* add_header(const wire::Value& value, WordScratch& words, std::size_t following = 0) {
  constexpr std::size_t kHeaderWords = sizeof value / sizeof(std::int64_t);
  std::int64_t* room = words.extend(kHeaderWords + following);
  const auto header = std::bit_cast<std::array<std::int64_t, kHeaderWords>>(value);
  room[0] = header[0];
  room[1] = header[1];
  return room + kHeaderWords;
}

// In a loop over a tensor's dimensions, which are too few to be worth a call of memcpy or vector code.
void keep_loop_plain() { asm volatile(""); }

// Given a RecordFunction in which each word holds the square of its index, a getter reveals which word it
// reads, or the size of which vector. The low bytes are zero, which selects the kind of call that has a plain
// name.
constexpr int kProbeShift = 32;
constexpr auto kProbe = [] {
  std::array<std::int64_t, 96> words{};
  for (std::size_t index = 0; index < words.size(); ++index)
    words[index] = static_cast<std::int64_t>(index * index) << kProbeShift;
  return words;
}();

// These two give 0 if the getter did something else.
std::size_t word_read_by(std::uint64_t answer) {
  const auto* found = std::ranges::find(kProbe, static_cast<std::int64_t>(answer));
  return found != kProbe.end() ? static_cast<std::size_t>(found - kProbe.begin()) : 0;
}

std::size_t vector_measured_by(std::size_t count) {
  const std::size_t difference = count * sizeof(IValue) >> kProbeShift;
  return difference % 2 == 1 && difference / 2 < kProbe.size() ? difference / 2 : 0;
}

// The undefined tensor has rank 1, size 0 and stride 1. Before PyTorch 2.3 these lie further on, because
// each object's counts take two words, and lists would be misread.
std::size_t find_rank(Words undefined) {
  constexpr std::size_t kLatest = 8;
  for (std::size_t index = 2; index <= kLatest; ++index) {
    if (undefined[index] == 1 && undefined[index + 1] == 0 && undefined[index + 1 + kInlineSizes] == 1)
      return index;
  }
  return 0;
}

// An AliasInfo has two unordered_sets, a vector of the AliasInfos of a list's elements, and then this flag.
bool is_written(Words alias) {
  constexpr std::size_t kContained = 14, kIsWrite = 17;
  return alias != nullptr &&
         (static_cast<std::uint8_t>(alias[kIsWrite]) != 0 ||
          (alias[kContained] != alias[kContained + 1] && is_written(words_at(alias[kContained]))));
}

}  // namespace

bool TorchAbi::find_names() {
  if (!binary::can_follow_operators(is_defined)) return false;
  name = first_definition<const char*(Words)>(torch_symbol::kName);
  is_async = first_definition<bool(Words)>(torch_symbol::kIsAsync);
  return true;
}

bool TorchAbi::find_shapes() {
  is_tensor_list_ = first_definition<bool(const IValue*)>(torch_symbol::kIsTensorList);
  input_count_ = first_definition<std::size_t(Words)>(torch_symbol::kNumInputs);
  undefined_tensor_ = first_definition<const std::int64_t>(torch_symbol::kUndefinedTensor);
  nested_vtable_ = first_definition<const std::int64_t>(torch_symbol::kNestedTensorVtable);
  rank_at_ = find_rank(undefined_tensor_);
  const std::size_t count_at = rank_at_ != 0 ? word_read_by(input_count_(kProbe.data())) : 0;
  inputs_at_ = count_at - 1;
  if (count_at != 0 && is_defined(torch_symbol::kTensorType)) list_tag_ = find_list_tag();
  return count_at != 0;
}

bool TorchAbi::find_values() {
  if (!binary::can_follow_tensors(is_defined)) return false;
  thread_id = first_definition<std::uint64_t()>(torch_symbol::kCurrentThreadId);
  plain_vtable_ = first_definition<const std::int64_t>(torch_symbol::kTensorVtable);
  python_class_ = first_definition<const Object>(torch_symbol::kPythonTensorClass);
  name_at_ = word_read_by(number_of(name(kProbe.data())));
  output_count_ = first_definition<std::size_t(Words)>(torch_symbol::kNumOutputs);
  outputs_at_ = vector_measured_by(output_count_(kProbe.data()));
  has_values = (string_words() == 1 || string_words() == 4) && outputs_at_ > inputs_at_ && list_tag_ != 0;
  return has_values;
}

// isTensorList looks at the payload only if the tag is the list's.
std::uint32_t TorchAbi::find_list_tag() const {
  constexpr std::size_t kElementType = 5;
  std::array<std::int64_t, 8> list{};
  list[kElementType] = *first_definition<Words()>(torch_symbol::kTensorType)();
  for (const std::uint32_t tag : kListTags) {
    if (const IValue value{list.data(), tag}; is_tensor_list_(&value)) return tag;
  }
  return 0;
}

std::span<const std::int64_t> TorchAbi::sizes_of(Words tensor) const {
  if (tensor == undefined_tensor_ || has_vtable(tensor, nested_vtable_)) return {};
  const std::int64_t rank = tensor[rank_at_];
  const Words sizes = tensor + rank_at_ + 1;
  return {rank > kInlineSizes ? words_at(*sizes) : sizes, static_cast<std::size_t>(rank)};
}

// PyTorch's own test compares types, which is slow, and most lists are sizes.
bool TorchAbi::is_tensor_list(const IValue& value) const {
  if (value.tag < kListTags.front()) return false;
  const bool has_integers =
      value.tag == list_tag_ && !value.elements().empty() && value.elements()[0].tag == kIntTag;
  return !has_integers && is_tensor_list_(&value);
}

void TorchAbi::add_shape(const IValue& value, WordScratch& words) const {
  if (value.tag != IValue::kTensor) {
    *words.extend(1) = 0;
    return;
  }
  const std::span sizes = sizes_of(value.object);
  std::int64_t* room = words.extend(1 + sizes.size());
  room[0] = std::ssize(sizes);
  for (const std::int64_t size : sizes) {
    *++room = size;
    keep_loop_plain();
  }
}

[[gnu::flatten, gnu::hot]] void TorchAbi::add_shapes(std::span<const IValue> inputs,
                                                     WordScratch& words) const {
  for (const IValue& input : inputs) {
    if (is_tensor_list(input)) {
      for (const IValue& element : input.elements()) add_shape(element, words);
    } else {
      add_shape(input, words);
    }
  }
}

// A FunctionSchema begins with two strings and its arguments. An Argument begins with its name, and ends with
// its AliasInfo and two flags.
[[gnu::hot]] void TorchAbi::add_schema(Words call, Scratch<char>& text) const {
  const Words arguments = words_at(call[name_at_]) + 2 * string_words();
  const std::size_t count = input_count_(call);
  // An operator with no arguments still has a schema.
  if (count == 0) {
    *text.extend(1) = '\0';
    return;
  }
  const auto size = static_cast<std::size_t>(words_at(arguments[1]) - words_at(arguments[0])) / count;
  for (std::size_t index = 0; index < count; ++index) {
    const Words argument = words_at(arguments[0]) + index * size;
    const bool is_out = static_cast<std::uint8_t>(argument[size - 1] >> 8) != 0;
    const std::string_view argument_name = reinterpret_cast<const char*>(argument[0]);
    char* room = text.extend(argument_name.size() + 2);
    room[0] = !is_written(words_at(argument[size - 2])) ? wire::kInput : is_out ? wire::kOut : wire::kMutated;
    std::memcpy(room + 1, argument_name.data(), argument_name.size() + 1);
  }
}

[[gnu::flatten, gnu::hot]] void TorchAbi::add_values(std::span<const IValue> values,
                                                     WordScratch& words) const {
  const std::size_t start = words.size();
  for (const IValue& value : values) add_value(value, 0, words);
  if (words.size() - start > wire::kMaxValueWords) words.cut_to(start);
}

[[gnu::flatten, gnu::noinline, gnu::hot]] void TorchAbi::add_list(const IValue& list, int depth,
                                                                  WordScratch& words) const {
  add_header({.kind = wire::ValueKind::kList, .count = size_of(list.elements())}, words);
  for (const IValue& element : list.elements()) add_value(element, depth + 1, words);
}

void TorchAbi::add_value(const IValue& value, int depth, WordScratch& words) const {
  using enum wire::ValueKind;
  const auto bits = reinterpret_cast<std::int64_t>(value.object);
  if (value.tag == kIntTag || value.tag == kNoneTag) {
    add_header({.kind = value.tag == kIntTag ? kInt : kNone, .bits = bits}, words);
  } else if (value.tag == IValue::kTensor) {
    if (const std::optional<wire::Value> number = number_in(value.object)) {
      add_header(*number, words);
    } else {
      add_tensor(value.object, words);
    }
  } else if (value.tag == list_tag_ && depth < wire::kMaxListDepth) {
    add_list(value, depth, words);
  } else if (value.tag == list_tag_ - kStringBeforeList) {
    const auto* text = reinterpret_cast<const char*>(value.object[kFirstMember]);
    const std::size_t size = strnlen(text, wire::kMaxStringBytes);
    const std::size_t text_words = (size + sizeof bits - 1) / sizeof bits;
    std::memcpy(add_header({.kind = kString, .count = static_cast<std::uint32_t>(size)}, words, text_words),
                text, size);
  } else if (value.tag == list_tag_ - kBoolBeforeList) {
    add_header({.kind = kBool, .bits = bits & 1}, words);
  } else if (value.tag == list_tag_ + kDeviceAfterList) {
    add_header({.kind = kDevice, .bits = bits}, words);
  } else {
    add_header({.kind = value.tag == kDoubleTag ? kDouble : kObject, .bits = bits}, words);
  }
}

// Sparse, nested, quantized and functorch's tensors are of other classes. Meta and fake tensors, and
// subclasses that wrap others, have a storage with no memory.
bool TorchAbi::is_strided_memory(Words tensor) const {
  const Words storage = words_at(tensor[kFirstMember]);
  return has_vtable(tensor, plain_vtable_) && storage != nullptr &&
         (storage[kFirstMember] != 0 || tensor[rank_at_ + kNumel] == 0);
}

// The 2 of `x * 2` reaches the operator as a CPU tensor with no dimensions.
std::optional<wire::Value> TorchAbi::number_in(Words tensor) const {
  using enum wire::ValueKind;
  constexpr std::uint16_t kLong = 4, kFloat64 = 7;
  if (tensor[rank_at_] != 0 || !is_strided_memory(tensor)) return std::nullopt;
  const auto [type, device_type, device_index, flags] =
      std::bit_cast<TypeAndDevice>(tensor[rank_at_ + kTypeAndDevice]);
  if (device_type != 0 || (type != kLong && type != kFloat64) || tensor[rank_at_ + kStorageOffset] != 0)
    return std::nullopt;
  const auto* data = reinterpret_cast<Object>(words_at(tensor[kFirstMember])[kFirstMember]);
  return wire::Value{.kind = type == kLong ? kInt : kDouble, .bits = field<std::int64_t>(data, 0)};
}

void TorchAbi::add_tensor(Words tensor, WordScratch& words) const {
  using enum wire::ValueKind;
  const auto [type, device_type, device_index, flags] =
      std::bit_cast<TypeAndDevice>(tensor[rank_at_ + kTypeAndDevice]);
  if (!is_strided_memory(tensor) || type > UINT8_MAX) {
    const wire::ValueKind kind = has_vtable(tensor, plain_vtable_) ? kHollow : kUnreadable;
    add_header({.kind = tensor == undefined_tensor_ ? kNone : kind, .bits = device_type}, words);
    return;
  }
  const std::span sizes = sizes_of(tensor);
  const std::size_t rank = sizes.size();
  const wire::Value header{kTensor, static_cast<std::uint8_t>(type), 0, size_of(sizes),
                           words_at(tensor[kFirstMember])[kFirstMember]};
  std::int64_t* room = add_header(header, words, 1 + 2 * rank);
  room[0] = tensor[rank_at_ + kStorageOffset];
  const Words strides = sizes.data() + std::max<std::size_t>(rank, kInlineSizes);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    room[1 + axis] = sizes[axis];
    room[1 + rank + axis] = strides[axis];
    keep_loop_plain();
  }
}

std::span<const IValue> TorchAbi::tensors_in(const IValue& value) const {
  if (value.tag == IValue::kTensor) return {&value, 1};
  return is_tensor_list(value) ? value.elements() : std::span<const IValue>();
}

std::uint64_t TorchAbi::cpu_storage_of(Words tensor) const {
  const bool is_on_cpu = is_strided_memory(tensor) &&
                         std::bit_cast<TypeAndDevice>(tensor[rank_at_ + kTypeAndDevice]).device_type == 0;
  return is_on_cpu ? static_cast<std::uint64_t>(words_at(tensor[kFirstMember])[kFirstMember]) : 0;
}

// Before PyTorch 2.10, a flag comes before the tensor.
Words TorchAbi::tensor_in(const PythonOffsets& offsets, Object object) const {
  if (python_class_ == nullptr || !is_instance(object, *python_class_)) return nullptr;
  const auto members = reinterpret_cast<Words>(object + offsets.header_bytes());
  return words_at(members[0] == 0 || members[0] == 1 ? members[1] : members[0]);
}

// An AutogradMeta has a vtable and a string before it.
Words TorchAbi::gradient_of(Words tensor) const {
  const Words autograd = words_at(tensor[kAutogradMeta]);
  const Words gradient = autograd != nullptr ? words_at(autograd[1 + string_words()]) : nullptr;
  return gradient != undefined_tensor_ ? gradient : nullptr;
}

}  // namespace kspy::shim
