"""The exceptions that pyrift raises. Lack of memory is the built-in MemoryError."""


class RiftError(Exception):
    """The base of pyrift's exceptions. The call that raised one has changed nothing."""


class InvalidArgumentError(RiftError, ValueError):
    """A bad array, option or state, or the use of a closed optimizer."""


class NonFiniteError(RiftError, FloatingPointError):
    """An input holds a NaN or an infinity, or a result would overflow."""


class BackendUnavailableError(RiftError):
    """The arrays' backend was not built, or cannot run on this machine."""


class DeviceError(RiftError):
    """A GPU call failed. The message says so if that happened after writing began."""


class CheckpointError(RiftError):
    """A checkpoint cannot be written, or is truncated, corrupt, mismatched or too new."""
