"""Errors that prevent a run, as opposed to failures that a run finds."""


class CannotRunError(ValueError):
    """A name, path, device or selection is invalid."""


class NothingCheckedError(CannotRunError):
    """The run finished, but no implementation could be given any case."""


class StartError(CannotRunError):
    """The worker process died or timed out while it imported the implementation."""


class PortNotFoundError(CannotRunError):
    """A port's file, module or function does not exist."""


class PortImportError(CannotRunError):
    """A port's module exists, but importing it raised an exception."""
