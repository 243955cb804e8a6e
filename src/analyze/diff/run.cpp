// Reads a log, and takes the noise out of each launch. This decides what counts as a difference.
#include "analyze/diff/run.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <bit>

#include "base/files.h"
#include "base/messages.h"
#include "decode/scalar.h"
#include "record/reader.h"
#include "record/writer.h"

namespace kspy::analyze::diff {
namespace {

using namespace std::string_view_literals;
using record::Argument;

constexpr std::size_t kTailBytes = std::size_t{8} << 20;
constexpr std::size_t kWindowBytes = 4096;
constexpr std::size_t kMaxPathBytes = 200;
constexpr std::size_t kWordDigits = 2 * sizeof(std::uint64_t);
constexpr std::string_view kAnAddress = "an address";
constexpr std::uint32_t kGemmSlots = 1 << 16;  // Beyond the offset of any parameter.

std::uint64_t digest_of(std::string_view bytes, std::uint64_t seed = 0) {
  return XXH3_64bits(bytes.data(), bytes.size()) + std::rotl(seed, 29) * 0x9E3779B97F4A7C15;
}

// As the log spells the bytes of a word.
std::string hex_of(std::uint64_t word) { return fmt::format("{:016x}", __builtin_bswap64(word)); }

bool is_pinned(const record::Buffer& buffer) { return buffer.id >= 1'000'000'000'000; }
bool is_real(const Argument& entry) {
  return entry.type.starts_with("double") || entry.type.starts_with("float");
}

Use use_named(std::string_view name) {
  return name == "loaded" ? Use::kLoaded : name == "reachable" ? Use::kReachable : Use::kUnknown;
}

std::optional<double> number_of(const record::Scalar& scalar) {
  if (const auto* integer = std::get_if<std::int64_t>(&scalar)) return static_cast<double>(*integer);
  if (const auto* real = std::get_if<double>(&scalar)) return *real;
  return std::nullopt;
}

// Makes the entry's pointers into buffers alike in `hex`, which holds the bytes from offset `start` on. One
// of which it holds only a part goes to `keep` instead.
void blank_pointers(std::string& hex, std::uint64_t start, const Argument& entry, const auto& keep) {
  static const std::string mark = hex_of(kPointerMark);
  const std::uint64_t end = start + hex.size() / 2;
  const auto blank = [&](const Argument& pointer) {
    const std::uint64_t pointer_end = pointer.offset + sizeof kPointerMark;
    if (!pointer.buffer || pointer_end <= start || pointer.offset >= end) return;
    if (pointer.offset < start || pointer_end > end) return keep(pointer);
    hex.replace(2 * (pointer.offset - start), mark.size(), mark);
  };
  blank(entry);
  if (entry.members) std::ranges::for_each(*entry.members, blank);
}

// The attributes are one fact, since a launch has only those that are not at their defaults.
std::vector<std::string> settings_of(const record::LaunchAttributes& attributes) {
  std::vector<std::string> settings;
  auto add = [&](std::string_view name, auto member, auto...) {
    if (!record::is_set(attributes.*member)) return;
    std::string value = record::json_of(attributes.*member);
    if (value.starts_with('[')) value = value.substr(1, value.size() - 2);
    std::ranges::replace(value, ',', ' ');
    settings.push_back(fmt::format("{} {}", name, value));
  };
  record::LaunchAttributes::fields(add);
  std::ranges::sort(settings);
  return settings;
}

// Writes a field's value, which must be set. Equal values get equal text: jq writes 1.0 as 1, and 1e16 with
// all its zeros. The sign of a zero counts.
template <typename T>
void print(Text& text, const T& value) {
  if constexpr (record::Optional<T>) {
    print(text, *value);
  } else if constexpr (record::kIsA<T, std::variant>) {
    std::visit([&](const auto& held) { print(text, held); }, value);
  } else if constexpr (std::same_as<T, bool>) {
    text << (value ? "true"sv : "false"sv);
  } else if constexpr (std::is_arithmetic_v<T>) {
    const auto number = static_cast<double>(value);
    if (std::integral<T> && std::abs(number) < 0x1p53) {
      text << static_cast<std::int64_t>(value);
    } else if (std::isfinite(number)) {
      text << fmt::to_string(number);
    } else {
      text << (std::isnan(number) ? "NaN"sv : number < 0 ? "-Infinity"sv : "Infinity"sv);
    }
  } else if constexpr (std::convertible_to<T, std::string_view>) {
    text << (!value.starts_with("0x") ? std::string_view(value) : value == "0x0" ? "null"sv : kAnAddress);
  } else if constexpr (std::ranges::range<T>) {
    std::string_view separator = "(";
    for (const auto& each : value) print(text << std::exchange(separator, ", "), each);
    text << (value.empty() ? "none"sv : ")"sv);
  } else if constexpr (std::same_as<T, record::LaunchAttributes>) {
    print(text, settings_of(value));
  }
}

}  // namespace

// Turns a launch record into a packed list for each aspect.
class Sifter {
 public:
  explicit Sifter(bool is_strict) : is_strict_(is_strict) {}

