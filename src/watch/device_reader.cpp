#include "watch/device_reader.h"

#include "collect/status_names.h"
#include "wire/ring.h"

namespace kspy::watch {
namespace {

constexpr std::size_t kMaxDetailBytes = wire::kMaxReplyBytes - sizeof(wire::Order);

}  // namespace

std::string describe_failure(std::int32_t status) {
  const std::int64_t seconds = wire::stream_wait_limit(wire::read_patience().value_or(0)) / kSecond;
  if (status == wire::kWaitTimedOut) return fmt::format("the stream did not finish within {} s", seconds);
  if (status == wire::kNoTurn)
    return fmt::format("another thread's call did not return within {} s", seconds);
  if (status == wire::kStreamIsCapturing) return "the stream is being captured";
  return "the driver answered " +
         collect::status_name(wire::Api::kCuLaunchKernel, static_cast<std::uint16_t>(status));
}

std::vector<ByteRange> changed_runs(wire::Bytes before, wire::Bytes after, std::uint64_t block) {
  const auto has_changed = [&](std::uint64_t at) {
    return at < after.size() && std::memcmp(&before[at], &after[at], std::min(block, after.size() - at)) != 0;
  };
  std::vector<ByteRange> runs;
  for (std::uint64_t at = 0; at < after.size(); at += block) {
    if (!has_changed(at)) continue;
    std::uint64_t begin = at;
    while (has_changed(at)) at += block;
    std::uint64_t end = std::min(at, after.size());
    while (before[begin] == after[begin]) ++begin;
    while (before[end - 1] == after[end - 1]) --end;
    runs.push_back({begin, end - begin});
  }
  return runs;
}

void DeviceReader::command(const wire::Order& order, wire::Bytes details, std::span<std::byte> answer) {
  const std::optional<std::int32_t> status = channel_.command(request_++, order, details, answer);
  if (!status) throw CannotRead("the process ended");
  if (*status != 0) throw CannotRead(describe_failure(*status));
}

std::vector<std::vector<std::uint64_t>> DeviceReader::hash_pages(std::span<const ByteRange> ranges) {
  std::vector<std::vector<std::uint64_t>> hashes;
  while (hashes.size() < ranges.size()) {
    const std::span<const ByteRange> rest = ranges.subspan(hashes.size());
    std::size_t count = 0;
    std::size_t words = 0;
    for (; count < std::min(rest.size(), kMaxDetailBytes / sizeof(ByteRange)); ++count) {
      const std::size_t more = 1 + wire::pages_in(rest[count].size);
      if (words + more > wire::kBulkBytes / sizeof(std::uint64_t)) break;
      words += more;
    }
    std::vector<std::uint64_t> answer(words);
    command({wire::Action::kHash}, std::as_bytes(rest.first(count)),
            std::as_writable_bytes(std::span(answer)));
    const std::uint64_t* next = answer.data();
    for (const ByteRange& range : rest.first(count)) {
      const bool is_readable = *next++ != 0;
      hashes.emplace_back(next, next + (is_readable ? wire::pages_in(range.size) : 0));
      next += wire::pages_in(range.size);
    }
  }
  return hashes;
}

std::vector<ByteRange> DeviceReader::find_variables(std::uint64_t function,
                                                    std::span<const std::string> names) {
  constexpr std::size_t kAttributeRanges = sizeof(wire::FunctionAttributes) / sizeof(ByteRange);
  std::vector<ByteRange> places;
  while (places.size() < names.size()) {
    std::string listed;
    std::vector<ByteRange> answer(kAttributeRanges);
    for (const std::string& name : names.subspan(places.size())) {
      if (listed.size() + name.size() >= kMaxDetailBytes) break;
      listed.append(name).push_back('\0');
      answer.emplace_back();
    }
    if (listed.empty()) throw CannotRead("a variable's name is too long");
    command({wire::Action::kInspect, function}, std::as_bytes(std::span(listed)),
            std::as_writable_bytes(std::span(answer)));
    places.insert(places.end(), answer.begin() + kAttributeRanges, answer.end());
  }
  return places;
}

void DeviceReader::add_node(std::initializer_list<wire::Bytes> pieces) {
  std::vector<std::byte> details;
  for (const wire::Bytes piece : pieces) details.insert(details.end(), piece.begin(), piece.end());
  if (details.size() > kMaxDetailBytes) throw CannotRead("a graph's kernel has too many parameters");
  std::byte answer{};
  command({wire::Action::kAddNode}, details, std::span(&answer, 0));
}

void DeviceReader::read_into(std::uint64_t address, std::span<std::byte> bytes) {
  for (std::uint64_t done = 0; done < bytes.size(); done += wire::kBulkBytes) {
    const auto piece = bytes.subspan(done, std::min(bytes.size() - done, wire::kBulkBytes));
    command({wire::Action::kRead, address + done, piece.size()}, {}, piece);
  }
}

std::vector<std::byte> DeviceReader::read(std::uint64_t address, std::uint64_t size) {
  if (size > kMaxReadBytes) throw CannotRead(kTooLarge);
  std::vector<std::byte> bytes(size);
  read_into(address, bytes);
  return bytes;
}

decode::Array DeviceReader::read(std::uint64_t address, const View& view) {
  if (view.dense_bytes() > kMaxReadBytes || view.span_bytes() > wire::kMaxRegionBytes)
    throw CannotRead(kTooLarge);
  if (view.is_row_major()) return {view.type, view.shape, read(address, view.dense_bytes())};
  const Pieces pieces(view);
  if (pieces.offsets.size() * pieces.size > kMaxReadBytes) throw CannotRead(kTooLarge);
  std::vector<std::byte> bytes(pieces.offsets.size() * pieces.size);
  for (std::size_t index = 0; index < pieces.offsets.size(); ++index)
    read_into(address + pieces.offsets[index], std::span(bytes).subspan(index * pieces.size, pieces.size));
  return pieces.packed.gather(bytes);
}

decode::Array DeviceReader::read_batch(std::uint64_t address, const View& batch) {
  if (batch.dense_bytes() > kMaxReadBytes) throw CannotRead(kTooLarge);
  decode::Array array{batch.type, batch.shape};
  if (batch.dense_bytes() == 0) return array;
  const View matrix{batch.type,
                    {batch.shape.begin() + 1, batch.shape.end()},
                    {batch.strides.begin() + 1, batch.strides.end()}};
  const std::vector<std::byte> addresses = read(address, batch.shape[0] * sizeof(std::uint64_t));
  array.bytes.reserve(batch.dense_bytes());
  for (std::size_t at = 0; at < addresses.size(); at += sizeof(std::uint64_t)) {
    const std::vector<std::byte> bytes = read(decode::load<std::uint64_t>(&addresses[at]), matrix).bytes;
    array.bytes.insert(array.bytes.end(), bytes.begin(), bytes.end());
  }
  return array;
}

decode::Array DeviceReader::read(const record::Operand& tensor, const Operand& operand) {
  if (!tensor.skipped.empty()) throw CannotRead(tensor.skipped);
  if (!operand.type || tensor.strides.empty()) throw CannotRead("kspy does not know its type or its order");
  if (tensor.address() == 0) throw CannotRead("it is a null pointer");
  if (operand.buffer && operand.buffer->is_freed) throw CannotRead(kFreedBuffer);
  if (tensor.strides.size() != tensor.shape.size()) throw CannotRead("its strides do not match its shape");
  const View view{*operand.type, tensor.shape, {tensor.strides.begin(), tensor.strides.end()}};
  decode::Array array =
      tensor.pointer_array ? read_batch(tensor.address(), view) : read(tensor.address(), view);
  if (tensor.conjugated) array.conjugate();
  return array;
}

}  // namespace kspy::watch
