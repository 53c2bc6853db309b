# A toolchain file for Zig's Clang. FUSER_ZIG is the program, and FUSER_ZIG_TARGET the system to build for.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FUSER_ZIG FUSER_ZIG_TARGET)
# Given a target, Zig builds for that architecture's plainest processor, and not for this one.
set(CMAKE_CXX_COMPILER "${FUSER_ZIG}" c++ -target "${FUSER_ZIG_TARGET}")

# Zig compiles its C++ runtime anew for each set of flags that it links with, which takes a minute. So CMake's probes
# get the library's flags, and those for the instruction sets are answered here.
set(CMAKE_CXX_FLAGS_INIT "-O3 -g0")
if(NOT CMAKE_SYSTEM_NAME STREQUAL Windows) # there, the runtime's debugging information is a file apart
  string(APPEND CMAKE_CXX_FLAGS_INIT " -s")
endif()
set(CMAKE_TRY_COMPILE_CONFIGURATION Release)
string(COMPARE EQUAL "${CMAKE_SYSTEM_PROCESSOR}" x86_64 is_x86)
foreach(name AVX2 AVXVNNI AVX512VNNI)
  set(FUSER_HAS_${name} ${is_x86})
endforeach()
string(COMPARE NOTEQUAL "${CMAKE_SYSTEM_PROCESSOR}" x86_64 FUSER_HAS_NEON)

set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_SKIP_RPATH ON)
# CMake insists on finding these tools, though nothing here needs them. The host's must not touch the library.
foreach(tool RC_COMPILER INSTALL_NAME_TOOL)
  set(CMAKE_${tool} "${FUSER_ZIG}" CACHE FILEPATH "")
endforeach()
set(CMAKE_STRIP "" CACHE FILEPATH "")
