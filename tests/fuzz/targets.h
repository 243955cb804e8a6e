// Feeds arbitrary bytes to each parser. None may crash or hang, or throw anything but its error for bad
// input. libFuzzer drives these, and so do the seeded property tests.
#pragma once

#include <random>

#include "binary/bytes.h"

namespace kspy::test {

using Seeds = std::vector<std::string>;

struct Target {
  std::string_view name;
  void (*run)(binary::Bytes input);
  Seeds (*seeds)();
  // For a format in which most changes to bytes are refused before they can do harm.
  void (*vary)(std::string& input, std::minstd_rand& random) = nullptr;
};

std::vector<Target> code_targets();
std::vector<Target> event_targets();
std::vector<Target> record_targets();

inline Target target_named(std::string_view name) {
  for (const auto list : {code_targets, event_targets, record_targets}) {
    for (const Target& target : list()) {
      if (target.name == name) return target;
    }
  }
  throw std::invalid_argument("there is no fuzz target " + std::string(name));
}

// Changes one value, field or line, and mostly leaves valid JSON.
void vary_json(std::string& text, std::minstd_rand& random);

}  // namespace kspy::test
