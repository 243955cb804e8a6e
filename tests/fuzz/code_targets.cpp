// The targets for device code, its metadata and the layouts of its parameters.
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "binary/code_file.h"
#include "binary/extent.h"
#include "binary/image.h"
#include "binary/kernel_name.h"
#include "binary/kernel_query.h"
#include "binary/line_table.h"
#include "binary/ptx.h"
#include "binary/reads/param_reads.h"
#include "binary/reads/sass_instruction.h"
#include "collect/kernels/arguments.h"
#include "collect/kernels/declaration.h"
#include "collect/kernels/ptx_access.h"
#include "collect/kernels/triton.h"
#include "collect/order/thread_sampler.h"
#include "collect/origin/hlo.h"
#include "decode/arguments.h"
#include "fuzz/targets.h"
#include "support/corpus.h"
#include "support/files.h"
#include "support/python_values.h"
#include "watch/code_reach.h"

namespace kspy::test {
namespace {

template <typename Parse>
void allowing_format_errors(Parse parse) {
  try {
    parse();
  } catch (const binary::FormatError&) {
    return;
  }
}

// The traced process copies by a layout, so any that gets out must be in order.
void require_sound(const std::vector<binary::Param>& layout) {
  std::uint32_t end = 0;
  for (const binary::Param& param : layout) {
    if (param.offset < end || param.size > 0xFFFF) std::abort();
    end = param.offset + param.size;
  }
}

void measure(binary::Bytes input) {
  const auto read = [input](std::uint64_t offset, void* destination, std::size_t size) {
    size = offset < input.size() ? std::min<std::size_t>(size, input.size() - offset) : 0;
    if (size > 0) std::memcpy(destination, input.data() + offset, size);
    return size;
  };
  if (binary::image_extent(read, wire::kMaxImageBytes).value_or(0) > wire::kMaxImageBytes) std::abort();
}

void list_kernels(binary::Bytes input) {
  std::vector<binary::FoundImage> images = binary::find_code(input).images;
  binary::read_kernels(images);
  for (const binary::FoundImage& image : images) {
    for (const binary::Variant& kernel : image.kernels)
      require_sound(kernel.params.value_or(std::vector<binary::Param>()));
    for (const binary::FatbinEntry& entry : image.entries)
      allowing_format_errors([&] { entry.ptxas_options(); });
  }
}

// A listing follows rows to their files and their callers without a check.
void require_sound(const binary::LineTable& table) {
  for (std::size_t index = 0; index < table.rows.size(); ++index) {
    const binary::LineRow& row = table.rows[index];
    if (row.file >= table.files.size() || (row.inlined_at && *row.inlined_at >= index)) std::abort();
  }
}

// Takes a count, and the size of each.
std::vector<binary::Param> take_params(binary::Cursor& cursor) {
  std::vector<binary::Param> params(1 + cursor.byte() % 16);
  for (std::uint32_t end = 0; binary::Param & param : params) {
    const std::uint32_t size = std::max(1U, std::uint32_t{cursor.byte()});
    param = {binary::align_up(end, size == 4 ? 4U : 8U), size};
    end = param.offset + size;
  }
  return params;
}

std::string params_seed(const std::vector<std::uint32_t>& sizes) {
  return static_cast<char>(sizes.size() - 1) + std::string(sizes.begin(), sizes.end());
}

// What a launch might pass, made of the input's last bytes.
std::vector<std::byte> arguments_for(const std::vector<binary::Param>& params, binary::Bytes input) {
  std::vector<std::byte> bytes(params.empty() ? 0 : params.back().offset + params.back().size);
  std::ranges::copy(input.last(std::min(input.size(), bytes.size())), bytes.begin());
  return bytes;
}

void write_arguments(std::vector<decode::Field> fields, const std::vector<binary::Param>& params,
                     binary::Bytes input) {
  const auto place_of = [](const decode::Field& field) { return binary::Param{field.offset, field.size}; };
  if (!std::ranges::equal(fields, params, {}, place_of)) std::abort();
  Text text;
  collect::ArgumentFormat(std::move(fields), collect::ArgumentDetail::kFull)
      .write(text, {arguments_for(params, input).data(), {1, 1, 1}}, {}, {}, nullptr);
}

void use_reads(std::optional<binary::ParamReads> reads, const std::vector<binary::Param>& params,
               binary::Bytes input) {
  if (!reads || params.empty()) return;
  const std::vector<std::byte> bytes = arguments_for(params, input);
  if (reads->uses(bytes).size() != bytes.size()) std::abort();
  reads->keep_only({params.front()});
  reads->deciding_bytes();
  reads->uses(bytes);
}

void sample_threads(collect::PtxProgram program, const std::vector<binary::Param>& params,
                    binary::Bytes input) {
  std::vector<std::uint32_t> pointers;
  for (const binary::Param& param : params) {
    if (param.size >= sizeof(void*)) pointers.push_back(param.offset);
  }
  collect::ThreadSampler sampler(std::move(program));
  for (const wire::Shape& shape :
       {wire::Shape{{4, 1, 1}, {32, 1, 1}}, {{INT32_MAX, 65535, 65535}, {8, 8, 16}}}) {
    if (sampler.touches(shape, arguments_for(params, input), pointers).by_pointer.size() != pointers.size())
      std::abort();
  }
  if (watch::reach_of_code(sampler.program(), {{4, 1, 1}, {32, 1, 1}}, arguments_for(params, input), pointers,
                           100'000)
          .size() != pointers.size())
    std::abort();
}

void fuzz_fatbin(binary::Bytes input) {
  measure(input);
  list_kernels(input);
  allowing_format_errors([&] { require_sound(binary::Image(input).params("tagged", 90)); });
  allowing_format_errors([&] { binary::Image(input).ptx_params("untyped", 0); });
}

void fuzz_cubin(binary::Bytes input) {
  measure(input);
  allowing_format_errors([&] {
    binary::read_debug_params(input, "described");
    const binary::Cubin cubin(input);
    for (const std::string_view kernel : cubin.kernels()) require_sound(cubin.params(kernel));
  });
  list_kernels(input);
  allowing_format_errors([&] {
    const binary::Cubin cubin(input);
    for (const std::string_view kernel : cubin.kernels())
      require_sound(binary::read_line_table(cubin, kernel));
    binary::tool_runs(cubin);
  });
}

void fuzz_ptx(binary::Bytes input) {
  list_kernels(input);
  allowing_format_errors([&] {
    const std::vector<std::string_view> kernels = binary::ptx_kernels(binary::as_text(input));
    if (!kernels.empty()) binary::extract_ptx(binary::as_text(input), kernels[input.size() % kernels.size()]);
  });
  for (const char* kernel : {"untyped", "tagged", "over_aligned"}) {
    allowing_format_errors([&] {
      if (const auto params = binary::read_ptx_params(binary::as_text(input), kernel))
        require_sound(binary::lay_out(*params));
    });
  }
}

void fuzz_name(binary::Bytes input) {
  const std::string_view text = binary::as_text(input);
  if (binary::KernelName(text).label.size() > binary::kMaxLabelSize) std::abort();
  if (binary::make_label(text).size() > binary::kMaxLabelSize) std::abort();
  decode::numeric_type(text);
  if (binary::canonical_spelling(text).empty() || text.starts_with("regex:")) return;
  if (binary::KernelQuery(text).fit(binary::KernelName(text)) != binary::Fit::kSymbol) std::abort();
  binary::KernelQuery(text).fit(binary::KernelName("_Z4axpyIfEviT_PKS0_PS0_"));
  binary::KernelQuery("6KernelIfE").fit(binary::KernelName(text));
}

// Whatever the layouts say, writing a launch must stay within its parameters.
void fuzz_layouts(binary::Bytes input) {
  static const std::vector<CorpusEvent> launches = [] {
    std::map<std::string, CorpusEvent> by_name;
    for (const CorpusEvent& event : read_corpus("gpt2")) {
      if (event.mangled.starts_with("_ZN2at")) by_name[event.mangled] = event;
    }
    std::vector<CorpusEvent> distinct;
    distinct.reserve(by_name.size());
    for (const auto& [name, event] : by_name) distinct.push_back(event);
    return distinct;
  }();
  decode::Layouts layouts;
  try {
    layouts.add(binary::as_text(input));
  } catch (const std::invalid_argument&) {
    return;
  }
  for (const CorpusEvent& launch : launches) {
    std::vector<binary::Param> params(launch.params.size());
    std::ranges::transform(launch.params, params.begin(),
                           [](wire::Param param) { return binary::Param{param.offset, param.size}; });
    const collect::ArgumentFormat format(
        decode::describe_arguments(binary::KernelName(launch.mangled), params, {layouts}),
        collect::ArgumentDetail::kFull);
    const binary::Bytes given = binary::as_bytes(launch.bytes);
    const std::vector<std::byte> exact(given.begin(), given.end());
    Text text;
    format.write(text, {exact.data(), launch.shape.grid}, {}, {}, nullptr);
  }
}

// A byte of architecture, the parameters, the size of .nv.info, that section, and the code.
void fuzz_sass(binary::Bytes input) {
  allowing_format_errors([&] {
    binary::Cursor cursor(input, "");
    binary::SassKernel kernel{cursor.byte()};
    kernel.params = take_params(cursor);
    kernel.attributes = cursor.take(cursor.fixed<std::uint16_t>());
    kernel.code = cursor.rest();
    binary::sass::habits_of(kernel.code, kernel.architecture);
    use_reads(binary::find_reads(kernel), kernel.params, input);
  });
}

// The passes over the first kernel's body.
void fuzz_ptx_body(binary::Bytes input) {
  allowing_format_errors([&] {
    const std::string_view ptx = binary::as_text(input);
    const std::vector<std::string_view> kernels = binary::ptx_kernels(ptx);
    const std::optional<collect::PtxBody> body =
        kernels.empty() ? std::nullopt : collect::read_ptx_body(ptx, kernels[0]);
    if (!body) return;
    if (collect::access_in_ptx(ptx, kernels[0]).size() != body->params.size()) std::abort();
    const std::vector<binary::Param> params = binary::lay_out(body->params);
    if (const auto kernel = binary::PtxKernel::in(ptx, kernels[0]))
      use_reads(binary::find_reads(*kernel, params), params, input);
    if (auto program = collect::PtxProgram::of(*body, params))
      sample_threads(std::move(*program), params, input);
  });
}

// The kernel's real parameters, and then Python's values. Those must never move a parameter.
void fuzz_triton(binary::Bytes input) {
  allowing_format_errors([&] {
    binary::Cursor cursor(input, "");
    const std::vector<binary::Param> params = take_params(cursor);
    std::vector<decode::Field> fields;
    fields.reserve(params.size());
    for (const auto& [offset, size] : params) fields.push_back({.offset = offset, .size = size});
    const collect::TritonKernel kernel(cursor.rest());
    kernel.constants(input.size() % 4);
    kernel.describe(fields);
    write_arguments(std::move(fields), params, input);
  });
}

// The kernel's real parameters, and then its source. The declared types must never move a parameter.
void fuzz_declaration(binary::Bytes input) {
  static const decode::Layouts layouts = decode::Layouts::built_in();
  allowing_format_errors([&] {
    binary::Cursor cursor(input, "");
    const std::vector<binary::Param> params = take_params(cursor);
    const std::string_view source = binary::as_text(cursor.rest());
    binary::KernelName name("k");
    std::vector<std::string>& types = name.parameter_types.emplace();
    for (const collect::DeclaredParam& param : collect::declared_params(source, "k")) {
      if (!binary::has_text(source, param.name)) std::abort();
      types.push_back(param.type);
    }
    types.resize(params.size());
    write_arguments(decode::describe_arguments(name, params, {layouts}), params, input);
  });
}

// An instruction, the computation that it calls, its module's frames and its own, with a NUL between them.
void fuzz_hlo(binary::Bytes input) {
  allowing_format_errors([&] {
    binary::Cursor cursor(input, "");
    const std::optional<collect::HloLine> line = collect::read_hlo_line(cursor.text());
    if (!line) return;
    line->has_source();
    if (!line->results.empty())
      collect::most_elements_of_convolution(*line, std::array{line->results[0], record::Tensor()});
    for (const record::Tensor& tensor : collect::parameters_of(cursor.text(), line->operands.size())) {
      if (tensor.shape && tensor.shape->size() != tensor.strides.value().size()) std::abort();
    }
    collect::layer_in(line->quoted("op_name"));
    const std::string_view common = cursor.text();
    collect::traced_frames(common, binary::as_text(cursor.rest()), line->quoted("op_name"));
  });
}

Seeds fixtures_of(std::string_view extension) {
  Seeds seeds;
  for (const auto& file : std::filesystem::recursive_directory_iterator(TEST_PROGRAMS)) {
    if (file.path().extension() == extension) seeds.push_back(read_file(file.path()));
  }
  return seeds;
}

Seeds name_seeds() {
  std::set<std::string> names;
  for (const char* model : {"gpt2", "resnet"}) {
    for (const CorpusEvent& event : read_corpus(model)) names.insert(event.mangled);
  }
  return {names.begin(), names.end()};
}

Seeds layouts_seeds() {
  const auto built_in = [](const std::string& name) {
    return read_file(TEST_DATA "/../../src/decode/layouts/" + name + ".json");
  };
  return {built_in("std"), built_in("pytorch"), built_in("attention")};
}

Seeds sass_seeds() {
  const std::string fatbin = fixture("param_reads.fatbin");
  binary::Image image(binary::as_bytes(fatbin));
  Seeds seeds;
  for (const std::uint32_t architecture : {75, 80, 90, 100, 120}) {
    for (const char* name : {"padded", "strided", "indexed", "addressed", "copied"}) {
      const auto kernel = binary::SassKernel::in(*image.cubin_with(name, architecture), name);
      const auto size = static_cast<std::uint16_t>(kernel.attributes.size());
      std::string& seed = seeds.emplace_back(1, static_cast<char>(architecture));
      seed += params_seed({kernel.params[0].size, kernel.params[1].size});
      for (const binary::Bytes part : {wire::bytes_of(size), kernel.attributes, kernel.code})
        seed += binary::as_text(part);
    }
  }
  return seeds;
}

Seeds ptx_body_seeds() {
  Seeds seeds = {R"(.entry k(.param .u64 p, .param .align 64 .b8 map[128], .param .u32 n) {
    ld.param.v2.s32 {%r1, %r2}, [map+8]; ld.param.u64 %p, [p]; mov.u64 %m, map; cvta.param.u64 %m, %m;
    bfe.s32 %r3, %r1, %r2, 7; div.s32 %r4, %r3, -1; rem.u32 %r5, %r4, %laneid; shr.s64 %s, %p, %r5;
    mul.hi.s64 %h, %s, 0x7FFFFFFFFFFFFFFF; neg.s64 %h, %h; min.s64 %h, %h, %nctaid.z; not.pred %q, %q;
    selp.b64 %a, %p, %h, %q; { WAIT: @!%q bra WAIT; } atom.global.add.f16x2 %r6, [%a+-4], %r5;
    cp.async.bulk.tensor.2d.shared::cluster.global [%r3], [%m, {%r1, %r2}], [%r4];
    st.param.b64 [param0], %a; call.uni f, (param0); @%q trap; })"};
  // The arguments are an input's last bytes, so the compiled kernels get only text as pointers and counts.
  const std::array<std::uint64_t, 3> arguments = {0x7000'0000'0000, 0x7000'0010'0000, 300};
  for (const char* loop :
       {// By the grid's stride, and nested.
        "L: setp.ge.s32 %q, %i, %n; @%q bra END; mad.wide.s32 %a, %i, 4, %p; st.global.u32 [%a], 0;"
        "mad.lo.s32 %i, %nctaid.x, %ntid.x, %i; bra L;",
        "mov.u32 %j, 0; L: mov.u32 %k, 0; M: mad.lo.s32 %e, %i, 3, %k; rem.u32 %e, %e, %n;"
        "mad.wide.u32 %a, %e, 4, %p; st.global.u32 [%a], 0; add.s32 %k, %k, 1; setp.lt.u32 %q, %k, 3;"
        "@%q bra M; add.s32 %j, %j, 1; setp.ne.u32 %q, %j, 2; @%q bra L;",
        // The data ends these.
        "L: ld.global.u32 %v, [%p]; and.b32 %i, %v, 255; mad.wide.u32 %a, %i, 4, %o; st.global.u32 [%a], 0;"
        "setp.ne.u32 %q, %v, 0; @%q bra L;",
        "L: ld.global.u32 %v, [%p]; setp.eq.u32 %q, %v, 0; @%q bra END; add.s64 %p, %p, 4;"
        "st.global.u64 [%o], %p; bra L;"}) {
    seeds.push_back(fmt::format(
        ".entry k(.param .u64 p, .param .u64 o, .param .u64 n) {{ ld.param.u64 %p, [p]; ld.param.u64 %o, [o];"
        "ld.param.u64 %w, [n]; cvt.u32.u64 %n, %w; mad.lo.s32 %i, %ctaid.x, %ntid.x, %tid.x; {} END: ret; }} "
        "// {}",
        loop, binary::as_text(wire::bytes_of(arguments))));
  }
  for (const char* name : {"streams.ptx", "param_reads.ptx"}) {
    const std::string ptx = fixture(name);
    for (const std::string_view kernel : binary::ptx_kernels(ptx))
      seeds.push_back(binary::extract_ptx(ptx, kernel));
  }
  return seeds;
}

Seeds triton_seeds() {
  using enum wire::PythonKind;
  const auto texts = [](const std::string& name, const std::vector<std::string>& words) {
    std::vector<std::string> items;
    items.reserve(words.size());
    for (const std::string& word : words) items.push_back(python_text("", word));
    return python_list(name, items);
  };
  const std::string values = python_list(
      "",
      {texts("arg_names", {"out_ptr0", "pair", "map", "BLOCK"}),
       python_list("signature", {python_text("out_ptr0", "*kfp16"), texts("pair", {"i32", "constexpr"}),
                                 python_text("2", "tensordesc<fp16[64],input_rank=1>")}),
       python_list("constants", {python_value(kFloat, "1.1", 1), texts("BLOCK", {"a", "b"})}),
       python_list("options",
                   {python_value(kInt, "num_warps", 4), python_value(kInt, "global_scratch_size", 0)}),
       python_value(kBool, "custom_kernel", 0), texts("mutated_arg_names", {"out_ptr1"}),
       python_text("source", "def f(out_ptr0, pair, map, BLOCK): tl.store(out_ptr0, tl.load(map.dtype))")});
  // With a tensor map, and with its contents in its place.
  return {params_seed({8, 4, 128, 4, 8, 8}) + values, params_seed({8, 4, 8, 8, 8, 1, 4, 8, 8}) + values};
}

Seeds declaration_seeds() {
  return {params_seed({8, 8, 4, 8, 8, 16}) + R"(__device__ int k(int);  // __global__ void k(int x) {}
    extern "C" __global__ void __launch_bounds__(256) k(const float * __restrict__ u, /* out */ __half *const v,
        unsigned int n = (1 << 3), unsigned long, float w[], const __grid_constant__ float4 by) { k(1); })",
          params_seed({48, 32, 8, 24}) + R"(extern "C" __global__ void k(const CArray<float16, 2, 1, 1> in,
        CArray<complex<double>, 1, true, 0> out, std::array<char*, 1> list, CIndexer<1, 1> _ind) {})",
          params_seed({8, 4, 8}) + R"(#define T double
    __global__ void k(volatile T* x, int n, void (*f)(int, int));
    #if A
    __global__ void k(volatile T* x, int n, void (*f)(int, int)) {}
    #endif)"};
}

