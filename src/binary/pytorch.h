// What kspy binds in PyTorch's libraries, and the releases that it knows. libkspy.so asks these questions of
// a running program, and `kspy doctor` asks them of the files.
#pragma once

#include <array>
#include <compare>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>

namespace kspy::binary {

struct PyTorchRelease {
  int major = 0;
  int minor = 0;

  friend auto operator<=>(const PyTorchRelease&, const PyTorchRelease&) = default;
  std::string text() const { return std::to_string(major) + '.' + std::to_string(minor); }
};

// scripts/torch-layouts.sh has checked the built-in layouts against these, and tests/shim the hooks.
constexpr PyTorchRelease kOldestPyTorch{2, 4};
constexpr PyTorchRelease kNewestPyTorch{2, 16};
constexpr PyTorchRelease kOldestPyTorchWithOperators{2, 3};

// For the folder that holds `lib`. A wheel has its version in version.py, and libtorch in build-version.
inline std::optional<PyTorchRelease> pytorch_release_in(const std::string& folder) {
  for (const char* name : {"/version.py", "/build-version"}) {
    std::FILE* file = std::fopen((folder + name).c_str(), "re");
    if (file == nullptr) continue;
    std::optional<PyTorchRelease> found;
    for (std::array<char, 256> line{}; !found && std::fgets(line.data(), line.size(), file) != nullptr;) {
      PyTorchRelease release;
      if (std::sscanf(line.data(), "__version__%*[^0-9]%4d.%4d", &release.major, &release.minor) == 2 ||
          std::sscanf(line.data(), "%4d.%4d", &release.major, &release.minor) == 2)
        found = release;
    }
    std::fclose(file);
    if (found) return found;
  }
  return std::nullopt;
}

// What a release costs the records. Empty for one that kspy knows.
inline std::string drawback_of(PyTorchRelease release) {
  if (release >= kOldestPyTorch && release <= kNewestPyTorch) return "";
  return "kspy knows PyTorch " + kOldestPyTorch.text() + " to " + kNewestPyTorch.text() + ", and this is " +
         release.text() + ". More of its kernels' arguments may stay hex" +
         (release > kNewestPyTorch ? ", and --ops gives no shapes" : "");
}

namespace torch_symbol {

// shim/hook_table.h stands in for these.
constexpr std::string_view kReportMemory = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
constexpr std::string_view kExecute =
    "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_";
constexpr std::string_view kExecuteWithFlag =
    "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_b";
constexpr std::string_view kThreadInit =
    "_ZN5torch8autograd6Engine11thread_initEiRKSt10shared_ptrINS0_10ReadyQueueEEb";

// --ops uses these.
constexpr std::string_view kAddGlobalCallback = "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE";
constexpr std::string_view kName = "_ZNK2at14RecordFunction4nameEv";
constexpr std::string_view kIsAsync = "_ZNK2at14RecordFunction7isAsyncEv";
constexpr std::string_view kNumInputs = "_ZNK2at14RecordFunction10num_inputsEv";
constexpr std::string_view kIsTensorList = "_ZNK3c106IValue12isTensorListEv";
constexpr std::string_view kUndefinedTensor = "_ZN3c1019UndefinedTensorImpl10_singletonE";
constexpr std::string_view kNestedTensorVtable = "_ZTVN2at6native16NestedTensorImplE";

// Without these, both options only cost more.
constexpr std::string_view kGetStepCallbacks = "_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE";
constexpr std::string_view kIsGradEnabled = "_ZN3c108GradMode10is_enabledEv";
constexpr std::string_view kGlobalContext = "_ZN2at13globalContextEv";
constexpr std::string_view kIsDeterministic = "_ZNK2at7Context23deterministicAlgorithmsEv";
constexpr std::string_view kGetLocalObservers = "_ZN2at24get_record_function_tls_Ev";
constexpr std::string_view kSetLocalObservers = "_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE";
constexpr std::string_view kMakeRecordFunction = "_ZN2at14RecordFunctionC1ENS_11RecordScopeE";
constexpr std::string_view kRunStartCallbacks = "_ZN2at14RecordFunction17runStartCallbacksEv";
constexpr std::string_view kNodeVtable = "_ZTVN5torch8autograd4NodeE";
constexpr std::string_view kNodeName = "_ZNK5torch8autograd4Node4nameB5cxx11Ev";
constexpr std::string_view kThreadMain =
    "_ZN5torch8autograd6Engine11thread_mainERKSt10shared_ptrINS0_9GraphTaskEE";
constexpr std::string_view kEvaluateFunction =
    "_ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptrINS0_9GraphTaskEEPNS0_4NodeERNS0_"
    "11InputBufferERKS2_INS0_10ReadyQueueEE";
constexpr std::string_view kSizedDelete = "_ZdlPvm";

// --tensors also uses these. The last is in libtorch_python.
constexpr std::string_view kNumOutputs = "_ZNK2at14RecordFunction11num_outputsEv";
constexpr std::string_view kCurrentThreadId = "_ZN2at14RecordFunction15currentThreadIdEv";
constexpr std::string_view kTensorType = "_ZN3c1010TensorType3getEv";
constexpr std::string_view kTensorVtable = "_ZTVN3c1010TensorImplE";
constexpr std::string_view kPythonTensorClass = "THPVariableClass";

}  // namespace torch_symbol

constexpr std::string_view kNoTensorHook =
    "kspy cannot hook this PyTorch's allocator, so a pointer's buffer is its whole pool and not its tensor";
constexpr std::string_view kNoBackwardHook =
    "kspy cannot hook this PyTorch's autograd engine, so backward launches lack the caller and the ranges of "
    "backward(), and --range leaves them out";
constexpr std::string_view kNoOperators =
    "--ops cannot follow this version of PyTorch, so launches have no operators";
constexpr std::string_view kNoTensors =
    "--tensors cannot read this version of PyTorch, so pointers have only what their kernels say, and "
    "launches have no layers";

// `defines` says whether PyTorch has a symbol.
template <typename Defines>
bool can_follow_backward(const Defines& defines) {
  using namespace torch_symbol;
  return defines(kThreadInit) && (defines(kExecute) || defines(kExecuteWithFlag));
}

template <typename Defines>
bool can_follow_operators(const Defines& defines) {
  using namespace torch_symbol;
  return defines(kAddGlobalCallback) && defines(kName) && defines(kIsAsync) && defines(kNumInputs) &&
         defines(kIsTensorList) && defines(kUndefinedTensor) && defines(kNestedTensorVtable);
}

template <typename Defines>
bool can_follow_tensors(const Defines& defines) {
  using namespace torch_symbol;
  return defines(kNumOutputs) && defines(kCurrentThreadId) && defines(kTensorType) && defines(kTensorVtable);
}

}  // namespace kspy::binary
