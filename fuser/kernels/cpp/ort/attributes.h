// Checked access to a node's attributes. One of the wrong type is an error, even where it has a default.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "ort/api.h"

namespace fuser::ort {

class Attributes {
 public:
  explicit Attributes(const KernelInfo* info) : info_(info) {}

  bool has(const char* name) const;
  int64_t integer(const char* name) const;
  float real(const char* name) const;
  std::vector<int64_t> integers(const char* name) const;
  std::vector<float> reals(const char* name) const;
  // The position in `choices` of a string attribute's value.
  int choice(const char* name, std::initializer_list<const char*> choices) const;

  float real(const char* name, float otherwise) const { return has(name) ? real(name) : otherwise; }
  // An integer from 0 to `most`, which is 0 when it is left out.
  int64_t up_to(const char* name, int64_t most) const {
    return has(name) ? in_range(name, integer(name), 0, most) : 0;
  }
  bool flag(const char* name) const { return up_to(name, 1) == 1; }

  size_t output_count() const;
  std::string node_name() const;

 private:
  const KernelInfo* info_;
};

}  // namespace fuser::ort