Seeds hlo_seeds() {
  const auto with_line = [](const std::string& line) {
    return line + '\0' +
           "\nfused {\n  b = (s8[4]{0}) parameter(1)\n  ROOT a = bf16[32,64]{0,1} parameter(0)\n}" + '\0' +
           "\n/app/model.py:17:49[&lt;module&gt;]\n" + '\0' +
           "\n- /app/model.py:13:12[loss]\n-- /app/model.py:3[softmax] sub\n-- /app/model.py:4:11 exp\n";
  };
  return {
      with_line(
          R"(c = (f32[4,30,30,40]{3,2,1,0}, u8[0]{0}) custom-call(x, w), window={size=3x3 pad=1_1x1_1}, )"
          R"(dim_labels=b01f_o01i->b01f, feature_group_count=2, custom_call_target="__cudnn$convForward")"),
      with_line(R"(f = f32[32,64]{1,0} fusion(a, /*index=1*/b), kind=kLoop, calls=fused, )"
                R"(metadata={op_name="jit(step)/jvp(head)/vmap(row)/exp" stack_frame_id=11})"),
      with_line(
          R"(c = (f32[<=32]{0:T(8)}, (pred[], c128[1]{0})) custom-call(a, b), metadata={op_name=)"
          R"("jit(f)/transpose(jvp(M))/transpose(M)/M/checkpoint/while/body/cond/branch_0_fun/\"exp;x"})")};
}

}  // namespace

std::vector<Target> code_targets() {
  return {{"fatbin", fuzz_fatbin, [] { return fixtures_of(".fatbin"); }},
          {"cubin", fuzz_cubin, [] { return fixtures_of(".cubin"); }},
          {"ptx", fuzz_ptx, [] { return fixtures_of(".ptx"); }},
          {"name", fuzz_name, name_seeds},
          {"layouts", fuzz_layouts, layouts_seeds, vary_json},
          {"sass", fuzz_sass, sass_seeds},
          {"ptx_body", fuzz_ptx_body, ptx_body_seeds},
          {"triton", fuzz_triton, triton_seeds},
          {"declaration", fuzz_declaration, declaration_seeds},
          {"hlo", fuzz_hlo, hlo_seeds}};
}

}  // namespace kspy::test
