# One source in every form that `kspy kernels` and `kspy show` read.
kspy_nvcc(programs/code/shown.fatbin shown.cu -fatbin -lineinfo -gencode arch=compute_80,code=[sm_80,compute_80]
          -gencode arch=compute_90a,code=sm_90a -gencode arch=compute_100f,code=sm_100f)
kspy_nvcc(programs/code/shown.cubin shown.cu -cubin -arch=sm_90 -lineinfo)
kspy_nvcc(programs/code/shown_debug.fatbin shown.cu -fatbin -G -gencode arch=compute_80,code=[sm_80,sm_100])
kspy_nvcc(programs/code/shown.ptx shown.cu -ptx -arch=sm_80)
# As PyTorch's wheels are built: compressed, with no PTX and no line table.
kspy_nvcc(programs/code/libshown.so shown.cu -shared -Xcompiler -fPIC -cudart none -Xfatbin -compress-all
          -gencode arch=compute_80,code=[sm_80,sm_90] -Xptxas --maxrregcount=40)
kspy_nvcc(programs/code/shown.o shown.cu -c -rdc=true -arch=sm_90)
