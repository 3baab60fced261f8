# pytest builds and runs these: see native/test_native.py and backends/test_emulation.py.
if host_machine.system() == 'linux'
  subdir('native/c')
  subdir('backends/emulation')
  subdir('stress')
endif

executable(
  'check_bounds',
  'native/proof/bounds.c',
  dependencies: [core, no_cuda_backend],
  link_language: 'c',
)
