custom_target(
  'declarations',
  input: header,
  output: '_declarations.py',
  command: [python, files('make_declarations.py'), '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: python.get_install_dir() / 'pyrift',
  install_tag: 'python-runtime',
)

install_subdir(
  'pyrift',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: '__pycache__',
)
