// The C API with ownership, exceptions and typed arguments. It needs C++17.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "kspy/kspy.h"

namespace kspy {

struct Error : std::runtime_error {
  explicit Error(kspy_status failure) : std::runtime_error(kspy_last_error()), status(failure) {}

  static void check(kspy_status status) {
    if (status != KSPY_OK) throw Error(status);
  }

  kspy_status status;
};

// Points to a kspy_kernel. Its members throw Error.
class Kernel {
 public:
  static Kernel from_host_function(const void* function, unsigned architecture = 0) {
    const kspy_kernel* found = nullptr;
    Error::check(kspy_find_kernel(function, architecture, &found));
    return Kernel(found);
  }

  static Kernel from_driver(const void* handle) {
    const kspy_kernel* found = nullptr;
    Error::check(kspy_find_driver_kernel(handle, &found));
    return Kernel(found);
  }

  const kspy_kernel& operator*() const { return *kernel_; }
  const kspy_kernel* operator->() const { return kernel_.get(); }

  std::vector<std::byte> pack_pointers(void* const* arguments) const {
    std::vector<std::byte> packed(kernel_->packed_size);
    Error::check(kspy_pack_arguments(kernel_.get(), arguments, packed.data(), packed.size()));
    return packed;
  }

 private:
  explicit Kernel(const kspy_kernel* kernel) : kernel_(kernel, kspy_free_kernel) {}

  std::shared_ptr<const kspy_kernel> kernel_;
};

// `kspy::TypedKernel kernel(&axpy<float>)` takes its arguments as a launch would, conversions included.
template <typename... Params>
class TypedKernel : public Kernel {
 public:
  explicit TypedKernel(void (*function)(Params...), unsigned architecture = 0)
      : Kernel(from_host_function(reinterpret_cast<const void*>(function), architecture)) {}

  std::vector<std::byte> pack(Params... arguments) const {
    static_assert(!(std::is_reference_v<Params> || ...), "pass a reference's address to pack_pointers");
    const std::array<void*, sizeof...(Params)> pointers = {std::addressof(arguments)...};
    return pack_pointers(pointers.data());
  }
};

// Each returns false if the program is not being traced.
inline bool pause() { return kspy_pause() == KSPY_OK; }
inline bool resume() { return kspy_resume() == KSPY_OK; }
inline bool mark(const std::string& name) {
  const kspy_status status = kspy_mark(name.c_str());
  if (status != KSPY_ERROR_NOT_TRACED) Error::check(status);
  return status == KSPY_OK;
}

}  // namespace kspy
