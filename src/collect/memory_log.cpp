#include "collect/memory_log.h"

namespace kspy::collect {

void MemoryLog::add(std::string_view type, const Buffer* buffer) {
  if (buffer == nullptr) return;
  log::Record record = log_.start_record(type, clock_.now_us());
  log_.add(describe_pointer(record.set("seq", filter_.next_seq()), buffer->address, buffer));
}

void MemoryLog::apply(const wire::MemoryEvent& event, BufferMap& buffers) {
  using enum wire::MemoryChange;
  if (!is_recording()) return buffers.apply(event);
  const bool is_release = event.change == kFreed || event.change == kUnmapped || event.change == kTensorFreed;
  if (is_release) add("free", buffers.subject_of(event));
  const Buffer* before = buffers.subject_of(event);
  const std::uint64_t id_before = before != nullptr ? before->id : 0;
  buffers.apply(event);
  if (const Buffer* after = buffers.subject_of(event); after != nullptr && after->id != id_before)
    add("alloc", after);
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
