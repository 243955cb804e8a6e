// `kspy extract`: finds one launch's inputs and results, and writes the reproducer's folder.
#include "base/files.h"
#include "base/shell.h"
#include "base/text.h"
#include "binary/cubin.h"
#include "binary/kernel_query.h"
#include "binary/mapped_file.h"
#include "record/captured_memory.h"
#include "replay/expected.h"
#include "replay/extract/source.h"
#include "replay/player.h"

namespace kspy::replay {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRunScript =
#include "run.sh.inc"
    ;
constexpr std::string_view kReproducerHeader =
#include "reproducer.h.inc"
    ;

// The one that faulted is what a capture of several was most likely made for.
const Operation& launch_to_extract(const Captured& capture, const CaptureOptions& options) {
  const std::vector<const Operation*> launches = selected_launches(capture, options);
  const Step& last = *capture.all<Step>().back();
  if (!last.fault.empty() && last.operations.size() == 1 && launches.back() == last.operations.data())
    return *launches.back();
  const auto blamed = std::ranges::find(launches, blamed_in(capture, last));
  if (blamed != launches.end()) return **blamed;
  const auto symbol_of = [&](const Operation* launch) {
    return capture.kernels.at(*launch->kernel_id).symbol;
  };
  std::set<std::string> symbols;
  std::vector<std::string> choices;
  for (const Operation* launch : launches) {
    if (symbols.insert(symbol_of(launch)).second)
      choices.push_back(fmt::format("--seq {}  {}", *launch->seq, label_of(capture, *launch)));
  }
  if (choices.size() > 1)
    throw binary::Ambiguity(fmt::format("{} has launches of {} kernels. Choose one with --seq or --kernel:",
                                        options.folder, choices.size()),
                            choices);
  if (launches.size() > 1) say("this is the first of {} launches. --seq chooses another", launches.size());
  return *launches.front();
}

struct Extracted {
  std::optional<Footprint> footprint;
  Images after;  // Empty if the launch faulted.
  std::string fault;
};

// False if it takes the GPU.
bool read_from_capture(const Captured& capture, const Logged& logged, const Operation& launch,
                       const CaptureOptions& options, Extracted& found) {
  struct Unknown : std::exception {};
  record::CapturedMemory memory(capture);
  const auto read = [&](const ByteRange& range) {
    std::optional<std::vector<std::byte>> bytes = memory.read(range);
    return bytes ? std::move(*bytes) : throw Unknown();
  };
  for (const Captured::Event& event : capture.events) {
    const auto* step = std::get_if<Step>(&event);
    if (step == nullptr || step->operations.size() != 1 || step->operations.data() != &launch) {
      memory.apply(event);
      continue;
    }
    try {
      found.footprint.emplace(capture, logged, *step, launch, read, options.dtypes);
      found.fault = step->fault;
      memory.apply(event);
      if (found.fault.empty()) found.after = found.footprint->read();
      return !found.fault.empty() || found.after != found.footprint->before ||
             !Expected::may_clear(*found.footprint);
    } catch (const Unknown&) {
      break;
    }
  }
  return false;
}

void read_from_gpu(const Captured& capture, binary::Bytes memory_file, const Logged& logged,
                   const Operation& wanted, const CaptureOptions& options, Extracted& found) {
  const AddressSpace space(capture);
  Machine machine(capture, memory_file, space, options.timeout_seconds);
  play(capture, machine, std::array{&wanted}, [&](const Step& step, const Operation& launch) {
    found.footprint.emplace(
        capture, logged, step, launch, [&](const ByteRange& range) { return machine.read(range); },
        options.dtypes);
    found.fault = step.operations.size() == 1 ? step.fault : "";
    try {
      if (!found.fault.empty()) return false;
      Expected expected(machine, *found.footprint, step, launch);
      if (!expected.note.empty()) say_text(expected.note);
      found.after = std::move(expected.images);
    } catch (const DriverError& error) {
      // A graph's fault does not say in which kernel it was.
      if (step.fault.empty() || !is_fault(error.result)) throw;
      found.fault = step.fault;
    }
    return false;
  });
}

std::string file_name_for(std::string name, std::set<std::string>& taken) {
  constexpr std::size_t kLongest = 100;
  name.resize(std::min(name.size(), kLongest));
  std::erase(name, ']');
  std::ranges::replace_if(
      name, [](char c) { return std::isalnum(static_cast<unsigned char>(c)) == 0 && c != '.'; }, '_');
  if (name.empty() || name[0] == '.') name.insert(0, "_");
  std::string unique = name;
  for (int number = 2; !taken.insert(unique).second; ++number) unique = fmt::format("{}_{}", name, number);
  return unique;
}

// By area. The module brings such a variable itself: it has its initial value before and after the launch,
// and nothing points to it.
std::vector<bool> find_untouched_variables(const Extracted& found, const Captured::Code& code) {
  const Footprint& footprint = *found.footprint;
  std::vector<bool> are_untouched(footprint.areas.size());
  if (code.image.extension() != ".cubin") return are_untouched;
  const binary::MappedFile file(code.image);
  for (const binary::Variable& variable : binary::Cubin(file.bytes()).variables()) {
    const auto area = std::ranges::find(footprint.areas, variable.name, &Area::symbol);
    if (area == footprint.areas.end() || variable.name.empty() || variable.is_relocated ||
        area->is_pointed_to)
      continue;
    const auto index = static_cast<std::size_t>(area - footprint.areas.begin());
    std::vector<std::byte> initial(variable.initial.begin(), variable.initial.end());
    initial.resize(area->range.size);
    are_untouched[index] =
        footprint.before[index] == initial && (found.after.empty() || found.after[index] == initial);
  }
  return are_untouched;
}

// What is all zeros needs no file, unless it is a tensor that someone may want to edit.
std::vector<SavedPart> parts_to_save(const Extracted& found, const Captured::Code& code) {
  const std::vector<bool> is_untouched = find_untouched_variables(found, code);
  std::vector<SavedPart> saved;
  std::set<std::string> names;
  for (std::size_t index = 0; index < found.footprint->areas.size(); ++index) {
    if (is_untouched[index]) continue;
    const Area& area = found.footprint->areas[index];
    const std::vector<std::byte>& before = found.footprint->before[index];
    const std::vector<std::byte>& after =
        found.after.empty() || area.is_scratch ? before : found.after[index];
    const bool has_rest = area.parts.front().is_rest;
    const std::vector<std::byte> rest_before =
        has_rest ? area.without_tensors(before) : std::vector<std::byte>();
    const std::vector<std::byte> rest_after =
        has_rest ? area.without_tensors(after) : std::vector<std::byte>();
    for (const Part& part : area.parts) {
      const std::vector<std::byte> was = part.gather(part.is_rest ? rest_before : before).bytes;
      const bool is_input = !part.is_rest || std::cmp_less(std::ranges::count(was, std::byte{0}), was.size());
      const bool is_output = was != part.gather(part.is_rest ? rest_after : after).bytes;
      if (is_input || is_output)
        saved.push_back({index, &part, file_name_for(part.name, names), is_input, is_output});
    }
  }
  return saved;
}

// Every bit must come back, even of a NaN, so this does not widen as --values does.
void write_array(const fs::path& path, decode::Array array) {
  if (array.type.scalar.encoding == decode::Encoding::kBfloat16) {
    std::vector<std::byte> wide(2 * array.bytes.size());
    for (std::size_t at = 0; at < array.bytes.size(); at += 2)
      std::memcpy(&wide[2 * at + 2], &array.bytes[at], 2);
    array = {{{decode::Encoding::kFloat, 4}}, array.shape, std::move(wide)};
  } else if (array.type.scalar.encoding > decode::Encoding::kFloat ||
             (array.type.is_complex && array.type.size() < 8)) {
    array.type = {{decode::Encoding::kUnsigned, array.type.size()}};
  }
  write_file(path, array.npy_header().append(binary::as_text(array.bytes)));
}

void write_folder(const fs::path& folder, const Reproducer& reproducer, const Extracted& found) {
  fs::create_directories(folder / "inputs");
  if (found.fault.empty()) fs::create_directory(folder / "expected");
  for (const auto& [area, part, file, is_input, is_output] : reproducer.parts) {
    if (is_input)
      write_array(folder / "inputs" / (file + ".npy"), part->gather(found.footprint->before[area]));
    if (is_output) write_array(folder / "expected" / (file + ".npy"), part->gather(found.after[area]));
  }
  write_file(folder / reproducer.code_file(),
             binary::as_text(binary::MappedFile(reproducer.code.image).bytes()));
  write_file(folder / "reproducer.h", kReproducerHeader);
  write_file(folder / "main.cpp", reproducer.source());
  write_file(folder / "run.sh", kRunScript);
  fs::permissions(folder / "run.sh", fs::perms::owner_exec | fs::perms::group_exec | fs::perms::others_exec,
                  fs::perm_options::add);
}

}  // namespace

