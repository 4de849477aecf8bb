"""Which of a folder's files hold the weights."""

import json

import pytest

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from paley.options import EngineOptions

PARTS = "m-Q8_0-00001-of-00002.gguf m-Q8_0-00002-of-00002.gguf"
QUANTS = f"m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m-Q4_K.gguf m.F16.gguf m-BF16.gguf m-Q6_K-imat.gguf mmproj-F16.gguf {PARTS}"
UQFF = "config.json residual.safetensors q4k-0.uqff q4k-1.uqff"


def found(folder, files, named):
    for name in files.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    checkpoint = Checkpoint.open(EngineOptions(f"{folder}{named}"))
    return " ".join(file.relative_to(folder).as_posix() for file in checkpoint.files)


@pytest.mark.parametrize(
    ("files", "named", "expected"),
    [
        ("m.gguf mmproj-m-f16.gguf m.imatrix.gguf", "", "m.gguf"),
        ("M.GGUF", "/M.GGUF", "M.GGUF"),
        ("a:b.gguf", "/a:b.gguf", "a:b.gguf"),
        ("config.json model.safetensors m.gguf", "", "model.safetensors"),
        ("config.json model.safetensors m-Q4_0.gguf", ":Q4_0", "m-Q4_0.gguf"),
        ("config.json gptq_model-4bit-128g.safetensors", "", "gptq_model-4bit-128g.safetensors"),
        ("ckpt.pt model.safetensors", "", "ckpt.pt"),
        (PARTS, "", PARTS),
        (f"{PARTS} m-Q8_0.gguf", "/m-Q8_0-00002-of-00002.gguf", PARTS),
        (f"{PARTS} m-Q8_0.gguf", "/m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("m-Q8_0-00002-of-00002.gguf", "", PARTS),
        ("Q2_K/m-Q2_K.gguf Q3_K/m-Q3_K.gguf", ":Q3_K", "Q3_K/m-Q3_K.gguf"),
        (QUANTS, ":q4_k_m", "m-Q4_K_M.gguf"),
        (QUANTS, ":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (QUANTS, ":Q4_K", "m-Q4_K.gguf"),
        (QUANTS, ":F16", "m.F16.gguf"),
        (QUANTS, ":Q6_K", "m-Q6_K-imat.gguf"),
        (QUANTS, ":m-BF16.gguf", "m-BF16.gguf"),
        (QUANTS, ":Q8_0", PARTS),
        (UQFF, "", "q4k-0.uqff q4k-1.uqff residual.safetensors"),
        (f"{UQFF} hqq4-0.uqff", ":hqq4", "hqq4-0.uqff residual.safetensors"),
        (f"{UQFF} hqq4-0.uqff", "/q4k-1.uqff", "q4k-0.uqff q4k-1.uqff residual.safetensors"),
    ],
)
def test_the_files_of_one_model(tmp_path, files, named, expected):
    assert found(tmp_path, files, named) == expected


@pytest.mark.parametrize(
    ("files", "named", "message"),
    [
        ("a.gguf b.gguf", "", "several models.*a, b"),
        (f"{UQFF} hqq4-0.uqff", "", "several models.*hqq4, q4k"),
        (QUANTS, ":Q5_0", "matches none of its files"),
        ("model.safetensors", "/model.safetensors", "name the model's folder"),
        ("config.json", "/absent", "does not exist"),
        ("config.json", "/absent.gguf", "does not exist"),
        ("config.json", "", "holds no weights"),
        ("config.json consolidated.safetensors", "", "holds no weights"),
    ],
)
def test_local_mistakes(tmp_path, files, named, message):
    with pytest.raises(LoadError, match=message):
        found(tmp_path, files, named)


def test_an_index_names_only_files_in_its_folder(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(LoadError, match="files in its folder"):
        found(tmp_path, "", "")
