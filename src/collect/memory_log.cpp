#include "collect/memory_log.h"

namespace kspy::collect {

void MemoryLog::add(const wire::MemoryEvent& event, std::span<const Buffer> changed) {
  if (!is_recording()) return;
  for (Buffer buffer : changed) {
    const bool was_freed = std::exchange(buffer.is_freed, false);
    log::Record record = log_.start_record(event.change == wire::MemoryChange::kFreeRefused ? "free_refused"
                                           : was_freed                                      ? "free"
                                                                                            : "alloc",
                                           clock_.now_us());
    log_.add(describe_pointer(record.set("seq", filter_.next_seq()), buffer.address, &buffer));
  }
}

void MemoryLog::add(const BoundTransfer& transfer, const wire::Call& call, const GraphPlace& graph) {
  if (!is_recording() || call.capturing != 0) return;
  log::Record record = log_.start_record(transfer.kind(), clock_.to_unix_us(call.ticks));
  record.set("tid", call.tid).set("seq", filter_.next_seq());
  if (call.device >= 0) record.set("device", call.device);
  if (call.stream != wire::kUnknownStream) record.set("stream", call.stream);
  if (graph.id != 0) record.set("graph", log::Record().set("id", graph.id).set("replay", graph.replay));
  log_.add(transfer.describe(record));
}

}  // namespace kspy::collect
