// The parts of a launch as people read them: axpy<float><<<4, 256>>>(1000, 2.5, buf3, buf4+512).
#pragma once

#include "analyze/operation.h"
#include "base/text.h"
#include "record/health.h"

namespace kspy::analyze {

// `shows_all` gives members their names, and cuts nothing.
void write_argument(Text& line, const record::Argument& argument, bool shows_all = false);

// The whole launch, without a newline. Its `args` may be only prepared JSON.
void write_launch(Text& line, const record::KernelCall& launch, const LineContext& context = {});

// The same as a string, for a finding.
std::string launch_text(const record::KernelCall& launch, std::span<const record::NamedValue> constants);

// Its layer and its pass, as in "model.norm backward" or "model.norm recomputed". It can be empty.
std::string layer_text(const record::KernelCall& launch);

// "64x128 @ 128x32".
std::string gemm_shape(const record::Gemm& gemm);

// Of a launch that wrote NaNs: "from inputs with none", or what is known instead.
std::string describe_inputs(const record::Observation& launch);

}  // namespace kspy::analyze
