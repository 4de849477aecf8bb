"""Every route of every API."""

from fastapi import APIRouter

from paley_server.api import chat, completions, infill, info, messages, pooling, responses, status
from paley_server.options.settings import ApiSettings


def routers(settings: ApiSettings) -> list[APIRouter]:
    always = [chat.router, completions.router, responses.router, messages.router, infill.router]
    always += [pooling.router, info.router, status.router]
    return [*always, info.tokenizer_info_router] if settings.enable_tokenizer_info_endpoint else always
