"""/status: what is loaded and how busy it is, which the page shows."""

from dataclasses import asdict
from typing import Any, get_args

from paley.messages import Task
from paley_server.api.info import VERSION, running_engine
from paley_server.api.shared import AllServed, new_router
from paley_server.engines.client import EngineClient
from paley_server.pipeline.service import Service
from paley_server.protocol.replies import Load, ModelStatus, Status

router = new_router("Model and tokenizer")


@router.get("/status")
async def get_status(services: AllServed) -> Status:
    """Each model's abilities, formats, memory and load. It does not wait for an engine."""
    return {"version": VERSION, "models": [_model(service) for service in services]}


def _model(service: Service) -> ModelStatus:
    client, info = service.client, service.client.info
    chats = info.can("generate") and service.template.source
    can: dict[Any, object] = {
        **{task: info.can(task) for task in get_args(Task)},
        "chat": chats,
        "reasoning": chats and service.template.reasoning_format,
        "images": service.text_only is None,
    }
    matrices: list[Any] = [asdict(group) for group in info.matrices]
    return {
        "names": list(service.names),
        "state": client.state,
        "abilities": [name for name, present in can.items() if present],
        "defaults": service.sampling_defaults(),
        "max_logprobs": service.settings.max_logprobs,
        "max_model_len": info.max_model_len,
        "engine": running_engine(client),
        "threads": info.threads,
        "matrices": matrices,
        "attention_transforms": list(info.attention_transforms),
        "weight_bytes": info.weight_bytes,
        "cache_bytes": info.cache_bytes,
        "cache_tokens": info.pages * info.page_size,
        "kv_cache_dtype": info.kv_cache_dtype,
        "load": _load(client),
    }


def _load(client: EngineClient) -> Load:
    stats = client.load
    return {
        "running": stats.running,
        "waiting": stats.waiting,
        "used_cache_tokens": stats.used_pages * client.info.page_size,
        "total_prompt_tokens": client.metrics.prompt_tokens,
        "total_generated_tokens": client.metrics.generated_tokens,
        "total_prefix_queries": stats.total_prefix_queries,
        "total_prefix_hits": stats.total_prefix_hits,
        "total_preemptions": stats.total_preemptions,
    }
