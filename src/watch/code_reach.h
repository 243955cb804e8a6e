// Bounds the memory that all of a launch's threads touch, by running the integer part of its PTX on
// intervals.
//
// One run stands for a box of blocks and threads, and goes round each loop as they do. A box is halved where
// its threads part ways, or where it seems to go beyond what single threads have touched. So a few hundred
// runs cover any grid. Unlike collect::ThreadSampler, this finds too much rather than too little.
#pragma once

#include "base/ranges.h"
#include "collect/order/ptx_program.h"
#include "wire/events.h"

namespace kspy::watch {

// One for each of `pointers`, which are offsets in `params`, in order. The range is empty if no thread uses
// the pointer. There is none if its addresses depend on data, if it goes where it cannot be followed, or if
// finding out takes more than `most_steps`.
std::vector<std::optional<ByteRange>> reach_of_code(const collect::PtxProgram& program,
                                                    const wire::Shape& shape, wire::Bytes params,
                                                    std::span<const std::uint32_t> pointers,
                                                    std::int64_t most_steps = 20'000'000);

}  // namespace kspy::watch
