"""Each API as a translation to the one internal request, and back from the one output path."""
