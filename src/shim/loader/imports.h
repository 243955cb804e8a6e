// Finds a library's imports, and points them at other functions.
#pragma once

#include "shim/loader/objects.h"

namespace kspy::shim {

// A word in which the loader has stored, or will store, the address of a function that a library uses.
struct Import {
  const char* symbol;
  const char* version;  // Null if any will do.
  void** slot;
};

// A library also imports those of its own functions that another could stand in for.
std::vector<Import> imports_of(const LoadedObject& object, FunctionRef<bool, const char*> is_wanted);

// False if the slot cannot be written.
bool rebind(const LoadedObject& object, const Import& import, void* function);

}  // namespace kspy::shim
