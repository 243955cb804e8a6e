# What a user of the C API links with: kspy::kspy, or pkg-config's kspy.
set(wrapped --wrap=__cudaRegisterFatBinary,--wrap=__cudaRegisterFunction,--wrap=__cudaUnregisterFatBinary)

add_library(kspy_register STATIC static_runtime.cpp)
set_target_properties(kspy_register PROPERTIES EXPORT_NAME kspy CXX_VISIBILITY_PRESET hidden
                                               ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_link_libraries(kspy_register PUBLIC kspy_shim PRIVATE $<BUILD_INTERFACE:kspy_options>)
# The -u brings the wrappers in even if the kernels are in an archive that comes later.
set(wrap_flags ${wrapped},-u,__wrap___cudaRegisterFunction)
string(REPLACE "," "$<COMMA>" escaped_flags ${wrap_flags})
target_link_options(kspy_register INTERFACE $<HOST_LINK:LINKER:${escaped_flags}>)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(kspy-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(kspy.pc.in kspy.pc @ONLY)

install(TARGETS kspy_shim kspy_register EXPORT kspy LIBRARY DESTINATION lib ARCHIVE DESTINATION lib)
install(EXPORT kspy NAMESPACE kspy:: FILE kspy-config.cmake DESTINATION lib/cmake/kspy)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kspy-config-version.cmake DESTINATION lib/cmake/kspy)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kspy.pc DESTINATION lib/pkgconfig)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/kspy DESTINATION include)
