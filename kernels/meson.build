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
cpu_flags = []
foreach name, flags : instruction_sets
  if name != 'baseline' and name not in get_option('instruction_sets')
    continue
  endif
  cpu_flags += '-DRT_HAS_' + name.to_upper()
  cpu_loops += static_library(
    'loops_' + name,
    'cpu/loops.cpp',
    'cpu/loss_loops.cpp',
    'cpu/matrix_loops.cpp',
    'cpu/reduction_loops.cpp',
    cpp_args: flags + [
      '-DRT_RUN_TILES=rt_run_tiles_' + name,
      '-DRT_RUN_LOSS_TILES=rt_run_loss_tiles_' + name,
      '-DRT_RUN_MATRIX_PARTS=rt_run_matrix_parts_' + name,
      '-DRT_RUN_REDUCTION_TILES=rt_run_reduction_tiles_' + name,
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
    'rules/make_table.cpp',
    cpp_args: '-fno-math-errno',
    include_directories: root,
    gnu_symbol_visibility: 'hidden',
    override_options: always_optimised,
  ),
)

# The runtime is looked up when the library runs, so a build needs none. macOS has libdispatch.
has_openmp = get_option('openmp').disable_auto_if(host_machine.system() == 'darwin').allowed()

cpu_backend = declare_dependency(
  sources: files(
    'cpu/backend.c',
    'cpu/isa.c',
    'cpu/loss.c',
    'cpu/parallel.c',
    'cpu/reductions.c',
    'cpu/team.c',
    'forks.c',
  ),
  link_whole: cpu_loops,
  compile_args: cpu_flags + (has_openmp ? [] : ['-DRT_NO_OPENMP']),
)

cuda_rule_sources = files('cuda/apply.cu', 'cuda/clerk.cu', 'cuda/reductions.cu')
cuda_other_sources = files(
  'cuda/backend.cu',
  'cuda/loss.cu',
  'cuda/matrices.cu',
  'cuda/measure.cu',
  'cuda/post.cu',
)
cuda_sources = cuda_rule_sources + cuda_other_sources
no_cuda_backend = declare_dependency(sources: files('cuda/absent.c'))
cuda_backend = no_cuda_backend

# Under `auto`, a toolkit that cannot build the backend gives a warning and a library without it.
has_cuda = add_languages('cuda', required: get_option('cuda'), native: false)
if has_cuda
  nvcc = meson.get_compiler('cuda')
  # The static runtime lets the library load where there is no driver.
  cuda_runtime = dependency('cuda', modules: ['cudart_static'], static: true, required: false)
  # Always built. Its PTX serves any card that has no machine code; cuda/devices.hpp relies on this.
  cuda_flags = [
    '-gencode=arch=compute_75,code=compute_75',
    '-gencode=arch=compute_75,code=sm_75',
    '-std=c++20',
    '--fmad=false',
    '-Xcompiler=-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics',
  ]
  cuda_problem = ''
  if nvcc.version().version_compare('<12.0')
    cuda_problem = 'it is version @0@, and 12.0 or later is needed'.format(nvcc.version())
  elif not cuda_runtime.found()
    cuda_problem = 'its libcudart_static was not found; set CUDA_PATH to the toolkit'
  elif not nvcc.compiles(
    files('cuda/measure.cu'),
    args: cuda_flags,
    include_directories: root,
    name: 'the smallest kernel',
  )
    cuda_problem = 'it fails on kernels/cuda/measure.cu; meson-log.txt has its errors'
  endif
  if cuda_problem != ''
    cuda_problem = 'nvcc cannot build the CUDA backend: ' + cuda_problem
    assert(not get_option('cuda').enabled(), cuda_problem)
    warning(cuda_problem)
    has_cuda = false
  endif
endif
if has_cuda
  known = run_command(nvcc.cmd_array(), '--list-gpu-code', check: true).stdout().split()
  # The rules are most of the code, and use nothing newer than sm_75. So they go through nvcc's front
  # end once, and all their machine code is made from that one PTX.
  rule_targets = []
  other_targets = []
  foreach architecture : get_option('gpu_architectures')
    if 'sm_' + architecture in known and architecture.to_int() > 75
      rule_targets += '-gencode=arch=compute_75,code=sm_@0@'.format(architecture)
      other_targets += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
    endif
  endforeach
  cuda_flags += ['--threads=0', '-Xfatbin=-compress-all']
  cuda_kernels = [
    static_library(
      'cuda_rules',
      cuda_rule_sources,
      cuda_args: cuda_flags + rule_targets,
      include_directories: root,
    ),
    static_library(
      'cuda_kernels',
      cuda_other_sources,
      cuda_args: cuda_flags + other_targets,
      include_directories: root,
    ),
  ]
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
)

has_metal = get_option('metal').disable_auto_if(host_machine.system() != 'darwin').allowed()
metal_backend = has_metal ? real_metal_backend : declare_dependency(sources: 'metal/absent.c')
