header = files('rift.h')

# All of the library but the GPU backends, which the tests also supply in emulation.
portable_core = declare_dependency(
  sources: files(
    'arrays.c',
    'binding.c',
    'error.c',
    'fields.c',
    'gradients.c',
    'loss_call.c',
    'losses.c',
    'metal.c',
    'norm.c',
    'optimizer.c',
    'options.c',
    'parameters.c',
    'phases.c',
    'plan.c',
    'proof.c',
    'properties.c',
    'queue.c',
    'rules.c',
    'runtime.c',
    'schedules.c',
    'spill.c',
    'state_bind.c',
    'state_convert.c',
    'state_export.c',
    'state_keys.c',
    'state_load.c',
    'step.c',
    'storage.c',
    'structs.c',
    'turn.c',
  ),
  include_directories: root,
  dependencies: [cpu_backend, system_dependencies],
)
core = declare_dependency(dependencies: [portable_core, metal_backend])

librift_arguments = {
  'dependencies': [core, cuda_backend],
  'gnu_symbol_visibility': 'hidden',
  'link_args': cc.get_supported_link_arguments('-Wl,--exclude-libs,ALL'),
  'link_language': 'c',
  'override_options': always_optimised,
  'install': true,
}
description = 'Optimizer steps that are all or nothing'

if get_option('python')
  subdir_done() # the package holds the library instead
endif

librift = shared_library('rift', soversion: '1', kwargs: librift_arguments) # RT_ABI_VERSION
install_headers(header)
import('pkgconfig').generate(librift, description: description)
