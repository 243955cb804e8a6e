// Calls that only have to succeed.
#include "mock.h"

extern "C" {

Result cuArrayCreate_v2(void** array) {
  static std::array<char, 8> arrays;
  static std::size_t count = 0;
  return *array = &arrays.at(count++), 0;
}
Result cuMemcpyHtoA_v2() { return 0; }
Result cuMemcpyAtoH_v2() { return 0; }
Result cuMemcpyDtoA_v2() { return 0; }
Result cuMemcpyAtoD_v2() { return 0; }
Result cuMemcpyAtoA_v2() { return 0; }
Result cuMemcpy3D_v2() { return 0; }
Result cuMemcpyPeer() { return 0; }
Result cuMemcpy3DPeer() { return 0; }
Result cuMemcpyBatchAsync() { return 0; }
Result cuMemcpyBatchAsync_v2() { return 0; }
Result cuMemcpy3DBatchAsync() { return 0; }
Result cuMemcpy3DBatchAsync_v2() { return 0; }
Result cuMemcpyWithAttributesAsync() { return 0; }
Result cuMemcpy3DWithAttributesAsync() { return 0; }
Result cuMemBatchDecompressAsync() { return 0; }
Result cuFabricCpyBatchAsync() { return 0; }
Result cuStreamBeginCaptureToCig() { return 0; }
Result cuLaunchHostFunc() { return 0; }

// The handle begins with the address, and the memory has one page.
Result cuIpcOpenMemHandle_v2(void** address, std::array<void*, 8> handle, unsigned flags) {
  return *address = handle[0], flags == 1 ? 0 : kInvalidValue;
}
Result cuMemGetAddressRange_v2(void** base, std::size_t* size, void* address) {
  return *base = address, *size = 4096, 0;
}

// The longest of its family has three words on the stack.
Result cuSubgridCreate(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
  return std::array{a, b, c, d, e, f, g, h, i} == std::array<long, 9>{1, 2, 3, 4, 5, 6, 7, 8, 9}
             ? 0
             : kInvalidValue;
}
}
