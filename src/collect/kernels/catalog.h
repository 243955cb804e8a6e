// The kernels of one process, by the ids that its events use, and their `kernel` records.
#pragma once

#include "collect/channel.h"
#include "collect/kernels/images.h"
#include "collect/kernels/triton.h"
#include "collect/launch.h"
#include "collect/output/shared_log.h"
#include "decode/layouts.h"

namespace kspy::collect {

class KernelCatalog {
 public:
  // `code` is the folder of --code.
  KernelCatalog(const TraceOptions& options, SavedFiles code);

  ImageStore& images() { return images_; }
  Compilations& compilations() { return compilations_; }

  // Takes a kKernel event, and answers on `channel` if the process is waiting for the layout. Returns what
  // --check-layouts has found.
  std::optional<record::LayoutCheck> define(wire::Bytes bytes, Channel& channel);

  // The message that the built-in layouts do not fit this PyTorch, once. Otherwise empty.
  std::string take_misfit() { return std::exchange(misfit_, {}); }
  // Likewise, that a Triton kernel's parameters have no names.
  std::string take_triton_notice() { return std::exchange(triton_notice_, {}); }

  // A stand-in with no name if the id is unknown.
  const std::shared_ptr<const Kernel>& find(std::uint32_t id) const {
    const auto found = kernels_.find(id);
    return found != kernels_.end() ? found->second : unknown_;
  }

  // Gives the launch's kernel its definition, which says where its code is and how that was made.
  void prepare_record(const Launch& launch, const Author& author);

  // Gives the kernel its `uses`.
  void read_uses(const Kernel& kernel);

  // The variables in the kernel's module, as far as its image gives them.
  std::vector<binary::Variable> variables_of(const Kernel& kernel);

 private:
  std::vector<binary::Param> read_layout(const Kernel& kernel);
  void answer_request(Kernel& kernel, Channel& channel);
  void select(Kernel& kernel) const;
  void describe(Kernel& kernel, const std::optional<TritonKernel>& triton);
  void apply_triton(const Kernel& kernel, const std::optional<TritonKernel>& triton,
                    std::vector<decode::Field>& fields);
  void read_access(Kernel& kernel);
  binary::Bytes code_of(const Kernel& kernel, binary::CodeKind kind);
  void save_code(const Kernel& kernel, const std::optional<Compilation>& compilation, record::Kernel& record);

  const TraceOptions& options_;
  SavedFiles code_;
  std::optional<decode::Layouts> layouts_;
  std::set<std::string> complaints_;
  std::string misfit_;
  bool has_met_misfit_ = false;
  std::string triton_notice_;
  bool has_met_unnamed_triton_ = false;
  ImageStore images_;
  Compilations compilations_{images_};
  std::unordered_map<std::uint32_t, std::shared_ptr<const Kernel>> kernels_;
  std::unordered_map<std::string, std::uint32_t> image_by_symbol_;
  std::shared_ptr<const Kernel> unknown_;
  std::uint32_t last_record_id_ = 0;
};

}  // namespace kspy::collect
