// A kernel whose cubin declares its largest block.
extern "C" __global__ void __launch_bounds__(96) bounded(int /*tag*/) {}
