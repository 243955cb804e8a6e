// Launches that the driver or the runtime refused. One that the program then made in another way, as an
// autotuner does, is only advice.
#include <fmt/format.h>

#include <deque>
#include <set>

#include "check/checks.h"
#include "check/limits.h"
#include "check/statuses.h"
#include "record/writer.h"

namespace kspy::check {
namespace {

constexpr std::size_t kMaxOpenRefusals = 256;
// An autotuner fills buffers and clears caches between two tries.
constexpr std::uint32_t kLaunchesUntilRetry = 64;

constexpr std::string_view kRecovered =
    ". The program went on to launch it in another way, as an autotuner does";

std::string_view file_name_of(const record::Module& module) {
  const std::string_view path = module.path.empty() ? module.loaded_by : module.path;
  return path.substr(path.rfind('/') + 1);
}

// These check their launches, and fall back on kernels of other names or return an error of their own.
bool is_nvidia_library(const record::Module& module) {
  constexpr auto kLibraries =
      std::to_array<std::string_view>({"libcublas", "libcudnn", "libcufft", "libcusolver", "libcusparse",
                                       "libcutensor", "libnccl", "libnvinfer"});
  return std::ranges::any_of(kLibraries,
                             [&](std::string_view name) { return file_name_of(module).starts_with(name); });
}

// One rebuild mends all the kernels of a file.
std::string key_of_module(const record::Module& module) {
  return fmt::format("module {} {}", file_name_of(module), lacks_code_for_gpu(module.status));
}

// Without what kspy has added, such as tensors and hashes.
void write_bare_values(Text& text, const std::vector<record::Argument>& arguments) {
  for (const record::Argument& argument : arguments) {
    if (record::is_set(argument.value) || argument.values) {
      record::write(text, argument.value);
      record::write(text, argument.values);
    } else if (argument.members) {
      write_bare_values(text, *argument.members);
    } else {
      text << argument.hex.value_or("");
    }
    text << ',';
  }
}

// The configurations of a C++ kernel differ in their template arguments.
std::string_view family_of(const record::KernelCall& launch) {
  return launch.name.empty() ? launch.label : launch.name;
}

record::Finding refusal_finding(std::string message, std::string remedy) {
  return {.kind = "refused_launch",
          .severity = std::string(record::Finding::kError),
          .message = std::move(message),
          .remedy = std::move(remedy)};
}

Breach unexplained(const record::KernelCall& launch) {
  constexpr std::uint32_t kSharedWithoutAsking = 48 << 10;
  if (launch.graph)
    return {"graph",
            fmt::format("the replay of graph {} was refused with {}", launch.graph->id, launch.status)};
  if (launch.limits) {
    return {launch.status,
            fmt::format("it was refused with {}, and breaks no limit that kspy knows", launch.status),
            "Run with CUDA_LOG_FILE=stderr, under which a driver for CUDA 12.9 or later gives its reason"};
  }
  return {launch.status,
          fmt::format("it was refused with {}, and the log lacks the kernel's limits", launch.status),
          launch.shared_bytes > kSharedWithoutAsking
              ? "See that cudaFuncSetAttribute has allowed it more than 49,152 bytes of shared memory"
              : ""};
}

class RefusalCheck final : public Check {
 public:
  using Check::Check;

  bool wants_launch(bool has_failed) const override { return has_failed || !open_.empty(); }

  void take(const record::Record& record) override {
    const record::KernelCall* launch = record.as<record::Launch>();
    if (launch == nullptr) launch = record.as<record::GraphNode>();
    if (launch != nullptr) {
      launch->has_failed() ? take_failure(*launch) : take_success(*launch);
    } else if (const auto* kernel = record.as<record::Kernel>()) {
      keep_kernel(*kernel);
    } else if (const auto* notice = record.as<record::Notice>(); notice != nullptr && notice->module) {
      take_load_failure(*notice->module);
    }
  }