  std::string_view packed(Aspect aspect) const { return aspects_[aspect].view(); }

  // Returns the launch with its flags, `writes` and `newest_buffer` set. Its pointers are added to `space`.
  Launch sift(const record::Launch& launch, AddressSpace& space) {
    using Record = record::Launch;
    // Older logs say it only in `skipped`, which --check-finite sets too.
    const bool lacks_hashes = launch.unhashed || (!launch.writes && !launch.skipped.empty()) ||
                              launch.skipped.starts_with("a buffer cannot be read");
    sifted_ = {.lacks_arguments = !launch.args,
               .is_hashed = launch.writes.has_value(),
               .lacks_hashes = lacks_hashes,
               .is_in_graph = launch.graph.has_value()};
    space_ = &space;
    first_uses_ = launch.first_uses;
    used_ = launch.undecoded ? &*launch.undecoded : nullptr;
    for (Text& aspect : aspects_) aspect.clear();

    add_fields<&Record::grid, &Record::block, &Record::shared_bytes, &Record::cluster, &Record::cooperative,
               &Record::priority, &Record::programmatic, &Record::launch_attributes>(kShape, launch, 0);
    add_fields<&Record::status>(kStatus, launch, 0);
    if (launch.gemm) add_gemm(*launch.gemm);
    if (launch.args) add_entries(*launch.args, false);
    if (launch.writes) add_writes(*launch.writes, launch.writes_of == "graph");
    return sifted_;
  }

 private:
  // Takes what has been written to `value_`.
  void add_fact(Aspect aspect, Fact fact) {
    fact.path = path_.view();
    fact.value = value_.view();
    pack(aspects_[aspect], fact);
    value_.clear();
  }

  // Returns the size that the path had.
  std::size_t enter(std::string_view name) {
    const std::size_t outer_size = path_.size();
    path_ << (outer_size == 0 ? ""sv : "."sv) << name;
    return outer_size;
  }

  // Among the arguments, a field that is not set has no fact, so that a log which lacks it is in doubt and
  // not different.
  template <auto... Members, typename Struct>
  void add_fields(Aspect aspect, const Struct& object, std::uint32_t slot) {
    const auto add = [&]<typename T>(std::string_view name, const T& value) {
      const bool is_set = std::same_as<T, std::uint32_t> || record::is_set(value);  // 0 shared bytes count.
      ++slot;
      if (!is_set && aspect == kArguments) return;
      if (is_set) {
        print(value_, value);
      } else {
        value_ << "none";
      }
      const std::size_t outer_size = enter(name);
      add_fact(aspect, {slot});
      path_.clear(outer_size);
    };
    (add(record::name_of<Struct>(Members), object.*Members), ...);
  }

  // cuBLAS keeps these in structs that have no layout.
  void add_gemm(const record::Gemm& gemm) {
    using record::Gemm;
    enter(record::name_of<record::Launch>(&record::Launch::gemm));
    add_fields<&Gemm::m, &Gemm::n, &Gemm::k, &Gemm::batch, &Gemm::compute, &Gemm::alpha, &Gemm::alpha_imag,
               &Gemm::beta, &Gemm::beta_imag, &Gemm::epilogue>(kArguments, gemm, kGemmSlots);
    add_operands<&Gemm::a, &Gemm::b, &Gemm::c, &Gemm::bias, &Gemm::result>(gemm);
    path_.clear();
  }

