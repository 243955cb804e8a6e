#include "collect/kernel_record.h"

namespace kspy::collect {
namespace {

std::vector<log::Record> describe(const std::vector<binary::Param>& params) {
  std::vector<log::Record> entries;
  for (const binary::Param& param : params)
    entries.emplace_back().set("offset", param.offset).set("size", param.size);
  return entries;
}

log::Record describe(const ImageFile& file) {
  log::Record record;
  record.set("path", file.path).set("offset", file.offset);
  record.set("size", file.identity.size).set("modified_us", file.identity.modified_ns / 1000);
  return record;
}

}  // namespace

KernelRecorder::KernelRecorder(ImageStore& images, const Destination&) : images_(images) {}

void KernelRecorder::prepare(const Kernel& kernel, log::Record record) {
  record.set("id", ++last_id_).set("symbol", kernel.name.mangled);
  if (kernel.architecture != 0) record.set("architecture", "sm_" + std::to_string(kernel.architecture));
  if (kernel.layout_error.empty()) record.set("params", describe(kernel.params));
  if (const ImageFile* file = images_.file_of(kernel.image)) record.set("library", describe(*file));
  kernel.record = {last_id_, record.line()};
}

}  // namespace kspy::collect
