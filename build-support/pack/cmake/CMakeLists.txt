# Compiles kernel variants. The build script writes KERNEL_LIST, with one add_kernel call per variant and architecture.
cmake_minimum_required(VERSION 3.18)
project(fbgemm_kernels LANGUAGES NONE)

set(IMAGES "")

# The floating-point options equal those of the run-time compilers, so that both give the same results.
macro(add_kernel source architecture image)
  if("${architecture}" MATCHES "^sm_(.*)")
    set(capability "${CMAKE_MATCH_1}")
    find_program(NVCC NAMES $ENV{CUDACXX} nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
    if(NOT NVCC)
      message(FATAL_ERROR "The aot feature needs nvcc for ${architecture}: put it on PATH or set CUDACXX.")
    endif()
    set(compile "${NVCC}" -cubin --fmad=false "-gencode=arch=compute_${capability},code=sm_${capability}")
  else()
    find_program(HIP_CLANG NAMES $ENV{HIPCXX} amdclang++ clang++ clang PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin llvm/bin)
    if(NOT HIP_CLANG)
      message(FATAL_ERROR "The aot feature needs ROCm's compiler or clang 19 for ${architecture}: put it on PATH or set HIPCXX.")
    endif()
    # clang looks for its linker on PATH.
    get_filename_component(beside "${HIP_CLANG}" DIRECTORY)
    set(compile "${CMAKE_COMMAND}" -E env "PATH=${beside}:$ENV{PATH}" "${HIP_CLANG}" -x hip "--offload-arch=${architecture}" --offload-device-only --no-gpu-bundle-output
        -nogpuinc -nogpulib -ffp-contract=off)
  endif()
  add_custom_command(
    OUTPUT "${image}"
    COMMAND ${compile} -std=c++17 -O3 "${source}" -o "${image}"
    DEPENDS "${source}"
    VERBATIM)
  list(APPEND IMAGES "${image}")
endmacro()

include("${KERNEL_LIST}")
add_custom_target(kernels DEPENDS ${IMAGES})
