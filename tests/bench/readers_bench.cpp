// Each reader at a usual size and at ten times that, through its fuzz target. The second row should take ten
// times as long as the first. Its peak includes the input and the output, which are both held in memory.
#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <malloc.h>

#include <fstream>
#include <functional>

#include "fuzz/targets.h"
#include "log/line_reader.h"
#include "support/files.h"
#include "support/python_values.h"

namespace kspy::test {
namespace {

// `{0}` stands for the number of each copy.
std::string numbered(std::string_view pattern, std::size_t count) {
  std::string text;
  for (std::size_t index = 0; index < count; ++index) text += fmt::format(fmt::runtime(pattern), index);
  return text;
}

std::string repeated(std::string_view part, std::size_t count) {
  std::string text;
  text.reserve(part.size() * count);
  for (std::size_t index = 0; index < count; ++index) text += part;
  return text;
}

// The first process of the log goes on until it has made so many launches. It has no end.
std::string lengthened(const std::string& path, std::size_t launches) {
  log::LineReader lines(path);
  std::string log = std::string(lines.next().value()) + '\n', step;
  std::size_t seqs = 0, serials = 0;
  while (const auto line = lines.next()) {
    if (line->starts_with(R"({"type":"end")") || line->starts_with(R"({"type":"capture_end")")) break;
    seqs += line->starts_with(R"({"type":"launch")") ? 1 : 0;
    serials += binary::has_text(*line, R"("serial":)") ? 1 : 0;
    step.append(*line) += '\n';
  }
  const auto shifted = [](std::string_view text, std::string_view key, std::size_t by) {
    std::string result;
    for (std::size_t at = 0; (at = text.find(key)) != std::string_view::npos;) {
      result += text.substr(0, at + key.size());
      text.remove_prefix(at + key.size());
      result += std::to_string(binary::leading_number(text).value() + by);
      text.remove_prefix(text.find_first_of(",}"));
    }
    return result.append(text);
  };
  for (std::size_t round = 0; round * seqs < launches; ++round)
    log += shifted(shifted(step, R"("seq":)", round * seqs), R"("serial":)", round * serials);
  return log;
}

std::string llama(std::size_t launches) {
  return lengthened(TEST_DATA "/../golden/logs/llama.jsonl.zst", launches);
}

std::string long_kernel(std::size_t instructions) {
  return ".entry k(.param .u64 p) { ld.param.u64 %p, [p];" +
         numbered(
             "mad.wide.u32 %a{0}, %tid.x, {0}, %p; ld.global.u32 %v{0}, [%a{0}]; setp.eq.u32 %q{0}, %v{0}, 0;"
             "@%q{0} bra L{0}; L{0}: st.global.u32 [%a{0}], 1;\n",
             instructions / 5) +
         '}';
}

std::string long_sass(std::size_t instructions) {
  const std::string seed = target_named("sass").seeds().at(11);  // A strided loop, for sm_90.
  const std::string code = seed.substr(6 + binary::read<std::uint16_t>(binary::as_bytes(seed), 4, ""));
  return seed + repeated(code, 16 * instructions / code.size());
}

std::string many_constants(std::size_t count) {
  std::vector<std::string> names = {python_text("", "x")}, constants;
  for (std::size_t index = 0; index < count; ++index) {
    names.push_back(python_text("", fmt::format("C{}", index)));
    constants.push_back(python_value(wire::PythonKind::kInt, fmt::format("C{}", index), index));
  }
  return std::string{0, 8} +
         python_list("", {python_list("arg_names", names), python_list("constants", constants),
                          python_list("signature", {python_text("x", "*fp32")}),
                          python_text("source", numbered("    tmp{0} = tl.load(x + C{0})\n", 10 * count))});
}

std::string large_fusion(std::size_t operands) {
  return "f = f32[8]{0} fusion(" + numbered("p{0}, ", operands) + R"(), metadata={op_name="jit(f)/m/exp"})" +
         '\0' + numbered("  p{0} = f32[32,64]{{1,0}} parameter({0})\n", operands) + '\0' + '\0' +
         numbered("- /app/model.py:{0}:8[loss] exp\n", operands);
}

std::string many_layouts(std::size_t count) {
  return R"({"types": [)" +
         numbered(R"({{"type": "my::T{0}<$N>", "fields": [{{"name": "x", "type": "int", "count": "$N"}}]}},)",
                  count) +
         R"({"type": "A", "fields": []}]})";
}

std::string many_events(std::size_t steps) {
  const std::string seed = target_named("events").seeds().front();
  return seed.front() + repeated(seed.substr(1), steps);
}

double peak_megabytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  double kilobytes = 0;
  status >> kilobytes;
  return kilobytes / 1000;
}

void reader(benchmark::State& state, const char* name, const std::function<std::string(std::size_t)>& make) {
  const std::string input = make(static_cast<std::size_t>(state.range(0)));
  const Target target = target_named(name);
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;  // Resets the peak.
  for ([[maybe_unused]] const auto round : state) target.run(binary::as_bytes(input));
  state.counters["input_MB"] = static_cast<double>(input.size()) / 1e6;
  state.counters["peak_MB"] = peak_megabytes();
}

#define READER(target, unit, usual, ...)                           \
  BENCHMARK_CAPTURE(reader, target##_##unit, #target, __VA_ARGS__) \
      ->Arg(usual)                                                 \
      ->Arg(10L * (usual))                                         \
      ->Unit(benchmark::kMillisecond)

READER(check, launches, 10'000,
       [](std::size_t count) { return lengthened(TEST_DATA "/findings.jsonl.zst", count); });
READER(print, launches, 10'000, llama);
READER(export, launches, 10'000, llama);
READER(capture, launches, 1000, [](std::size_t count) { return lengthened(TEST_DATA "/capture1", count); });
READER(events, steps, 1000, many_events);
READER(fatbin, images, 100, [](std::size_t count) { return repeated(fixture("code/shown.fatbin"), count); });
READER(cubin, images, 100, [](std::size_t count) { return repeated(fixture("kernels.cubin"), count); });
READER(ptx, modules, 100, [](std::size_t count) { return repeated(fixture("streams.ptx"), count); });
READER(ptx_body, instructions, 4000, long_kernel);
READER(sass, instructions, 4000, long_sass);
READER(triton, constants, 30, many_constants);
READER(hlo, operands, 100, large_fusion);
READER(layouts, types, 100, many_layouts);

}  // namespace
}  // namespace kspy::test
