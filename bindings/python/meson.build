python = import('python').find_installation(pure: false)
package = python.get_install_dir() / 'pyrift'
in_package = {'install': true, 'install_dir': package, 'install_tag': 'python-runtime'}

# These three lie side by side for other languages, here too for the sake of editable installs.
librift = shared_library('rift', install_dir: package, kwargs: librift_arguments)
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
  command: [python, files('../../pyrift/_ffi/sources.py'), '@OUTPUT@'],
  build_always_stale: true,
  kwargs: in_package,
)

install_subdir(
  '../../pyrift',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
)
