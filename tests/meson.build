# pytest builds and runs these: see test_native.py and test_emulation.py.
if host_machine.system() == 'linux'
  subdir('c')
  subdir('emulation')
  subdir('stress')
endif