  template <auto... Members>
  void add_operands(const record::Gemm& gemm) {
    std::uint32_t slot = kGemmSlots;
    for (const auto& [name, member] : {std::pair(record::name_of<record::Gemm>(Members), Members)...}) {
      const std::optional<record::Operand>& operand = gemm.*member;
      slot += kGemmSlots;
      if (!operand) continue;
      const std::size_t outer_size = enter(name);
      add_fields<&record::Operand::dtype, &record::Operand::strides>(kArguments, *operand, slot);
      add_fact(kArguments, {slot, 0, Fact::kPointer});
      if (operand->buffer) add_buffer(slot, *operand->buffer, std::nullopt, true);
      path_.clear(outer_size);
    }
  }

  // kNone unless one byte range has all of the entry.
  Use use_of(const Argument& entry) const {
    if (used_ == nullptr) return Use::kUnknown;
    const auto found = std::ranges::find_if(*used_, [&](const record::Undecoded& bytes) {
      return bytes.offset <= entry.offset &&
             std::uint64_t{entry.offset} + entry.size <= bytes.offset + bytes.hex.size() / 2;
    });
    return found != used_->end() ? use_named(found->use) : Use::kNone;
  }

  void add_entries(const std::vector<Argument>& entries, bool are_guesses) {
    const std::size_t outer_size = path_.size();
    for (const Argument& entry : entries) {
      if (!entry.name.empty()) {
        enter(entry.name);
      } else {
        if (outer_size == 0) enter(record::name_of<record::Launch>(&record::Launch::args));
        path_ << '[' << &entry - entries.data() << ']';
      }
      path_.clear(std::min(path_.size(), kMaxPathBytes));
      add_entry(entry, entry.hex.value_or(""), are_guesses && entry.inferred);
      path_.clear(outer_size);
    }
  }

  void add_entry(const Argument& entry, std::string_view hex, bool is_guessed_member) {
    std::optional<std::uint64_t> first_use;
    if (entry.buffer && !first_uses_.empty())
      first_use = std::exchange(first_uses_, first_uses_.subspan(1))[0];
    if (entry.buffer && sifted_.is_hashed)
      pack(aspects_[kContents], Write{entry.offset, "", entry.hash, path_.view()});
    sifted_.is_truncated |= entry.truncated && (hex.empty() ? entry.rest_hash.empty() : used_ == nullptr);

    const bool is_guess = is_guessed_member || !hex.empty();
    const auto* text = std::get_if<std::string_view>(&entry.value);
    const bool is_pointer = text != nullptr && text->starts_with("0x");
    const bool has_value = entry.values || record::is_set(entry.value);
    const bool is_number = has_value && !is_pointer && (!is_guess || is_a_number(entry));
    if (is_pointer) add_pointer(entry, *text, is_guess, first_use);
    // In the other log a guessed pointer may be null or point to no known buffer, and is then an integer.
    if (is_number || (is_pointer && !hex.empty() && is_a_number(entry))) add_numbers(entry);
    // A lambda with no fields has no `hex` either, though it may have captured a byte.
    if (!is_number && (!hex.empty() || (entry.members && entry.members->empty()))) add_undecoded(entry, hex);
    if (is_strict_ && !hex.empty()) add_all_bytes(entry);
    if (entry.members) add_entries(*entry.members, !hex.empty());
  }

  // Whether all of the entry's bytes count, so that the guess at their type can stand for them.
  bool is_a_number(const Argument& guess) const {
    // A negative integer from PTX is marked only because it may be unsigned.
    if (used_ == nullptr) return guess.type.starts_with("int") && number_of(guess.value).value_or(0) < 0;
    const Use use = use_of(guess);
    return use == Use::kLoaded || (use == Use::kUnknown && (guess.size == 4 || is_real(guess)));
  }

