"""Whole GGUF files: those that llama.cpp's converter wrote (see write_gguf.py), and the same rewritten or damaged."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from paley.checkpoint import Checkpoint
from paley.checkpoint.containers.gguf.architectures import ARCHITECTURES
from paley.checkpoint.containers.gguf.header import read_gguf
from paley.checkpoint.files import read_json
from paley.errors import LoadError
from paley.tools.survey import survey
from tests.engine.formats.oracle import FIXTURES, OPS, exact, logprobs
from tests.engine.parallel.test_sharding import compare

FOLDER = FIXTURES / "gguf"
EXPECTED = read_json(FOLDER / "expected.json")
TOKENS = EXPECTED["tokens"]
UP = "blk.1.ffn_up.weight"


def error(file, name):
    ours = logprobs(file, TOKENS[:-1], model_impl="native")[range(len(TOKENS) - 1), TOKENS[1:]]
    return float((ours - torch.tensor(EXPECTED["logprobs"][name])).abs().max())


def layers_of(file, **options):
    return survey(Checkpoint(file), OPS, exact(file, **options))[1]


def rewritten(name, folder, change=lambda metadata, tensors: None, **options):
    """`change` is given the values by key, and the data and type of each tensor."""
    reader = gguf.GGUFReader(FOLDER / f"{name}.gguf")
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    change(metadata, tensors)
    writer = gguf.GGUFWriter(folder / "model.gguf", metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for key, (data, kind) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("*.gguf"))


def retyped(*kinds):
    """The matrices that are in blocks take these types in turn."""

    def change(metadata, tensors):
        in_blocks = [key for key, (data, _) in tensors.items() if data.dtype == np.uint8]
        for index, key in enumerate(in_blocks):
            kind = GGMLQuantizationType[kinds[index % len(kinds)]]
            tensors[key] = gguf.quantize(gguf.dequantize(*tensors[key]), kind), kind

    return change


@pytest.mark.parametrize("name", EXPECTED["logprobs"])
def test_a_converted_model_computes_what_transformers_did(name):
    assert error(FOLDER / f"{name}.gguf", name) < 1e-4


def test_every_architecture_has_such_a_file():
    assert {read_gguf([file]).metadata["general.architecture"] for file in FOLDER.glob("*.gguf")} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_float_types_and_split_files(tmp_path, name):
    file = rewritten(name, tmp_path, retyped("F16", "BF16", "F32"), split_max_tensors=7)
    assert "-00001-of-" in file.name
    assert error(file, name) < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen3moe"])
def test_types_may_differ_within_a_layer(tmp_path, name):
    mixed = retyped("Q4_0", "Q5_1", "MXFP4", "Q4_1", "Q5_0")

    def decoded(metadata, tensors):
        mixed(metadata, tensors)
        retyped("F32")(metadata, tensors)

    (tmp_path / "decoded").mkdir()
    file, floats = rewritten(name, tmp_path, mixed), rewritten(name, tmp_path / "decoded", decoded)
    torch.testing.assert_close(logprobs(file, TOKENS), logprobs(floats, TOKENS), atol=1e-4, rtol=0)
    real, dummy = layers_of(file), layers_of(file, load_format="dummy")
    assert all(layer.quantized for layer in real if not layer.module.is_router)
    assert [(each.module, each.format, each.nbytes) for each in dummy] == [(e.module, e.format, e.nbytes) for e in real]


@pytest.mark.parametrize("name", ["llama", "qwen35", "gpt-oss"])
def test_tensor_parallelism(tmp_path, name):
    compare(rewritten(name, tmp_path, retyped("Q4_1", "Q5_0", "MXFP4")), tmp_path)


@pytest.mark.parametrize("kind", ["IQ2_XXS", "IQ3_S", "TQ1_0", "Q8_K", "NVFP4"])
def test_other_types_are_refused_by_name(tmp_path, kind):
    def change(metadata, tensors):
        number = GGMLQuantizationType[kind]
        tensors[UP] = np.zeros((64, GGML_QUANT_SIZES[number][1]), np.uint8), number

    with pytest.raises(LoadError, match=f"the tensor {UP} is {kind}, which is not supported"):
        layers_of(rewritten("llama", tmp_path, change))


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("llama", "general.architecture", "rwkv7", "architecture 'rwkv7' is not supported"),
        ("llama", "general.type", "adapter", "it is not a model"),
        ("llama", "llama.block_count", 2**30, r"calls for blk\.2"),
        ("llama", "llama.block_count", 1, "does not explain"),
        ("llama", "llama.embedding_length", 2**30, r"\.weight has shape \[.*32\]"),
        ("llama", "llama.feed_forward_length", 2**30, r"blk\.0\.ffn_gate\.weight has shape"),
        ("llama", "llama.attention.head_count", 2**30, r"blk\.0\.attn_q\.\w+ has shape"),
        ("llama", "llama.attention.head_count", 0, r"llama\.attention\.head_count is 0"),
        ("llama", "llama.context_length", "long", r"llama\.context_length is 'long'"),
        ("llama", "llama.rope.scaling.type", "novel", r"llama\.rope\.scaling\.type is 'novel'"),
        ("mixtral", "llama.expert_count", 2**30, r"_exps\.weight has shape .* expert_count is"),
        ("deepseek2", "deepseek2.expert_gating_func", 1, "expert_gating_func is 1"),
        ("qwen35", "qwen35.ssm.state_size", 2**28, r"ssm_conv1d\.weight has shape"),
    ],
)
def test_metadata_that_is_wrong_or_not_implemented_is_named(tmp_path, name, key, value, message):
    with pytest.raises(LoadError, match=message):
        layers_of(rewritten(name, tmp_path, lambda metadata, _: metadata.update({key: value})))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), r"lacks the tensor model\.layers\.1\.mlp\.up_proj"),
        (lambda tensors: tensors.update({"blk.1.novel.weight": tensors[UP]}), r"does not explain: blk\.1\.novel"),
        (lambda tensors: tensors.update({UP: (tensors[UP][0][1:], tensors[UP][1])}), f"{UP} has shape"),
        (lambda tensors: tensors[UP][0].fill(255), f"{UP} holds NaN"),
    ],
)
def test_a_tensor_that_is_missing_unexplained_or_wrong_is_named(tmp_path, change, message):
    with pytest.raises(LoadError, match=message):
        layers_of(rewritten("llama", tmp_path, lambda _, tensors: change(tensors)))


def test_a_truncated_file_names_the_first_tensor_that_is_cut(tmp_path):
    whole, file = FOLDER / "llama.gguf", tmp_path / "model.gguf"
    tensor = next(tensor for tensor in gguf.GGUFReader(whole).tensors if tensor.name == UP)
    file.write_bytes(whole.read_bytes()[: tensor.data_offset + 5])
    with pytest.raises(LoadError, match=f"is truncated or damaged: .* the tensor {UP} ends at"):
        layers_of(file)


def test_a_header_that_is_cut_or_corrupted_is_read_or_refused_in_one_line(tmp_path):
    whole, file = FOLDER / "qwen35.gguf", tmp_path / "model.gguf"
    data, header = whole.read_bytes(), min(tensor.offset for tensor in read_gguf([whole]).tensors.values())
    refusals = []
    for place in np.random.default_rng(0).integers(header, size=150):
        for damaged in (data[:place], data[:place] + b"\xff" + data[place + 1 :]):
            file.write_bytes(damaged)
            try:
                Checkpoint(file).tensors()
            except LoadError as refusal:
                refusals.append(str(refusal))
    assert len(refusals) > 200
    assert not any("\n" in refusal for refusal in refusals)
