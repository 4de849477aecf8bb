"""How many positions a model is loaded for."""

import logging

logger = logging.getLogger(__name__)


def context_length(limit: int, requested: int | None, short_length: int | None = None) -> int:
    """`short_length` is the length past which longrope changes its factors.

    transformers changes them for a whole sequence once it grows past that length, which would void its cached keys.
    So one set serves all requests, and the long set only if the user asks for a context that needs it.
    """
    length = min(limit, requested or limit)
    if short_length is None or length <= short_length:
        return length
    if requested is None:
        logger.warning(
            "Serving the %d positions that this model's short longrope factors cover; --max-model-len allows up to %d",
            short_length,
            limit,
        )
        return short_length
    logger.warning(
        "All requests use the long longrope factors, so those of up to %d tokens differ from transformers, "
        "which gives them the short ones",
        short_length,
    )
    return length
