"""Runs the vision tower in a thread, so that streams go on, and only for images that no cached page covers."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from paley.errors import PaleyError
from paley.execution.state import RequestState
from paley.models.vision.rows import ImageRows

log = logging.getLogger(__name__)

AHEAD = 2  # of a running prompt's images, so that one is embedded while the one before it is read
# Embeddings that nobody waits for. A new question about an image shares no page with the image's last rows.
KEPT_BYTES = 256 * 2**20


class ImageQueue:
    def __init__(self, rows: ImageRows, threads: int) -> None:
        self._tower = rows.tower
        self.embeddings = rows.embeddings
        self._worker = ThreadPoolExecutor(1, "paley-tower", torch.set_num_threads, (threads,))
        self._jobs: dict[bytes, Future[Tensor]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def update(self, running: Iterable[RequestState]) -> dict[RequestState, PaleyError]:
        """Takes in what is finished, and starts what is needed next. Returns the requests whose image has failed."""
        needs = [
            (state, image)
            for state in running
            if state.images
            for image in [image for image in state.images if image.stop > state.computed][:AHEAD]
        ]
        wanted = {image.digest for _, image in needs}
        errors = self._collect(wanted)
        for _, image in needs:
            if image.digest in self.embeddings:
                self.embeddings.move_to_end(image.digest)
            elif image.digest not in self._jobs and image.digest not in errors:
                self._jobs[image.digest] = self._worker.submit(self._tower.embed, image)
        return {state: errors[image.digest] for state, image in needs if image.digest in errors}

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _collect(self, wanted: set[bytes]) -> dict[bytes, PaleyError]:
        errors = {}
        for digest, job in list(self._jobs.items()):
            if digest not in wanted and job.cancel():
                del self._jobs[digest]
            elif job.done():
                del self._jobs[digest]
                if error := job.exception():
                    log.error("The vision tower failed", exc_info=error)
                    errors[digest] = PaleyError(f"the vision tower failed: {error}")
                else:
                    self.embeddings[digest] = job.result()
                    self._evict(wanted)
        return errors

    def _evict(self, wanted: set[bytes]) -> None:
        idle = [digest for digest in self.embeddings if digest not in wanted]
        excess = sum(self.embeddings[digest].nbytes for digest in idle) - KEPT_BYTES
        for digest in idle:
            if excess > 0:
                excess -= self.embeddings.pop(digest).nbytes
