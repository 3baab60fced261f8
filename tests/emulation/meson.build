# librift with the real CUDA sources compiled as C++, over a stand-in for the runtime.
fs = import('fs')

runner_sources = files('fibres.cpp', 'memory.cpp')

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
  # A GPU faults on a misaligned access, where this CPU would not.
  cpp_args: [
    '-fsanitize=alignment,bounds',
    '-fsanitize-undefined-trap-on-error',
    '-Wno-unknown-pragmas',
  ],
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
  link_whole: emulated_kernels,
  gnu_symbol_visibility: 'hidden',
  build_by_default: false,
)
