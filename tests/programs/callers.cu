// Launches from known functions and lines, for native stacks.
__global__ void scale(int) {}

namespace thrust {

// A library's template, whose name follows the type that it returns.
template <typename Tag>
[[gnu::noinline]] void for_each(Tag tag) {
  scale<<<1, 1>>>(tag);
  asm volatile("");
}

}  // namespace thrust

[[gnu::noinline]] void forward(int tag) {
  thrust::for_each(tag + __LINE__);
  asm volatile("");  // Or the launch would be a tail call, and this function would have no frame.
}

int main() {
  forward(0);
  forward(0);
  for (volatile int step = 0; step < 3; step = step + 1) scale<<<1, 1>>>(__LINE__);
}
