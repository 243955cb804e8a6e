#include "shim/origin/dispatch.h"

#include "binary/pytorch.h"
#include "shim/loader/imports.h"
#include "shim/origin/origin.h"
#include "shim/state/locks.h"

namespace kspy::shim {
namespace {

// What the records need of an operator.
enum class Need : std::uint8_t {
  kNothing,
  kNameIfDeterministic,
  kName,
  kNameAndOutputs,
  kNameAndInputs,
  kEverything
};

// clang-format off
// These lists have the names of at::_ops, which end with the overload.
constexpr auto kViews = std::to_array<std::string_view>({
    "_reshape_alias", "_unsafe_view", "alias", "as_strided", "chunk", "detach", "expand", "expand_as",
    "narrow", "permute", "result_type_Scalar", "result_type_Tensor", "select_int", "slice_Tensor",
    "split_Tensor", "split_with_sizes", "squeeze", "squeeze_dim", "squeeze_dims", "t", "transpose_int",
    "unbind_int", "unflatten_int", "unsqueeze", "view", "view_as"});
// They leave their kernels to inner operators, and return their input or what one of those has returned.
constexpr auto kForwarders = std::to_array<std::string_view>({
    "_to_copy", "clone", "contiguous", "dropout", "empty_like", "item", "layer_norm", "new_empty",
    "new_empty_strided", "new_zeros", "ones", "ones_like", "resolve_conj", "resolve_neg", "to_device",
    "to_dtype", "to_dtype_layout", "to_other", "type_as", "zero_", "zeros", "zeros_like"});
// They launch nothing themselves either, but can be the first to give new memory its shape.
constexpr auto kShapers = std::to_array<std::string_view>({
    "empty_memory_format", "empty_strided", "flatten_using_ints", "linear", "matmul", "reshape",
    "resize_", "scaled_dot_product_attention"});
// Of those two lists, these lead to no launch at all, unless deterministic algorithms have them fill memory.
constexpr auto kAllocators = std::to_array<std::string_view>({
    "empty_like", "empty_memory_format", "empty_strided", "new_empty", "new_empty_strided"});
// They copy a number to the host, so only the record of a wait names them.
constexpr auto kReaders = std::to_array<std::string_view>({"_local_scalar_dense", "item"});
// They return their first input, and never resize it.
constexpr auto kInPlace = std::to_array<std::string_view>({
    "add__Tensor", "copy_", "div__Tensor", "fill__Scalar", "mul__Tensor"});
// clang-format on

// For a mangled name, such as that of at::_ops::view::call.
Need need_of(std::string_view symbol, bool names_waits) {
  const std::string_view name = aten_name_in(symbol);
  const auto is_in = [&](const auto& names) { return std::ranges::count(names, name) > 0; };
  if (is_in(kViews) || (is_in(kReaders) && !names_waits && !torch.has_values)) return Need::kNothing;
  if (is_in(kAllocators) && !torch.has_values) return Need::kNameIfDeterministic;
  if (is_in(kForwarders)) return Need::kName;
  if (is_in(kShapers)) return Need::kNameAndOutputs;
  return is_in(kInPlace) ? Need::kNameAndInputs : Need::kEverything;
}

struct OperatorCode {
  std::span<const std::byte> bytes;
  Need need;
};

// Set before the import is rebound.
struct Dispatch {
  StepCallbacks* (*get_callbacks)(StepCallbacks* answer, std::uint8_t scope);
  bool (*is_grad_enabled)();
  const void* (*global_context)();
  bool (*is_deterministic)(const void* context);
  OnStart* on_start;
  const std::vector<OperatorCode>* operators;
} dispatch;

Need need_at(const void* address) {
  for (const auto& [bytes, need] : *dispatch.operators) {
    if (number_of(address) - number_of(bytes.data()) < bytes.size()) return need;
  }
  return Need::kEverything;
}

struct DispatchSite {
  const void* handle;  // The return address.
  Need need = need_at(handle);
  AtenOperator* aten = aten_operator_at(handle);
  // An operator whose kernel has been replaced should show that before it loses its inputs.
  std::atomic<int> trials_left = 16;
};

constinit HandleMap<DispatchSite> dispatch_sites;
std::atomic<bool> has_replaced_kernels;

[[gnu::cold, gnu::noinline]] DispatchSite& add_dispatch_site(const void* address) {
  wake_operators();
  return dispatch_sites.find_or_add(ColdSection(), address);
}

void spare_view(StepCallbacks& answer) {
  answer.needs_inputs = answer.needs_outputs = 0;
  // An inline vector has nothing to free.
  if (!torch.has_values || !thread_origin().tensors.needs_view(dispatch.is_grad_enabled))
    answer.has_value = 0;
}

[[gnu::hot]] void** on_start_without_launch(void** context, Words call) {
  dispatch.on_start(context, call);
  std::vector<Operator>& open = thread_origin().operators;
  if (!open.empty() && open.back().call == call) open.back().should_not_launch = true;
  return context;
}

void spare_values(StepCallbacks& answer, DispatchSite& site) {
  answer.inline_pairs[0].on_start = on_start_without_launch;
  if (site.trials_left.load(std::memory_order_relaxed) > 0) {
    --site.trials_left;
    return;
  }
  answer.needs_inputs = 0;
  if (site.need == Need::kName) answer.needs_outputs = 0;
  if (site.need == Need::kNameIfDeterministic && !dispatch.is_deterministic(dispatch.global_context()))
    answer.has_value = 0;
}

[[gnu::hot]] StepCallbacks* get_fewer_callbacks(StepCallbacks* answer, std::uint8_t scope) {
  dispatch.get_callbacks(answer, scope);
  if (answer->has_value == 0 || !answer->has_only(dispatch.on_start)) return answer;
  const void* caller = __builtin_return_address(0);
  DispatchSite* known = dispatch_sites.find(caller);
  DispatchSite& site = known != nullptr ? *known : add_dispatch_site(caller);
  if (are_operators_resting() && rest(*answer, caller, site.aten, site.need == Need::kNothing)) return answer;
  if (site.need == Need::kNothing) {
    spare_view(*answer);
  } else if (site.need == Need::kNameAndInputs) {
    answer->needs_outputs = 0;
  } else if (site.need < Need::kEverything && !has_replaced_kernels.load(std::memory_order_relaxed)) {
    spare_values(*answer, site);
  }
  return answer;
}

// Asks for the observers of operators, which must include kspy's as it was added.
bool has_known_callbacks() {
  std::array<StepCallbacks, 8> room{};  // In case PyTorch's struct is larger.
  const StepCallbacks& answer = room[0];
  dispatch.get_callbacks(room.data(), 0);
  const auto is_zero = [](std::byte each) { return each == std::byte(); };
  return answer.has_value == 1 && answer.is_inline() && answer.capacity == answer.inline_pairs.size() &&
         std::ranges::count(answer.inline_pairs, dispatch.on_start, &StepCallbacks::Pair::on_start) == 1 &&
         answer.scope == 0 && answer.needs_inputs == 1 && (answer.needs_outputs == 1 || !torch.has_values) &&
         std::ranges::all_of(bytes_in(room).subspan(sizeof answer), is_zero);
}

}  // namespace

void observe_all_but_views() { has_replaced_kernels = true; }

void observe_less(const LoadedObject& library, OnStart* on_start, bool names_waits) {
  using namespace binary::torch_symbol;
  dispatch = {first_definition<StepCallbacks*(StepCallbacks*, std::uint8_t)>(kGetStepCallbacks),
              first_definition<bool()>(kIsGradEnabled), first_definition<const void*()>(kGlobalContext),
              first_definition<bool(const void*)>(kIsDeterministic), on_start};
  if (dispatch.get_callbacks == nullptr || dispatch.is_grad_enabled == nullptr ||
      dispatch.global_context == nullptr || dispatch.is_deterministic == nullptr || !has_known_callbacks())
    return;

  // The library calls its own operators through imports too.
  const std::vector<Import> imports = imports_of(library, [&](std::string_view symbol) {
    return symbol == kGetStepCallbacks || need_of(symbol, names_waits) != Need::kEverything;
  });
  auto* operators = new std::vector<OperatorCode>();
  for (const Import& import : imports) {
    if (import.symbol != kGetStepCallbacks)
      operators->push_back({library.bytes_of(import.symbol), need_of(import.symbol, names_waits)});
  }
  dispatch.operators = operators;
  for (const Import& import : imports) {
    if (import.symbol == kGetStepCallbacks)
      rebind(library, import, reinterpret_cast<void*>(get_fewer_callbacks));
  }
}

}  // namespace kspy::shim
