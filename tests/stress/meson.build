fuzz_target = declare_dependency(
  sources: files('fuzz.c', 'fuzz_arguments.c', 'fuzz_world.c'),
  include_directories: '../../capi',
  dependencies: [core, no_cuda_backend],
)

executable('fuzz_seeded', 'fuzz_seeded.c', dependencies: fuzz_target, link_language: 'c')

if '-fsanitize=fuzzer-no-link' in get_option('c_args')
  executable('fuzz', dependencies: fuzz_target, link_args: '-fsanitize=fuzzer')
endif
