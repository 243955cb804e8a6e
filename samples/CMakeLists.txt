kspy_nvcc(samples/axpy axpy.cu ${shared_runtime})

get_directory_property(wrap_flags DIRECTORY ../src/shim/package DEFINITION wrap_flags)
kspy_nvcc(samples/remote_launch remote_launch.cu -I${PROJECT_SOURCE_DIR}/include -L${PROJECT_BINARY_DIR}/lib
          -lkspy_register -lkspy -Xlinker ${wrap_flags},-rpath,${PROJECT_BINARY_DIR}/lib)
add_dependencies(samples_remote_launch kspy_register)
