// The records of a log, other than launches. docs/records.md has their tables.
#pragma once

#include "record/launch.h"

namespace kspy::record {

constexpr int kFormat = 1;

struct Process : Record {
  struct Versions {
    std::string kspy;
    static constexpr void fields(auto& field) { field("kspy", &Versions::kspy, kAlways); }
  };

  std::int64_t format = kFormat;
  std::string rank_source;
  std::vector<std::string> command;
  Versions versions;
  std::int64_t collector_pid = 0;
  std::vector<std::string> checks;

  static constexpr std::string_view kType = "process", kWhen = "The process's first use of CUDA";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("format", &Process::format, kAlways, "1", kFirstFormat);
    field("rank_source", &Process::rank_source, kIfSet, "The variable that gave the rank");
    field("command", &Process::command, kAlways, "With its [secrets masked](command-line.md#secrets)");
    field("versions", &Process::versions, kAlways, "Of `kspy`");
    field("collector_pid", &Process::collector_pid, kIfSet, "The process that wrote the log", kNotNegative);
    field("check_options", &Process::checks, kIfSet, "The checking options that were on, such as `--locate`");
  }
};

struct Driver : Record {
  std::string status, cuda;

  static constexpr std::string_view kType = "driver", kWhen = "Its first `cuInit`";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("status", &Driver::status, kAlways, "`ok`, or the error's name");
    field("cuda", &Driver::cuda, kAlways, "The driver's version");
  }
};

struct Notice : Record {
  std::string kind, message;
  std::optional<Module> module;

  static constexpr std::string_view kType = "notice",
                                    kWhen = "The process's records lack some detail, and no launch";
  static constexpr void fields(auto& field) {
    shared_fields(field);
    field("image", &Notice::module, kIfSet, "For a `load_failure`, [the code](records.md#refused-launches)");
  }
  static constexpr void shared_fields(auto& field) {
    Record::fields(field);
    field("kind", &Notice::kind, kAlways, "",
          Values{"conditional_node device_launch device_graph unknown_graph untraced_call isolated_library "
                 "untraced_copy "
                 "subgrid graphics_capture load_failure cuda_version layouts untraced_process image_lost "
                 "python pytorch tensors triton probes findings"});
    field("message", &Notice::message, kAlways,
          "See [blind spots](limits.md#blind-spots). It was also said on stderr");
  }
};

struct BlindSpot : Notice {
  std::optional<GraphPlace> graph;

  static constexpr std::string_view kType = "blind_spot", kWhen = "Kernels may have run unseen";
  static constexpr void fields(auto& field) {
    shared_fields(field);
    field("graph", &BlindSpot::graph, kIfSet, "For a node");
  }
};

// Some bytes of a kernel's parameters.
struct Param {
  std::uint32_t offset = 0, size = 0;

  static constexpr std::string_view kName = "param";
  static constexpr void fields(auto& field) {
    field("offset", &Param::offset, kAlways);
    field("size", &Param::size, kAlways);
  }
};

struct Kernel : Record {
  struct Library {
    std::string path;
    std::uint64_t offset = 0, size = 0;
    std::int64_t modified_us = 0;

    static constexpr void fields(auto& field) {
      field("path", &Library::path, kAlways);
      field("offset", &Library::offset, kAlways);
      field("size", &Library::size, kAlways);
      field("modified_us", &Library::modified_us, kAlways);
    }
  };
  struct Nvrtc {
    std::string version;
    std::optional<std::string> name;
    std::vector<std::string> options, added_options;

    static constexpr void fields(auto& field) {
      field("version", &Nvrtc::version, kAlways);
      field("name", &Nvrtc::name, kIfSet);
      field("options", &Nvrtc::options, kAlways);
      field("added_options", &Nvrtc::added_options, kAlways);
    }
  };
  struct Source {
    std::string name, file;

    static constexpr void fields(auto& field) {
      field("name", &Source::name, kAlways);
      field("file", &Source::file, kAlways);
    }
  };

  std::uint32_t id = 0;
  std::string symbol, architecture, loaded_by, cubin_hash, cubin, ptx, code_error;
  std::optional<std::uint32_t> registers, static_shared_bytes, local_bytes;
  std::optional<std::vector<Param>> params;
  std::vector<Param> read_only, write_only;
  std::optional<Library> library;
  std::optional<Nvrtc> nvrtc;
  std::vector<Source> sources;
  std::vector<NamedValue> constants;

