#include "shim/origin/resting.h"

#include <unwind.h>

#include <charconv>

#include "shim/loader/imports.h"
#include "shim/origin/engine.h"
#include "shim/origin/origin.h"

namespace kspy::shim {
namespace {

constinit std::span<AtenOperator> aten_operators;  // By address. Set before any is looked up.

struct Unnamed {
  AtenOperator* op;
  OnStart* on_start;
};
constinit thread_local Unnamed unnamed{};

void** learn_name_and_start(void** context, Words call) {
  unnamed.op->name = torch.name(call);
  return unnamed.on_start(context, call);
}

struct NativeFrame {
  const void* address;
  std::uintptr_t function;
  std::uintptr_t stack_pointer;
};

// Innermost first.
std::vector<NativeFrame> native_frames() {
  std::vector<NativeFrame> frames;
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* found) {
        constexpr std::size_t kMostFrames = 4096;
        auto& all = *static_cast<std::vector<NativeFrame>*>(found);
        all.push_back({reinterpret_cast<const void*>(_Unwind_GetIP(context)), _Unwind_GetRegionStart(context),
                       _Unwind_GetCFA(context)});
        return all.size() < kMostFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &frames);
  return frames;
}

struct StackedOperator {
  std::string name;
  std::uintptr_t stack_pointer;
  bool is_aten;
};

// Outermost first. ATen's are among them even if they are being observed.
std::vector<StackedOperator> operators_on_stack(ThreadOrigin& origin) {
  const HiddenCalls& hidden = origin.hidden;
  const std::uintptr_t node_function =
      hidden.node_caller != nullptr
          ? number_of(_Unwind_FindEnclosingFunction(const_cast<void*>(hidden.node_caller)))
          : 0;
  std::vector<StackedOperator> found;
  std::uintptr_t node_at = 0;
  bool seeks_step = hidden.node != nullptr;
  for (const NativeFrame& frame : native_frames()) {
    if (const AtenOperator* op = aten_operator_at(frame.address); op != nullptr && op->name != nullptr)
      found.push_back({op->name.load(), frame.stack_pointer, true});
    if (node_function != 0 && frame.function == node_function) node_at = frame.stack_pointer;
    if (frame.function != number_of(hidden.step_function) || !std::exchange(seeks_step, false)) continue;
    // A step that has ended lay deeper than any that is still open.
    if (number_of(hidden.step_frame) < frame.stack_pointer) continue;
    const std::string& name = name_of_step(hidden.node, origin.engine_step);
    if (node_at != 0) found.push_back({name.substr(kStepPrefix.size()), node_at, false});
    found.push_back({name, frame.stack_pointer, false});
  }
  std::ranges::sort(found, std::greater(), &StackedOperator::stack_pointer);
  return found;
}

}  // namespace

std::string_view aten_name_in(std::string_view symbol) {
  constexpr std::string_view kNamespace = "_ZN2at4_ops";
  if (!symbol.starts_with(kNamespace)) return "";
  std::size_t length = 0;
  const std::string_view rest =
      std::from_chars(symbol.data() + kNamespace.size(), symbol.data() + symbol.size(), length).ptr;
  return length <= rest.size() && rest.substr(length).starts_with("4callE") ? rest.substr(0, length) : "";
}

void find_aten_operators(const LoadedObject& library) {
  // The library calls its own operators through imports too.
  std::vector<std::span<const std::byte>> all;
  for (const Import& import :
       imports_of(library, [](std::string_view symbol) { return !aten_name_in(symbol).empty(); }))
    all.push_back(library.bytes_of(import.symbol));
  std::ranges::sort(all, {}, [](std::span<const std::byte> code) { return code.data(); });
  aten_operators = {new AtenOperator[all.size()], all.size()};
  for (std::size_t index = 0; index < all.size(); ++index) aten_operators[index].code = all[index];
}

