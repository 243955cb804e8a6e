// Takes the calling thread's stack, Python's or the native one. Each stack is sent once, and then only its
// key.
#include <unwind.h>

#include "shim/loader/objects.h"
#include "shim/origin/origin.h"
#include "shim/python/frames.h"

namespace kspy::shim {
namespace {

// A thread's frames, innermost first.
struct Stack {
  struct Frame {
    Object code;  // Python's code object, or a native return address.
    std::int64_t instruction;
  };

  std::array<Frame, wire::kMaxFrames> room;
  std::size_t count = 0;
  std::uint64_t key = 0;
  bool is_truncated = false;

  std::span<const Frame> frames() const { return {room.data(), count}; }
};

struct FrameText {
  std::string file;
  std::string function;
  std::uint64_t place;
};

std::string_view line_table_of(const PythonOffsets& offsets, Object code) {
  const Object body = field<Object>(code, offsets.code.line_table) + offsets.header_bytes();
  return {reinterpret_cast<const char*>(body + PythonOffsets::kBytesText), field<std::size_t>(body, 0)};
}

[[gnu::noinline]] std::uint64_t hash_of_code(const PythonOffsets& offsets, Object code) {
  const std::hash<std::string_view> hash;
  std::uint64_t key =
      mix(hash(line_table_of(offsets, code)), field<std::uint32_t>(code, offsets.code.first_line));
  for (const std::uint16_t name : {offsets.code.file, offsets.code.function})
    key = mix(key, hash(characters_of(offsets, field<Object>(code, name)).bytes));
  return key;
}

// A code object's address is not enough: after exec or a reload, another one takes its place. This serves one
// stack, whose code cannot be replaced meanwhile.
class Identities {
 public:
  std::uint64_t of(const PythonOffsets& offsets, Object code) {
    const std::uint32_t version =
        offsets.code.version != PythonOffsets::kNone ? field<std::uint32_t>(code, offsets.code.version) : 0;
    if (version != 0) [[likely]]
      return mix(mix(0, version), number_of(code));
    // A model's nested modules go through the same few long functions again and again.
    auto& [known, hash] = recent_[mix(0, number_of(code)) >> 60];
    if (std::exchange(known, code) != code) hash = hash_of_code(offsets, code);
    return hash;
  }

 private:
  std::array<std::pair<Object, std::uint64_t>, 16> recent_{};
};

// False if the thread has no Python frames. One pass with few branches lets the processor fetch many frames'
// code objects at once.
[[gnu::flatten]] bool take_python_stack(const Interpreter& interpreter, Stack& stack) {
  Identities identities;
  std::size_t count = 0;
  std::uint64_t key = 0;
  stack.is_truncated = !for_each_python_frame(interpreter, [&](const PythonFrame& frame) {
    if (count == wire::kMaxFrames) return false;
    stack.room[count++] = {frame.code, frame.instruction};
    key = mix(key,
              mix(identities.of(frame.offsets, frame.code), static_cast<std::uint64_t>(frame.instruction)));
    return true;
  });
  stack.count = count;
  stack.key = mix(key, stack.is_truncated ? 1 : 0);
  return count != 0;
}

FrameText describe_python_frame(const PythonOffsets& offsets, const Stack::Frame& frame) {
  const int line = python_line(offsets.minor, line_table_of(offsets, frame.code),
                               field<int>(frame.code, offsets.code.first_line), frame.instruction);
  return {text_of(offsets, field<Object>(frame.code, offsets.code.file)),
          text_of(offsets, field<Object>(frame.code, offsets.code.function)),
          static_cast<std::uint64_t>(std::max(line, 0))};
}

// The keys that the collector knows. The set can be read without a lock, and is emptied when it, or the
// collector, holds too much.
class SentStacks {
 public:
  bool contains(std::uint64_t key) { return cell_for(key).load(std::memory_order_acquire) == key; }

