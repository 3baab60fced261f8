project('train', 'c')

# An installed librift, or else the one in subprojects/rift.
rift = dependency('rift', default_options: ['cuda=disabled'])

executable('train', 'train.c', dependencies: rift)
