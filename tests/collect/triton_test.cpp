#include "collect/kernels/triton.h"

#include <gtest/gtest.h>

#include <random>

#include "support/python_values.h"

namespace kspy::collect {
namespace {

using test::python_list;
using test::python_text;
using test::python_value;
using wire::PythonKind;

// As under PyTorch 2.4: keys are indices, a folded integer keeps its type, and there is no scratch.
std::string old_triton_values(const std::string& last_type) {
  return python_list(
      "", {python_list("arg_names", {python_text("", "in_ptr0"), python_text("", "ks0"),
                                     python_text("", "XBLOCK"), python_text("", "xnumel")}),
           python_list("signature",
                       {python_text("0", "*fp16"), python_text("1", "i32"), python_text("3", last_type)}),
           python_list("constants",
                       {python_value(PythonKind::kInt, "2", 64), python_value(PythonKind::kInt, "1", 1)}),
           python_text("source", "def f(in_ptr0, ks0, XBLOCK, xnumel): tl.load(in_ptr0 + xnumel)")});
}

std::vector<decode::Field> pointer_and_int() { return {{.offset = 0, .size = 8}, {.offset = 8, .size = 4}}; }

TEST(Triton, ReadsKeysThatAreIndices) {
  const TritonKernel kernel(binary::as_bytes(old_triton_values("i32")));
  std::vector<decode::Field> fields = pointer_and_int();
  ASSERT_TRUE(kernel.describe(fields));
  EXPECT_EQ(fields[0].type, "__half*");
  EXPECT_TRUE(fields[0].pointee.is_const);
  EXPECT_EQ(fields[1].name, "xnumel");
  EXPECT_EQ(fields[1].offset, 8U);
  const std::vector<record::NamedValue> constants = kernel.constants();
  ASSERT_EQ(constants.size(), 2U);
  EXPECT_EQ(constants[1].name, "XBLOCK");
  EXPECT_TRUE(constants[1].value == record::Value(std::int64_t{64}));
}

TEST(Triton, LeavesWhatALayoutHasSaid) {
  std::vector<decode::Field> fields = pointer_and_int();
  fields[0] = decode::Field::named("float*").value();
  fields[0].name = "mine";
  ASSERT_TRUE(TritonKernel(binary::as_bytes(old_triton_values("i32"))).describe(fields));
  EXPECT_EQ(fields[0].name + ' ' + fields[0].type + ' ' + fields[1].name, "mine float* xnumel");
}

TEST(Triton, DamagedValuesNameEveryParameterOrNone) {
  const std::array<std::string, 5> types = {"i32", "i64", "tensordesc",
                                            "tensordesc<fp16[8,8],input_rank=4000000000>", "tensordesc[<"};
  std::mt19937 random(16);
  int described = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string bytes = old_triton_values(types[random() % types.size()]);
    for (std::size_t changes = random() % 3; changes > 0; --changes)
      bytes[random() % bytes.size()] = static_cast<char>(random());
    if (random() % 8 == 0) bytes.resize(random() % bytes.size());
    const TritonKernel kernel(binary::as_bytes(bytes));
    std::vector<decode::Field> fields = pointer_and_int();
    const bool is_described = kernel.describe(fields);
    described += is_described ? 1 : 0;
    for (const decode::Field& field : fields) ASSERT_EQ(field.type.empty(), !is_described) << round;
    ASSERT_EQ(fields[1].offset + fields[1].size, 12U) << round;
    ASSERT_LE(kernel.constants().size(), 4U) << round;
  }
  EXPECT_GT(described, 100);
}

}  // namespace
}  // namespace kspy::collect
