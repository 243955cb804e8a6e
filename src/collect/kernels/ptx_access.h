// What a kernel does with the memory behind each of its parameters, by its PTX.
#pragma once

#include <string_view>
#include <vector>

namespace kspy::collect {

// An `access` for each parameter, as a pointer or a TMA descriptor. Branches and masks are not followed, so
// it says what the code can do. It is empty if the code has no use for that memory, or if the pointer is
// stored, passed to a function, or given to an instruction that kspy does not know. There are none if `ptx`
// lacks the kernel's whole body. Throws FormatError.
std::vector<std::string_view> access_in_ptx(std::string_view ptx, std::string_view kernel);

}  // namespace kspy::collect
