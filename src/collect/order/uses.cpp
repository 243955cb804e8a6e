#include "collect/order/uses.h"

#include <fmt/ranges.h>

#include "check/order/footprint.h"

namespace kspy::collect {
namespace {

using check::Footprint;
using record::Use;

BoundUse use_in(const Buffer& buffer, Footprint footprint, std::string_view access, std::string_view extent,
                std::string name = {}, bool is_pytorchs = false) {
  return {{{record::Address(footprint.address)},
           footprint.size,
           std::move(footprint.repeats),
           access,
           extent,
           std::move(name),
           is_pytorchs},
          buffer};
}

Footprint rest_of_buffer(const Buffer& buffer, std::uint64_t pointer) {
  return {pointer, pointer < buffer.range().end() ? buffer.range().end() - pointer : 1};
}

Footprint footprint_of(const SeenTensor& seen) {
  const std::vector<std::uint64_t>& shape = seen.tensor.shape.value();
  const std::vector<std::int64_t>& strides = seen.tensor.strides.value();
  const std::uint64_t elements = Footprint::of(0, 1, shape, strides).bounds().size;
  return Footprint::of(seen.range.address, elements > 0 ? seen.range.size / elements : 0, shape, strides);
}

// "up_proj.weight bfloat16[5632, 2048]"
std::string tensor_text(std::string_view name, std::string_view dtype,
                        const std::vector<std::uint64_t>* shape) {
  std::string text(name);
  if (!text.empty() && !dtype.empty()) text += ' ';
  text += dtype;
  if (shape != nullptr) fmt::format_to(std::back_inserter(text), "[{}]", fmt::join(*shape, ", "));
  return text;
}

std::string_view use_access(std::string_view access) {
  return access == record::Argument::kRead ? Use::kRead : access.empty() ? "" : Use::kWrite;
}

bool is_aten(const Launch& launch) {
  const TensorScope* scope = launch.origin.tensors.get();
  return scope != nullptr && scope->call && scope->passed.empty() && launch.origin.op &&
         launch.origin.op->name.starts_with("aten::");
}

// Two streams may well use different parts of one tensor through such an operator.
bool picks_elements(std::string_view op) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"index", "scatter", "gather", "embedding", "take", "put", "masked", "search", "bucketize", "sparse",
       "grid_sampler", "triang", "tril", "triu", "cholesky", "eigh", "trace"});
  return std::ranges::any_of(kWords,
                             [&](std::string_view word) { return op.find(word) != std::string_view::npos; });
}

// CUB's blocks wait for each other, and NCCL's for other ranks, which have memory of their own.
bool keeps_flags_to_itself(std::string_view name) {
  if (name.starts_with("void ")) name.remove_prefix(5);
  return name.starts_with("cub::") || name.starts_with("thrust::") || name.starts_with("nccl");
}

// A library that spreads one call over streams of its own gives each a part. The first stream answers for
// all.
bool is_first_lane(std::optional<std::uint64_t>& first, std::uint64_t lane) {
  if (!first) first = lane;
  return first == lane;
}

// Any pointer may then be the flag. One that is tested only once orders work as well as a spin does.
bool reads_unplaced_flag(const KernelUses& code, const SampledLaunch* touches) {
  if (touches == nullptr || !code.sampler) return code.sass.may_poll;
  return code.sampler->program().reads_flag && !touches->polls_elsewhere &&
         std::ranges::none_of(touches->by_pointer, &Touches::is_polled);
}

class LaunchUses {
 public:
  LaunchUses(const Launch& launch, std::uint64_t lane, const BufferMap& buffers)
      : launch_(launch),
        buffers_(buffers),
        scope_(launch.origin.tensors.get()),
        call_(scope_ != nullptr ? scope_->call.get() : nullptr) {
    if (call_ != nullptr) uses_.continues_op = call_->first_lane.has_value();
    is_whole_ = call_ == nullptr || is_first_lane(call_->first_lane, lane);
    if (launch.gemm) is_whole_ = is_first_lane(launch.gemm->first_lane, lane) && is_whole_;
  }

