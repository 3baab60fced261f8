header = files('rift.h')

# All of the library but the GPU backends, which the tests also supply in emulation.
portable_core = declare_dependency(
  sources: files(
    'arrays.c',
    'create.c',
    'error.c',
    'gradients.c',
    'metal.c',
    'multiplier.c',
    'norm.c',
    'properties.c',
    'queue.c',
    'runtime.c',
    'schedules.c',
    'structs.c',
    'losses/call.c',
    'losses/cross_entropy.c',
    'losses/losses.c',
    'matrices/calls.c',
    'matrices/directions.c',
    'matrices/iteration.c',
    'matrices/orthogonalize.c',
    'matrices/schedule.c',
    'matrices/stack.c',
    'optimizer/binding.c',
    'optimizer/fields.c',
    'optimizer/guard.c',
    'optimizer/options.c',
    'optimizer/parameters.c',
    'optimizer/resume.c',
    'optimizer/shape.c',
    'optimizer/turn.c',
    'rules/describe.c',
    'rules/rules.c',
    'state/average.c',
    'state/bind.c',
    'state/convert.c',
    'state/export.c',
    'state/full.c',
    'state/keys.c',
    'state/load.c',
    'state/modes.c',
    'state/spill.c',
    'state/start.c',
    'state/storage.c',
    'step/books.c',
    'step/calls.c',
    'step/explain.c',
    'step/ledger.c',
    'step/phases.c',
    'step/plan.c',
    'step/queued.c',
    'step/reductions.c',
    'step/sparse.c',
    'step/step.c',
    'step/tables.c',
    'step/together.c',
  ),
  include_directories: root,
  dependencies: [rule_table, cpu_backend, system_dependencies],
)
core = declare_dependency(dependencies: [portable_core, metal_backend])

link_arguments = cc.get_supported_link_arguments('-Wl,--exclude-libs,ALL')
if host_machine.system() == 'darwin' and cc.get_linker_id() == 'ld.zigcc'
  # Meson gives no install name with this linker, so programs would look in the build folder.
  file_name = get_option('python') ? 'librift.dylib' : 'librift.1.dylib'
  link_arguments += '-Wl,-install_name,@rpath/' + file_name
endif

librift_arguments = {
  'dependencies': [core, cuda_backend],
  'gnu_symbol_visibility': 'hidden',
  'link_args': link_arguments,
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
