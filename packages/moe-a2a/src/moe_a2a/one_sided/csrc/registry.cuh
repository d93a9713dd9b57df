// A library's kernels by name, so that Python can choose and launch them.
#pragma once

#include <map>
#include <string>

namespace moe_a2a {

inline std::map<std::string, const void*>& kernels() {
  static std::map<std::string, const void*> by_name;
  return by_name;
}

struct Registered {
  template <class Args>
  Registered(const char* name, void (*kernel)(Args)) {
    kernels()[name] = reinterpret_cast<const void*>(kernel);
  }
};

}  // namespace moe_a2a