  Uses find() {
    if (launch_.origin.hlo) return {{}, "its memory is in XLA's pool, whose blocks kspy cannot see"};
    if (launch_.gemm) add_operands(*launch_.gemm);
    if (!launch_.has_arguments()) {
      if (!launch_.gemm) uses_.skipped = "its arguments are not known";
    } else if (is_explained(launch_)) {
      for (const Binding& binding : launch_.bindings) add_by_operator(binding);
    } else {
      add_by_code();
    }
    return std::move(uses_);
  }

 private:
  void add_operands(const Gemm& gemm) {
    for (const Operand& operand : gemm.operands) {
      const record::Operand& tensor = gemm.tensor(operand);
      if (tensor.pointer_array) uses_.skipped = "its matrices are listed in the GPU's memory";
      if (!operand.buffer) continue;
      const bool has_shape = operand.type && !tensor.strides.empty() && !tensor.pointer_array;
      const bool is_result = operand.field == &Gemm::result && !tensor.pointer_array;
      Footprint footprint =
          has_shape ? Footprint::of(tensor.address(), operand.type->size(), tensor.shape, tensor.strides)
                    : Footprint{tensor.address(), 1};
      if (footprint.size == 0) continue;
      const std::string name = tensor_text(tensor.name, tensor.dtype, has_shape ? &tensor.shape : nullptr);
      uses_.known.push_back(use_in(*operand.buffer, std::move(footprint),
                                   is_result ? Use::kWrite : Use::kRead, is_whole_ ? Use::kAll : Use::kMaybe,
                                   name, call_ != nullptr));
    }
  }

  // Those that start at the pointer, or else those that have it within them.
  static std::vector<const SeenTensor*> tensors_at(std::span<const SeenTensor> tensors, std::uint64_t pointer,
                                                   const Buffer& buffer) {
    std::vector<const SeenTensor*> found;
    const auto same = std::ranges::equal_range(tensors, pointer, {},
                                               [](const SeenTensor& each) { return each.range.address; });
    for (const SeenTensor& each :
         same.empty() ? std::span(tensors.begin(), same.begin()) : std::span(same.begin(), same.end())) {
      if (each.buffer_id == buffer.id && pointer < each.range.end()) found.push_back(&each);
    }
    return found;
  }

  const TensorScope::Recalled* recalled_at(std::uint64_t pointer) const {
    if (scope_ == nullptr) return nullptr;
    const auto found =
        std::ranges::lower_bound(scope_->recalled, pointer, {}, &TensorScope::Recalled::address);
    return found != scope_->recalled.end() && found->address == pointer ? &*found : nullptr;
  }

  std::string_view weight_at(std::uint64_t pointer) const {
    const TensorScope::Recalled* recalled = recalled_at(pointer);
    return recalled != nullptr ? std::string_view(recalled->name) : "";
  }

  void add_by_operator(const Binding& binding) {
    const std::uint64_t pointer = launch_.word_at(binding.offset);
    const auto is_operand = [&](const Operand& operand) {
      return launch_.gemm->tensor(operand).address() == pointer;
    };
    if (launch_.gemm && std::ranges::any_of(launch_.gemm->operands, is_operand)) return;
    const std::vector<const SeenTensor*> tensors = is_aten(launch_)
                                                       ? tensors_at(call_->tensors, pointer, binding.buffer)
                                                       : std::vector<const SeenTensor*>();
    // It is a workspace, or something stale in a struct. Libraries also pass pointers that they never follow.
    if (tensors.empty() && !binding.buffer.is_freed)
      uses_.known.push_back(use_in(binding.buffer, {pointer, 1}, {}, Use::kMaybe));
    for (const SeenTensor* seen : tensors) {
      if (std::ranges::count(added_, seen) > 0) continue;
      added_.push_back(seen);
      const bool is_part =
          seen->access != record::Argument::kWrite && picks_elements(launch_.origin.op->name);
      uses_.known.push_back(
          use_in(binding.buffer, footprint_of(*seen), use_access(seen->access),
                 !is_whole_ ? Use::kMaybe
                 : is_part  ? Use::kSome
                            : Use::kAll,
                 tensor_text(weight_at(pointer), seen->tensor.dtype, &seen->tensor.shape.value()), true));
    }
  }

