#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

struct CUfunc_st {
  // Which of its parameters are as large as a pointer.
  std::vector<size_t> wide_parameters;
};

namespace ebbtide::sim {

// The kernels in a compiled module, by name. Empty if the image is no cubin.
std::map<std::string, CUfunc_st> read_cubin(const char* image);

}  // namespace ebbtide::sim
