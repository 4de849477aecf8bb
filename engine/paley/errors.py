"""Errors whose message is meant for the user, whole, with no traceback."""


class PaleyError(Exception):
    pass


class LoadError(PaleyError):
    """A model cannot be served as asked. The message names the file, tensor or setting."""


class InvalidRequest(PaleyError, ValueError):
    """A request that is refused before the engine runs it. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