  // A pointer of a kernel that is none of ATen's.
  struct Given {
    const Binding& binding;
    const decode::Field& field;
    std::uint64_t pointer;
    Footprint reach;
    std::string name;
    std::string_view access;
    bool is_pytorchs = false;
  };

  Given describe(const Binding& binding, const decode::Field& field, const PointerTensor& known) const {
    const std::uint64_t pointer = launch_.word_at(binding.offset);
    Given given{binding,    field,
                pointer,    rest_of_buffer(binding.buffer, pointer),
                field.name, use_access(known.access)};
    if (const std::optional<record::Tensor>& tensor = known.tensor) {
      given.name = tensor_text(tensor->name.empty() ? field.name : tensor->name, tensor->dtype,
                               tensor->shape ? &*tensor->shape : nullptr);
    }
    if (scope_ == nullptr) return given;
    std::vector<const SeenTensor*> tensors = tensors_at(scope_->passed, pointer, binding.buffer);
    if (tensors.empty() && call_ != nullptr) tensors = tensors_at(call_->tensors, pointer, binding.buffer);
    given.is_pytorchs = !tensors.empty() || (recalled_at(pointer) != nullptr && recalled_at(pointer)->tensor);
    // A kernel may get a view, and strides that lead beyond it. That could only hide a race.
    if (tensors.size() == 1) given.reach = footprint_of(*tensors[0]);
    if (given.access.empty() && tensors.size() == 1 && tensors[0]->access == record::Argument::kWrite)
      given.access = Use::kWrite;
    return given;
  }

  void add_by_code() {
    std::vector<PointerTensor> tensors = tensors_of(launch_);
    tensors.resize(launch_.bindings.size());
    std::vector<std::uint32_t> offsets;
    offsets.reserve(launch_.bindings.size());
    for (const Binding& binding : launch_.bindings) offsets.push_back(binding.offset);
    KernelUses* code = launch_.kernel->uses.get();
    const SampledLaunch* touches =
        code != nullptr && code->sampler
            ? &code->sampler->touches(launch_.event.shape, without_padding(), offsets)
            : nullptr;
    const bool has_unplaced_flag = code != nullptr && reads_unplaced_flag(*code, touches);
    bool has_host_pointer = false;
    uses_.polls =
        has_unplaced_flag ? launch_.bindings.empty() : touches != nullptr && touches->polls_elsewhere;
    launch_.for_each_binding([&](std::size_t index, const decode::Field& field) {
      const Given given = describe(launch_.bindings[index], field, tensors[index]);
      const Buffer& buffer = given.binding.buffer;
      const Touches* sampled =
          touches != nullptr && !touches->by_pointer[index].escapes ? &touches->by_pointer[index] : nullptr;
      if (buffer.is_freed && !field.is_pointer()) return add_freed_word(given, sampled);
      const bool is_flag = has_unplaced_flag || (touches != nullptr && touches->by_pointer[index].is_polled);
      has_host_pointer |= buffer.is_host();
      // What the host has seen before it sets a flag, kspy has seen too.
      uses_.polls |= is_flag && !buffer.is_host();
      if (is_flag && buffer.is_host()) return add(given, given.reach, given.access, Use::kMaybe);
      sampled != nullptr ? add_touches(given, sampled->known) : add_by_signature(given);
    });
    uses_.polls &= !keeps_flags_to_itself(launch_.kernel->name.demangled);
    uses_.signals = has_host_pointer && code != nullptr &&
                    (code->sampler ? code->sampler->may_signal() : code->sass.may_signal);
  }

  // The gaps between the parameters hold whatever was in the ring, so equal launches would seem to differ.
  std::vector<std::byte> without_padding() const {
    std::vector<std::byte> bytes(launch_.params.size());
    for (const decode::Field& param : launch_.kernel->arguments->fields())
      std::memcpy(bytes.data() + param.offset, launch_.params.data() + param.offset, param.size);
    return bytes;
  }

  void add(const Given& given, Footprint footprint, std::string_view access, std::string_view extent,
           std::string_view doubt = {}) {
    uses_.known.push_back(
        use_in(given.binding.buffer, std::move(footprint), access, extent, given.name, given.is_pytorchs));
    uses_.known.back().doubt = doubt;
  }

