#include "shim/api/launch_callback.h"

#include <algorithm>
#include <map>

#include "shim/api/lookup.h"
#include "shim/launches.h"

namespace kspy::shim {
namespace {

using SharedKernel = std::shared_ptr<const KernelDescription>;

struct Callback {
  kspy_launch_callback function = nullptr;
  void* user_data = nullptr;
};

struct KnownKernels {
  std::uint64_t epoch = 0;
  std::map<const void*, SharedKernel> by_handle;
};

SharedKernel kernel_behind(const void* handle, bool is_host_function) {
  const std::uint64_t epoch = handle_epoch();
  {
    const ColdSection cold;
    auto& known = cold.state<KnownKernels>();
    if (std::exchange(known.epoch, epoch) != epoch) known.by_handle.clear();
    if (const auto found = known.by_handle.find(handle); found != known.by_handle.end()) return found->second;
  }
  if (handle == nullptr) return nullptr;
  SharedKernel kernel =
      (is_host_function ? look_up_host_function(handle, 0) : look_up_driver_handle(handle)).kernel;
  const ColdSection cold;
  if (kernel && handle_epoch() == epoch) cold.state<KnownKernels>().by_handle[handle] = kernel;
  return kernel;
}

}  // namespace

void set_launch_callback(kspy_launch_callback function, void* user_data) {
  const ColdSection cold;
  cold.state<Callback>() = {function, user_data};
  detail::hot.has_launch_callback = function != nullptr;
}

void call_back(const LaunchRequest& request, bool is_runtime_call, int status) {
  const KeepErrno keep_errno;
  ++this_thread.callbacks;
  const Callback callback = ColdSection().state<Callback>();
  if (callback.function == nullptr) return;

  const SharedKernel kernel = kernel_behind(request.function, is_runtime_call);
  kspy_launch launch{.kernel = kernel.get(),
                     .shared_bytes = request.shape.shared_bytes,
                     .status = status,
                     .stream = request.stream};
  std::ranges::copy(request.shape.grid, launch.grid);
  std::ranges::copy(request.shape.block, launch.block);
  // One byte more, so that a kernel with no parameters has an address for them too.
  std::vector<std::byte> packed(kernel ? kernel->packed_size + 1 : 0);
  if (kernel &&
      copy_params(packed.data(), kernel->layout, request.params, request.extra) == wire::Arguments::kCopied)
    launch.arguments = packed.data();
  callback.function(&launch, callback.user_data);
}

}  // namespace kspy::shim
