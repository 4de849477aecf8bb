"""Writing JSON and server-sent events."""

import json
from typing import Any

Json = dict[str, Any]
SLICE = 256  # items of a list

# ASCII only: some clients split a stream into lines at U+0085 and U+2028 too.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dumps_in_slices(value: Any) -> str:
    """`dumps` holds the GIL to its end. Between these slices, a thread that writes a long list lets others run."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{dumps(key)}:{dumps_in_slices(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and len(value) > SLICE:
        slices = (dumps(value[start : start + SLICE])[1:-1] for start in range(0, len(value), SLICE))
        return "[" + ",".join(slices) + "]"
    return dumps(value)


def typed_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {dumps(event)}\n\n"