  void add_numbers(const Argument& entry) {
    // A CUdeviceptr, a PTX pointer to no known buffer and a captured Philox seed are all integers.
    const bool may_be_address = !is_strict_ && entry.size >= 8 && !is_real(entry);
    std::uint64_t offset = entry.offset;
    for (const record::Scalar& scalar :
         entry.values ? std::span(*entry.values) : std::span(&entry.value, 1)) {
      if (const double number = number_of(scalar).value_or(0);
          may_be_address && decode::looks_like_an_address(number)) {
        value_ << kAnAddress;
        pack(aspects_[kUndecoded], UndecodedBytes{offset, hex_of(static_cast<std::uint64_t>(number)),
                                                  Use::kLoaded, path_.view(), offset, true});
      } else {
        print(value_, scalar);
      }
      if (entry.values) value_ << '\n';
      offset += sizeof(std::uint64_t);
    }
    add_fact(kArguments, {.slot = entry.offset,
                          .size = entry.size,
                          .role = entry.values ? Fact::kArray : Fact::kScalar,
                          .is_truncated = entry.truncated});
    if (entry.rest_hash.empty()) return;
    const std::string path = std::string(path_.view()) + ", hash of the values after the first 16";
    pack(aspects_[kArguments], Fact{entry.offset, entry.size, Fact::kRest, path, entry.rest_hash});
  }

  void add_pointer(const Argument& entry, std::string_view text, bool is_guess,
                   std::optional<std::uint64_t> first_use) {
    if (!is_guess) {
      print(value_, text);
      add_fact(kArguments, {entry.offset, 0, Fact::kPointer});
    }
    if (!entry.buffer) return;
    std::uint64_t address = 0;
    std::from_chars(text.begin() + 2, text.end(), address, 16);
    space_->add(address);
    const Use use = is_guess ? use_of(entry) : Use::kLoaded;
    if (use != Use::kNone) add_buffer(entry.offset, *entry.buffer, first_use, use == Use::kLoaded);
  }

  void add_buffer(std::uint32_t slot, const record::Buffer& buffer, std::optional<std::uint64_t> first_use,
                  bool is_certain) {
    Pointer::Memory memory = buffer.kind == record::Buffer::kTensor ? Pointer::kTensor : Pointer::kAllocation;
    if (is_pinned(buffer)) {
      memory = Pointer::kPinned;
    } else if (is_certain) {
      sifted_.newest_buffer = std::max(sifted_.newest_buffer, static_cast<std::uint32_t>(buffer.id));
    }
    pack(aspects_[kPointers], Pointer{slot, path_.view(), buffer.id, buffer.offset, buffer.size, memory,
                                      is_certain, first_use.has_value(), first_use.value_or(0)});
  }

  void add_undecoded(const Argument& entry, std::string_view hex) {
    const auto add = [&](const record::Undecoded& bytes) {
      const std::uint64_t begin = std::max<std::uint64_t>(bytes.offset, entry.offset);
      const std::uint64_t end =
          std::min(bytes.offset + bytes.hex.size() / 2, std::uint64_t{entry.offset} + entry.size);
      if (begin >= end) return;
      hex_ = bytes.hex.substr(2 * (begin - bytes.offset), 2 * (end - begin));
      blank_pointers(hex_, begin, entry, [&](const Argument& guess) {
        pack(aspects_[kUndecoded], UndecodedBytes{.offset = guess.offset, .in_buffer = guess.buffer->offset});
      });
      pack(aspects_[kUndecoded],
           UndecodedBytes{begin, hex_, use_named(bytes.use), path_.view(), entry.offset});
    };
    if (used_ == nullptr) return add({.offset = entry.offset, .hex = hex});
    std::ranges::for_each(*used_, add);
  }

  void add_all_bytes(const Argument& entry) {
    hex_ = *entry.hex;
    blank_pointers(hex_, entry.offset, entry, [](const Argument&) {});
    for (std::size_t at = 0; at < hex_.size(); at += kWordDigits)
      value_ << std::string_view(hex_).substr(at, kWordDigits) << '\n';
    add_fact(
        kArguments,
        {.slot = entry.offset, .size = entry.size, .role = Fact::kWords, .is_truncated = entry.truncated});
  }

