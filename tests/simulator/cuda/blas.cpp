// cuBLAS and cuBLASLt. A product is one launch, and the operator around it has its sizes.
#include <atomic>

#include "simulator/cuda/launches.h"

#define EBBTIDE_LAUNCHES(name)                 \
  extern "C" int launches_##name() asm(#name); \
  int launches_##name() { return ebbtide::sim::launch_opaque(nullptr); }

// torch keys its workspaces by handle, so each must differ.
#define EBBTIDE_CREATES(name)                              \
  extern "C" int creates_##name(void** handle) asm(#name); \
  int creates_##name(void** handle) {                      \
    static std::atomic<uintptr_t> last = 0;                \
    *handle = reinterpret_cast<void*>(++last);             \
    return 0;                                              \
  }

#define EBBTIDE_LAUNCHES_IN_EACH_TYPE(name) \
  EBBTIDE_LAUNCHES(cublasS##name)           \
  EBBTIDE_LAUNCHES(cublasD##name)           \
  EBBTIDE_LAUNCHES(cublasC##name)           \
  EBBTIDE_LAUNCHES(cublasZ##name)

EBBTIDE_LAUNCHES_IN_EACH_TYPE(gemm_v2)
EBBTIDE_LAUNCHES_IN_EACH_TYPE(gemmStridedBatched)
EBBTIDE_LAUNCHES_IN_EACH_TYPE(gemv_v2)
EBBTIDE_LAUNCHES(cublasDdot_v2)
EBBTIDE_LAUNCHES(cublasDotEx)
EBBTIDE_LAUNCHES(cublasGemmEx)
EBBTIDE_LAUNCHES(cublasGemmStridedBatchedEx)
EBBTIDE_LAUNCHES(cublasLtMatmul)
EBBTIDE_LAUNCHES(cublasSdot_v2)
EBBTIDE_LAUNCHES(cublasSgemmEx)

EBBTIDE_CREATES(cublasCreate_v2)
EBBTIDE_CREATES(cublasLtMatmulDescCreate)
EBBTIDE_CREATES(cublasLtMatmulPreferenceCreate)
EBBTIDE_CREATES(cublasLtMatrixLayoutCreate)

EBBTIDE_SUCCEEDS(cublasDestroy_v2)
EBBTIDE_SUCCEEDS(cublasGetMathMode)
EBBTIDE_SUCCEEDS(cublasGetPointerMode_v2)
EBBTIDE_SUCCEEDS(cublasLtMatmulDescDestroy)
EBBTIDE_SUCCEEDS(cublasLtMatmulDescSetAttribute)
EBBTIDE_SUCCEEDS(cublasLtMatmulPreferenceDestroy)
EBBTIDE_SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
EBBTIDE_SUCCEEDS(cublasLtMatrixLayoutDestroy)
EBBTIDE_SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
EBBTIDE_SUCCEEDS(cublasSetMathMode)
EBBTIDE_SUCCEEDS(cublasSetPointerMode_v2)
EBBTIDE_SUCCEEDS(cublasSetSmCountTarget)
EBBTIDE_SUCCEEDS(cublasSetStream_v2)
EBBTIDE_SUCCEEDS(cublasSetWorkspace_v2)

// Finds one algorithm, which needs no workspace. torch has zeroed the result.
extern "C" int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                              void* /*results*/, int* found) {
  *found = 1;
  return 0;
}
