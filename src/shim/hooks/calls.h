// The generic hook, and the hooks on calls whose work kspy cannot record and can only mention.
#pragma once

#include "shim/link/connection.h"
#include "shim/probes/marks.h"

namespace kspy::shim {

// A KSPY_CALL row is reported always, or only while one of the collector's options is on.
using Option = bool wire::CollectorPage::*;
constexpr Option kAlways = nullptr;
constexpr Option kUnderHash = &wire::CollectorPage::takes_turns;

// A pointer to a number is an output, and gives the number. So declare every other pointer as void*.
template <typename Argument>
Word word_of(Argument argument, CUresult result) {
  if constexpr (!std::is_pointer_v<Argument>) {
    return static_cast<Word>(argument);
  } else if constexpr (std::is_integral_v<std::remove_pointer_t<Argument>>) {
    return result == CUDA_SUCCESS && argument != nullptr ? static_cast<Word>(*argument) : 0;
  } else {
    return number_of(argument);
  }
}

// Sends a call's status and arguments once it has returned. src/collect/calls.cpp decodes them.
template <std::uint64_t Id, Option When, typename... Arguments>
void report_call(CUresult result, Arguments... arguments) {
  if (Id == wire::call_id("cuMemMap")) note_unmappable_memory();
  wire::RingWriter* ring = active_ring();
  if (ring == nullptr || (When != kAlways && !(ring->collector().*When))) return;
  const wire::CallEvent event{Id, wire::read_ticks(ring->collector().tick_source), thread_id(), result};
  const std::array<Word, sizeof...(Arguments)> words = {word_of(arguments, result)...};
  ring->send(wire::EventKind::kCall, event, words);
}

// Deprecated calls that take their arguments from earlier calls, or launch on several devices.
inline void obsolete_launch(Before) {
  if (active_ring() != nullptr)
    report_untraced("cuLaunch, cuLaunchGrid or cuLaunchCooperativeKernelMultiDevice");
}

// CUDA 13.3's cuSubgrid functions are in no header. The longest takes 9 words, so this passes on as many
// registers and stack words as any could need.
inline void create_subgrid(Succeeded, Word, Word, Word, Word, Word, Word, StackWords<8>) {
  report_blind_spot(
      "subgrid",
      "the program creates subgrids, whose work the GPU schedules by itself, which the host cannot see");
}

inline CUresult begin_cig_capture(Real real) {
  expect_captures();
  const CUresult result = real();
  if (result == CUDA_SUCCESS) {
    report_blind_spot("graphics_capture",
                      "a stream is captured into a graphics command list, and kspy cannot see when or "
                      "whether its kernels run");
  }
  return result;
}

}  // namespace kspy::shim