  void add_writes(const std::vector<record::Write>& writes, bool are_a_graphs) {
    for (const record::Write& write : writes) {
      if (write.hash.empty()) continue;
      // Only a capture watches a module's variables, and the other log may be a plain one.
      const bool is_unsure = write.inferred || (write.address() != 0 && !write.buffer);
      std::uint64_t param = is_unsure ? Write::kMaybeAnothers : Write::kStray;
      if (are_a_graphs && (is_unsure || !write.indirect)) param = Write::kOfGraph;
      // The host writes to pinned memory whenever it likes.
      const bool may_be_stray = write.indirect && write.inferred && write.buffer && !is_pinned(*write.buffer);
      pack(aspects_[kContents],
           Write{write.param ? *write.param : param, write.hash, write.buffer_hash, "", may_be_stray});
      sifted_.writes += digest_of(write.hash);  // A sum, since writes come in the order of their addresses.
    }
  }

  bool is_strict_;
  std::array<Text, kAspectCount> aspects_;
  AddressSpace* space_ = nullptr;
  Launch sifted_;
  Text path_, value_;  // Of the fact at hand.
  std::string hex_;
  const std::vector<record::Undecoded>* used_ = nullptr;  // What the kernel reads, if the launch says.
  std::span<const std::uint64_t> first_uses_;             // Of the buffers that are still to come.
};

Spool::Place Spool::store(std::string_view bytes, std::uint64_t digest) {
  Stored& stored = recent_[digest % recent_.size()];
  if (stored.digest == digest && stored.place != UINT64_MAX) return stored.place;
  if (tail_.size() + bytes.size() > kTailBytes) {
    if (!file_) file_ = temporary_file();
    if (!write_all(file_.get(), tail_)) throw system_failure("cannot write a temporary file. Set TMPDIR");
    written_ += tail_.size();
    tail_.clear();
  }
  stored = {digest, written_ + tail_.size()};
  const auto size = static_cast<std::uint32_t>(bytes.size());
  tail_.append(reinterpret_cast<const char*>(&size), sizeof size).append(bytes);
  return stored.place;
}

std::string_view Spool::read(Place place, std::size_t size) const {
  if (place >= written_) return std::string_view(tail_).substr(place - written_, size);
  if (place < window_start_ || place + size > window_start_ + window_.size()) {
    window_start_ = place;
    window_.resize(std::min<std::uint64_t>(std::max(size, kWindowBytes), written_ - place));
    if (pread(file_.get(), window_.data(), window_.size(), static_cast<off_t>(place)) != std::ssize(window_))
      throw system_failure("cannot read a temporary file");
  }
  return std::string_view(window_).substr(place - window_start_, size);
}

std::string_view Spool::load(Place place) const {
  std::uint32_t size = 0;
  std::memcpy(&size, read(place, sizeof size).data(), sizeof size);
  return read(place + sizeof size, size);
}

Run::Run(const std::string& path, bool is_strict) : name(path == "-" ? "stdin" : path) {
  record::Reader reader(path, {.keeps_negative_zeros = true, .counts_repeats_once = true});
  Sifter sifter(is_strict);
  while (const record::Record* record = reader.next()) {
    if (const auto* launch = record->as<record::Launch>()) {
      add(*launch, sifter);
      if (misfit.empty()) misfit = reader.misfit();
    } else {
      note(*record);
    }
  }
  health = reader.health();
  if (health.records > 0 && !health.is_kspys) throw std::runtime_error(name + " is not a kspy log");
  std::erase_if(processes, [this](const Process& process) {
    if (process.launches.empty() && process.total > process.filtered)
      emptied.emplace(process.rank, *process.total);
    return process.launches.empty();
  });
  for (Process& process : processes) {
    // A slow call's line comes after later ones.
    if (!std::ranges::is_sorted(process.launches, {}, &Launch::seq))
      std::ranges::stable_sort(process.launches, {}, &Launch::seq);
    // Lines may have been copied twice. Where jq has dropped `process`, other launches can share a `seq`.
    const auto repeats = std::ranges::unique(process.launches, {}, [](const Launch& launch) {
      return std::tuple(launch.seq, launch.tid, launch.call);
    });
    process.launches.erase(repeats.begin(), repeats.end());
  }
}

std::string_view Run::facts(const Launch& launch, Aspect aspect) const {
  if (aspect >= kContents) return spool_.load(aspect == kContents ? launch.contents : launch.pointers);
  return unpack<std::string_view>(spool_.load(launch.call_facts)).at(aspect);
}

Process& Run::process_of(const record::Record& record) {
  if (const auto found = process_indices_.find(record.process); found != process_indices_.end())
    return processes[found->second];
  process_indices_.emplace(record.process, processes.size());
  return processes.emplace_back(Process{std::string(record.process), record.pid, record.rank.value_or(0)});
}

std::uint32_t Run::kernel_of(const record::Launch& launch) {
  // The symbol of a kernel in an anonymous namespace changes with each build. Its signature does not.
  std::string_view signature = !launch.demangled.empty() ? launch.demangled : launch.mangled;
  if (signature.empty()) signature = launch.label;
  const std::string_view op = launch.op.value_or("");
  const std::string_view caller = launch.caller.value_or("");
  const std::uint64_t digest = digest_of(signature);
  const auto [entry, is_new] = kernel_indices_.try_emplace(
      digest_of(caller, digest_of(op, digest_of(launch.code_hash, digest))), kernels.size());
  if (is_new)
    kernels.push_back({std::string(launch.label), std::string(signature), std::string(launch.code_hash),
                       std::string(op), std::string(caller), digest});
  return entry->second;
}

void Run::add(const record::Launch& record, Sifter& sifter) {
  const auto packed = [&](Aspect aspect) { return sifter.packed(aspect); };
  Process& process = process_of(record);
  Launch launch = sifter.sift(record, process.space);
  has_arguments |= !launch.lacks_arguments;
  has_hashes |= launch.is_hashed;
  launch.seq = record.seq.value_or(process.launches.size());
  launch.tid = record.tid;
  launch.kernel = kernel_of(record);
  launch.shape = digest_of(packed(kStatus), digest_of(packed(kShape), kernels[launch.kernel].digest));
  launch.call = digest_of(packed(kArguments), launch.shape);
  launch.undecoded = digest_of(packed(kUndecoded));

  // These aspects repeat together, where contents and pointers seldom do.
  joined_.clear();
  for (const Aspect aspect : {kShape, kArguments, kStatus, kUndecoded}) pack(joined_, packed(aspect));
  launch.call_facts = spool_.store(joined_.view(), launch.call ^ launch.undecoded);
  launch.pointers = spool_.store(packed(kPointers), digest_of(packed(kPointers)));
  launch.contents = spool_.store(packed(kContents), digest_of(packed(kContents)));
  process.launches.push_back(launch);
}

void Run::note(const record::Record& record) {
  if (const auto* spot = record.as<record::BlindSpot>()) {
    if (first_blind_spot.empty()) first_blind_spot = spot->message;
  } else if (record.as<record::Process>() != nullptr) {
    process_of(record).is_cut = true;
  } else if (const auto* gap = record.as<record::Gap>()) {
    process_of(record).has_gaps = true;
    if (first_loss.empty()) first_loss = gap->reason;
  } else if (const auto* end = record.as<record::End>()) {
    Process& process = process_of(record);
    has_ending = true;
    // A log that ran out of room goes on after its gap, to the process's own end. One with no gap just stops.
    const bool has_resumed = process.has_gaps && (end->reason == "max_size" || end->reason == "disk_full");
    process.is_cut = !end->complete && end->reason != "exit" && end->reason != "gone" && !has_resumed;
    process.has_gaps |= end->lost > 0 && !process.is_cut;
    process.filtered = end->filtered;
    process.total = end->recorded.value_or(process.launches.size()) + end->filtered + end->lost;
    if (process.is_cut && first_loss.empty()) first_loss = end->reason;
  }
}

}  // namespace kspy::analyze::diff
