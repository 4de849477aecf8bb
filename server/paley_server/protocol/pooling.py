"""Requests to embed, score and rerank, as vLLM has them, and their replies."""

from typing import Annotated, Literal, NotRequired

from pydantic import AliasChoices, Field

from paley_server.protocol.fields import Body, Count, CountOrOff, Int, Items, Positive
from paley_server.protocol.openai import Batch, Ids
from paley_server.protocol.replies import Shape

Texts = Annotated[Items[str], Batch]


class PoolingRequest(Body):
    refused = (
        *("messages", "chat_template", "chat_template_kwargs", "instruction", "input_type", "padding"),
        *("mm_processor_kwargs", "max_tokens_per_query", "max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"),
    )

    model: str | None = None
    truncate_prompt_tokens: CountOrOff | None = Field(None, description="Cut to so many; -1 is the model's limit.")
    truncation_side: Literal["left", "right"] | None = Field(None, description="The end that is cut.")
    prompt_name: str | None = Field(None, description="One of the prompts in the model's files.")
    use_activation: bool | None = Field(
        None,
        validation_alias=AliasChoices("use_activation", "normalize", "activation"),
        description="Whether a vector is normalized, or a score passes a sigmoid. By default the model's files say.",
    )
    priority: Int | None = Field(None, description="Lower goes first.")


class EmbeddingRequest(PoolingRequest):
    input: str | Ids | Texts | Annotated[Items[Ids], Batch]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = Field(None, description="Keep the first so many, before normalizing.")
    add_special_tokens: bool | None = None
    embed_dtype: Literal["float32", "float16"] | None = Field(None, description="Of `base64`.")
    endianness: Literal["native", "little", "big"] | None = Field(None, description="Of `base64`.")


class ScoreRequest(PoolingRequest):
    queries: str | Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: str | Texts = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))


class Document(Body):
    text: str


class RerankRequest(PoolingRequest):
    query: str
    documents: str | Annotated[Items[str | Document], Batch]
    top_n: Count | None = Field(None, description="0 is all.")
    return_documents: bool | None = None


class InputUsage(Shape):
    prompt_tokens: int
    total_tokens: int


class Pooled(Shape):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: InputUsage


class Embedding(Shape):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Pooled):
    data: list[Embedding]


class Score(Shape):
    object: Literal["score"]
    index: int
    score: float


class Scores(Pooled):
    data: list[Score]


class Ranked(Shape):
    index: int
    relevance_score: float
    document: NotRequired[dict[Literal["text"], str]]


class Ranking(Pooled):
    results: list[Ranked]
