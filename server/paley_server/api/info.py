"""The routes that generate nothing: models, version and the tokenizer."""

from importlib.metadata import version
from typing import Any

from paley.errors import InvalidRequest
from paley_server.api.shared import AllServed, Served, new_router
from paley_server.engines.client import EngineClient
from paley_server.pipeline.service import Service
from paley_server.protocol.openai import DetokenizeRequest, TokenizeRequest
from paley_server.protocol.replies import ModelCard, ModelList, RunningEngine, Text, TokenizerInfo, Tokens, Version

VERSION = version("paley")

router = new_router("Model and tokenizer")
tokenizer_info_router = new_router("Model and tokenizer")


@router.get("/v1/models")
async def list_models(services: AllServed) -> ModelList:
    """The served models in the order in which they were given, each under all of its names."""
    return {"object": "list", "data": [_card(service, name) for service in services for name in service.names]}


@router.get("/v1/models/{id:path}")
async def get_model(id: str, services: AllServed) -> ModelCard:
    """One of those names, which may contain slashes."""
    service = services.named(id)
    return _card(service, service.model_name(id))


def _card(service: Service, name: str) -> ModelCard:
    length = service.client.info.max_model_len
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "paley",
        "parent": service.names[0] if name in service.client.info.adapters else None,
        "max_model_len": length,
    }


@router.get("/version")
async def get_version(service: Served) -> Version:
    """Paley's version, and what the engine really runs on. `?model=` chooses among several."""
    return {"version": VERSION, "engine": running_engine(service.client)}


def running_engine(client: EngineClient) -> RunningEngine:
    facts = vars(client.info) | {"replicas": client.replicas}
    engine: Any = {name: facts[name] for name in RunningEngine.__annotations__}
    return engine


@router.post("/tokenize")
async def tokenize(request: TokenizeRequest, service: Served) -> Tokens:
    """The ids that generation would use for a prompt or a conversation."""

    def work(request: TokenizeRequest) -> Tokens:
        if (request.prompt is None) == (request.messages is None):
            raise InvalidRequest("give either prompt or messages", "prompt")
        if request.prompt is None:
            tokens = service.chat_tokens(request)
        else:
            tokens = service.prompts.encode(request.prompt, request.add_special_tokens is not False)
        reply: Tokens = {"tokens": tokens, "count": len(tokens), "max_model_len": service.client.info.max_model_len}
        if request.return_token_strs:
            reply["token_strs"] = [service.tokenizer.backend.id_to_token(token) for token in tokens]
        return reply

    return await service.off_loop(work, request)


@router.post("/detokenize")
async def detokenize(request: DetokenizeRequest, service: Served) -> Text:
    """The text of some ids, special tokens included."""

    def work(request: DetokenizeRequest) -> Text:
        size = max(service.client.info.vocab_size, len(service.tokenizer.reference))
        if not all(0 <= token < size for token in request.tokens):
            raise InvalidRequest(f"tokens has an id outside the vocabulary of {size}", "tokens")
        return {"prompt": service.tokenizer.decode(request.tokens)}

    return await service.off_loop(work, request)


@tokenizer_info_router.get("/tokenizer_info")
async def tokenizer_info(service: Served) -> TokenizerInfo:
    """The tokenizer's special tokens and chat template. `?model=` chooses among several."""
    reference = service.tokenizer.reference
    return {
        "eos_token": reference.eos_token,
        "bos_token": reference.bos_token,
        "pad_token": reference.pad_token,
        "chat_template": service.template.source or None,
        "tokenizer_class": type(reference).__name__,
    }
