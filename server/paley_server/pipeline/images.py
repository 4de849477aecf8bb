"""A conversation's images: their text in its prompt, and their places among its tokens."""

import hashlib
import re
import threading
from collections.abc import Collection
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from paley.errors import InvalidRequest
from paley.messages import Image, ImageFormat
from paley.text.images import Placeholder, Processor, open_image, processor_of
from paley.text.tokenizer import Tokenizer
from paley_server.protocol.fields import no_images
from paley_server.protocol.limits import MAX_IMAGES, MAX_REQUEST_PIXELS
from paley_server.protocol.openai import Conversation, ImageKey

KEPT_PLACEHOLDERS = 256  # a chat sends all its images again with each turn
MISPLACED = (
    "The prompt does not have one place for each image: either the chat template does not print images, "
    "or a message spells an image token."
)


class Picture(NamedTuple):
    data: bytes
    digest: bytes
    placeholder: Placeholder


Pictures = dict[str, Picture]  # by the `text` of their parts


class ImageReader:
    def __init__(self, format: ImageFormat | str, tokenizer: Tokenizer, domains: Collection[str]) -> None:
        self.text_only = format if isinstance(format, str) else None  # why the model reads no images
        self._format = format
        self._spell = tokenizer.backend.id_to_token
        self._domains = domains
        self._placeholders: dict[bytes, Placeholder] = {}
        self._importing = threading.Lock()

    @cached_property
    def _processor(self) -> Processor:
        assert isinstance(self._format, ImageFormat)
        with self._importing:  # transformers' lazy imports are not safe in two threads at once
            return processor_of(self._format)

    def read(self, chat: Conversation, salt: str | None = None, context: int | None = None) -> Pictures:
        """The limits are checked on the files' headers, before any pixel is decoded."""
        if not (parts := chat.images()):
            return {}
        if self.text_only:
            index, message = next(pair for pair in enumerate(chat.messages or ()) if pair[1].images())
            place = [isinstance(text, ImageKey) for text in message.texts()].index(True)
            raise no_images(f"messages[{index}].content[{place}]", "image_url", "messages", self.text_only)
        if len(parts) > MAX_IMAGES:
            raise InvalidRequest(f"the request has {len(parts)} images; the limit is {MAX_IMAGES}", "messages")
        from paley_server.pipeline.media import read_urls  # a server of text needs no HTTP client

        files = read_urls([part.url for part in parts], self._domains)
        if (pixels := sum(image.width * image.height for image in map(open_image, files))) > MAX_REQUEST_PIXELS:
            raise InvalidRequest(f"the images have {pixels} pixels; the limit is {MAX_REQUEST_PIXELS}", "messages")
        pictures: Pictures = {}
        for part, data in zip(parts, files, strict=True):
            pictures[part.text] = self._picture(data, salt)
            if context and (rows := sum(picture.placeholder.rows for picture in pictures.values())) > context:
                reason = f"This model's maximum context length is {context} tokens, and the images take {rows} or more."
                raise InvalidRequest(reason, "messages", "context_length_exceeded")
        return pictures

    def expand(self, text: str, chat: Conversation, pictures: Pictures) -> tuple[str, list[Picture]]:
        """The text with each image's placeholder, and the images in that order.

        The template prints a marker for each of the user's images. One from a tool comes through as its part's `text`.
        """
        if not (keys := [part.text for part in chat.images()]):
            return text, []
        marked = [key for key in reversed(keys) if key not in text]
        marker = self._spell(self._processor.marker)
        if text.count(marker) != len(marked):
            raise InvalidRequest(MISPLACED, "messages")
        shown = []

        def placeholder(match: re.Match[str]) -> str:
            picture = pictures[marked.pop() if match[0] == marker else match[0]]
            shown.append(picture)
            opening, closing = ("", "") if match[0] == marker else self._processor.frame(self._spell)
            return opening + picture.placeholder.text + closing

        return re.sub("|".join(map(re.escape, [marker, *keys])), placeholder, text), shown

    def place(self, shown: list[Picture], prompt: list[int]) -> tuple[Image, ...]:
        if not shown:
            return ()
        positions = [position for position, token in enumerate(prompt) if token == self._processor.token]
        if len(positions) != sum(picture.placeholder.rows for picture in shown):
            raise InvalidRequest(MISPLACED, "messages")
        remaining, whole = iter(positions), self._processor.format.whole_rows > 0
        return tuple(
            Image(data, digest, list(islice(remaining, placeholder.rows)), placeholder.grid, whole)
            for data, digest, placeholder in shown
        )

    def _picture(self, data: bytes, salt: str | None) -> Picture:
        """With the salt in the digest, no cache of images can tell one client what another has sent."""
        digest = hashlib.sha256(hashlib.sha256(ascii(salt).encode()).digest() + data).digest()
        if (placeholder := self._placeholders.get(digest)) is None:
            placeholder = self._processor.placeholder(self._processor.arrays(data), self._spell)
            if len(self._placeholders) >= KEPT_PLACEHOLDERS:
                self._placeholders.clear()
            self._placeholders[digest] = placeholder
        return Picture(data, digest, placeholder)
