# The native kernels. building/backend.py chooses the compiler. Without a usable one this installs a note that says
# why, and succeeds.
cmake_minimum_required(VERSION 3.20)
project(onnx_fuser LANGUAGES NONE)

option(FUSER_CASES "Build the test driver, tests/kernels/cases.cpp, instead of the library" OFF)
option(FUSER_EMULATE_VNNI "Run the AVX-VNNI kernels through SIMDe, for testing" OFF)

function(skip_native reason)
  if(FUSER_CASES)
    message(FATAL_ERROR "${reason}")
  endif()
  message(WARNING "The native kernels are not built: ${reason}")
  file(WRITE "${PROJECT_BINARY_DIR}/not_built.txt" "${reason}; install GCC, Clang or PyPI's ziglang, and reinstall onnx-fuser\n")
  install(FILES "${PROJECT_BINARY_DIR}/not_built.txt" DESTINATION fuser/kernels)
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_native("no working C++ compiler was found at installation")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(CheckCXXSourceCompiles)
file(READ building/probe.cpp probe)
check_cxx_source_compiles("${probe}" FUSER_COMPILER_SUFFICES)
if(MSVC OR NOT FUSER_COMPILER_SUFFICES)
  skip_native("${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} lacks C++17 or GCC's vector extensions")
  return()
endif()

set(cpp "${PROJECT_SOURCE_DIR}/fuser/kernels/cpp")
file(GLOB sources CONFIGURE_DEPENDS "${cpp}/*.cpp" "${cpp}/core/*.cpp" "${cpp}/isa/portable.cpp")
file(GLOB operators CONFIGURE_DEPENDS "${cpp}/ort/*.cpp")

# The kinds of layer. A kind such as Norm is a name here and the folder layers/norm, which holds:
#   kernel.h       NormKernels, the table of its kernels
#   micro.h        norm_kernels(), which fills that table. Each instruction set compiles it
#   operator*.cpp  norm_operators(), its onnxruntime operators
#   other *.cpp    drivers, which share work out among threads and know nothing of onnxruntime
foreach(Kind Activation Attention Matmul Norm Rotary)
  string(TOLOWER ${Kind} kind)
  file(GLOB drivers CONFIGURE_DEPENDS "${cpp}/layers/${kind}/*.cpp")
  file(GLOB own_operators CONFIGURE_DEPENDS "${cpp}/layers/${kind}/operator*.cpp")
  list(REMOVE_ITEM drivers ${own_operators})
  list(APPEND sources ${drivers})
  list(APPEND operators ${own_operators})
  string(APPEND kernel_headers "#include \"layers/${kind}/kernel.h\"\n")
  string(APPEND micro_headers "#include \"layers/${kind}/micro.h\"\n")
  string(APPEND kinds " KIND(${Kind}, ${kind})")
endforeach()
file(CONFIGURE OUTPUT include/kinds.h CONTENT "${kernel_headers}#define FUSER_KINDS(KIND)${kinds}\n")
file(CONFIGURE OUTPUT include/kinds_micro.h CONTENT "${micro_headers}")

if(FUSER_CASES)
  file(GLOB cases CONFIGURE_DEPENDS tests/kernels/cases/*.cpp)
  add_executable(onnx_fuser ${sources} ${cases} tests/kernels/cases.cpp)
  target_include_directories(onnx_fuser PRIVATE tests/kernels/cases)
  set_target_properties(onnx_fuser PROPERTIES OUTPUT_NAME cases)
else()
  add_library(onnx_fuser SHARED ${sources} ${operators})
  set_target_properties(onnx_fuser PROPERTIES PREFIX lib CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    # See the end of ort/library.cpp, and exports.map.
    target_link_options(onnx_fuser PRIVATE -Wl,-z,nodelete -Wl,-z,defs -Wl,--gc-sections
                        "-Wl,--version-script=${cpp}/exports.map")
  endif()
  # The library is copied beside models, so it brings its C++ runtime. Zig's always is static, and macOS has one.
  if(NOT FUSER_ZIG AND NOT APPLE)
    set(CMAKE_REQUIRED_LINK_OPTIONS -static-libstdc++ -static-libgcc)
    check_cxx_source_compiles("${probe}" FUSER_STATIC_RUNTIME)
    if(FUSER_STATIC_RUNTIME)
      target_link_options(onnx_fuser PRIVATE ${CMAKE_REQUIRED_LINK_OPTIONS})
    else()
      message(WARNING "There is no static libstdc++, so the library will need this machine's shared one")
    endif()
    unset(CMAKE_REQUIRED_LINK_OPTIONS)
  endif()
  install(TARGETS onnx_fuser LIBRARY DESTINATION fuser/kernels RUNTIME DESTINATION fuser/kernels)
endif()

find_package(Threads REQUIRED)
target_link_libraries(onnx_fuser PRIVATE Threads::Threads)
target_include_directories(onnx_fuser PRIVATE "${cpp}" "${PROJECT_BINARY_DIR}/include")
# Kernels say where they fuse a multiply and an add, and their rounding relies on there being no others.
target_compile_options(onnx_fuser PRIVATE -Wall -Wextra -ffp-contract=off -fno-fast-math -fno-strict-aliasing)
if(FUSER_ZIG AND NOT APPLE)
  target_compile_options(onnx_fuser PRIVATE -fomit-frame-pointer) # as other compilers do
endif()

# Only isa/<name>.cpp gets an instruction set's flags; the table in core/isa.cpp decides at run time which to call.
function(add_instruction_set name header statement)
  string(TOUPPER "FUSER_HAS_${name}" available)
  string(TOUPPER "FUSER_${name}_KERNELS" kernels)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("#include <${header}>\nint main() { ${statement}; }" ${available})
  if(${available})
    target_sources(onnx_fuser PRIVATE "${cpp}/isa/${name}.cpp")
    set_source_files_properties("${cpp}/isa/${name}.cpp" PROPERTIES COMPILE_OPTIONS "${ARGN}")
    target_compile_definitions(onnx_fuser PRIVATE ${kernels}=${name}_kernels)
  else()
    target_compile_definitions(onnx_fuser PRIVATE ${kernels}=nullptr)
  endif()
endfunction()

set(avx2 -mavx2 -mfma -mf16c)
set(x86 "static_assert(sizeof(void*) == 8); volatile __m256i x{}; x =")
add_instruction_set(avx2 immintrin.h "${x86} _mm256_maddubs_epi16(x, x)" ${avx2})
if(FUSER_EMULATE_VNNI)
  target_compile_definitions(onnx_fuser PRIVATE FUSER_EMULATE_VNNI)
  add_instruction_set(avxvnni simde/x86/avx512/dpbusd.h "${x86} simde_mm256_dpbusd_epi32(x, x, x)" ${avx2})
else()
  add_instruction_set(avxvnni immintrin.h "${x86} _mm256_dpbusd_avx_epi32(x, x, x)" ${avx2} -mavxvnni)
endif()
add_instruction_set(avx512vnni immintrin.h "${x86} _mm256_dpbusd_epi32(x, x, x)" ${avx2} -mavx512vl -mavx512bw
                    -mavx512dq -mavx512vnni)
if(NOT FUSER_ZIG)
  set(neon -march=armv8.2-a+dotprod)
elseif(NOT APPLE) # Apple's processors all have it
  set(neon -mcpu=generic+v8_2a+dotprod)
endif()
add_instruction_set(neon arm_neon.h "volatile int32x4_t x{}; x = vdotq_s32(x, int8x16_t{}, int8x16_t{})" ${neon})
