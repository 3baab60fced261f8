c_tests = declare_dependency(
  sources: files(
    'check.c',
    'model.c',
    'test_adafactor.c',
    'test_allocation.c',
    'test_arguments.c',
    'test_bound_state.c',
    'test_evaluate.c',
    'test_explanations.c',
    'test_formats.c',
    'test_full_values.c',
    'test_guard.c',
    'test_losses.c',
    'test_muon.c',
    'test_phases.c',
    'test_queued.c',
    'test_resume.c',
    'test_rules.c',
    'test_sparse.c',
    'test_state.c',
    'test_step.c',
    'test_surroundings.c',
    'test_threads.c',
    'test_together.c',
    'test_vectors.c',
    'vectors.c',
  ),
  include_directories: '../../../capi',
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc',
)

# Linked with the library's objects, not librift itself, so that --wrap sees its allocations.
executable('c_tests', dependencies: [c_tests, core, no_cuda_backend], link_language: 'c')

# The same callers, over a library in which every struct with a struct_size has since grown.
later_header = custom_target(
  input: header,
  output: 'later_rift.h',
  command: ['sed', '/uint64_t struct_size;/,/^}/ s/^}/uint64_t later[3]; }/', '@INPUT@'],
  capture: true,
)
later_library = static_library(
  'later_rift',
  later_header,
  c_args: ['-D_GNU_SOURCE=', '-include', later_header.full_path()], # a file's own would come late
  dependencies: [core, no_cuda_backend],
)
executable(
  'c_tests_over_later',
  dependencies: [c_tests, system_dependencies],
  link_with: later_library,
  link_language: 'c',
)
