"""Starts the engine that suits a model."""

from paley.checkpoint import Checkpoint
from paley.core.engine import Engine
from paley.core.pooling import PoolingEngine
from paley.hardware.neighbours import Neighbours
from paley.models.pooling import pools
from paley.options import EngineOptions

AnyEngine = Engine | PoolingEngine


def open_engine(options: EngineOptions, *, grammars: bool = True, neighbours: Neighbours | None = None) -> AnyEngine:
    checkpoint = Checkpoint.open(options)
    if pools(checkpoint):
        return PoolingEngine(checkpoint, neighbours)
    return Engine(options, checkpoint=checkpoint, grammars=grammars, neighbours=neighbours)