  void finish() override {
    for (const Open& refusal : std::exchange(open_, {})) uphold(refusal.key);
  }

 private:
  // A refusal that the program may yet recover from, by a launch that has all of these that are set.
  struct Open {
    std::string key;
    std::optional<std::uint32_t> tid;
    std::optional<std::string> family;
    std::optional<std::size_t> arguments;
    std::uint32_t launches_left = kLaunchesUntilRetry;

    friend bool operator==(const Open&, const Open&) = default;
  };

  // In the place of `limits`, which logs of 0.1 lack.
  struct KernelFacts {
    std::optional<std::uint32_t> registers;
    std::string path, architecture;
  };

  void keep_kernel(const record::Kernel& kernel) {
    constexpr std::size_t kMaxKernels = 10'000;
    if (kernels_.size() >= kMaxKernels) return;
    kernels_[kernel.id] = {kernel.registers, kernel.library ? kernel.library->path : kernel.loaded_by,
                           kernel.architecture};
  }

  record::Limits limits_of(const record::KernelCall& launch) const {
    if (launch.limits) return *launch.limits;
    record::Limits limits;
    if (const auto kernel = kernels_.find(launch.kernel_id.value_or(0)); kernel != kernels_.end()) {
      limits.registers = kernel->second.registers;
      limits.module = {.path = kernel->second.path, .architecture = kernel->second.architecture};
    }
    if (lacks_code_for_gpu(launch.status)) {
      limits.module.status = launch.status;
      limits.module.label = launch.label;
    }
    return limits;
  }

  std::optional<std::size_t> hash_of_arguments(const record::KernelCall& launch) {
    if (!parser_) parser_.emplace();
    const std::optional<std::vector<record::Argument>> arguments = parser_->read(launch.args);
    if (!arguments) return std::nullopt;
    Text text;
    write_bare_values(text, *arguments);
    return std::hash<std::string_view>()(text.view());
  }

  void take_failure(const record::KernelCall& launch) {
    if (!launch.fault.empty() || !is_refusal_status(launch.status)) return;
    if (launch.graph) {
      // Each of its kernels has the replay's status.
      const std::pair replay(launch.graph->id, launch.graph->replay);
      if (std::exchange(last_replay_, replay) != replay) report(launch, {});
      return;
    }
    const record::Limits limits = limits_of(launch);
    const std::vector<Breach> breaches = breaches_of(launch, limits);
    Open refusal{
        limits.module.status.empty() ? report(launch, breaches) : report_module(launch, limits.module),
        launch.tid};
    if (!is_nvidia_library(limits.module)) {
      // No autotuner tries that.
      if (!breaches.empty() && breaches.front().limit == kEmptyLaunch) return;
      refusal.family = family_of(launch);
      refusal.arguments = hash_of_arguments(launch);
      if (!refusal.arguments) refusal.launches_left = 1;
    }
    open(std::move(refusal));
  }

  // Returns the key.
  std::string report(const record::KernelCall& launch, std::vector<Breach> breaches) {
    const bool is_explained = !breaches.empty();
    if (!is_explained) breaches.push_back(unexplained(launch));
    const Breach& first = breaches.front();
    std::string key = fmt::format("refused {} {} {}", first.limit, launch.label, launch.caller.value_or(""));
    if (reporter().recurs(key)) return key;
    record::Finding finding = refusal_finding(first.message, first.remedy);
    static_cast<record::Named&>(finding) = reporter().name(launch);
    for (const Breach& other : std::span(breaches).subspan(1))
      finding.details.push_back(fmt::format("Also, {}. {}", other.message, other.remedy));
    if (!is_explained && launch.args_error.starts_with("the call "))
      finding.details.push_back(fmt::format("kspy saw that {}", launch.args_error));
    reporter().report(key, std::move(finding));
    return key;
  }

