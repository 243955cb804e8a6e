#include "replay/footprint.h"

#include <fmt/format.h>

#include "binary/cubin.h"

namespace kspy::replay {
namespace {

using record::View;

constexpr std::uint64_t kPointerBytes = decode::kAddressSize;
// How the names start of what a stored pointer leads to, and of a pointer that the log does not list.
constexpr std::string_view kIndirect = "indirect", kUnlisted = "args+";

void blank(const View& view, std::size_t axis, std::byte* first) {
  if (axis == view.shape.size()) return void(std::memset(first, 0, view.type.size()));
  for (std::uint64_t index = 0; index < view.shape[axis]; ++index)
    blank(view, axis + 1, first + index * view.strides[axis] * view.type.size());
}

bool is_dense(const View& view) { return view.dense_bytes() == view.span_bytes(); }

// Numbers of any other type can look like an address only by chance.
bool may_hold_pointers(const Part& part) {
  const decode::ElementType& type = part.view.type;
  return !type.is_floating() && (type.size() == 1 || type.size() == kPointerBytes);
}

// A name with a dollar sign is the compiler's own, as of a string. And the headers of libcu++, Thrust and
// CuTe give a module dozens of empty objects.
bool holds_data(const record::Region& variable) {
  const auto has = [&](std::string_view part) { return binary::has_text(variable.symbol, part); };
  const bool is_empty =
      variable.size == 1 && (has("4cuda3std") || has("6thrust") || has("4cute") || has("7cutlass"));
  return !has("$") && !binary::is_string_literal(variable.symbol) && !is_empty;
}

// Calls `visit` with each aligned word of those parts.
void for_each_word(const Area& area, binary::Bytes bytes, auto visit) {
  if (!area.parts.empty() && std::ranges::none_of(area.parts, may_hold_pointers)) return;
  for (std::uint64_t at = -area.range.address % kPointerBytes; at + kPointerBytes <= bytes.size();
       at += kPointerBytes) {
    const auto word = decode::load<std::uint64_t>(&bytes[at]);
    if (record::could_be_address(word)) visit(word);
  }
}

}  // namespace

std::pair<std::string, decode::ElementType> parse_dtype(const std::string& text) {
  const std::size_t sign = text.rfind('=');
  const std::optional<decode::ElementType> type = record::element_type_named(text.substr(sign + 1));
  if (!type)
    throw std::invalid_argument("'" + text.substr(sign + 1) +
                                "' is not a dtype such as float32, bfloat16, float8_e4m3fn or int64");
  return {sign == std::string::npos ? "" : text.substr(0, sign), *type};
}

void require_known_names(const record::Captured& capture, const Logged& logged,
                         const std::vector<std::string>& dtypes) {
  for (const std::string& dtype : dtypes) {
    const std::string name = parse_dtype(dtype).first;
    const auto has_it = [&](const Logged::Launch& launch) {
      return std::ranges::any_of(launch.entries, [&](const Entry& entry) { return entry.is_called(name); }) ||
             std::ranges::count(std::views::values(launch.matrices), name, &record::Tensor::name) > 0;
    };
    if (name.empty() || name.starts_with(kIndirect) || name.starts_with(kUnlisted) ||
        std::ranges::any_of(std::views::values(logged.launches), has_it) ||
        std::ranges::count(capture.all<record::Region>(), name, &record::Region::symbol) > 0)
      continue;
    throw std::invalid_argument("--dtype: there is no pointer called " + name);
  }
}

std::vector<std::byte> Area::without_tensors(std::vector<std::byte> bytes) const {
  for (const Part& part : parts) {
    if (part.is_rest) continue;
    is_dense(part.view) ? void(std::memset(&bytes[part.offset], 0, part.view.span_bytes()))
                        : blank(part.view, 0, &bytes[part.offset]);
  }
  return bytes;
}

class Footprint::Finder {
 public:
  Finder(Footprint& footprint, const record::Captured& capture, const Logged& logged,
         const record::Operation& launch, const std::vector<std::string>& dtypes)
      : footprint_(footprint),
        capture_(capture),
        logged_(logged),
        launch_(launch),
        described_(logged.launches.at(*launch.seq)),
        params_(params_of(launch)) {
    std::ranges::transform(dtypes, std::back_inserter(dtypes_), parse_dtype);
  }

