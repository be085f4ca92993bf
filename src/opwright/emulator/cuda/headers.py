"""The headers that are written at build time: most only lead to one in include/."""

import functools
import re
from pathlib import Path

import torch

TORCH = Path(torch.__file__).resolve().parent
TORCHS = [TORCH / "include", TORCH / "include/torch/csrc/api/include"]

_ATEN = "#include <opwright/aten.h>\n"
_RUNTIME = "#include <cuda_runtime.h>\n"
_UNUSED = _RUNTIME + "using cublasHandle_t = struct cublasContext*;\n"
_CUB = """config version util_arch util_macro util_ptx util_type thread/thread_operators
    block/block_exchange block/block_load block/block_raking_layout block/block_reduce
    block/block_scan block/block_store warp/warp_reduce warp/warp_scan device/device_radix_sort
    device/device_reduce device/device_run_length_encode device/device_scan device/device_select
    device/device_segmented_radix_sort iterator/constant_input_iterator
    iterator/counting_input_iterator iterator/transform_input_iterator"""
_THRUST_ITERATORS = """advance device_ptr distance functional memory pair swap tuple version
    iterator/constant_iterator iterator/counting_iterator iterator/discard_iterator
    iterator/iterator_traits iterator/permutation_iterator iterator/reverse_iterator
    iterator/transform_iterator iterator/zip_iterator"""
# The last line has headers that people include and do not use. A use is refused by its name.
_THRUST = """binary_search copy count device_vector equal execution_policy extrema fill find
    for_each gather host_vector inner_product logical reduce remove replace reverse scan scatter
    sequence sort system/cuda/execution_policy tabulate transform transform_reduce unique
    adjacent_difference complex device_free device_malloc generate partition random system_error"""


def _files(pattern: str, names: str) -> str:
    return " ".join(map(pattern.format, names.split()))


_ALIASES = {
    _RUNTIME: "cuda.h cuda_runtime_api.h cuda_profiler_api.h device_launch_parameters.h "
    "device_functions.h device_atomic_functions.h driver_types.h builtin_types.h "
    "math_functions.h vector_types.h vector_functions.h",
    _ATEN: "c10/cuda/CUDAException.h c10/cuda/CUDAFunctions.h c10/cuda/CUDAGuard.h "
    "c10/cuda/CUDAMacros.h c10/cuda/CUDAStream.h c10/cuda/CUDACachingAllocator.h "
    "c10/cuda/CUDADeviceAssertion.h ATen/cuda/Exceptions.h",
    _ATEN + "#include <ATen/Context.h>\n#include <c10/util/Logging.h>\n": "ATen/cuda/CUDAContext.h "
    "ATen/cuda/CUDAContextLight.h ATen/cuda/CUDAUtils.h",
    _ATEN + "#include <ATen/ceil_div.h>\n#include <ATen/cuda/Atomic.cuh>\n": "ATen/cuda/"
    "CUDAApplyUtils.cuh",
    "#include <ATen/cuda/Atomic.cuh>\n": "torch/headeronly/cuda/Atomic.h",
    "#include <cuda_pipeline_primitives.h>\nnamespace nvcuda {}\n": "cuda_pipeline.h",
    "#include <cuda/functional>\n": "cuda/cmath",
    "#include <cub/cub.cuh>\n": _files("cub/{}.cuh", _CUB),
    "#include <thrust/iterators.h>\n": _files("thrust/{}.h", _THRUST_ITERATORS),
    "#include <thrust/algorithms.h>\n": _files("thrust/{}.h", _THRUST),
    "#include <ATen/cuda/CUDAGeneratorImpl.h>\n#include <ATen/cuda/detail/UnpackRaw.cuh>\n": "ATen/"
    "cuda/CUDAGraphsUtils.cuh",
    # People include these and do not use them. rewrite.py refuses a use.
    _UNUSED: "cublas.h cublas_v2.h cublasLt.h curand.h cudnn.h cufft.h cusparse.h",
}
_STANDARD = "array bit cassert cfloat climits cmath cstddef cstdint limits optional "
_STANDARD += "tuple type_traits utility"
_IN_CUDA_STD = "namespace cuda::std { using namespace ::std; }\n"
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
_WITHOUT_KERNELS = """#pragma push_macro("__global__")
#define __global__
#include_next <{}>
#pragma pop_macro("__global__")
"""
# torch's accessors of a tensor's memory, in the ATen API and in the stable one.
_ACCESSOR = re.compile(r"\b((const_|mutable_|)data_ptr\(\) const\s*)([;{])")
_TENSORS = {"ATen/core/TensorBase.h": "this", "torch/csrc/stable/tensor_struct.h": "get()"}


@functools.cache
def written() -> dict[str, str]:
    texts = {name: text for text, names in _ALIASES.items() for name in names.split()}
    for name in _STANDARD.split():
        texts[f"cuda/std/{name}"] = f"#include <{name}>\n{_IN_CUDA_STD}"
    texts |= {name: _HIDING.format(name) for name in _AS_HOST_CODE.split()}
    for name, tensor in _TENSORS.items():
        original = (TORCH / "include" / name).read_text("utf-8")
        texts[name] = _ACCESSOR.sub(functools.partial(_reporting, tensor), original)
    unpack = "ATen/cuda/detail/UnpackRaw.cuh"  # rewrite.py sees only the user's own kernels
    texts[unpack] = _WITHOUT_KERNELS.format(unpack)
    return texts


def _reporting(tensor: str, accessor: re.Match[str]) -> str:
    """Make it tell the runtime of the tensor. See include/opwright/tensors.h."""
    if accessor[3] == "{":
        return f"{accessor[0]} ::opwright::saw_tensor({tensor}, ::opwright_on_cpu);"
    if tensor != "this":
        return accessor[0]
    const = "const" if accessor[2] == "const_" else ""  # a typed one, whose own body is in libtorch
    return (
        f"{accessor[1]}{{ ::opwright::expect_dtype(scalar_type(), "
        "::c10::CppTypeToScalarType<::std::remove_const_t<T>>::value); "
        f"return static_cast<{const} T*>({const or 'mutable'}_data_ptr()); }}"
    )
