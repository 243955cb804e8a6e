// What a user may have meant by a name that matches nothing.
#pragma once

#include <set>
#include <string>
#include <string_view>

namespace kspy {

// The names that a query was tried on, to help a user whose query matches none.
class SeenNames {
 public:
  void add(std::string_view name);
  void add(const SeenNames& other);
  bool empty() const { return names_.empty(); }

  // The few that have the nearest thing to `query` in them, in quotes: 'lm_head', 'model.norm'.
  std::string closest_to(std::string_view query) const;

  // For names that must be typed whole, such as options: ". Did you mean --stack?" Empty if none is near.
  std::string did_you_mean(std::string_view word) const;

 private:
  std::set<std::string, std::less<>> names_;
};

}  // namespace kspy