  void find(const record::Step& step) {
    has_faulted_ = !step.fault.empty();
    add_regions_before(step);
    for (const Entry& entry : described_.entries) {
      if (entry.buffer) add(*entry.buffer);
    }
    std::set<std::uint32_t> offsets;
    for (std::uint32_t offset = 0; offset + kPointerBytes <= params_.size(); offset += kPointerBytes)
      offsets.insert(offset);
    for (const Entry& entry : described_.entries) {
      if (entry.buffer && entry.size == kPointerBytes) offsets.insert(entry.offset);
    }
    for (const std::uint32_t offset : offsets) add_around(word_at(offset));
    // In a graph, the other launches have their own.
    for (const record::Result& result :
         step.operations.size() == 1 ? std::span(step.results) : std::span<const record::Result>()) {
      add_around(result.bytes().address);
      add(result.bytes());
    }
    for (const std::uint32_t offset : offsets) add_pointer(offset);

    // The list grows while its pointers are followed.
    for (std::size_t index = 0; index < areas().size(); ++index) {
      divide(index);
      const binary::Bytes bytes = footprint_.before.emplace_back(footprint_.read_(areas()[index].range));
      for_each_word(Area(areas()[index]), bytes, [this](std::uint64_t word) { add_around(word); });
    }
  }

 private:
  std::vector<Area>& areas() const { return footprint_.areas; }
  std::uint64_t word_at(std::uint32_t offset) const { return decode::load<std::uint64_t>(&params_[offset]); }

  void add_regions_before(const record::Step& step) {
    std::map<std::string, ByteRange> variables;
    for (const record::Captured::Event& event : capture_.events) {
      if (std::get_if<record::Step>(&event) == &step) break;
      const auto* region = std::get_if<record::Region>(&event);
      if (region == nullptr) continue;
      const ByteRange range = region->bytes();
      dtype_at_[range.address] = region->dtype;
      held_.assign(range.address, range.end(), region->symbol.empty() ? range : ByteRange());
      if (!region->symbol.empty() && region->module == launch_.module && holds_data(*region))
        variables[region->symbol] = range;
    }
    for (const auto& [symbol, range] : variables) add_area({range, symbol, symbol});
  }

  void add_area(Area area) {
    if (area.range.size == 0) return;
    footprint_.area_at_.assign(area.range.address, area.range.end() + area.idle_bytes, areas().size());
    areas().push_back(std::move(area));
  }

  // A pool can be most of the GPU. Behind the last byte that the capture gives a value, it is idle.
  Area without_idle_end(ByteRange range) const {
    constexpr std::uint64_t kLargestWhole = std::uint64_t{1} << 30, kMargin = std::uint64_t{2} << 20;
    if (range.size <= kLargestWhole) return {range};
    std::uint64_t end = range.address;
    const auto reach = [&](const ByteRange& used) {
      end = used.overlaps(range) ? std::max(end, used.end()) : end;
    };
    for (const record::Piece* piece : capture_.pieces()) {
      if (piece->at) reach(piece->bytes());
    }
    for (const record::Step* step : capture_.all<record::Step>()) {
      for (const record::Result& result : step->results) reach(result.bytes());
      for (const record::Result& result : step->checks) reach(result.bytes());
    }
    const std::uint64_t size = std::min(range.size, binary::align_up(end - range.address + kMargin, kMargin));
    return {.range = {range.address, size}, .idle_bytes = range.size - size};
  }

  // What the capture holds of the range, and no area has yet.
  std::vector<ByteRange> new_parts_of(ByteRange range) {
    std::vector<ByteRange> found;
    for (const auto& [piece, region] : held_.pieces(range)) {
      for (const auto& [part, area] : footprint_.area_at_.pieces(piece)) {
        if (region.size == 0 || area) continue;
        if (found.empty() || found.back().end() != part.address) found.push_back({part.address, 0});
        found.back().size += part.size;
      }
    }
    return found;
  }

