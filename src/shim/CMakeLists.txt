# What the C API needs of src/binary, compiled again: the library takes no sanitizer and no shared dependency.
set(readers cubin image kernel_name label ptx)
list(TRANSFORM readers REPLACE ".+" "../binary/\\0.cpp")

add_library(kspy_shim_readers OBJECT api/description.cpp ${readers})
target_include_directories(kspy_shim_readers PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(kspy_shim_readers SYSTEM PRIVATE ${lz4_INCLUDE_DIRS} ${zstd_INCLUDE_DIRS})

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
list(FILTER sources EXCLUDE REGEX "/(api/description|package/static_runtime).cpp$")
list(APPEND sources ../wire/handshake.cpp ../wire/ring.cpp ../wire/ring_writer.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  # So that a launch's lookups and marks are inlined into its hook.
  string(REGEX REPLACE "state|probes" hooks group ${group})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
# The readers are linked last, so that where both have a template's code, the hooks get their own.
add_library(kspy_shim SHARED ${sources} $<TARGET_OBJECTS:kspy_shim_readers>)

foreach(target kspy_shim kspy_shim_readers)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
                                             UNITY_BUILD ${KSPY_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${target} PRIVATE kspy_options kspy_cuda_headers)
  # The initial-exec model keeps thread-local state from ever allocating.
  target_compile_options(${target} PRIVATE -ftls-model=initial-exec -mprfchw -ffunction-sections -fdata-sections)
  # With its generic tuning, GCC clears a launch's structs with `rep stos`, which is slow to start.
  target_compile_options(${target} PRIVATE -mtune=skylake -fno-plt)
endforeach()
set_target_properties(kspy_shim PROPERTIES OUTPUT_NAME kspy EXPORT_NAME library UNITY_BUILD_MODE GROUP
                                           LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map INSTALL_RPATH "")
target_include_directories(kspy_shim PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
                           PRIVATE ${PROJECT_BINARY_DIR}/src/generated)
target_link_libraries(kspy_shim PRIVATE Threads::Threads ${CMAKE_DL_LIBS} ${KSPY_ZSTD} ${KSPY_LZ4} ${KSPY_IBERTY})
# Without exceptions, a thread's cancellation unwinds through the hooks with no help from our private runtime.
target_compile_options(kspy_shim PRIVATE -fno-exceptions -fno-rtti)
# Link-time optimisation, which distributions turn on, would drop the exports of hooks/table.cpp.
target_compile_options(kspy_shim PRIVATE -fno-lto)
target_link_options(
  kspy_shim PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--gc-sections,-z,defs,-z,nodelete,-z,now)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS probes/scan.ptx)
file(READ probes/scan.ptx ptx)
file(CONFIGURE OUTPUT ../generated/scan_ptx.inc CONTENT "R\"ptx(@ptx@)ptx\"\n" @ONLY)

add_subdirectory(package)