void extract_launch(const CaptureOptions& options, const std::string& output) {
  if (output.empty() || (fs::exists(output) && !(fs::is_directory(output) && fs::is_empty(output))))
    throw std::runtime_error(
        fmt::format("'{}' is not an empty folder. Name one that is, or a new one", output));
  const Captured capture = open_capture(options);
  const binary::MappedFile memory(capture.memory_file);
  require_intact(capture, options, memory.bytes());
  const Operation& launch = launch_to_extract(capture, options);
  const Logged logged(options.folder, capture, {&launch});
  require_known_names(capture, logged, options.dtypes);

  Extracted found;
  if (!read_from_capture(capture, logged, launch, options, found))
    read_from_gpu(capture, memory.bytes(), logged, launch, options, found);
  found.footprint->note_pointers_in(found.footprint->before);
  if (!found.after.empty()) found.footprint->note_pointers_in(found.after);
  const Reproducer reproducer{launch,
                              capture.kernels.at(*launch.kernel_id),
                              logged.launches.at(*launch.seq).entries,
                              *found.footprint,
                              options.tolerance,
                              found.fault,
                              parts_to_save(found, capture.kernels.at(*launch.kernel_id))};
  write_folder(output, reproducer, found);

  const auto count = [&](bool SavedPart::* role) {
    return static_cast<std::uint64_t>(std::ranges::count(reproducer.parts, true, role));
  };
  fmt::print("extracted launch {}, {}, with {} and {}. Run {}\n", *launch.seq,
             printable(label_of(capture, launch)), counted(count(&SavedPart::is_input), "input", "inputs"),
             found.fault.empty() ? counted(count(&SavedPart::is_output), "result", "results")
                                 : "its fault, " + printable(found.fault),
             printable(join_words(Words{fs::path(output) / "run.sh"})));
}

}  // namespace kspy::replay