  void add_touches(const Given& given, const std::vector<Touch>& touches) {
    if (touches.empty()) add(given, {given.pointer, 1}, given.access, Use::kMaybe);
    const ByteRange buffer = given.binding.buffer.range();
    for (const auto& [access, extent, range] : touches) {
      if (!range) {
        add(given, given.reach, access, extent);
      } else if (range->overlaps(buffer)) {
        const std::uint64_t first = std::max(range->address, buffer.address);
        add(given, {first, std::min(range->end(), buffer.end()) - first}, access, extent);
      }
    }
  }

  // A struct's unused members hold stale pointers, and an end points to the next buffer. So only an address
  // that has been worked out counts, or without PTX a whole parameter.
  void add_freed_word(const Given& given, const Touches* sampled) {
    if (sampled == nullptr) return add_by_signature(given);
    std::vector<Touch> placed = sampled->known;
    std::erase_if(placed, [](const Touch& touch) { return !touch.range; });
    if (!placed.empty()) add_touches(given, placed);
  }

  // A kernel that stores, and has only one pointer that it may store through.
  bool is_only_output(const decode::Field& pointer) const {
    bool is_only = launch_.kernel->uses && launch_.kernel->uses->sass.stores_plainly && pointer.is_pointer();
    launch_.for_each_leaf([&](const decode::Field& field) {
      const bool may_be_output = field.is_pointer() ? !field.pointee.is_const
                                                    : field.kind == decode::Field::Kind::kOpaque &&
                                                          field.size >= decode::kAddressSize;
      is_only = is_only && (&field == &pointer || !may_be_output);
    });
    return is_only;
  }

  std::vector<std::uint64_t> numbers_up_to(std::uint64_t most) const {
    std::vector<std::uint64_t> numbers;
    launch_.for_each_leaf([&](const decode::Field& field) {
      if (!field.is_integer() || field.size > sizeof(std::uint64_t)) return;
      const std::uint64_t number = decode::load_unsigned(&launch_.params[field.offset], field.size);
      if (number > 0 && number <= most) numbers.push_back(number);
    });
    return numbers;
  }

  // One of the numbers, or the product of two, is that of the elements, which the allocator has rounded up.
  static bool has_count(std::span<const std::uint64_t> numbers, std::uint64_t elements) {
    const auto is_count = [&](std::uint64_t number) {
      constexpr std::uint64_t kMostPadding = 256;
      return number <= elements && elements - number <= std::min(kMostPadding, elements / 4);
    };
    for (std::size_t index = 0; index < numbers.size(); ++index) {
      const auto makes_count = [&](std::uint64_t other) { return is_count(numbers[index] * other); };
      if (makes_count(1) || std::ranges::any_of(numbers.first(index), makes_count)) return true;
    }
    return false;
  }

  // No argument could be an offset from the pointer, or else there is a thread for each element, and no sign
  // that a range masks some.
  bool starts_at_pointer(const Given& given) const {
    const std::optional<decode::NumericType> element = given.field.pointee.element_in(launch_.arguments());
    const std::uint64_t elements = given.reach.bounds().size / (element ? element->size() : 1);
    const wire::Shape& shape = launch_.event.shape;
    __uint128_t threads = 1;
    for (std::size_t axis = 0; axis < 3; ++axis)
      threads *= std::uint64_t{shape.grid[axis]} * shape.block[axis];
    const std::vector<std::uint64_t> numbers = numbers_up_to(elements);
    bool has_offset = std::ranges::any_of(numbers, [&](std::uint64_t number) { return number < elements; });
    bool has_list = false;
    std::size_t integers = 0;
    launch_.for_each_leaf([&](const decode::Field& field) {
      integers += field.is_integer() ? 1 : 0;
      if (field.is_pointer()) {
        // It may list the elements to use, or their owners.
        const std::optional<decode::NumericType> listed = field.pointee.element_in(launch_.arguments());
        has_list |= &field != &given.field && !(listed && decode::ElementType{listed->element}.is_floating());
      } else {
        has_offset = has_offset || field.kind == decode::Field::Kind::kOpaque || field.numeric.is_vector;
      }
    });
    if (!element || (has_list && integers > 1)) return false;
    return (!has_offset && !has_list) ||
           (threads >= elements && (numbers.empty() || has_count(numbers, elements)));
  }

