"""Which names a project or an operator can have.

A project's name serves as Python package, distribution, operator namespace and C++ namespace, so
it has to be free as all four. A refusal here replaces a page of compiler errors later.
"""

import ast
import ctypes
import ctypes.util
import keyword
import re
import sys

from opwright.new.project import Files

_CPP_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof union unsigned using virtual void volatile
    wchar_t while xor xor_eq
"""
# Namespaces in C++ and under torch.ops, and the attributes of torch.ops itself.
_PYTORCH = """
    at aten c10 c10d c10d_functional caffe2 coor cuda debug_mode_ops debugprims export flex_lib fsdp
    functorch higher_order import_module inductor inductor_prims load_library loaded_libraries mkl
    mkldnn mkldnn_prepacked onednn onnx prepacked prim prims profiler quantization quantized
    quantized_decomposed rngprims sparse static_runtime streams symm_mem torch torch_attn torchgen
"""
# Macros, types and namespaces that the compilers or their headers define.
CPP_GLOBALS = """
    BUFSIZ EOF FILE INFINITY NAN NULL blockDim blockIdx defined dim3 double2 errno float2 float4
    gridDim half half2 int2 int4 linux main max min nv offsetof std threadIdx timespec timeval tm
    uint ulong unix ushort va_list warpSize
"""
# What torch and a project's own build and tests need beside it.
_PACKAGES = """
    build cmake filelock fsspec iniconfig jinja2 markupsafe mpmath networkx ninja numpy nvidia
    opwright packaging pip pluggy py pygments pytest setuptools sympy triton typing_extensions wheel
"""
# Headers of the C library, the compilers and CUDA, which one of that name in csrc/ would replace.
_HEADERS = """
    alloca assert builtin_types complex cooperative_groups cpuid ctype cuda cuda_bf16 cuda_fp16
    cuda_fp8 cuda_runtime cuda_runtime_api device_types dlfcn driver_types endian errno fcntl
    features fenv immintrin inttypes libintl limits locale malloc math memory omp pthread sched
    semaphore setjmp signal stdarg stdatomic stdbool stddef stdint stdio stdlib string strings
    syscall time uchar unistd vector_functions vector_types wchar wctype
"""


def check_operator(name: str, template_package: str) -> None:
    """Raise a ValueError unless `name` can be a file, a Python function and a C++ function."""
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        problem = (
            "an operator's name has lower-case ASCII letters, digits and single _, starts with a "
            "letter and does not end with _"
        )
    elif len(name) > 64:
        problem = "it is longer than 64 characters"
    elif keyword.iskeyword(name):
        problem = "it is a Python keyword"
    elif name in _CPP_KEYWORDS.split():
        problem = "it is a C++ keyword"
    elif name == "name":
        problem = "PyTorch uses that attribute of every namespace under torch.ops"
    elif template_package in name:
        problem = "it holds the template's own name"
    else:
        return
    raise ValueError(f"cannot use the name {name!r}: {problem}.")


def is_system_header(stem: str) -> bool:
    return stem in _HEADERS.split()


def package_name(name: str, template: str, files: Files) -> str:
    """Return the package for the project `name`, or raise a ValueError that says what is wrong."""
    package = name.replace("-", "_")
    if problem := _misspelt(package):
        raise ValueError(f"cannot use the name {name!r}: {problem}.")
    if owner := _owner(package) or _use_in_template(package, f"extension_{template}", files):
        raise ValueError(f"cannot use the name {name!r}: it is {owner}. Try {name}-ops.")
    return package


def _misspelt(package: str) -> str | None:
    if not package:
        return "it is empty"
    if bad := re.search(r"[^A-Za-z0-9_]", package):
        hint = " (to choose the folder, use --dir)" if "/" in package or package == "." else ""
        return f"it has {bad[0]!r}, but only ASCII letters, digits, - and _ are allowed{hint}"
    if package[0].isdigit():
        return "it starts with a digit"
    if package != package.strip("_"):
        return "it starts or ends with - or _, which the name of a distribution may not"
    if "__" in package:
        return "it has two of - and _ in a row, and C++ reserves such names"
    if len(package) > 64:
        return "it is longer than 64 characters"
    return None


def _owner(package: str) -> str | None:
    if keyword.iskeyword(package):
        return "a Python keyword"
    if package in _CPP_KEYWORDS.split():
        return "a C++ keyword"
    if package.lower() in _PYTORCH.split():
        return "a name that PyTorch uses"
    if package in sys.stdlib_module_names:
        return "a module of Python's standard library"
    if package.lower() in _PACKAGES.split():
        return "a package that the project needs"
    if package in CPP_GLOBALS.split() or package.endswith("_t") or _in_c_library(package):
        return "a global name in C or C++, which a namespace cannot share"
    return None


def _in_c_library(name: str) -> bool:
    maths = ctypes.util.find_library("m")  # a look-up in it also searches the C library
    return maths is not None and hasattr(ctypes.CDLL(maths), name)


def _use_in_template(package: str, old: str, files: Files) -> str | None:
    """Find a module that would shadow the package, or a variable that would hide it."""
    if package == old:
        return None
    modules = [path for path in files if path.suffix == ".py"]
    for path in modules:
        # The project's folder and tests/ are on sys.path while it is built and tested.
        importable = path.relative_to("tests") if path.parts[0] == "tests" else path
        if package in (path.parts[0], importable.parts[0].removesuffix(".py")):
            return f"taken by the template's {path.as_posix()}"
    for path in modules:
        if {old, package} <= _variables(files[path]):
            return f"a variable in the template's {path.as_posix()}"
    return None


def _variables(source: bytes) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
