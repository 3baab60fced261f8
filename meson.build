project(
  'rift',
  ['c', 'cpp'],
  version: '0.2.0',
  meson_version: '>=1.3',
  default_options: [
    'buildtype=release',
    'b_ndebug=true',
    'warning_level=2',
    'c_std=gnu11',
    'cpp_std=c++20',
    'cpp_eh=none',
    'cpp_rtti=false',
  ],
)

cc = meson.get_compiler('c')
root = include_directories('.')

# Results must not depend on what a compiler chooses to fuse.
add_project_arguments('-ffp-contract=off', language: ['c', 'cpp'])
# gcc would clear each span with `rep stos`, which takes longer than stepping a small tensor.
quick_clearing = '-mmemset-strategy=vector_loop:256:noalign,libcall:-1:noalign'
foreach language : ['c', 'cpp']
  compiler = meson.get_compiler(language)
  add_project_arguments(compiler.get_supported_arguments(quick_clearing), language: language)
endforeach
# Some frames are larger than a guard page, and must not step over it when a stack runs out.
stack_probes = cc.get_supported_arguments('-fstack-clash-protection')
add_project_arguments(stack_probes, language: ['c', 'cpp'])
add_project_arguments('-DRT_VERSION="@0@"'.format(meson.project_version()), language: 'c')

# A parent project's debug build would leave the loops unvectorised.
always_optimised = meson.is_subproject() ? ['optimization=3'] : []

system_dependencies = [
  dependency('threads'),
  dependency('dl'),
  cc.find_library('m', required: false),
]

subdir('kernels')
subdir('capi')

if get_option('python')
  subdir('bindings/python')
endif
if meson.is_subproject()
  # A copy, since capi/ on a parent's include path would hide headers such as <error.h>.
  rift_dep = declare_dependency(link_with: librift, sources: import('fs').copyfile(header))
  meson.override_dependency('rift', rift_dep)
endif
if get_option('tests')
  subdir('tests')
endif

summary({'CUDA': has_cuda, 'Metal': has_metal, 'OpenMP': has_openmp}, bool_yn: true)