  // A library cuts its workspace into pieces, and may pass one that it does not need and that is not there.
  bool is_just_behind_another(const Given& given) const {
    return given.pointer != given.binding.buffer.address &&
           std::ranges::any_of(launch_.bindings, [&](const Binding& other) {
             return !other.buffer.is_freed && given.pointer - other.buffer.range().end() < other.buffer.size;
           });
  }

  // A range can be given as two pointers of one type. It then needs no count.
  bool may_be_end(const Given& given) const {
    bool has_begin = false;
    const std::optional<decode::NumericType> element = given.field.pointee.element_in(launch_.arguments());
    launch_.for_each_binding([&](std::size_t index, const decode::Field& field) {
      const Binding& other = launch_.bindings[index];
      const std::uint64_t begin = launch_.word_at(other.offset);
      if (other.buffer.is_freed || field.type != given.field.type || begin >= given.pointer ||
          given.pointer > other.buffer.range().end())
        return;
      const std::uint64_t elements = element ? (given.pointer - begin) / element->size() : 0;
      has_begin |= !has_count(numbers_up_to(elements), elements);
    });
    return has_begin;
  }

  bool may_go_backwards() const {
    bool has_negative = false;
    launch_.for_each_leaf([&](const decode::Field& field) {
      has_negative |= field.is_integer() && launch_.params[field.offset + field.size - 1] == std::byte{0xFF};
    });
    return has_negative || (launch_.kernel->uses && launch_.kernel->uses->sass.may_go_backwards);
  }

  // The pointer is where one buffer ends and the next begins, and nothing says that the next is meant.
  bool may_be_lone_end(const Given& given) const {
    const Buffer* before = buffers_.find(given.pointer - 1);
    if (before == nullptr || before->is_freed || before->range().end() != given.pointer ||
        !may_go_backwards() || std::ranges::any_of(launch_.bindings, [&](const Binding& each) {
          return each.buffer.id == before->id;
        }))
      return false;
    const std::optional<decode::NumericType> element = given.field.pointee.element_in(launch_.arguments());
    const auto is_counted = [&](const Buffer& buffer) {
      return element &&
             has_count(numbers_up_to(buffer.size / element->size()), buffer.size / element->size());
    };
    return is_counted(*before) || !is_counted(given.binding.buffer);
  }

  // With this launch's other arguments.
  bool may_load(std::uint32_t offset) const {
    const KernelUses* code = launch_.kernel->uses.get();
    if (code == nullptr || !code->sass_reads) return true;
    if (param_uses_.empty()) param_uses_ = code->sass_reads->uses(launch_.params);
    return param_uses_.at(offset) != binary::Use::kNone;
  }

  // Such as `has_bias = false` or `beta = 0`, in a kernel that has other memory to work on.
  bool may_have_switch() const {
    bool has_zero = false;
    launch_.for_each_leaf([&](const decode::Field& field) {
      has_zero |= !field.is_pointer() && field.size <= sizeof(std::uint64_t) &&
                  decode::load_unsigned(&launch_.params[field.offset], field.size) == 0 &&
                  may_load(field.offset);
    });
    const KernelUses* code = launch_.kernel->uses.get();
    return has_zero && launch_.bindings.size() > 1 &&
           (code == nullptr || !code->sass_reads || code->sass.has_conditions);
  }

  void add_by_signature(const Given& given) {
    const bool is_freed = given.binding.buffer.is_freed;
    if (is_freed && !may_load(given.binding.offset)) return;
    if (given.field.size != decode::kAddressSize || is_just_behind_another(given) || may_be_end(given))
      return add(given, {given.pointer, 1}, given.access, Use::kMaybe);
    const std::string_view doubt = may_be_lone_end(given)          ? Use::kEnd
                                   : is_freed && may_have_switch() ? Use::kSwitch
                                                                   : "";
    if (is_freed) return add(given, given.reach, {}, Use::kSome, doubt);
    const std::string_view access =
        given.access.empty() && is_only_output(given.field) ? Use::kWrite : given.access;
    if (!starts_at_pointer(given)) return add(given, given.reach, access, Use::kSome, doubt);
    add(given, {given.pointer, 1}, access, Use::kAll, doubt);
    uses_.known.back().inferred = true;
    add(given, given.reach, access, Use::kMaybe);
  }

