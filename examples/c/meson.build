project('train', 'c', default_options: ['buildtype=release'])

# An installed librift, or else the one in subprojects/rift.
rift = dependency('rift', fallback: 'rift', default_options: ['cuda=disabled'])

executable('train', 'train.c', dependencies: rift)
