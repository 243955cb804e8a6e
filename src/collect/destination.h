// Where one process's records go, and the files that they name.
#pragma once

#include <memory>

#include "log/content_store.h"
#include "log/sink.h"

namespace kspy::collect {

// Each is null without its option.
struct Stores {
  std::shared_ptr<log::ContentStore> values;
  std::shared_ptr<log::ContentStore> code;
};

struct Destination {
  std::shared_ptr<log::Sink> sink;
  Stores stores = {};
};

}  // namespace kspy::collect
