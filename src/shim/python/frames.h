// Reads the calling thread's Python frames without the GIL. PyTorch launches with the GIL released, and
// taking it inside a CUDA call could deadlock. A thread's own frames cannot change while it is in a hook.
#pragma once

#include "shim/python/offsets.h"
#include "shim/support.h"

namespace kspy::shim {

// A PyObject, or another of the interpreter's structs.
using Object = const std::byte*;

struct Interpreter {
  PythonOffsets offsets;
  std::string version;
  Object (*this_thread)();
  int (*is_finalizing)();
  const void* code_type;
  const void* bytes_type;
  const void* tuple_type;
  mutable std::atomic<bool> is_proven = false;  // A whole stack has been found to fit the offsets.
};

// Null until look_for_python has found one that kspy can read.
const Interpreter* python_interpreter();
// True if this has just found it. Any other interpreter is reported, once. It is slow if there is none.
bool look_for_python();
void forget_unloaded_python();

template <typename T>
T field(Object object, std::size_t offset) {
  T value;
  std::memcpy(&value, object + offset, sizeof value);  // NOLINT(bugprone-sizeof-expression): of a pointer.
  return value;
}

// How an interpreter's memory is read: directly, or with a system call that cannot fault.
struct TrustedMemory {
  template <typename T>
  T read(Object object, std::size_t offset) const {
    return field<T>(object, offset);
  }
};

inline Object type_of(const PythonOffsets& offsets, Object object) {
  return field<Object>(object, offsets.header_bytes() - sizeof(void*));
}

// From 3.14 on, a frame keeps flags in the low bits of its references.
inline Object untagged(std::uintptr_t reference) {
  return reinterpret_cast<Object>(reference & ~std::uintptr_t{7});
}

struct Characters {
  std::string_view bytes;
  std::size_t width = 1;
};

// Empty for a subclass of str, which keeps its text elsewhere.
inline Characters characters_of(const PythonOffsets& offsets, Object string) {
  const Object body = string + offsets.header_bytes();
  const std::uint32_t state =
      field<std::uint32_t>(body, PythonOffsets::kStringState) >> offsets.string.kind_shift;
  const std::size_t width = state & 7;
  const bool is_compact = (state & 8) != 0;
  const bool is_ascii = (state & 16) != 0;
  if (!is_compact || width == 0) return {};
  const Object text = string + (is_ascii ? offsets.string.ascii_text : offsets.string.other_text);
  return {{reinterpret_cast<const char*>(text), field<std::size_t>(body, 0) * width}, width};
}

// In UTF-8.
std::string text_of(const PythonOffsets& offsets, Object string);

// Empty if the object is no tuple.
std::span<const Object> tuple_items(const Interpreter& interpreter, Object object);

struct PythonFrame {
  const PythonOffsets& offsets;
  Object frame;
  Object code;
  std::int64_t instruction;

  // From 3.11 on, a method's name has its class before it.
  [[gnu::always_inline]] bool is_function(std::string_view name) const {
    const std::string_view whole = characters_of(offsets, field<Object>(code, offsets.code.function)).bytes;
    return whole.ends_with(name) &&
           (whole.size() == name.size() || whole[whole.size() - name.size() - 1] == '.');
  }
  std::string file() const { return text_of(offsets, field<Object>(code, offsets.code.file)); }
  bool is_in(std::string_view folder) const {
    const auto [bytes, width] = characters_of(offsets, field<Object>(code, offsets.code.file));
    return (width == 1 ? bytes.find(folder) : file().find(folder)) != std::string::npos;
  }

  // The parameters come first. A local is null if it is unbound. One that an inner function uses is a cell,
  // or null.
  int local_count() const { return field<int>(code, offsets.code.local_count); }
  Object local(int index) const {
    return untagged(field<std::uintptr_t>(frame, offsets.frame.locals + sizeof(void*) * index));
  }
};

// Nothing for a frame that Python's own traceback leaves out, because its call has not begun.
template <typename Memory>
std::optional<std::int64_t> instruction_of(const PythonOffsets& offsets, Object frame, Object code,
                                           Memory& memory) {
  constexpr std::uint8_t kOwnedByGenerator = 1;
  if (offsets.code.bytecode == PythonOffsets::kNone)
    return memory.template read<int>(frame, offsets.frame.instruction);
  Object bytecode = code + offsets.code.bytecode;
  if (offsets.code.copies != PythonOffsets::kNone) {
    const auto index = memory.template read<std::uint32_t>(frame, offsets.frame.copy_index);
    const auto copies = memory.template read<Object>(code, offsets.code.copies);
    bytecode = memory.template read<Object>(copies, sizeof(void*) * (1 + index));
  }
  const std::int64_t instruction =
      (memory.template read<Object>(frame, offsets.frame.instruction) - bytecode) / 2;
  const bool has_begun = instruction >= memory.template read<int>(code, offsets.code.first_traceable) ||
                         memory.template read<std::uint8_t>(frame, offsets.frame.owner) == kOwnedByGenerator;
  return has_begun ? std::optional(instruction) : std::nullopt;
}

template <typename Memory>
bool walk_frames(const Interpreter& interpreter, Object thread, Memory& memory, const auto& visit,
                 Object first = nullptr) {
  constexpr std::uint8_t kOwnedByC = 3;  // Or more. Such a frame only marks where C called Python.
  constexpr std::size_t kMaxSteps = 1024;
  const PythonOffsets& offsets = interpreter.offsets;
  auto frame = memory.template read<Object>(thread, offsets.thread.frame);
  if (offsets.thread.frame_in_cframe != PythonOffsets::kNone && frame != nullptr)
    frame = memory.template read<Object>(frame, offsets.thread.frame_in_cframe);
  while (first != nullptr && frame != nullptr && frame != first)
    frame = memory.template read<Object>(frame, offsets.frame.previous);

  for (std::size_t steps = 0; frame != nullptr;
       frame = memory.template read<Object>(frame, offsets.frame.previous)) {
    if (++steps > kMaxSteps) return false;
    if (offsets.frame.owner != PythonOffsets::kNone &&
        memory.template read<std::uint8_t>(frame, offsets.frame.owner) >= kOwnedByC)
      continue;
    const Object code = untagged(memory.template read<std::uintptr_t>(frame, offsets.frame.code));
    if (memory.template read<const void*>(code, offsets.header_bytes() - sizeof(void*)) !=
        interpreter.code_type)
      continue;
    const std::optional<std::int64_t> instruction = instruction_of(offsets, frame, code, memory);
    if (instruction && !visit(PythonFrame{offsets, frame, code, *instruction})) return false;
  }
  return true;
}

// Reads the thread's frames with system calls, and gives the interpreter up if they do not fit the offsets.
[[gnu::cold]] bool prove_offsets(const Interpreter& interpreter, Object thread);

// Visits the frames from the innermost on, while `visit` returns true. False if it did not reach the last.
// With `first` it starts at that frame, and visits none if the thread no longer has it.
bool for_each_python_frame(const Interpreter& interpreter, const auto& visit, Object first = nullptr) {
  // An interpreter that is ending frees the frames of its daemon threads.
  const Object thread = interpreter.is_finalizing() == 0 ? interpreter.this_thread() : nullptr;
  if (thread == nullptr) return true;
  if (!interpreter.is_proven.load(std::memory_order_relaxed) && !prove_offsets(interpreter, thread))
    return true;
  TrustedMemory memory;
  return walk_frames(interpreter, thread, memory, visit, first);
}

}  // namespace kspy::shim