  void add(ByteRange range) {
    for (const ByteRange& part : new_parts_of(range)) add_area(without_idle_end(part));
  }

  // The tensor or else the allocation that last had this address. Null if the log has none.
  const Logged::Allocation* allocation_at(std::uint64_t address) const {
    for (const Logged::Allocation& each : std::views::reverse(logged_.allocations)) {
      if (each.seq <= *launch_.seq && each.range.overlaps({address, 1})) return &each;
    }
    return nullptr;
  }

  // A capture keeps freed memory, and a launch that faulted on it must not find it there.
  bool is_gone(std::uint64_t address) const {
    const Logged::Allocation* latest = has_faulted_ ? allocation_at(address) : nullptr;
    return latest != nullptr && latest->is_freed;
  }

  void add_around(std::uint64_t address) {
    const ByteRange* region = held_.find(address);
    if (region == nullptr || region->size == 0 || footprint_.area_at_.find(address) != nullptr) return;
    if (is_gone(address)) return;
    const Logged::Allocation* latest = allocation_at(address);
    for (const ByteRange& part : new_parts_of(latest != nullptr ? latest->range : *region)) {
      if (part.overlaps({address, 1})) add_area(without_idle_end(part));
    }
  }

  // A kernel may be given a pointer that is moved back by a margin, as for a convolution's padding.
  void add_pointer(std::uint32_t offset) {
    constexpr std::uint64_t kMargin = std::uint64_t{1} << 20;
    const std::uint64_t word = word_at(offset);
    if (is_gone(word)) return;
    std::optional<std::size_t> area = footprint_.area_of(word);
    if (!area && decode::looks_like_an_address(word)) {
      const auto above = footprint_.area_at_.overlapping(word, word + kMargin);
      const auto below = footprint_.area_at_.overlapping(word - kMargin, word);
      area = !above.empty() ? above.front().second.value : !below.empty() ? below.back().second.value : area;
    }
    if (!area) return;
    areas()[*area].is_pointed_to = true;
    footprint_.pointers.push_back(
        {offset, *area, static_cast<std::int64_t>(word - areas()[*area].range.address)});
  }

  // By name, or else for all that have no type. A variable is seldom of the tensors' type.
  std::optional<decode::ElementType> chosen_type(const Entry& entry, std::optional<decode::ElementType> known,
                                                 bool is_variable) const {
    for (const auto& [name, type] : dtypes_) {
      if (name.empty() ? !known && !is_variable : entry.is_called(name)) known = type;
    }
    return known;
  }

  // `room` is what the area has behind the pointer, and `reach` what it has before the next one.
  Part part_for(Entry entry, const Area& area, std::uint64_t offset, std::uint64_t reach) const {
    const record::Tensor* tensor = entry.tensor ? &*entry.tensor : nullptr;
    if (const auto matrix = described_.matrices.find(area.range.address + offset);
        matrix != described_.matrices.end()) {
      tensor = &matrix->second;
      entry.name = tensor->name;
    }
    const std::optional<decode::ElementType> type =
        chosen_type(entry, entry.element_type(tensor), !area.symbol.empty());
    Part part{entry.name, offset, View::flat(type.value_or(decode::ElementType()), reach), type.has_value()};
    std::optional<View> shaped =
        tensor != nullptr ? View::of(*tensor, area.range.size - offset) : std::nullopt;
    if (!shaped || shaped->type.size() != part.view.type.size()) return part;
    for (std::size_t axis = 0; axis < shaped->shape.size(); ++axis) {
      if (shaped->strides[axis] == 0) shaped->shape[axis] = std::min<std::uint64_t>(shaped->shape[axis], 1);
    }
    shaped->type = part.view.type;
    if (shaped->dense_bytes() <= shaped->span_bytes()) part.view = std::move(*shaped);
    return part;
  }

