#include "watch/bounds/overruns.h"

#include "check/finding_list.h"
#include "watch/launch_data.h"
#include "watch/part.h"

namespace kspy::watch {
namespace {

using record::Overrun, record::Victim;

// An overrun can fill the whole gap between two anchors, so the one before it comes first.
const Anchor& nearest_anchor(std::span<const Anchor> anchors, ByteRange change) {
  return *std::ranges::min_element(anchors, {}, [&](const Anchor& anchor) {
    return anchor.own.end() <= change.address ? change.address - anchor.own.end()
                                              : anchor.own.address - change.end() + kWidestElement;
  });
}

// A store can leave some bytes of an element as they were.
std::uint64_t element_bytes(const Launch& launch, const Anchor& anchor) {
  const std::vector<collect::PointerTensor> tensors = tensors_of(launch);
  const auto type = !tensors.empty() && tensors[anchor.binding].tensor
                        ? element_type_named(tensors[anchor.binding].tensor->dtype)
                        : std::nullopt;
  const Region region = regions_of(launch)[anchor.binding];
  return type ? type->size() : region.is_typed ? region.type.size() : 1;
}

}  // namespace

bool Breach::is_in_reach_of(const LaneWork& other) const {
  const ByteRange evidence = is_in_padding ? ByteRange{range.address, 1} : range;
  const auto reaches = [&](const ByteRange& each) { return each.overlaps(evidence); };
  return other.guards && std::ranges::any_of(other.guards->reach, reaches);
}

bool Breach::may_be_by(const LaneWork& other) const {
  if (is_in_reach_of(other)) return true;
  // Far from this launch's tensors, the stray write may as well be the other's.
  return !other.is_transfer && (!is_at_edge() || (other.is_wild() && !is_in_padding));
}

void Overruns::note_change(const Buffer& buffer) {
  constexpr std::size_t kMostChanges = 100'000;
  if (changes_.size() == kMostChanges) changes_.pop_front();
  changes_.emplace_back(trace_.clock.now_us(), buffer);
}

void Overruns::forget_changes_before(std::int64_t time_us) {
  while (!changes_.empty() && changes_.front().first < time_us) changes_.pop_front();
}

// The live buffer at that time. The first later change of each level tells it, and otherwise the present
// does.
std::optional<Buffer> Overruns::buffer_then(std::uint64_t address, std::int64_t time_us) const {
  for (const bool is_tensor : {true, false}) {
    const auto change = std::ranges::find_if(changes_, [&](const auto& each) {
      return each.first >= time_us && each.second.is_tensor == is_tensor &&
             each.second.range().overlaps({address, 1});
    });
    const Buffer* present =
        is_tensor ? trace_.buffers.find(address) : trace_.buffers.find_allocation(address);
    const Buffer* known = change != changes_.end() ? &change->second : present;
    if (known == nullptr || known->is_tensor != is_tensor) continue;
    if (known->is_freed != (change != changes_.end())) return std::nullopt;
    Buffer buffer = *known;
    buffer.is_freed = false;
    return buffer;
  }
  return std::nullopt;
}

// The next address at which buffer_then() may give another answer.
std::uint64_t Overruns::boundary_then(std::uint64_t address, std::int64_t time_us) const {
  std::uint64_t next = trace_.buffers.boundary_after(address);
  for (const auto& [changed_us, buffer] : changes_) {
    if (changed_us >= time_us && buffer.address > address) next = std::min(next, buffer.address);
  }
  return next;
}

void Overruns::add_victims(Breach& breach, std::int64_t time_us) const {
  constexpr std::size_t kMostVictims = 8;
  const Anchor& anchor = *breach.anchor;
  std::vector<Victim>& victims = breach.facts.victims;
  std::uint64_t next = 0;
  for (std::uint64_t at = breach.range.address; at < breach.range.end(); at = next) {
    Victim victim;
    const std::optional<Buffer> there = buffer_then(at, time_us);
    // The rest of one of PyTorch's segments is free.
    const bool is_segment = there && !there->is_tensor && anchor.buffer.is_tensor &&
                            there->range().overlaps(anchor.buffer.range());
    const Buffer* buffer = there && !is_segment ? &*there : nullptr;
    const std::optional<Buffer> rounded =
        buffer_then(buffer != nullptr ? at : at / wire::kAllocationGrain * wire::kAllocationGrain, time_us);
    if (rounded && padding_of(*rounded).overlaps({at, 1})) {
      victim = {.buffer = rounded->describe(at), .unused = std::string(Victim::kPadding)};
      next = padding_of(*rounded).end();
    } else if (buffer != nullptr) {
      victim.buffer = buffer->describe(at);
      next =
          std::min(padding_of(*buffer).address, buffer->is_tensor ? UINT64_MAX : boundary_then(at, time_us));
      if (const auto seen = trace_.tensors.tensor_at(at, *buffer)) {
        victim.tensor = seen->tensor;
        next = std::min(next, seen->range.end());
      }
    } else {
      victim.unused = Victim::kFree;
      next = boundary_then(at, time_us);
    }
    victim.size = std::min(next, breach.range.end()) - at;
    if (victim.unused == Victim::kFree && !victims.empty() && victims.back().unused == Victim::kFree) {
      victims.back().size += victim.size;
    } else {
      victims.push_back(std::move(victim));
    }
  }
  if (breach.facts.is_before) std::ranges::reverse(victims);
  victims.resize(std::min(victims.size(), kMostVictims));
}

// The ways in which a healthy program changes a guard without another launch or copy that kspy sees.
void Overruns::add_doubts(Breach& breach, const LaneWork& work) const {
  const Anchor& anchor = *breach.anchor;
  Overrun& facts = breach.facts;
  const Buffer* allocation = trace_.buffers.find_allocation(breach.range.address);
  const Victim& victim = facts.victims.front();
  const bool is_plain =
      victim.buffer && victim.buffer->kind == record::Buffer::kAllocation && victim.unused.empty();
  const auto is_victim = [&](std::uint64_t pointer) {
    return victim.buffer && pointer - (breach.range.address - victim.buffer->offset) < victim.buffer->size;
  };
  if ((allocation != nullptr && allocation->is_exported) || (has_collectives_ && is_plain)) {
    breach.excuse = "memory beside its own changed, which another process may write";
  } else if (work.is_wild()) {
    breach.excuse = "memory beside its own changed, to which it may have had a pointer";
  } else if (std::ranges::any_of(work.guards->const_pointers, is_victim)) {
    // A kernel that casts `const` away can write anywhere in its input, and mostly writes all of it.
    if (!breach.is_at_edge()) breach.excuse = "it changed memory to which it has a const pointer";
    if (facts.is_cut || 2 * victim.size >= victim.buffer->size) facts.doubt = Overrun::kConst;
  } else if (has_set_variable_ && is_plain) {
    facts.doubt = Overrun::kVariable;
  } else if (facts.victims.size() == 1 && victim.buffer && victim.buffer->id == anchor.buffer.id) {
    // A kernel can take a view for the address of more, as with the first row of a matrix.
    const auto seen = trace_.tensors.tensor_at(breach.range.address, anchor.buffer);
    const bool is_other_tensor = seen && !seen->range.overlaps(anchor.own);
    if (!is_other_tensor && (facts.is_cut || facts.distance >= anchor.own.size)) facts.doubt = Overrun::kView;
  }
}

Breach Overruns::describe(const LaneWork& work, const wire::ScanRegion& guard,
                          const wire::Tally& tally) const {
  const std::uint64_t first = guard.address + ~tally.maxima[wire::Tally::kFirstChange];
  const std::uint64_t end = guard.address + tally.maxima[wire::Tally::kEndOfChanges];
  const Anchor& anchor = nearest_anchor(work.guards->anchors, {first, end - first});
  const ByteRange own = anchor.own;
  const std::uint64_t element = element_bytes(*work.launch, anchor);
  Breach breach{.anchor = &anchor};
  Overrun& facts = breach.facts;
  facts.is_before = first < own.address;
  facts.gap = (facts.is_before ? own.address - end : first - own.end()) / element * element;
  facts.distance = round_up(facts.is_before ? own.address - first : end - own.end(), element);
  facts.changed_bytes = tally.sums[wire::Tally::kChangedBytes];
  const std::uint64_t begin =
      std::max(guard.address, facts.is_before ? own.address - facts.distance : own.end() + facts.gap);
  const std::uint64_t guard_end = guard.last_byte() + 1;
  breach.range = {
      begin,
      std::min(guard_end, facts.is_before ? own.address - facts.gap : own.end() + facts.distance) - begin};
  facts.is_cut = facts.is_before ? begin == guard.address : breach.range.end() == guard_end;
  breach.is_in_padding = padding_of(anchor.buffer).overlaps({first, 1});
  add_victims(breach, work.begun_us);
  if (!breach.is_in_padding) add_doubts(breach, work);
  return breach;
}

void Overruns::report(const Launch& launch, const Breach& breach) {
  const collect::Stack* stack = launch.origin.stack.get();
  const std::string key = fmt::format("{} {}", launch.kernel->name.label,
                                      stack != nullptr && stack->definition ? stack->definition->caller : "");
  // One more than the findings, so that the report says that some are left out.
  if (stories_.size() > check::kMaxFindingsOfKind && !stories_.contains(key)) return;
  Story& story = stories_[key];
  Overrun& record = story.record;
  const bool is_news = story.count++ == 0 || (!record.doubt.empty() && breach.facts.doubt.empty());
  if (is_news) {
    const Anchor& anchor = *breach.anchor;
    const std::uint64_t id = record.id != 0 ? record.id : stories_.size();
    record = breach.facts;
    static_cast<record::Named&>(record) = name_of(trace_, launch);
    record.time_us = launch.time_us;
    record.id = id;
    record.name = anchor.name;
    record.buffer = anchor.buffer.describe(anchor.pointer);
    record.size = anchor.own.size;
    if (const auto tensors = tensors_of(launch); !tensors.empty())
      record.tensor = tensors[anchor.binding].tensor;
    // The distance counts from the end of the storage if the tensor claims more.
    if (record.tensor && !View::of(*record.tensor, anchor.own.end() - anchor.pointer))
      record.tensor = record::Tensor{.dtype = record.tensor->dtype, .name = record.tensor->name};
  }
  // A loop must not fill the log.
  if (is_news || story.count >= 2 * record.count) write(story);
}

void Overruns::finish() {
  for (auto& [key, story] : stories_) {
    if (story.count != story.record.count) write(story);
  }
}

void Overruns::write(Story& story) {
  story.record.count = story.count;
  trace_.log.add_fact(trace_.log.author().sign(story.record, story.record.time_us.value_or(0)), false);
}

}  // namespace kspy::watch
