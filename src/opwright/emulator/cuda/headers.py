"""The headers that only lead to one in include/, and so are written at build time."""

_ATEN = "#include <opwright/aten.h>\n"
_RUNTIME = "#include <cuda_runtime.h>\n"
_UNUSED = _RUNTIME + "namespace nvcuda {}\nusing cublasHandle_t = struct cublasContext*;\n"
_ALIASES = {
    _RUNTIME: "cuda.h cuda_runtime_api.h cuda_profiler_api.h device_launch_parameters.h "
    "device_functions.h device_atomic_functions.h driver_types.h builtin_types.h "
    "math_functions.h vector_types.h vector_functions.h",
    _ATEN: "c10/cuda/CUDAException.h c10/cuda/CUDAFunctions.h c10/cuda/CUDAGuard.h "
    "c10/cuda/CUDAMacros.h c10/cuda/CUDAStream.h c10/cuda/CUDACachingAllocator.h "
    "c10/cuda/CUDADeviceAssertion.h ATen/cuda/Exceptions.h",
    _ATEN + "#include <ATen/Context.h>\n": "ATen/cuda/CUDAContext.h ATen/cuda/CUDAContextLight.h "
    "ATen/cuda/CUDAUtils.h",
    _ATEN + "#include <ATen/ceil_div.h>\n#include <ATen/cuda/Atomic.cuh>\n": "ATen/cuda/"
    "CUDAApplyUtils.cuh",
    "#include <ATen/cuda/Atomic.cuh>\n": "torch/headeronly/cuda/Atomic.h",
    "#include <cub/cub.cuh>\n": "cub/block/block_reduce.cuh cub/block/block_scan.cuh "
    "cub/warp/warp_reduce.cuh cub/warp/warp_scan.cuh cub/util_type.cuh cub/version.cuh "
    "cub/thread/thread_operators.cuh",
    # People include these and do not use them. rewrite.py refuses a use.
    _UNUSED: "mma.h cublas.h cublas_v2.h cublasLt.h curand.h "
    "curand_kernel.h cudnn.h cufft.h cusparse.h cuda_pipeline.h",
}
# These would need Thrust, or would abort, if they knew that they are compiled as CUDA.
_AS_HOST_CODE = "c10/util/TypeIndex.h c10/util/complex.h torch/headeronly/util/complex.h"
_HIDING = """#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#pragma push_macro("__CUDACC__")
#pragma push_macro("__CUDA_ARCH__")
#undef __CUDACC__
#undef __CUDA_ARCH__
#include_next <{}>
#pragma pop_macro("__CUDA_ARCH__")
#pragma pop_macro("__CUDACC__")
"""

HEADERS = {name: text for text, names in _ALIASES.items() for name in names.split()}
HEADERS |= {
    f"cuda/std/{name}": f"#include <{name}>\nnamespace cuda::std {{ using namespace ::std; }}\n"
    for name in ("array", "cmath", "cstdint", "limits", "tuple", "type_traits", "utility")
}
HEADERS |= {name: _HIDING.format(name) for name in _AS_HOST_CODE.split()}
