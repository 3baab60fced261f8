python = import('python').find_installation(pure: false)
package = python.get_install_dir() / 'pyrift'
in_package = {'install': true, 'install_dir': package, 'install_tag': 'python-runtime'}

# Other languages build against librift, rift.h and rift.pc in one folder of the package. They are
# made in one folder of the build too, because an editable install uses them from there.
librift = shared_library('rift', install_dir: package, kwargs: librift_arguments)
shared_module(
  'reader',
  files('reader/reader.c', 'reader/view.c'),
  name_suffix: 'so',
  include_directories: root,
  gnu_symbol_visibility: 'hidden',
  kwargs: in_package,
)
import('fs').copyfile(header, kwargs: in_package)
configure_file(
  input: 'rift.pc.in',
  output: 'rift.pc',
  configuration: {'description': description, 'version': meson.project_version()},
  kwargs: in_package,
)

custom_target(
  'declarations',
  input: header,
  output: '_declarations.py',
  command: [python, files('make_declarations.py'), '@INPUT@', '@OUTPUT@'],
  kwargs: in_package,
)

# Lets the package in a clone tell whether the installed library is its own.
custom_target(
  output: 'sources.sha256',
  command: [python, '-P', files('../../pyrift/_ffi/sources.py'), '@OUTPUT@'],
  build_always_stale: true,
  kwargs: in_package,
)

# Use in the clone leaves bytecode in the package. Meson has no patterns for leaving it out, and
# meson-python's do not reach inside an installed folder.
caches = run_command(
  python,
  '-c',
  '''import os, sys
for folder, *_ in os.walk(sys.argv[1]):
    print(os.path.relpath(folder + "/__pycache__", sys.argv[1]))''',
  meson.project_source_root() / 'pyrift',
  check: true,
)
install_subdir(
  '../../pyrift',
  exclude_directories: caches.stdout().split(),
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
)
