# Included into llama.cpp's own project. A fused multiply-add changes the quantized bytes, and compilers fuse wherever
# the CPU can.

cmake_language(DEFER CALL target_compile_options ggml-base PRIVATE -ffp-contract=off)
