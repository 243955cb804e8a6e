// Copies and memsets. The mock's device memory is the host's.
#include <cstring>

#include "mock.h"

namespace {

struct Side2d {
  std::size_t x, y;
  int type;
  char* host;
  char* device;
  void* array;
  std::size_t pitch;

  char* row(std::size_t index) const { return (type == 1 ? host : device) + (y + index) * pitch + x; }
};

struct Copy2d {
  Side2d from, to;
  std::size_t width, height;
};

Result copy(void* to, const void* from, std::size_t size) { return std::memmove(to, from, size), 0; }

}  // namespace

void fill(const Fill& it) {
  for (std::size_t at = 0; at < it.width * it.rows; ++at)
    copy(it.to + at / it.width * it.pitch + at % it.width * it.element_size, &it.value, it.element_size);
}

extern "C" {

Result cuMemcpy(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
Result cuMemcpyHtoD_v2(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
Result cuMemcpyDtoH_v2(void* to, const void* from, std::size_t size) {
  const Result fault = synchronize(&stream_of(nullptr));
  return fault != 0 ? fault : copy(to, from, size);
}
Result cuMemcpyDtoD_v2(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
Result cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
Result cuMemcpyDtoDAsync_v2(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
Result cuMemcpyDtoDAsync_v2_ptsz(void* to, const void* from, std::size_t size) {
  return copy(to, from, size);
}
Result cuMemcpy2DUnaligned_v2(const Copy2d* it) {
  for (std::size_t row = 0; row < it->height; ++row) copy(it->to.row(row), it->from.row(row), it->width);
  return 0;
}

Result cuMemsetD8Async(char* to, unsigned char value, std::size_t count) {
  return fill({to, 0, value, 1, count, 1}), 0;
}
Result cuMemsetD8_v2(char* to, unsigned char value, std::size_t count) {
  return std::memset(to, value, count), 0;
}
Result cuMemsetD2D8_v2(char* to, std::size_t pitch, unsigned char value, std::size_t width,
                       std::size_t rows) {
  return fill({to, pitch, value, 1, width, rows}), 0;
}
Result cuMemsetD2D16_v2(char* to, std::size_t pitch, unsigned short value, std::size_t width,
                        std::size_t rows) {
  return fill({to, pitch, value, 2, width, rows}), 0;
}
Result cuMemsetD2D32_v2(char* to, std::size_t pitch, unsigned value, std::size_t width, std::size_t rows) {
  return fill({to, pitch, value, 4, width, rows}), 0;
}
Result cuMemsetD32Async(char* to, unsigned value, std::size_t count, Stream* stream) {
  const Fill it{to, 0, value, 4, count, 1};
  stream_of(stream).capture != nullptr ? capture_fill(stream_of(stream), it) : fill(it);
  return 0;
}
}
