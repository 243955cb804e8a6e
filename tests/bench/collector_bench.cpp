// The collector on one core: from events in the ring to bytes in a file, by CPU time.
#include <benchmark/benchmark.h>

#include "support/fake_process.h"
#include "support/files.h"

namespace kspy::test {
namespace {

void collect_corpus(benchmark::State& state, const char* model, const char* file) {
  const std::vector<CorpusEvent> events = read_corpus(model);
  const ScratchFolder folder;
  FakeProcess process(folder / file);
  while (state.KeepRunning()) {
    state.PauseTiming();
    for (const CorpusEvent& event : events) process.play(event);
    state.ResumeTiming();
    process.collect();
  }
  state.SetItemsProcessed(static_cast<std::int64_t>(process.finish().counts.recorded));
}

void repeated(benchmark::internal::Benchmark* benchmark) {
  benchmark->Iterations(200)->Repetitions(5)->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(collect_corpus, gpt2, "gpt2", "log.jsonl")->Apply(repeated);
BENCHMARK_CAPTURE(collect_corpus, gpt2_zst, "gpt2", "log.jsonl.zst")->Apply(repeated);
BENCHMARK_CAPTURE(collect_corpus, resnet, "resnet", "log.jsonl")->Apply(repeated);
BENCHMARK_CAPTURE(collect_corpus, resnet_zst, "resnet", "log.jsonl.zst")->Apply(repeated);

}  // namespace
}  // namespace kspy::test
