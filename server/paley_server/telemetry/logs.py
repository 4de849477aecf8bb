"""Log lines, as text or JSON, alike in every process."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from paley.errors import PaleyError
from paley_server.options.config import LogOptions

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
model_name: ContextVar[str | None] = ContextVar("model_name", default=None)  # set only where there are several

# A line break or terminal escape in a user's text must not forge a log line.
ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)}


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        where = f"[{id}] " if (id := request_id.get()) else ""
        message = of_model(record.message.strip(), model_name.get()).translate(ESCAPES)
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:7} {where}{message}"


class JsonFormatter(logging.Formatter):
    """A record's `extra={"fields": {...}}` become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if id := request_id.get():
            entry["request_id"] = id
        if name := model_name.get():
            entry["model_name"] = name
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(options: LogOptions) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if options.log_format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("paley", "paley_kernels", "paley_server"):
        logging.getLogger(name).setLevel(options.log_level.upper())
    if options.uvicorn_log_level:
        for name in ("uvicorn", "paley.access"):
            logging.getLogger(name).setLevel(options.uvicorn_log_level.upper())


def of_model(message: str, name: str | None) -> str:
    return f"{name}: {message}" if name else message


@contextmanager
def about(name: str | None) -> Iterator[None]:
    """Log lines and failures within name this model."""
    token = model_name.set(name)
    try:
        yield
    except PaleyError as error:
        error.args = (of_model(str(error), name),)
        raise
    finally:
        model_name.reset(token)


def explain(error: BaseException) -> str:
    """One line for a failure to start. The traceback goes to the debug log."""
    logging.getLogger("paley.server").debug("The failure came from here", exc_info=error)
    message = " ".join(str(error).split())
    if isinstance(error, PaleyError):
        return message
    if _is_out_of_memory(error):
        return "There is too little memory to load the model: `paley inspect` shows what it needs."
    return f"{type(error).__name__}: {message} (--log-level debug shows where)"


def _is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError, and the front end does not import the GPU's error."""
    return isinstance(error, MemoryError) or bool(re.search("can't allocate memory|out of memory", str(error)))