  void send(const ColdSection&, wire::RingWriter& ring, wire::StackEvent event, std::string_view frames) {
    // Each frame takes about this much more in the collector.
    const std::size_t bytes = frames.size() + std::size_t{128} * event.frame_count;
    bytes_ += bytes;
    if (++count_ > cells_.size() / 2 || bytes_ > kMaxBytes) {
      for (std::atomic<std::uint64_t>& cell : cells_) cell.store(wire::kNoStack, std::memory_order_relaxed);
      count_ = 1;
      bytes_ = bytes;
      event.starts_generation = 1;
    }
    ring.send(wire::EventKind::kStack, event, frames);
    cell_for(event.key).store(event.key, std::memory_order_release);
  }

 private:
  std::atomic<std::uint64_t>& cell_for(std::uint64_t key) {
    for (std::uint64_t index = key >> 1;; ++index) {
      std::atomic<std::uint64_t>& cell = cells_[index % cells_.size()];
      const std::uint64_t held = cell.load(std::memory_order_relaxed);
      if (held == key || held == wire::kNoStack) return cell;
    }
  }

  static constexpr std::size_t kMaxBytes = 32'000'000;

  std::array<std::atomic<std::uint64_t>, 16384> cells_{};
  std::size_t bytes_ = 0;
  std::size_t count_ = 0;
};

constinit SentStacks sent_stacks;
std::atomic<std::uint64_t> stack_epoch;

_Unwind_Reason_Code add_native_frame(_Unwind_Context* context, void* taken) {
  Stack& stack = *static_cast<Stack*>(taken);
  const auto address = reinterpret_cast<Object>(_Unwind_GetIP(context));
  if (address == nullptr || is_own_code(address)) return _URC_NO_REASON;
  stack.is_truncated = stack.count == wire::kMaxFrames;
  if (stack.is_truncated) return _URC_END_OF_STACK;
  stack.room[stack.count++].code = address;
  stack.key = mix(stack.key, number_of(address));
  return _URC_NO_REASON;
}

FrameText describe_native_frame(Object address) {
  const std::optional<LoadedObject> object = object_at(address);
  if (!object) return {"", "", number_of(address)};
  std::array<char, PATH_MAX> path{};
  const char* resolved = realpath(object->path(), path.data());
  return {resolved != nullptr ? resolved : object->name(), "", number_of(address) - object->bias()};
}

// `python` is null for a native stack.
[[gnu::noinline]] void send_new_stack(wire::RingWriter& ring, std::uint64_t key, const Stack& stack,
                                      const Interpreter* python) {
  wire::StackEvent event{.key = key, .is_python = static_cast<std::uint8_t>(python != nullptr)};
  std::string frames;
  for (const Stack::Frame& frame : stack.frames()) {
    const auto [file, function, place] =
        python != nullptr ? describe_python_frame(python->offsets, frame) : describe_native_frame(frame.code);
    const wire::FrameHeader header{place, size_of(file), size_of(function)};
    if (sizeof event + frames.size() + sizeof header + file.size() + function.size() > wire::kMaxEventBytes)
      break;
    frames.append(reinterpret_cast<const char*>(&header), sizeof header).append(file).append(function);
    ++event.frame_count;
  }
  event.is_truncated = stack.is_truncated || event.frame_count < stack.count ? 1 : 0;
  sent_stacks.send(ColdSection(), ring, event, frames);
}

}  // namespace

[[gnu::hot]] std::uint64_t send_stack(wire::RingWriter& ring, bool python_only) {
  static constinit std::atomic<bool> has_looked;
  if (python_only && !has_looked && !has_looked.exchange(true)) look_for_python();
  Stack stack;
  const Interpreter* python = python_interpreter();
  if (python == nullptr || !take_python_stack(*python, stack)) {
    if (python_only) return wire::kNoStack;
    python = nullptr;
    _Unwind_Backtrace(add_native_frame, &stack);
  }
  const std::uint64_t key = mix(stack.key, stack_epoch.load(std::memory_order_relaxed)) | 1;
  if (sent_stacks.contains(key)) return key;
  // An interpreter can be loaded at any time, and a stack that passes through it is then a new one.
  if (python == nullptr && look_for_python()) return send_stack(ring, false);
  send_new_stack(ring, key, stack, python);
  return key;
}

void forget_stacks() {
  stack_epoch.fetch_add(1);
  forget_unloaded_python();
}

}  // namespace kspy::shim