  std::vector<Part> tensors_in(std::size_t index) {
    Area& area = areas()[index];
    std::multimap<std::uint64_t, Entry> starts;
    for (const Pointer& pointer : footprint_.pointers) {
      const auto distance = static_cast<std::uint64_t>(pointer.distance);
      if (pointer.area != index || distance >= area.range.size) continue;
      const auto entry = std::ranges::find(described_.entries, pointer.offset, &Entry::offset);
      starts.emplace(distance, entry != described_.entries.end()
                                   ? *entry
                                   : Entry{fmt::format("{}{}", kUnlisted, pointer.offset)});
    }
    if (starts.empty()) {
      Entry entry{area.name.empty() ? fmt::format("{}{}", kIndirect, ++indirect_) : area.name};
      entry.tensor = {dtype_at_[area.range.address]};
      starts.emplace(0, std::move(entry));
    }
    area.is_scratch = starts.size() == 1 && starts.begin()->second.is_scratch();

    std::vector<Part> parts;
    for (const auto& [offset, entry] : starts) {
      const auto next = starts.upper_bound(offset);
      Part part =
          part_for(entry, area, offset, (next != starts.end() ? next->first : area.range.size) - offset);
      const auto rank = [](const Part& each) { return std::pair(each.has_type, each.view.shape.size()); };
      if (part.view.dense_bytes() == 0) continue;
      // A launch that works in place has several pointers to one tensor.
      if (parts.empty() || parts.back().offset != offset) {
        parts.push_back(std::move(part));
      } else if (rank(part) > rank(parts.back())) {
        parts.back() = std::move(part);
      }
    }
    if (area.name.empty()) area.name = (parts.empty() ? starts.begin()->second.name : parts.front().name);
    return parts;
  }

  void divide(std::size_t index) {
    const std::vector<Part> tensors = tensors_in(index);
    Area& area = areas()[index];
    RangeMap<bool> covered;
    for (const Part& part : tensors) {
      if (is_dense(part.view)) covered.assign(part.offset, part.offset + part.view.span_bytes(), true);
    }
    // The rest of a tensor's storage has its type. That of a pool, which has many, does not.
    const bool has_one_type =
        !tensors.empty() && area.idle_bytes == 0 && std::ranges::all_of(tensors, [&](const Part& each) {
          return each.has_type && each.view.type == tensors[0].view.type;
        });
    for (const auto& [gap, is_covered] : covered.pieces({0, area.range.size})) {
      const bool has_type = has_one_type && (gap.address | gap.size) % tensors[0].view.type.size() == 0;
      const View view = View::flat(has_type ? tensors[0].view.type : decode::ElementType(), gap.size);
      if (!is_covered) area.parts.push_back({area.name + ".rest", gap.address, view, has_type, true});
    }
    area.parts.insert(area.parts.end(), tensors.begin(), tensors.end());
  }

  Footprint& footprint_;
  const record::Captured& capture_;
  const Logged& logged_;
  const record::Operation& launch_;
  const Logged::Launch& described_;
  std::vector<std::byte> params_;
  std::vector<std::pair<std::string, decode::ElementType>> dtypes_;
  RangeMap<ByteRange> held_;                       // The region that has each byte. Empty for a variable.
  std::map<std::uint64_t, std::string> dtype_at_;  // By the start of a region.
  int indirect_ = 0;
  bool has_faulted_ = false;
};

Footprint::Footprint(const record::Captured& capture, const Logged& logged, const record::Step& step,
                     const record::Operation& launch, Read read, const std::vector<std::string>& dtypes)
    : read_(std::move(read)) {
  Finder(*this, capture, logged, launch, dtypes).find(step);
}

Images Footprint::read() const {
  Images images;
  for (const Area& area : areas) images.push_back(read_(area.range));
  return images;
}

void Footprint::note_pointers_in(const Images& images) {
  for (std::size_t index = 0; index < areas.size(); ++index) {
    Area& area = areas[index];
    for_each_word(area, images[index], [&](std::uint64_t word) {
      if (const std::optional<std::size_t> target = area_of(word))
        area.holds_pointers = areas[*target].is_pointed_to = true;
    });
  }
}

std::optional<std::size_t> Footprint::area_of(std::uint64_t address) const {
  const std::optional<std::size_t>* area = area_at_.find(address);
  if (area == nullptr) area = area_at_.find(address - 1);
  return area != nullptr ? *area : std::nullopt;
}

}  // namespace kspy::replay
