instruction_sets = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': ['-mavx2', '-mfma'],
    'avx512': [
      '-mfma',
      '-mavx512f',
      '-mavx512vl',
      '-mavx512dq',
      '-mavx512bw',
      '-mprefer-vector-width=512',
    ],
  }
endif

cpu_loops = []
foreach name, flags : instruction_sets
  cpu_loops += static_library(
    'loops_' + name,
    'cpu/loops.cpp',
    'cpu/loss_loops.cpp',
    cpp_args: flags + [
      '-DRT_RUN_TILES=rt_run_tiles_' + name,
      '-DRT_RUN_LOSS_TILES=rt_run_loss_tiles_' + name,
      '-fopenmp-simd',
      '-fno-math-errno',
      '-fno-trapping-math',
    ],
    include_directories: root,
    gnu_symbol_visibility: 'hidden',
    override_options: always_optimised,
  )
endforeach

rule_table = declare_dependency(
  link_whole: static_library(
    'rule_table',
    'rules/table.cpp',
    cpp_args: '-fno-math-errno',
    include_directories: root,
    gnu_symbol_visibility: 'hidden',
    override_options: always_optimised,
  ),
)

# macOS has libdispatch, and no OpenMP runtime of its own.
openmp = dependency(
  'openmp',
  language: 'c',
  required: get_option('openmp').disable_auto_if(host_machine.system() == 'darwin'),
)

cpu_backend = declare_dependency(
  sources: files('cpu/backend.c', 'cpu/isa.c', 'cpu/loss.c', 'cpu/parallel.c', 'forks.c'),
  link_whole: cpu_loops,
  dependencies: openmp,
)

cuda_sources = files('cuda/apply.cu', 'cuda/backend.cu', 'cuda/loss.cu', 'cuda/measure.cu')
no_cuda_backend = declare_dependency(sources: files('cuda/absent.c'))
cuda_backend = no_cuda_backend

has_cuda = add_languages('cuda', required: get_option('cuda'), native: false)
if has_cuda
  # The static runtime lets the library load where there is no driver.
  cuda_runtime = dependency(
    'cuda',
    modules: ['cudart_static'],
    static: true,
    required: get_option('cuda'),
  )
  has_cuda = cuda_runtime.found()
endif
if has_cuda
  nvcc = meson.get_compiler('cuda').cmd_array()
  known = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  cuda_flags = ['-gencode=arch=compute_75,code=compute_75']
  foreach architecture : get_option('gpu_architectures')
    if 'sm_' + architecture in known
      cuda_flags += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
    endif
  endforeach
  cuda_kernels = static_library(
    'cuda_kernels',
    cuda_sources,
    cuda_args: cuda_flags + [
      '-std=c++20',
      '--fmad=false',
      '--threads=0',
      '-Xcompiler=-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics',
    ],
    include_directories: root,
  )
  cuda_backend = declare_dependency(link_whole: cuda_kernels, dependencies: cuda_runtime)
endif

# Metal is loaded, and the shaders compiled, at run time, so this builds with no Apple SDK.
metal_shaders = custom_target(
  input: 'metal/shaders.metal',
  output: ['embedded.metal', 'embedded.c'],
  depfile: 'embedded.d',
  command: [find_program('metal/embed.py'), '@INPUT@', '@OUTPUT@', '@DEPFILE@'],
)
real_metal_backend = declare_dependency(
  sources: [
    files(
      'metal/apple.c',
      'metal/backend.c',
      'metal/batch.c',
      'metal/buffers.c',
      'metal/self_check.c',
    ),
    metal_shaders[1],
  ],
  dependencies: dependency('dl'),
)

has_metal = get_option('metal').disable_auto_if(host_machine.system() != 'darwin').allowed()
metal_backend = has_metal ? real_metal_backend : declare_dependency(sources: 'metal/absent.c')
