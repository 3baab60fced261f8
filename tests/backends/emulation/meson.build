# librift with the real CUDA sources compiled as C++, over a stand-in for the runtime.
fs = import('fs')

runner_sources = files('fibres.cpp', 'memory.cpp')

# A GPU faults on a misaligned access, where this CPU would not.
kernel_flags = [
  '-fsanitize=alignment,bounds',
  '-fsanitize-undefined-trap-on-error',
  '-Wno-unknown-pragmas',
]

cuda_as_cpp = []
foreach source : cuda_sources
  cuda_as_cpp += configure_file(
    input: 'cuda/as_cpp.cpp.in',
    output: fs.name(source) + '.cpp',
    configuration: {'name': fs.name(source)},
  )
endforeach

emulated_kernels = static_library(
  'emulated_kernels',
  cuda_as_cpp,
  cpp_args: kernel_flags,
  include_directories: [root, 'cuda'],
  gnu_symbol_visibility: 'hidden',
  override_options: ['optimization=1'],
  build_by_default: false,
)

shared_library(
  'rift_emulated',
  runner_sources,
  'cuda/runtime.cpp',
  include_directories: 'cuda',
  dependencies: core,
  link_args: '-Wl,--wrap=dlopen',
  link_whole: emulated_kernels,
  gnu_symbol_visibility: 'hidden',
  build_by_default: false,
)

# The same for Metal: its real host code and shader text, over a stand-in for Apple's libraries.
# An attribute becomes a default argument, so a kernel gets what its own declaration asks for.
shaders_as_cpp = custom_target(
  input: metal_shaders[0],
  output: 'shaders.hpp',
  command: ['sed', '-e', '/[[][[]/s/]]//g', '-e', 's/[[][[]/= bound::/g', '@INPUT@'],
  capture: true,
)

shared_library(
  'rift_emulated_metal',
  runner_sources,
  'metal/framework.cpp',
  'metal/objects.cpp',
  'metal/kernels.cpp',
  shaders_as_cpp,
  cpp_args: kernel_flags,
  include_directories: 'metal',
  dependencies: [portable_core, real_metal_backend, no_cuda_backend],
  link_args: '-Wl,--wrap=dlopen',
  override_options: ['cpp_rtti=true', 'optimization=2'],
  gnu_symbol_visibility: 'hidden',
  build_by_default: false,
)
