"""What tensmith raises. Each error is also the built-in exception that a caller would expect."""


class Error(Exception):
    """The base of tensmith's errors. The message names the place, the cause and the remedy."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class ModelError(Error, ValueError):
    """The model is malformed or ill-typed."""


class UnsupportedError(Error, NotImplementedError):
    """The model is valid, but uses something that tensmith or the device lacks."""


class RuleError(Error, ValueError):
    """A rule is malformed, or there is none of that name."""


class OptionsError(Error, ValueError):
    """The options do not fit the model or each other."""


class InputError(Error, ValueError):
    """An array has the wrong name, dtype or shape."""


class OutOfRangeError(Error, IndexError):
    """The data held an index out of range."""


class DivisionByZeroError(Error, ZeroDivisionError, RuntimeError):
    """The data held an integer divisor of 0. PyTorch's own error for this is a `RuntimeError`."""


class DeviceError(Error, RuntimeError):
    """A device is missing or failed."""


class OutOfMemoryError(Error, MemoryError):
    """A run needs more memory than it may have."""


class FallbackWarning(UserWarning):
    """Some work runs elsewhere than was asked: in PyTorch, or on another device."""
