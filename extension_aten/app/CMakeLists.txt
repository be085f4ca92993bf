# Support file: `opwright update` replaces it, unless you have edited it.
# C++ programs that use the operators with no Python: one for each .cpp file in this folder.

cmake_minimum_required(VERSION 3.20)
project(extension_aten_app LANGUAGES CXX)

# Python is used only to find torch and this package. Set both variables to build without Python.
set(TORCH_FOLDER "" CACHE PATH "The torch that built the library: holds include/ and lib/")
set(EXTENSION_ATEN_FOLDER "" CACHE PATH "The folder that holds libextension_aten.so")

function(find_installed package variable)
  if(NOT ${variable})
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('${package}').origin)"
      OUTPUT_VARIABLE init OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
    if(failed)
      message(FATAL_ERROR "${package} is not installed for ${Python_EXECUTABLE}. "
                          "Install it, or choose another Python with -DPython_EXECUTABLE=...")
    endif()
    get_filename_component(folder "${init}" DIRECTORY)
    set(${variable} "${folder}" PARENT_SCOPE)
  endif()
endfunction()

find_installed(torch TORCH_FOLDER)
find_installed(extension_aten EXTENSION_ATEN_FOLDER)

# [link]
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  get_filename_component(program "${source}" NAME_WE)
  add_executable(${program} "${source}")
  target_compile_features(${program} PRIVATE cxx_std_20)
  target_compile_definitions(${program} PRIVATE AT_PER_OPERATOR_HEADERS)
  # Use plain paths: with a CUDA build of torch, find_package(Torch) demands a whole CUDA toolkit.
  target_include_directories(${program} SYSTEM PRIVATE "${TORCH_FOLDER}/include")
  target_link_directories(${program} PRIVATE "${TORCH_FOLDER}/lib" "${EXTENSION_ATEN_FOLDER}")
  target_link_libraries(${program} PRIVATE "${EXTENSION_ATEN_FOLDER}/libextension_aten.so")
  target_link_libraries(${program} PRIVATE torch torch_cpu c10)
  # Keep our library linked. The program uses none of its symbols, so the linker might drop it.
  target_link_options(${program} PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>")
endforeach()
# [/link]
