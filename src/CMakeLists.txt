add_subdirectory(shim)

add_library(kspy_sanitize INTERFACE)
if(KSPY_SANITIZE)
  target_compile_options(kspy_sanitize INTERFACE -fsanitize=${KSPY_SANITIZE} -fno-sanitize-recover=all -g1)
  target_link_options(kspy_sanitize INTERFACE -fsanitize=${KSPY_SANITIZE})
endif()

# One library for each folder, or for a list of them, with the last one's name. It may use only the ones that it names.
function(kspy_folder folders)
  list(GET folders -1 name)
  list(TRANSFORM folders APPEND /*.cpp)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folders})
  add_library(kspy_${name} STATIC ${sources})
  target_link_libraries(kspy_${name} PUBLIC kspy_options kspy_sanitize ${ARGN})
  # Most of a file's compile time goes to its headers' templates, so a library is one unit.
  set_target_properties(kspy_${name} PROPERTIES UNITY_BUILD ${KSPY_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    set(group ${name})
    if(KSPY_SMALL_UNITS)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

kspy_folder(base fmt::fmt spdlog::spdlog Threads::Threads)
kspy_folder(wire Threads::Threads)
kspy_folder(binary kspy_base PkgConfig::zstd PkgConfig::lz4 PkgConfig::pcre2 PkgConfig::dw ${KSPY_IBERTY})
kspy_folder(decode kspy_binary nlohmann_json::nlohmann_json)
kspy_folder(log kspy_base PkgConfig::pcre2 PkgConfig::zstd PkgConfig::xxhash)
kspy_folder(record kspy_decode kspy_log simdjson::simdjson)
kspy_folder(check kspy_record)
# These three have nearly the same headers.
kspy_folder("collect;watch;launcher" kspy_wire kspy_check kspy_cuda_headers ${CMAKE_DL_LIBS})
kspy_folder(analyze kspy_check)
kspy_folder(replay kspy_record kspy_cuda_headers ${CMAKE_DL_LIBS})

# The library and the collector compare this in their handshake.
file(GLOB wire_files CONFIGURE_DEPENDS wire/*.h wire/*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${wire_files})
foreach(wire_file IN LISTS wire_files)
  file(READ ${wire_file} text)
  string(SHA256 wire_hash "${wire_hash}${text}")
endforeach()
string(SUBSTRING ${wire_hash} 0 8 wire_hash)
file(CONFIGURE OUTPUT generated/wire_hash.h CONTENT "constexpr unsigned kWireHash = 0x${wire_hash};\n")
target_include_directories(kspy_wire PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# The built-in layouts, one file for each library. Where two match a type, the earlier one wins.
foreach(library std pytorch attention cupy)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS decode/layouts/${library}.json)
  file(READ decode/layouts/${library}.json text)
  string(APPEND layouts "R\"json(${text})json\",\n")
endforeach()
file(CONFIGURE OUTPUT generated/built_in_layouts.inc CONTENT "@layouts@" @ONLY)
target_include_directories(kspy_decode PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
# nlohmann/json is slow to optimise, and this file's code runs once.
set_source_files_properties(decode/layouts.cpp PROPERTIES COMPILE_OPTIONS -Og)

# The files that `kspy replay --with` and `kspy extract` write out, as string literals.
foreach(path edit/compile_triton.py extract/reproducer.h extract/run.sh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS replay/${path})
  file(READ replay/${path} text)
  cmake_path(GET path FILENAME name)
  file(CONFIGURE OUTPUT generated/${name}.inc CONTENT "R\"text(@text@)text\"\n" @ONLY)
endforeach()
target_include_directories(kspy_replay PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(kspy ${cli_sources})
target_link_libraries(kspy PRIVATE kspy_launcher kspy_analyze kspy_replay CLI11::CLI11)
# A sanitized build can take the library from the plain one.
if(NOT KSPY_SANITIZE)
  add_dependencies(kspy kspy_shim)
endif()
# CLI11 is slow to compile, so it is compiled once.
set_target_properties(kspy PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 INSTALL_RPATH $ORIGIN/../lib/kspy)
target_compile_options(kspy PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O1>)

install(TARGETS kspy RUNTIME DESTINATION bin)
# As a plain run path, which comes before LD_LIBRARY_PATH and also serves the libraries' own dependencies.
target_link_options(kspy PRIVATE LINKER:--disable-new-dtags)
install(CODE "set(program \"$<TARGET_FILE:kspy>\")")
install(SCRIPT ${PROJECT_SOURCE_DIR}/scripts/carry_libraries.cmake)

# The program describes itself, so these know every option.
function(kspy_generate file)
  cmake_path(GET file PARENT_PATH folder)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  add_custom_command(TARGET kspy POST_BUILD COMMAND kspy ${ARGN} > ${PROJECT_BINARY_DIR}/${file} VERBATIM)
  install(FILES ${PROJECT_BINARY_DIR}/${file} DESTINATION ${folder})
endfunction()
kspy_generate(share/man/man1/kspy.1 man-page)
kspy_generate(share/bash-completion/completions/kspy completion bash)
kspy_generate(share/zsh/site-functions/_kspy completion zsh)

# pip puts the module in site-packages instead.
if(NOT SKBUILD)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/python)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/python/kspy ${PROJECT_BINARY_DIR}/lib/python/kspy SYMBOLIC)
  install(DIRECTORY python/kspy DESTINATION lib/python PATTERN __pycache__ EXCLUDE)
endif()
