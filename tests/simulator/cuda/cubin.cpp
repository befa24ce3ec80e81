#include "simulator/cuda/cubin.h"

#include <elf.h>

#include <cstdint>
#include <cstring>
#include <string_view>

namespace ebbtide::sim {
namespace {

// A kernel's attributes follow each other in a section of its own. `cuobjdump -elf` lists them.
constexpr std::string_view kSectionPrefix = ".nv.info.";
constexpr uint8_t kHasPayload = 4;        // EIFMT_SVAL
constexpr uint8_t kParameterInfo = 0x17;  // EIATTR_KPARAM_INFO

struct AttributeHeader {
  uint8_t format;
  uint8_t kind;
  uint16_t payload_size;
};

struct ParameterInfo {
  uint32_t index;
  uint16_t ordinal;
  uint16_t offset;
  uint32_t flags : 18;
  uint32_t size : 14;
};

template <typename Record>
Record read_at(const char* place) {
  Record record;
  std::memcpy(&record, place, sizeof(record));
  return record;
}

CUfunc_st read_attributes(const char* next, const char* end) {
  CUfunc_st kernel;
  while (next < end) {
    const auto header = read_at<AttributeHeader>(next);
    next += sizeof(header);
    if (header.format != kHasPayload) continue;
    if (header.kind == kParameterInfo) {
      const auto parameter = read_at<ParameterInfo>(next);
      if (parameter.size == sizeof(void*)) kernel.wide_parameters.push_back(parameter.ordinal);
    }
    next += header.payload_size;
  }
  return kernel;
}

}  // namespace

std::map<std::string, CUfunc_st> read_cubin(const char* image) {
  std::map<std::string, CUfunc_st> kernels;
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0) return kernels;
  const auto file = read_at<Elf64_Ehdr>(image);
  const auto section = [&](size_t index) {
    return read_at<Elf64_Shdr>(image + file.e_shoff + index * file.e_shentsize);
  };
  for (size_t index = 0; index < file.e_shnum; ++index) {
    const Elf64_Shdr header = section(index);
    const std::string name = image + section(file.e_shstrndx).sh_offset + header.sh_name;
    if (!name.starts_with(kSectionPrefix)) continue;
    const char* first = image + header.sh_offset;
    kernels[name.substr(kSectionPrefix.size())] = read_attributes(first, first + header.sh_size);
  }
  return kernels;
}

}  // namespace ebbtide::sim