  const Launch& launch_;
  const BufferMap& buffers_;
  const TensorScope* scope_;
  OperatorCall* call_;
  bool is_whole_ = true;
  std::vector<const SeenTensor*> added_;
  mutable std::vector<binary::Use> param_uses_;  // Found on demand, since few launches have a freed pointer.
  Uses uses_;
};

}  // namespace

bool is_explained(const Launch& launch) { return launch.gemm || launch.origin.hlo || is_aten(launch); }

std::optional<std::vector<Binding>> better_bindings_of(const Launch& launch, const BufferMap& buffers) {
  if (is_explained(launch) || !launch.kernel->uses || !launch.has_arguments()) return std::nullopt;
  std::vector<Binding> all = launch.bindings;
  constexpr std::uint32_t kStep = decode::kAddressSize;
  launch.for_each_leaf([&](const decode::Field& field) {
    for (std::uint32_t offset = (field.offset + kStep - 1) / kStep * kStep;
         offset + kStep <= field.offset + field.size; offset += kStep) {
      const Buffer* buffer = buffers.find(launch.word_at(offset));
      if (buffer != nullptr && buffer->is_freed &&
          std::ranges::count(launch.bindings, offset, &Binding::offset) == 0)
        all.push_back({offset, *buffer});
    }
  });
  bool has_changed = all.size() > launch.bindings.size();
  const bool goes_backwards = launch.kernel->name.mangled.find("reverse_iterator") != std::string::npos;
  for (auto& [offset, buffer] : all) {
    const std::uint64_t pointer = launch.word_at(offset);
    if (pointer == buffer.address ? !goes_backwards : !buffer.is_freed) continue;
    // It lies just outside a live array: behind it to go backwards, or before it to count from 1.
    for (const std::uint64_t address : {pointer - 1, pointer + kStep}) {
      const Buffer* meant = buffers.find(address);
      if (meant == nullptr || meant->is_freed || meant->range().overlaps({pointer, 1})) continue;
      buffer = *meant;
      has_changed = true;
      break;
    }
  }
  std::ranges::sort(all, {}, &Binding::offset);
  return has_changed ? std::optional(std::move(all)) : std::nullopt;
}

Uses uses_of(const Launch& launch, std::uint64_t lane, const BufferMap& buffers) {
  return LaunchUses(launch, lane, buffers).find();
}

Uses uses_of(const BoundTransfer& transfer) {
  Uses uses;
  const auto add = [&](const wire::TransferSide& side, const std::optional<Buffer>& buffer,
                       std::string_view access) {
    if (!buffer || transfer.is_empty()) return;
    const std::array shape = {transfer.rows, transfer.slices, transfer.size};
    const std::array strides = {static_cast<std::int64_t>(side.pitch),
                                static_cast<std::int64_t>(side.slice_pitch), std::int64_t{1}};
    uses.known.push_back(use_in(*buffer, Footprint::of(side.address, 1, shape, strides), access, Use::kAll));
  };
  add(transfer.source, transfer.source_buffer, Use::kRead);
  add(transfer.destination, transfer.destination_buffer, Use::kWrite);
  return uses;
}

std::string name_of(const SeenTensor& seen) {
  return tensor_text(seen.tensor.name, seen.tensor.dtype, &seen.tensor.shape.value());
}

std::optional<BoundUse> pinned_use_of(const SeenTensor& tensor, const BufferMap& buffers) {
  const Buffer* buffer = buffers.find(tensor.range.address);
  if (buffer == nullptr || !buffer->is_host() || buffer->is_freed) return std::nullopt;
  return use_in(*buffer, footprint_of(tensor), use_access(tensor.access), Use::kAll, name_of(tensor), true);
}

BoundUse write_of(const Buffer& buffer) {
  BoundUse use = use_in(buffer, {buffer.address, buffer.size}, Use::kWrite, Use::kAll);
  use.bound.is_freed = false;
  return use;
}

}  // namespace kspy::collect