AtenOperator* aten_operator_at(const void* address) {
  const auto after =
      std::ranges::upper_bound(aten_operators, number_of(address), {},
                               [](const AtenOperator& op) { return number_of(op.code.data()); });
  if (after == aten_operators.begin()) return nullptr;
  AtenOperator& op = *std::prev(after);
  return number_of(address) - number_of(op.code.data()) < op.code.size() ? &op : nullptr;
}

bool rest(StepCallbacks& answer, const void* caller, AtenOperator* op, bool is_view) {
  constexpr std::uint8_t kBackwardNode = 1;
  ThreadOrigin& origin = thread_origin();
  if (answer.scope == kBackwardNode) {
    if (origin.hidden.node == nullptr) return false;
    origin.hidden.node_caller = caller;
  } else {
    // Or the outer operator's tensors would be taken for the inner one's.
    if (op == nullptr || op->has_selected_launch.load(std::memory_order_relaxed) ||
        origin.tensors.is_within_operator())
      return false;
    if (!is_view && op->name.load(std::memory_order_relaxed) == nullptr) {
      unnamed = {op, std::exchange(answer.inline_pairs[0].on_start, learn_name_and_start)};
      return true;
    }
    origin.tensors.lose_forward();
  }
  origin.hidden.may_be_open = true;
  answer.has_value = 0;
  return true;
}

bool add_hidden_operators(ThreadOrigin& origin, ThreadOrigin& whole) {
  const KeepErrno keep_errno;
  std::vector<std::pair<std::string_view, const Operator*>> all;  // The hidden ones have no Operator.
  const auto add = [&](std::string_view name, const Operator* observed) {
    // An operator that is being observed comes twice.
    if (all.empty() || all.back().first != name || (all.back().second == nullptr) == (observed == nullptr))
      return void(all.emplace_back(name, observed));
    if (observed != nullptr) all.back().second = observed;
  };
  auto open = origin.operators.begin();
  const auto add_observed_while = [&](auto is_outer) {
    for (; open != origin.operators.end() && is_outer(number_of(open->call)); ++open)
      add(origin.operator_names.begin() + open->name_start, &*open);
  };
  const std::vector<StackedOperator> stacked = operators_on_stack(origin);
  for (const StackedOperator& each : stacked) {
    // The dispatcher's calls are on the stack. Those that Python opens are not, and lie around operators.
    add_observed_while([&](std::uintptr_t call) {
      return call < number_of(&all) ? each.is_aten : call >= each.stack_pointer;
    });
    add(each.name, nullptr);
  }
  add_observed_while([](std::uintptr_t) { return true; });

  const auto is_hidden = [](const auto& each) { return each.second == nullptr; };
  origin.hidden.may_be_open = std::ranges::any_of(all, is_hidden);
  if (!origin.hidden.may_be_open) return false;
  origin.hidden.lacks_tensors =
      is_hidden(all.back()) || !std::ranges::all_of(stacked, &StackedOperator::is_aten);
  whole.ranges = origin.ranges;
  whole.started_ranges = origin.started_ranges;
  whole.stack = origin.stack;
  for (const auto& [name, observed] : all) {
    if (whole.operator_names.size() + name.size() >= wire::kMaxOperatorNameBytes) break;
    std::memcpy(whole.operator_names.extend(name.size() + 1), name.data(), name.size() + 1);
  }
  if (const Operator* innermost = all.back().second) {
    whole.operators = {*innermost};
    std::ranges::copy(origin.shapes, whole.shapes.extend(origin.shapes.size()));
  }
  return true;
}

void keep_observing_operators() {
  if (aten_operators.empty()) return;
  const KeepErrno keep_errno;
  for (const NativeFrame& frame : native_frames()) {
    if (AtenOperator* op = aten_operator_at(frame.address)) op->has_selected_launch = true;
  }
  if (const HiddenCalls& hidden = thread_origin().hidden; hidden.may_be_open && hidden.lacks_tensors) {
    report_notice(
        "tensors",
        "a selected launch came late and with no warning, so it has its operator, but not that one's "
        "arguments or a backward pass's layer. Add --tensors to get those");
  }
}

}  // namespace kspy::shim
