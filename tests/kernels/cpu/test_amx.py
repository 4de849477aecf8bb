"""AMX's kernels, with each tile instruction replaced by plain IR that does what Intel's manual says of it."""

import re

import pytest
import torch

from benchmarks.forms import FORMS, form
from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.jit import amx, compiler, ir, targets
from paley_kernels.cpu.jit.ir import LANES, Span, constant, loop, select, when
from paley_kernels.cpu.jit.targets import Target, UnsupportedInstructions
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.weights import Projection

needs_vnni = pytest.mark.skipif("avx512" not in targets.supported(), reason="the rest of the kernel needs VNNI")
ROW = 64  # bytes


class Tiles:
    """The registers of the kernel being written. Where the processor would fault, every later sum is spoiled."""

    def __init__(self):
        self.configuration, self.data = compiler.scratch(64, "i8"), compiler.scratch(8 * 16 * ROW, "i8")
        self.faulted = compiler.scratch(1, "i32")

    def rows(self, tile):
        return self.configuration[48 + tile]

    def row_bytes(self, tile):
        return self.configuration.view("i16")[8 + tile]

    def row(self, tile, row):
        return self.data + (row + 16 * tile) * ROW

    def require(self, *conditions):
        for condition in (self.configuration[0].equals(1), *conditions):
            with when(condition ^ True):
                self.faulted[0] = 1

    def ldtilecfg(self, source):
        self.configuration.store(0, source.load(0, 64))
        self.faulted[0] = 0
        reserved = [*range(1, 16), *range(32, 48), *range(56, 64)]
        self.require(*(self.configuration[byte].equals(0) for byte in reserved))
        for tile in range(8):
            self.require(self.rows(tile) <= 16, self.row_bytes(tile) <= ROW)
            self.tilezero(tile)

    def tilerelease(self):
        self.configuration[0] = 0

    def tilezero(self, tile):
        for row in loop(0, 16):
            self.row(tile, row).store(0, constant(0, "i8", ROW))

    def tileloadd64(self, tile, source, stride):
        self.require((self.row_bytes(tile) % 4).equals(0))
        self.tilezero(tile)
        for row in loop(0, self.rows(tile)):
            for byte in loop(0, self.row_bytes(tile)):
                self.row(tile, row)[byte] = source.view("i8")[row * stride + byte]

    def tilestored64(self, tile, to, stride):
        self.require()
        for row in loop(0, self.rows(tile)):
            for byte in loop(0, self.row_bytes(tile)):
                to.view("i8")[row * stride + byte] = select(self.faulted[0].equals(0), self.row(tile, row)[byte], 85)

    def tdpbsud(self, sums, signed, unsigned):
        assert len({sums, signed, unsigned}) == 3
        self.require(
            self.rows(sums).equals(self.rows(signed)),
            self.row_bytes(sums).equals(self.row_bytes(unsigned)),
            self.row_bytes(signed).equals(self.rows(unsigned) * 4),
        )
        for m in loop(0, self.rows(sums)):
            for k in loop(0, self.rows(unsigned)):
                codes = self.row(unsigned, k).load(0, ROW).to("i32", signed=False)
                for byte in range(4):
                    products = codes.shuffle(range(byte, 4 * LANES, 4)) * self.row(signed, m)[k * 4 + byte]
                    self.row(sums, m).view("i32")[Span(0)] += products


@pytest.fixture
def claims_amx(monkeypatch):
    features = targets._host_features() | set(targets.NEEDS["amx"])
    monkeypatch.setattr(targets, "_host_features", lambda: features)


@pytest.fixture
def emulated(claims_amx, monkeypatch, request):
    """Its machine code is kept apart from the real kernels'. It gives the names of the instructions written."""
    written = set()

    def instruction(name, *operands):
        function = ir.WRITING.get()
        if name == "ldtilecfg":
            function.tiles = Tiles()
        written.add(name)
        getattr(function.tiles, name)(*operands)

    monkeypatch.setattr(amx, "instruction", instruction)
    monkeypatch.setattr(targets, "_ask_for_amx", lambda: None)
    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(compiler, "_version", request.node.nodeid.encode)
    monkeypatch.setattr(compiler, "_write_cached", lambda *_: None)
    return written


def check(name):
    ops, vnni = (CpuBackend(exact=False, threads=2, instructions=chosen) for chosen in ("amx", "avx512"))
    parts, x = [Projection(form(name, 70, 1200), bias=torch.randn(70))], torch.randn(131, 1200)
    layer, expected = ops.pack(parts), vnni.linear(x, vnni.pack(parts))
    for rows in (15, 16, 39, 131):
        assert torch.equal(ops.linear(x[:rows], layer), expected[:rows])
    ops.close()
    vnni.close()


@needs_vnni
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "Q4_K" else pytest.mark.slow) for name in FORMS]
)
def test_products_have_the_bits_of_vnni(emulated, name):
    check(name)
    assert "tdpbsud" in emulated


@pytest.mark.slow
@pytest.mark.skipif("amx" not in targets.supported(untried=True), reason="needs AMX")
@pytest.mark.parametrize("name", FORMS)
def test_on_a_processor_that_has_it(name):
    check(name)


@needs_vnni
def test_wrong_sums_stop_the_start(emulated, monkeypatch):
    monkeypatch.setattr(Tiles, "tilezero", lambda *_: None)
    with pytest.raises(UnsupportedInstructions, match="other sums than VNNI"):
        CpuBackend(exact=False, threads=1, instructions="amx")


def test_it_is_used_only_when_named_and_allowed(claims_amx, monkeypatch):
    monkeypatch.delenv("PALEY_CPU_INSTRUCTIONS", raising=False)
    assert targets.host_target().instructions == "avx512"
    monkeypatch.setattr(targets, "XFEATURE_XTILEDATA", 1000)  # which no system grants
    monkeypatch.setenv("PALEY_CPU_INSTRUCTIONS", "amx")
    with pytest.raises(UnsupportedInstructions, match="does not allow it"):
        targets.host_target()


def test_it_compiles_to_tile_instructions(monkeypatch):
    ops, calls = CpuBackend(exact=False, threads=1), []
    monkeypatch.setattr(Tape, "add", lambda _, *call: calls.append(call))
    monkeypatch.setattr(Tape, "run", lambda *_: None)
    ops.linear(torch.randn(16, 256), ops.pack([Projection(form("Q4_0", 32, 256))]))
    ops.close()
    (kernel, *arguments), target = calls[-1], Target("amx", "x86_64-unknown-linux-gnu")
    machine = compiler.machine_for(target)
    assembly = machine.emit_assembly(compiler.optimize(compiler.write(kernel, tuple(arguments), target)[0], machine))
    used = set(re.findall(r"^\t(\w*tile\w+|tdp\w+)", assembly, re.MULTILINE))
    assert used == {"ldtilecfg", "tileloadd", "tilezero", "tdpbsud", "tilestored", "tilerelease"}
    assert "tdpbsud\t%tmm2, %tmm0, %tmm4" in assembly  # codes, inputs, sums
