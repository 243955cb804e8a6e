// Reads the GPU's memory through a thread that is waiting inside a watched call.
#pragma once

#include "collect/process_trace.h"
#include "record/view.h"

namespace kspy::watch {

using collect::Binding, collect::BoundTransfer, collect::Buffer, collect::BufferMap, collect::Gemm,
    collect::Graph, collect::Launch, collect::Operand, collect::TraceState;
using record::element_type_named, record::Pieces, record::View;

// One pointer's data, or one operand. A pointer into a pool would otherwise bring the whole pool.
constexpr std::uint64_t kMaxReadBytes = std::uint64_t{2} << 30;

// Its text goes into the record's `skipped`.
class CannotRead : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

constexpr const char* kFreedBuffer = "its buffer has been freed";
constexpr const char* kTooLarge = "it is larger than 2 GiB";

// What is left of the memory that the data of one launch may take.
class ReadingRoom {
 public:
  // Returns why there is no room, or nothing.
  std::string_view take(std::uint64_t size) {
    if (size > kMaxReadBytes) return kTooLarge;
    if (size > left_) return "the launch's data is larger than 4 GiB";
    left_ -= size;
    return {};
  }

 private:
  std::uint64_t left_ = 2 * kMaxReadBytes;
};

// The reason for a wait or a read that ended with this status.
std::string describe_failure(std::int32_t status);

// The runs of bytes, by offset, in which two readings differ. Only a whole equal block ends a run.
std::vector<ByteRange> changed_runs(wire::Bytes before, wire::Bytes after, std::uint64_t block);

// The reads throw CannotRead. The thread goes on only after conclude().
class DeviceReader {
 public:
  DeviceReader(collect::Channel& channel, std::uint32_t request) : channel_(channel), request_(request) {}

  std::vector<std::byte> read(std::uint64_t address, std::uint64_t size);

  // These two give the elements dense and row-major, whatever their strides.
  decode::Array read(std::uint64_t address, const View& view);
  decode::Array read(const record::Operand& tensor, const Operand& operand);

  // For each range the hashes of its pages, or none if the thread's GPU cannot read it.
  std::vector<std::vector<std::uint64_t>> hash_pages(std::span<const ByteRange> ranges);
  wire::Location locate(std::uint64_t address) {
    return ask<wire::Location>({wire::Action::kLocate, address});
  }
  wire::FunctionAttributes attributes_of(std::uint64_t function) {
    return ask<wire::FunctionAttributes>({wire::Action::kInspect, function});
  }
  // Looks in the function's module. A variable that is not found has no size.
  std::vector<ByteRange> find_variables(std::uint64_t function, std::span<const std::string> names);

  // False if the GPU could not be told.
  bool revoke(std::uint32_t scan_job) {
    return channel_.command(request_++, {wire::Action::kRevoke, scan_job}, {}, {}) == 0;
  }

  // For a graph that is being split: a wire::PartNode, and what follows it.
  void add_node(std::initializer_list<wire::Bytes> pieces);

  void conclude(wire::Action action, wire::Order order = {}) {
    order.action = action;
    channel_.order(request_, order);
  }

 private:
  void command(const wire::Order& order, wire::Bytes details, std::span<std::byte> answer);
  void read_into(std::uint64_t address, std::span<std::byte> bytes);
  // `address` lists where each of the batch's matrices is.
  decode::Array read_batch(std::uint64_t address, const View& batch);

  template <typename Answer>
  Answer ask(const wire::Order& order) {
    Answer answer{};
    command(order, {}, std::as_writable_bytes(std::span(&answer, 1)));
    return answer;
  }

  collect::Channel& channel_;
  std::uint32_t request_;
};

}  // namespace kspy::watch
