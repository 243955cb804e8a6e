// --values and --stats for a GEMM: reads its operands.
#pragma once

#include "watch/part.h"
#include "watch/saved_values.h"

namespace kspy::watch {

class OperandValues final : public Part {
 public:
  explicit OperandValues(TraceState& state) : trace_(state) {}

  void before_gemm(WatchedGemm& call, DeviceReader& device) override {
    call.c =
        read_operand(*call.gemm, *std::ranges::find(call.gemm->operands, &Gemm::c, &Operand::field), device);
  }

  void after_gemm(WatchedGemm& call, DeviceReader& device) override {
    Gemm& gemm = *call.gemm;
    for (const Operand& operand : gemm.operands) {
      const auto array = operand.field == &Gemm::c ? std::move(call.c) : read_operand(gemm, operand, device);
      if (!array) continue;
      record::Statistics& described = gemm.tensor(operand);
      described = describe_values(*array, array->statistics(), trace_.values);
    }
  }

 private:
  static std::optional<decode::Array> read_operand(Gemm& gemm, const Operand& operand,
                                                   DeviceReader& device) try {
    return device.read(gemm.tensor(operand), operand);
  } catch (const CannotRead& error) {
    gemm.tensor(operand).skipped = error.what();
    return std::nullopt;
  }

  TraceState& trace_;
};

}  // namespace kspy::watch
