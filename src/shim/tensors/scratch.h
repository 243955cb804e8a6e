// A stack of words or characters, which each of PyTorch's operators adds to and takes from.
#pragma once

#include "shim/support.h"

namespace kspy::shim {

// The caller writes in place. With a vector's `insert`, copying a few words costs more than reading them.
template <typename T>
class Scratch : Scoped {
 public:
  const T* begin() const { return room_.data(); }
  const T* end() const { return end_; }
  std::size_t size() const { return static_cast<std::size_t>(end() - begin()); }
  bool empty() const { return end() == begin(); }
  std::span<const T> from(std::size_t start) const { return {begin() + start, end()}; }

  // The new elements hold anything. The pointer is valid until the next call.
  T* extend(std::size_t count) {
    if (static_cast<std::size_t>(room_.data() + room_.size() - end_) < count) [[unlikely]]
      grow(count);
    return std::exchange(end_, end_ + count);
  }
  void cut_to(std::size_t count) { end_ = room_.data() + count; }
  void clear() { cut_to(0); }

 private:
  [[gnu::cold, gnu::noinline]] void grow(std::size_t count) {
    const std::size_t used = size();
    room_.resize(2 * (used + count));
    cut_to(used);
  }

  std::vector<T> room_;
  T* end_ = nullptr;
};

using WordScratch = Scratch<std::int64_t>;

}  // namespace kspy::shim
