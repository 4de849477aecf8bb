"""Fills a transformers model from `Weights`, so that it runs in every format and with every transform.

Matrices are packed for the kernels. The library is given empty stand-ins for them and the other tensors as stored, and
does its own renaming, merging and tying.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from paley import compat
from paley.errors import LoadError
from paley.formats.loader import Weights
from paley.formats.table import Table
from paley.models.fallback.packed import PackedExperts, PackedMatrix, PackedWeight
from paley_kernels.backend import Backend, Linear

# Constants that old releases of transformers saved with the weights.
SAVED_BUFFERS = r"rotary_emb\.inv_freq$|position_ids$|(attn|attention)\.(bias|masked_bias|causal_mask)$"
EXPERT_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
EXPERT = rf"(?P<list>.+)\.(?P<index>\d+)\.(?P<role>{'|'.join(EXPERT_ROLES)})"
UNUSUAL_EXPERTS = ("is_transposed", "has_bias", "has_post_expert_norm")
# These multiply by their weight without `F.linear`.
OWN_PRODUCT = ("Conv1D", "FalconLinear")


class Loader:
    """A `key` is the library's name for a tensor, and a `name` the checkpoint's."""

    def __init__(self, model_class: Any, config: Any, weights: Weights, ops: Backend, *, dummy: bool) -> None:
        self.config, self.weights, self.ops, self.dummy = config, weights, ops, dummy
        self.skeleton = compat.model_without_weights(model_class, config, ops.dtype)
        self.expected = self.skeleton.state_dict()
        rules = [] if dummy else get_model_conversion_mapping(self.skeleton)
        self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.state: dict[str, Tensor] = {}  # what the library is given
        self.matrices: dict[str, PackedMatrix] = {}  # by the module's key
        self.experts: dict[str, tuple[list[PackedMatrix], list[PackedMatrix]]] = {}
        self.stored_modules: dict[str, str] = {}  # key to name
        self.packed: set[Linear] = set()

    def load(self) -> tuple[Any, int]:
        """The model, and the bytes of its weights."""
        tensors = {key: tuple(tensor.shape) for key, tensor in self.expected.items()}
        experts: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)  # by module, then by index and role
        for module in sorted({name.rpartition(".")[0] for name in (tensors if self.dummy else self.weights.unread())}):
            key, pattern = self._key(f"{module}.weight")
            if key in self.expected and key.endswith(".weight") and not pattern:
                self.stored_modules[key.removesuffix(".weight")] = module
            elif expert := re.fullmatch(EXPERT, module):
                key = self._key(f"{expert['list']}.down_proj")[0].removesuffix(".down_proj")
                experts[key][int(expert["index"]), EXPERT_ROLES[expert["role"]]] = module

        self._pack_vocabulary()
        for key, name in self.stored_modules.items():
            if key not in self.matrices:
                self._pack_module(key, name)
        for key, names in experts.items():
            self._pack_experts(key, names)
        self._read_the_rest(tensors if self.dummy else dict(self.weights.unread()))
        return self._assemble()

    def stored_name(self, key: str) -> str:
        """The checkpoint's name for a module that has no weight itself, from that of a linear layer in it."""
        inside = (name for child, name in self.stored_modules.items() if child.rpartition(".")[0] == key)
        return next(inside, f"{key}.").rpartition(".")[0]

    def _key(self, name: str) -> tuple[str, str | None]:
        """With the pattern that `name` matches, if the library merges or splits it."""
        prefix = self.skeleton.base_model_prefix
        key, pattern = rename_source_key(name, self.renamings, self.converters, prefix, self.expected)
        return (name, None) if key not in self.expected and name in self.expected else (key, pattern)

    def _pack_vocabulary(self) -> None:
        keys = {module: key for key, module in self.skeleton.named_modules()}
        table, head = self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings()
        if not (isinstance(table, nn.Embedding) and isinstance(head, nn.Linear)):
            return
        tied = head.weight is table.weight
        if table.weight.shape != head.weight.shape:
            return
        table_name, head_name = (self.stored_modules.get(keys[module], keys[module]) for module in (table, head))
        bias = head.bias is not None and (self.dummy or self.weights.has(f"{head_name}.bias"))
        size, width = table.weight.shape
        vocabulary = self.weights.vocabulary(table_name, head_name, size, width, tied=tied, bias=bias)
        self._place(keys[table], table_name, vocabulary.embedding, bias=False)
        self._place(keys[head], head_name, vocabulary.head, bias=bias)
        self.matrices[keys[head]].float32 = True

    def _pack_module(self, key: str, name: str) -> None:
        module = self.skeleton.get_submodule(key)
        if isinstance(module, nn.Embedding):
            self._place(key, name, self.weights.table(name, *module.weight.shape), bias=False)
        elif isinstance(module, nn.Linear | Conv1D) and module.weight.dtype == self.ops.dtype:
            transposed, bias = isinstance(module, Conv1D), module.bias is not None
            outputs, inputs = module.weight.T.shape if transposed else module.weight.shape
            part = self.weights.projection(name, outputs, inputs, bias=bias, transposed=transposed)
            self._place(key, name, self.ops.pack([part]), bias=bias)

    def _place(self, key: str, name: str, packed: Linear | Table, *, bias: bool) -> None:
        self.matrices[key] = PackedMatrix(self.ops, packed, has_bias=bias)
        layer = self.matrices[key].layer
        self.packed.add(layer)
        self.state[f"{name}.weight"] = self._stand_in(f"{key}.weight")
        if bias:
            self.state[f"{name}.bias"] = self.weights.tensor(f"{name}.bias", (layer.outputs,))

    def _pack_experts(self, key: str, names: dict[tuple[int, str], str]) -> None:
        """Experts stored one by one, which the library would stack into dense tensors."""
        module = dict(self.skeleton.named_modules()).get(key)
        if not compat.expert_gate(module) or any(getattr(module, flag, False) for flag in UNUSUAL_EXPERTS):
            return

        def pack(stacked: str, *roles: str) -> list[PackedMatrix]:
            count, outputs, inputs = self.expected[stacked].shape
            layers = []
            for index in range(count):
                modules = [names.get((index, role), f"{key}.{index}.{role}_proj") for role in roles]
                parts = [self.weights.projection(name, outputs // len(roles), inputs) for name in modules]
                layers.append(self.ops.pack(parts))
            self.packed.update(layers)
            self.state[stacked] = self._stand_in(stacked)
            return [PackedMatrix(self.ops, layer) for layer in layers]

        gated = f"{key}.gate_up_proj" in self.expected
        up = pack(f"{key}.gate_up_proj", "gate", "up") if gated else pack(f"{key}.up_proj", "up")
        self.experts[key] = up, pack(f"{key}.down_proj", "down")

    def _stand_in(self, key: str) -> Tensor:
        return torch.zeros((), dtype=self.expected[key].dtype).expand(self.expected[key].shape)

    def _read_the_rest(self, shapes: dict[str, tuple[int, ...]]) -> None:
        unused = "|".join([SAVED_BUFFERS, *compat.unused_tensor_patterns(self.skeleton)])
        for name, shape in shapes.items():
            key, pattern = self._key(name)
            if key in self.expected and name not in self.state:
                self.state[name] = self.weights.tensor(name, shape if pattern else tuple(self.expected[key].shape))
            elif re.search(unused, name) or re.search(unused, key):
                self.weights.ignore(name)

    def _assemble(self) -> tuple[Any, int]:
        model, report = type(self.skeleton).from_pretrained(
            None,
            config=self.config,
            state_dict=self.state,
            dtype=self.ops.dtype,
            attn_implementation="eager",
            use_kernels=False,  # they are code from the Hub
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise LoadError(f"the checkpoint has no tensor {min(report['missing_keys'])}")

        # Modules that the library has tied to a packed one are served by the same matrix.
        shared = {model.get_submodule(key).weight: matrix for key, matrix in self.matrices.items()}
        places = {}
        for key, module in model.named_modules():
            if matrix := self.matrices.get(key) or shared.get(compat.own_parameters(module).get("weight")):
                places[module], module.weight = matrix, None
        for key, (up, down) in self.experts.items():
            module = model.get_submodule(key)
            compat.own_parameters(module).clear()
            module.forward = PackedExperts(up, compat.expert_gate(module) if module.has_gate else module.act_fn, down)
        model.to(self.ops.device).requires_grad_(False)
        nbytes = sum(tensor.nbytes for tensor in (*model.parameters(), *self.packed))
        for module, matrix in places.items():
            compat.own_parameters(module)["weight"] = PackedWeight.of(matrix)
            if type(module).__name__ in OWN_PRODUCT:
                module.forward = matrix.linear
        return model, nbytes