  std::string report_module(const record::KernelCall& launch, const record::Module& module) {
    std::string key = key_of_module(module);
    const bool was_announced = announced_.erase(key) > 0;
    if (!was_announced && reporter().recurs(key)) return key;
    const auto describe = [&](record::Finding& finding) {
      static_cast<record::Named&>(finding) = reporter().name(launch);
    };
    set_recovered(key, false);
    if (was_announced && reporter().amend(key, describe)) return key;
    record::Finding finding = refusal_finding(describe_load_failure(module), remedy_for(module));
    describe(finding);
    reporter().report(key, std::move(finding));
    return key;
  }

  // This is all that kspy sees of a launch whose code a static runtime cannot load.
  void take_load_failure(const record::Module& module) {
    // Libraries carry modules for other GPUs, which eager loading tries too.
    const bool is_in_library =
        file_name_of(module).find(".so") != std::string_view::npos && !module.path.empty();
    if (is_nvidia_library(module) || (module.label.empty() && is_in_library)) return;
    Open refusal{key_of_module(module)};
    // It does not count as a repeat, since it may be of a launch that has been reported.
    if (!reporter().amend(refusal.key, [](record::Finding&) {})) {
      record::Finding finding = refusal_finding(describe_load_failure(module), remedy_for(module));
      finding.label = module.label;
      reporter().report(refusal.key, std::move(finding));
      if (announced_.size() < kMaxFindingsOfKind) announced_.insert(refusal.key);
    }
    if (!module.label.empty()) refusal.family = module.label;
    open(std::move(refusal));
  }

  void open(Open refusal) {
    if (upheld_.contains(refusal.key) || std::ranges::count(open_, refusal) > 0) return;
    open_.push_back(std::move(refusal));
    if (open_.size() <= kMaxOpenRefusals) return;
    uphold(open_.front().key);
    open_.pop_front();
  }

  bool recovers(const record::KernelCall& launch, const Open& refusal) {
    return refusal.tid.value_or(launch.tid) == launch.tid &&
           (!refusal.family || refusal.family == family_of(launch) || refusal.family == launch.label) &&
           (!refusal.arguments || refusal.arguments == hash_of_arguments(launch));
  }

  void take_success(const record::KernelCall& launch) {
    if (open_.empty()) return;
    std::set<std::string> recovered;
    for (Open& refusal : std::exchange(open_, {})) {
      if (recovers(launch, refusal)) {
        recovered.insert(refusal.key);
      } else if (--refusal.launches_left == 0) {
        uphold(refusal.key);
      } else {
        open_.push_back(std::move(refusal));
      }
    }
    for (const std::string& key : recovered) {
      if (!upheld_.contains(key) && std::ranges::count(open_, key, &Open::key) == 0) set_recovered(key, true);
    }
  }

  // One refusal that nothing made up for is enough to keep its finding an error.
  void uphold(const std::string& key) {
    if (upheld_.size() < kMaxOpenRefusals) upheld_.insert(key);
    set_recovered(key, false);
  }

  void set_recovered(const std::string& key, bool has_recovered) {
    if (has_recovered == recovered_.contains(key)) return;
    const bool exists = reporter().amend(key, [&](record::Finding& finding) {
      finding.severity = has_recovered ? record::Finding::kAdvice : record::Finding::kError;
      if (!has_recovered) finding.message.resize(finding.message.size() - kRecovered.size());
      if (has_recovered) finding.message += kRecovered;
    });
    if (has_recovered && exists) {
      recovered_.insert(key);
    } else {
      recovered_.erase(key);
    }
  }

  std::deque<Open> open_;
  std::set<std::string> upheld_, recovered_;
  std::set<std::string> announced_;  // The keys of modules whose finding names no launch yet.
  std::pair<std::uint32_t, std::uint64_t> last_replay_;
  std::unordered_map<std::uint32_t, KernelFacts> kernels_;
  std::optional<record::Parser> parser_;
};

}  // namespace

std::unique_ptr<Check> make_refusal_check(Reporter& reporter) {
  return std::make_unique<RefusalCheck>(reporter);
}

}  // namespace kspy::check
