// Hooks on NVRTC. Its ABI is spelled out here, so that kspy builds without its header.
#pragma once

namespace kspy::shim {

enum class NvrtcStatus : int { kSuccess };

NvrtcStatus create_program(NvrtcStatus (*real)(void**, const char*, const char*, int, const char* const*,
                                               const char* const*),
                           void** program, const char* source, const char* name, int header_count,
                           const char* const* headers, const char* const* header_names);
// The one hook that may change its call, and only under --lineinfo and kspy debug.
NvrtcStatus compile_program(NvrtcStatus (*real)(void*, int, const char* const*), void* program,
                            int option_count, const char* const* options);
NvrtcStatus destroy_program(NvrtcStatus (*real)(void**), void** program);

}  // namespace kspy::shim
