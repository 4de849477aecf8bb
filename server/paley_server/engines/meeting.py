"""Where engines that load side by side wait for one another, to plan their memory together."""

from collections.abc import Callable

from paley.hardware.neighbours import Need


class Meeting:
    """It is held each time that all who are still loading have arrived."""

    def __init__(self, engines: int) -> None:
        self._loading = engines
        self._present: list[tuple[Need | None, Callable[[list[Need]], None]]] = []

    def arrive(self, need: Need | None, answer: Callable[[list[Need]], None]) -> None:
        """`answer` is called with the needs of the others."""
        self._present.append((need, answer))
        self._hold()

    def leave(self) -> None:
        """An engine is ready. One that keeps no cache may never have come."""
        self._loading -= 1
        self._hold()

    def _hold(self) -> None:
        if len(self._present) == self._loading:
            present, self._present = self._present, []
            for own, (_, answer) in enumerate(present):
                answer([need for other, (need, _) in enumerate(present) if need and other != own])
