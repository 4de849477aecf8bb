"""Where a chunk of a prompt with images may end. `embedded` has the digests of those that the tower has read."""

from collections.abc import Container

from paley.scheduling.sequence import Sequence


def fewest_rows(sequence: Sequence, embedded: Container[bytes]) -> int:
    """One, or all the rest of an image whose rows see each other."""
    for image in sequence.images:
        if image.whole and image.start <= sequence.computed < image.stop and image.digest in embedded:
            return image.stop - sequence.computed
    return 1


def most_rows(sequence: Sequence, rows: int, embedded: Container[bytes]) -> int:
    """`rows`, or fewer so as to stop before an image that is not ready or would be cut."""
    end = sequence.computed + rows
    for image in sequence.images:
        reached = sequence.computed < image.stop and image.start < end
        if reached and (image.digest not in embedded or (image.whole and end < image.stop)):
            return max(image.start - sequence.computed, 0)
    return rows
