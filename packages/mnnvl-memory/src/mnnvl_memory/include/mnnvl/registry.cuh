// A library's kernels by name, so that Python can choose and launch them. In any of its sources:
//
//   const Registered registered[] = {{"scale_half", scale<__half>}, {"scale_float", scale<float>}};
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace mnnvl {

struct NamedKernel {
  std::string name;
  const void* kernel;
  size_t args_bytes;
};

// Hidden, or the loader would give all the libraries of a process one list.
__attribute__((visibility("hidden"))) inline std::vector<NamedKernel>& registered_kernels() {
  static std::vector<NamedKernel> kernels;
  return kernels;
}

struct Registered {
  template <class Args>
  Registered(std::string name, void (*kernel)(Args)) {
    registered_kernels().push_back(
        {std::move(name), reinterpret_cast<const void*>(kernel), sizeof(Args)});
  }
};

}  // namespace mnnvl
