from paley.models.families import FAMILIES as ARCHITECTURES  # noqa: F401
