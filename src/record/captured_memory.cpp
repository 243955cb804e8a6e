#include "record/captured_memory.h"

#include "log/content_store.h"

namespace kspy::record {

void CapturedMemory::apply(const Captured::Event& event) {
  if (const auto* region = std::get_if<Region>(&event)) return put({Piece{Range(*region)}});
  if (const auto* contents = std::get_if<Contents>(&event)) return put(contents->pieces);
  const Step& step = std::get<Step>(event);
  for (const Result& result : step.results) result.pieces ? put(*result.pieces) : forget(result.bytes());
  for (const Operation& operation : step.operations) {
    if (operation.is_upload()) put(*operation.pieces);
  }
}

void CapturedMemory::put(const std::vector<Piece>& pieces) {
  for (const Piece& piece : pieces) pieces_.assign(piece.bytes().address, piece.bytes().end(), piece);
}

std::vector<Piece> CapturedMemory::pieces_of(const ByteRange& range) {
  std::vector<Piece> found;
  std::uint64_t next = range.address;
  for (const auto& [begin, entry] : pieces_.overlapping(range.address, range.end())) {
    if (begin > next) return {};
    const std::uint64_t end = std::min(entry.end, range.end());
    found.push_back({{Address{next}, end - next}, entry.value.at});
    if (entry.value.at) *found.back().at += next - entry.value.bytes().address;
    next = end;
  }
  return next == range.end() ? found : std::vector<Piece>();
}

std::optional<std::vector<std::byte>> CapturedMemory::read(const ByteRange& range) {
  const std::vector<Piece> pieces = pieces_of(range);
  if (pieces.empty() && range.size > 0) return std::nullopt;
  return bytes_of(pieces);
}

std::vector<std::byte> CapturedMemory::bytes_of(const std::vector<Piece>& pieces) const {
  std::vector<std::byte> bytes;
  for (const Piece& piece : pieces) {
    bytes.resize(bytes.size() + piece.size);
    if (piece.at) std::ranges::copy(saved(piece), std::span(bytes).last(piece.size).begin());
  }
  return bytes;
}

std::string CapturedMemory::hash(const std::vector<Piece>& pieces) const {
  static constexpr std::array<std::byte, 4096> kZeros{};
  std::uint64_t zeros_allowed = std::uint64_t{4} << 30;
  for (const Piece& piece : pieces) {
    if (piece.at) continue;
    if (piece.size > zeros_allowed) return "";
    zeros_allowed -= piece.size;
  }
  log::ContentHasher hasher;
  for (const Piece& piece : pieces) {
    if (piece.at) hasher.add(saved(piece));
    for (std::uint64_t done = 0; !piece.at && done < piece.size; done += kZeros.size())
      hasher.add(std::span(kZeros).first(std::min(kZeros.size(), piece.size - done)));
  }
  return hasher.hash();
}

}  // namespace kspy::record