  static constexpr std::string_view kType = "kernel", kWhen = "Before a kernel's first recorded launch";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("id", &Kernel::id, kAlways,
          "Unique in its process. A symbol that is loaded from several images has several records");
    field("symbol", &Kernel::symbol, kAlways, "Its mangled name");
    field("architecture", &Kernel::architecture, kIfSet,
          "The device's, as in `sm_90`. Absent with no device");
    field("registers", &Kernel::registers, kIfSet);
    field("static_shared_bytes", &Kernel::static_shared_bytes, kIfSet);
    field(
        "local_bytes", &Kernel::local_bytes, kIfSet,
        "For each thread, block and thread, as the driver gives them. A launch's `shared_bytes` come on top");
    field("params", &Kernel::params, kIfSet, "Each parameter's `offset` and `size`");
    field("read_only", &Kernel::read_only, kIfSet);
    field("write_only", &Kernel::write_only, kIfSet,
          "Where in the parameters the pointers are that `const` or a [layout](layouts.md) says are only "
          "read, or only written");
    field("constants", &Kernel::constants, kIfSet, "A Triton kernel's constexprs and launch options");
    field("library", &Kernel::library, kIfSet,
          "If the image is in a file: its `path`, the image's `offset`, and the file's `size` and "
          "`modified_us`");
    field("nvrtc", &Kernel::nvrtc, kIfSet,
          "If NVRTC compiled it: `version`, the program's `name`, `options`, and `added_options`, which are "
          "kspy's");
    field("loaded_by", &Kernel::loaded_by, kIfSet);
    field("cubin_hash", &Kernel::cubin_hash, kIfSet,
          "If it came from the heap: the library that loaded it, and the hash by which to look for the cubin "
          "there",
          kHash);
    field("cubin", &Kernel::cubin, kIfSet);
    field("ptx", &Kernel::ptx, kIfSet);
    field("sources", &Kernel::sources, kIfSet,
          "Under `--code`, the saved files. A source has the compiler's `name` for it, and its `file`");
    field("code_error", &Kernel::code_error, kIfSet, "Why the code could not be read or saved");
  }
};

struct Frame {
  std::string function, file, path;
  std::int64_t line = 0;
  std::uint64_t offset = 0;

  static constexpr std::string_view kName = "frame";
  static constexpr void fields(auto& field) {
    field("function", &Frame::function, kIfSet);
    field("file", &Frame::file, kIfSet);
    field("line", &Frame::line, kIfSet, "Where they are known. Inlined functions have frames of their own");
    field("path", &Frame::path, kIfSet);
    field("offset", &Frame::offset, kIfSet,
          "In a native frame: its binary, and the return address as that file counts");
  }
};

struct Stack : Record {
  std::uint32_t id = 0;
  std::string kind;
  std::vector<Frame> frames;
  bool truncated = false;

  static constexpr std::string_view kType = "stack",
                                    kWhen = "Under `--stack`, before the first launch that has it";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("id", &Stack::id, kAlways, "Unique in its process");
    field("kind", &Stack::kind, kAlways, "`python` or `native`", Values{"python native"});
    field("frames", &Stack::frames, kAlways, "Innermost first");
    field("truncated", &Stack::truncated, kIfSet, "Outer frames were left out");
  }
};

// A record that has its place among the launches.
struct Between : Record {
  std::uint64_t seq = 0;

  static constexpr void fields(auto& field, auto before_seq) {
    Record::fields(field);
    before_seq();
    field("seq", &Between::seq, kAlways, "Of the next launch");
  }
  static constexpr void fields(auto& field) {
    fields(field, [] {});
  }
};

struct Pause : Between {
  static constexpr std::string_view kType = "pause", kWhen{};
};

struct Resume : Between {
  static constexpr std::string_view kType = "resume",
                                    kWhen = "`--paused`, `kspy ctl` or the [API](scripting.md#the-c-api)";
};

struct Mark : Between {
  std::uint32_t tid = 0;
  std::string name;

  static constexpr std::string_view kType = "mark", kWhen = "`kspy_mark`";
  static constexpr void fields(auto& field) {
    Between::fields(field, [&] { field("tid", &Mark::tid, kAlways, "The calling thread"); });
    field("name", &Mark::name, kNeeded, "As given");
  }
};

struct BufferChange : Between, Pointer {
  static constexpr void fields(auto& field) {
    Between::fields(field);
    Pointer::fields(field, [] {}, kAlways);
  }
};

struct Alloc : BufferChange {
  static constexpr std::string_view kType = "alloc", kWhen{};
};

