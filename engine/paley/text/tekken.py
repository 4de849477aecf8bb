"""Mistral's tekken.json."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from paley.checkpoint import Checkpoint

ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# Older files list no special tokens, and mean these. transformers would ask mistral-common for them.
IMPLIED = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]
[TOOL_CONTENT]"""


def load_tekken(source: Checkpoint) -> Any:
    """transformers' tokenizer."""
    from transformers import TokenizersBackend

    settings = source.json("tokenizer_config.json")
    roles = {role: token for role, token in ROLES.items() if role not in settings}
    saved = source.json("tekken.json")
    implied = [{"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(IMPLIED.split())]
    with TemporaryDirectory() as folder:
        file = Path(folder) / "tekken.json"
        file.write_text(json.dumps(saved | {"special_tokens": saved.get("special_tokens") or implied}))
        add_bos = settings.get("add_bos_token", True)
        return TokenizersBackend.from_pretrained(source.folder, vocab_file=str(file), add_bos_token=add_bos, **roles)
