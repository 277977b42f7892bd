"""The exceptions and the warning that users see."""


class OffloadError(Exception):
    """Base of every error that offloom raises on its own behalf."""


class DirectiveError(OffloadError):
    """A directive is misspelt, misplaced or not supported."""


class CompileError(OffloadError):
    """A region holds Python that cannot be compiled with Python's meaning."""


class MappingError(OffloadError):
    """Data cannot be mapped as asked."""


class LaunchError(OffloadError):
    """A kernel cannot be launched as asked."""


class ImageError(OffloadError):
    """Device code does not fit its device, or cannot be loaded."""


class DeviceError(OffloadError):
    """A device or its driver failed, or is not there when it must be."""


class FallbackWarning(RuntimeWarning):
    """There is a GPU or its driver, but work runs on the host."""
