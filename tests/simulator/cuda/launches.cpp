// Loading and launching kernels, none of which is ever run.
#include "simulator/cuda/launches.h"

#include <cxxabi.h>

#include <fstream>
#include <mutex>
#include <sstream>
#include <unordered_map>

#include "simulator/cuda/cubin.h"
#include "simulator/cuda/operator_scope.h"

struct CUmod_st {
  std::map<std::string, CUfunc_st> kernels;
};

namespace ebbtide::sim {
namespace {

struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Configuration pushed;
// A letter for each pointer of this thread's next kernels, if it is known what they do with them:
// r to read, w to write, and b for both.
thread_local std::string declared_roles;

// The kernels that nvcc has compiled, by their functions on the host.
class RegisteredKernels {
 public:
  static RegisteredKernels& all() {
    static auto* const kernels = new RegisteredKernels;
    return *kernels;
  }

  void add(const void* function, const char* mangled) {
    const std::lock_guard lock(mutex_);
    names_[function] = mangled;
  }

  // Its pointers are those that its name shows.
  CUfunc_st find(const void* function) {
    const std::lock_guard lock(mutex_);
    CUfunc_st kernel;
    const auto mangled = names_.find(function);
    if (mangled == names_.end()) return kernel;
    const std::unique_ptr<char, void (*)(void*)> name(
        abi::__cxa_demangle(mangled->second, nullptr, nullptr, nullptr), std::free);
    const std::string_view text = name ? name.get() : "";
    int depth = 0;
    size_t parameter = 0;
    for (size_t at = 0; at < text.size(); ++at) {
      const char letter = text[at];
      if (letter == '(' && depth == 0) std::tie(kernel, parameter) = std::pair(CUfunc_st{}, 0);
      if (depth == 1 && (letter == ',' || letter == ')')) {
        if (text[at - 1] == '*') kernel.wide_parameters.push_back(parameter);
        ++parameter;
      }
      if (letter == '(' || letter == '<') ++depth;
      if (letter == ')' || letter == '>') --depth;
    }
    return kernel;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, const char*> names_;
};

// Something that is not null, for handles that are never looked into.
template <typename Handle>
CUresult give_handle(Handle* handle) {
  static void* anything;
  *handle = reinterpret_cast<Handle>(&anything);
  return CUDA_SUCCESS;
}

// Its arguments that are device addresses, or ebbtide's address for a storage that is away.
std::vector<const void*> pointers_among(CUfunction kernel, void** arguments) {
  std::vector<const void*> pointers;
  if (kernel == nullptr || arguments == nullptr) return pointers;
  for (const size_t index : kernel->wide_parameters) {
    const Span byte{*static_cast<void**>(arguments[index]), 1};
    if (machine()->memory().find(byte).space == Space::kDevice || byte.begin() >> 48 == 0xEBB7) {
      pointers.push_back(byte.data);
    }
  }
  return pointers;
}

// Unless its roles were declared, a kernel outside any operator is taken to read each allocation
// that it was given, and to write those that nothing has written yet. It has no values, so it needs
// hollow mode.
void launch_unseen(StreamId stream, const std::vector<const void*>& pointers) {
  const auto locked = machine().lock();
  Kernel kernel{.name = "a kernel outside any operator"};
  if (!locked->config().hollow) {
    locked->checker().report({kernel.name, stream, locked->timeline().host_clock()}, "computes", {},
                             "since only operators have values. Use hollow mode");
  }
  locked->timeline().catch_up(stream);
  Tag inputs = 0;
  double bytes = 0;
  const bool declared = declared_roles.size() == pointers.size();
  for (size_t i = 0; i < pointers.size(); ++i) {
    const void* pointer = pointers[i];
    const Span block = locked->checker().block_at(pointer);
    if (block.size == 0) {
      kernel.reads.push_back({pointer, 1});  // which is reported
      continue;
    }
    const Tags::Run first = locked->tags().runs(block).front();
    const bool unwritten = first.tagged && first.tag == kUnwritten && first.size == block.size;
    const char role = declared ? declared_roles[i] : unwritten ? 'w' : 'r';
    (role == 'r' ? kernel.reads : kernel.writes).push_back(block);
    if (role != 'w') inputs = mix(inputs, locked->tags().digest(block));
    bytes += static_cast<double>(block.size);
  }
  for (const Span written : kernel.writes) locked->tags().set(written, inputs = mix(inputs, 1));
  kernel.seconds = memory_seconds(locked->config().card, bytes);
  locked->launch(stream, std::move(kernel));
}

}  // namespace

OperatorScope*& OperatorScope::innermost() {
  thread_local OperatorScope* scope = nullptr;
  return scope;
}

cudaError_t launch_opaque(cudaStream_t stream, CUfunction kernel, void** arguments) {
  if (OperatorScope* scope = OperatorScope::innermost()) {
    ++scope->launches;
  } else {
    launch_unseen(id_of(stream), pointers_among(kernel, arguments));
  }
  return cudaSuccess;
}

namespace {

cudaError_t launch_registered(const void* function, void** arguments, cudaStream_t stream) {
  if (OperatorScope::innermost() != nullptr) return launch_opaque(stream);
  CUfunc_st kernel = RegisteredKernels::all().find(function);
  return launch_opaque(stream, &kernel, arguments);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

__attribute__((visibility("default"))) void sim_declare_roles(const char* roles) {
  declared_roles = roles;
}

// What nvcc's generated code calls.
void** __cudaRegisterFatBinary(void* /*image*/) {
  void** handle = nullptr;
  give_handle(&handle);
  return handle;
}

void __cudaRegisterFunction(void** /*image*/, const char* function, char* /*on_device*/,
                            const char* name) {
  RegisteredKernels::all().add(function, name);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  std::tie(*grid, *block, *shared, *stream) =
      std::tuple(pushed.grid, pushed.block, pushed.shared_bytes, pushed.stream);
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch_registered(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return launch_registered(function, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void*, void**) {
  return launch_opaque(launch->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* result, const void* /*function*/) {
  *result = {};
  result->maxThreadsPerBlock = 1024;
  result->numRegs = 32;
  // The wheels have no code for 8.9, which runs that of 8.6. CUB refuses a version that it lacks.
  result->ptxVersion = result->binaryVersion = machine()->config().card == Card::kH100 ? 90 : 86;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, nullptr, 0, 0);
}

// What Triton and torch's run-time compiler call.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = new CUmod_st{read_cubin(static_cast<const char*>(image))};
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ostringstream image;
  if (!(image << std::ifstream(path, std::ios::binary).rdbuf())) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, image.str().c_str());
}

CUresult cuModuleUnload(CUmodule module) {
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = &module->kernels[name];
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction /*function*/) {
  *value = 0;
  if (name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (name == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* result, CUpointer_attribute name, CUdeviceptr address) {
  const void* pointer = reinterpret_cast<void*>(address);
  if (name != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (machine()->memory().find({pointer, 1}).space == Space::kUnknown) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *static_cast<CUdeviceptr*>(result) = address;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  return CUresult(launch_opaque(stream, kernel, arguments));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction kernel, void** arguments,
                          void**) {
  return CUresult(launch_opaque(launch->hStream, kernel, arguments));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace ebbtide::sim

EBBTIDE_SUCCEEDS(__cudaRegisterFatBinaryEnd)

EBBTIDE_SUCCEEDS(__cudaRegisterVar)
EBBTIDE_SUCCEEDS(__cudaUnregisterFatBinary)
EBBTIDE_SUCCEEDS(cudaFuncSetAttribute)
EBBTIDE_SUCCEEDS(cudaKernelSetAttributeForDevice)
EBBTIDE_SUCCEEDS(cuFuncSetAttribute)
EBBTIDE_SUCCEEDS(cuFuncSetCacheConfig)
EBBTIDE_SUCCEEDS(cuOccupancyMaxActiveClusters)
EBBTIDE_SUCCEEDS(cuTensorMapEncodeIm2col)
EBBTIDE_SUCCEEDS(cuTensorMapEncodeTiled)
