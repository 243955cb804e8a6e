// A stack of words or characters, which each of PyTorch's operators adds to and takes from.
#pragma once

#include "shim/support.h"

namespace kspy::shim {

// The caller writes in place. With a vector's `insert`, copying a few words costs more than reading them.
template <typename T>
class Scratch {
 public:
  const T* begin() const { return room_.data(); }
  const T* end() const { return room_.data() + size_; }
  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::span<const T> from(std::size_t start) const { return {begin() + start, end()}; }

  // The new elements hold anything. The pointer is valid until the next call.
  T* extend(std::size_t count) {
    const std::size_t start = std::exchange(size_, size_ + count);
    if (size_ > room_.size()) [[unlikely]]
      grow();
    return room_.data() + start;
  }
  void cut_to(std::size_t size) { size_ = size; }
  void clear() { size_ = 0; }

 private:
  [[gnu::cold, gnu::noinline]] void grow() { room_.resize(2 * size_); }

  std::vector<T> room_;
  std::size_t size_ = 0;
};

using WordScratch = Scratch<std::int64_t>;

}  // namespace kspy::shim
