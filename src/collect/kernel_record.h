// The `kernel` record, which says where a kernel's code is and how it was made.
#pragma once

#include "collect/destination.h"
#include "collect/image_store.h"
#include "collect/kernel.h"
#include "log/record.h"

namespace kspy::collect {

class KernelRecorder {
 public:
  KernelRecorder(ImageStore& images, const Destination& destination);

  // Completes `record`, and leaves it with the kernel.
  void prepare(const Kernel& kernel, log::Record record);

 private:
  ImageStore& images_;
  std::uint32_t last_id_ = 0;
};

}  // namespace kspy::collect
