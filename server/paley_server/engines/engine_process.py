"""The engine's own process. It runs no Python beside the loop, since a second busy thread slows the kernels.

in:  ("submit", [Request]) | ("abort", id)
out: ("ready", EngineInfo) | ("failed", message) | ("planned", Stats) | ("step", [output row], Stats)

While it loads beside others, it sends ("meet", Need or None) and waits for [Need].
"""

import gc
import select
import socket
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from paley.errors import PaleyError
from paley.hardware import heap
from paley.hardware.neighbours import Need, Neighbours
from paley.hardware.processes import attach
from paley_server.engines import wire
from paley_server.telemetry import logs

if TYPE_CHECKING:
    from paley.core.opening import AnyEngine


def run(engine: "AnyEngine", link: socket.socket) -> None:
    """Step `engine` for the messages on `link`, until the other end closes it."""
    decoder = wire.Decoder()
    watched = [link.fileno(), *engine.lifelines]  # A lifeline becomes readable when a tensor-parallel rank is lost.
    reported = engine.stats()

    def report_admissions() -> None:
        """A first step can be long, and until it ends its requests would count as waiting."""
        if (stats := engine.stats()).running != reported.running:
            link.sendall(wire.encode(("planned", stats)))

    while True:
        while readable := select.select(watched, [], [], 0 if engine.busy else None)[0]:
            if link.fileno() not in readable:
                engine.check()
                break
            if not (data := link.recv(1 << 18)):
                return
            for kind, content in decoder.feed(data):
                if kind == "abort":
                    engine.abort(content)
                else:
                    for request in content:
                        engine.submit(request)
        rows = [wire.output_row(output) for output in engine.step(report_admissions)]
        reported = engine.stats()
        # This blocks if the front end falls behind, so unread outputs cannot pile up.
        link.sendall(wire.encode(("step", rows, reported)))


def _meet(link: socket.socket, need: Need | None) -> list[Need]:
    link.sendall(wire.encode(("meet", need)))
    decoder = wire.Decoder()
    while data := link.recv(1 << 18):
        if messages := decoder.feed(data):
            return messages[0]
    raise ConnectionResetError


def main() -> None:
    link, (options, log_options, label) = attach()
    logs.model_name.set(label)
    logs.configure(log_options)
    with suppress(ConnectionError):
        try:
            with heap.lasting():
                from paley.core.opening import open_engine

            engine = open_engine(options, neighbours=Neighbours(partial(_meet, link)) if label else None)
        except Exception as error:
            link.sendall(wire.encode(("failed", logs.explain(error))))
            return
        gc.freeze()  # Later collections need not walk the libraries and the model.
        link.sendall(wire.encode(("ready", engine.info)))
        try:
            run(engine, link)
        except PaleyError as error:
            link.sendall(wire.encode(("failed", str(error))))
        finally:
            engine.close()
