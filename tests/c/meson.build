# Linked with the library's objects, not librift itself, so that --wrap sees its allocations.
executable(
  'c_tests',
  'check.c',
  'model.c',
  'test_allocation.c',
  'test_arguments.c',
  'test_bound_state.c',
  'test_formats.c',
  'test_losses.c',
  'test_phases.c',
  'test_state.c',
  'test_step.c',
  'test_surroundings.c',
  include_directories: '../../capi',
  dependencies: [core, no_cuda_backend],
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc',
  link_language: 'c',
)