struct Free : BufferChange {
  static constexpr std::string_view kType = "free", kWhen{};
};

struct FreeRefused : BufferChange {
  static constexpr std::string_view
      kType = "free_refused",
      kWhen = "Under `--memory`. The last takes back a `free` whose call then failed";
};

// Where a copy or a memset reads or writes.
struct Side : Pointer {
  bool on_host = false;
  std::optional<Address> cuda_array;
  std::optional<std::uint64_t> pitch, slice_pitch;

  static constexpr std::string_view kName = "side";
  static constexpr void fields(auto& field) {
    Pointer::fields(field);
    field("on_host", &Side::on_host, kIfSet, "It is the host's memory, pinned or not");
    field("cuda_array", &Side::cuda_array, kIfSet, "The handle of a CUDA array, whose address is `0x0`");
    field("pitch", &Side::pitch, kIfSet);
    field("slice_pitch", &Side::slice_pitch, kIfSet, "The bytes from one row, and one slice, to the next");
  }
};

// A copy or a memset, in its own record or in a capture's step.
struct Transfer {
  std::optional<Side> destination, source;
  std::optional<std::uint64_t> size, rows, slices;
  std::optional<std::uint32_t> value, element_size;

  static constexpr void fields(auto& field, Presence presence = kAlways) {
    field("destination", &Transfer::destination, presence);
    field("source", &Transfer::source, kIfSet, "A memset has no source");
    field("size", &Transfer::size, presence);
    field("rows", &Transfer::rows, kIfSet);
    field("slices", &Transfer::slices, kIfSet,
          "In bytes: of everything, or of one row if there are `rows` and `slices`");
    field("value", &Transfer::value, kIfSet);
    field("element_size", &Transfer::element_size, kIfSet, "What a memset writes");
  }
};

struct TransferCall : Call, Transfer {
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("tid", &Call::tid, kAlways, "The calling thread");
    field("seq", &Call::seq, kAlways, "Of the next launch");
    field("device", &Call::device, kIfSet);
    field("stream", &Call::stream, kIfSet);
    field("graph", &Call::graph, kIfSet,
          "As in a launch, but absent where unknown. A graph's have no `node`");
    Transfer::fields(field);
  }
};

struct Copy : TransferCall {
  static constexpr std::string_view kType = "copy", kWhen{};
};

struct Memset : TransferCall {
  static constexpr std::string_view kType = "memset", kWhen = "Under `--memory`, once the call has succeeded";
};

struct LayoutCheck : Record {
  std::string mangled, message;
  bool agrees = false;

  static constexpr std::string_view kType = "layout_check", kWhen = "Each kernel, under `--check-layouts`";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("mangled", &LayoutCheck::mangled, kAlways, "The kernel");
    field("agrees", &LayoutCheck::agrees, kAlways, "Whether kspy's reader and the driver do");
    field("message", &LayoutCheck::message, kIfSet, "Why the image could not be read");
  }
};

struct Gap : Record {
  std::uint64_t lost = 0, processes = 0;
  std::string reason;

  static constexpr std::string_view kType = "gap",
                                    kWhen = "Records of this process are [missing here](#gaps)";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("lost", &Gap::lost, kAlways, "How many of them are launches");
    field("reason", &Gap::reason, kAlways, "[Below](#gaps)",
          Values{"max_size disk_full memory_limit unreadable stalled"});
    field("processes", &Gap::processes, kIfSet, "If it stands for whole processes, how many");
  }
};

struct End : Record {
  std::optional<std::uint64_t> recorded;
  std::uint64_t filtered = 0, lost = 0;
  bool complete = true;
  std::string reason;
  std::uint64_t findings = 0;

  static constexpr std::string_view kType = "end", kWhen = "The process has gone";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("recorded", &End::recorded, kAlways);
    field("filtered", &End::filtered, kAlways);
    field("lost", &End::lost, kAlways,
          "Launches. Those that a pause or `--last` left out count as `filtered`");
    field("complete", &End::complete, kAlways, "Whether the log has all that was asked for");
    field("reason", &End::reason, kAlways,
          "`exit`, `gone` (`_exit`, exec or a signal), or why the log is incomplete: `max_size`, "
          "`disk_full`, `damaged`, "
          "`stopped`, `untraced` (the collector could not take the process) or `failed` (it could not go on "
          "with it)",
          Values{"exit gone max_size disk_full damaged stopped untraced failed"});
    field("findings", &End::findings, kIfSet,
          "How many different [findings](command-line.md#kspy-check) the process had");
  }
};

}  // namespace kspy::record
