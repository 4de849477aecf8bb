"""The engine's forward pass at 8B sizes, compiled for GPUs that are not there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import triton

from benchmarks import configs
from tests.kernels.triton.no_gpu import GPUS, overwritten_operands

pytestmark = pytest.mark.triton

ROOT = Path(__file__).parents[3]
OLDEST_TRITON = "3.6.0"
# The tensor-core instructions of each GPU: for 16-bit floats, int8 and FP8. Ampere runs FP8 as 16-bit floats.
INSTRUCTIONS = {
    80: ("HMMA", "IMMA", "HMMA"),
    86: ("HMMA", "IMMA", "HMMA"),
    89: ("HMMA", "IMMA", "QMMA"),
    90: ("HGMMA", "IGMMA", "QGMMA"),
    100: ("UTCHMMA", "UTCIMMA", "UTCQMMA"),
    120: ("HMMA", "IMMA", "QMMA"),
}
ACTIVATIONS = {"w4a8": 1, "w8a8": 1, "fp8": 2, "fp8-block": 2}
WIDE_LOAD = "BYPASS.128"


def python(*arguments, path=None, interpret=False):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret))}
    if path:
        environment["PYTHONPATH"] = str(path)
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-4000:]
    return done.stdout


def compiled(capability, name, path=None):
    return json.loads(python("-m", "tests.kernels.triton.compile_engine", capability, name, path=path))


def check_kernels(capability, report):
    assert report["compiled_late"] == 0
    check_resources(capability, report["kernels"])


def check_resources(capability, kernels):
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert not kernel["overwritten_operands"], kernel
        assert kernel["shared_memory"] <= GPUS[capability][1], kernel
        if kernel["name"] in ("_matmul", "_attend"):
            assert WIDE_LOAD in kernel["instructions"], kernel
            assert set(kernel["instructions"]) - {WIDE_LOAD}, kernel


def check_model(capability, name, path=None):
    report = compiled(capability, name, path)
    check_kernels(capability, report)
    assert name == "experts" or report["launches_a_layer"] <= 12
    assert [step["launches"] for step in report["replays"].values()] == [0] * 4
    matmuls = [kernel for kernel in report["kernels"] if kernel["name"] == "_matmul"]
    own = [kernel for kernel in matmuls if "dense" not in kernel["constants"]] or matmuls
    assert own
    assert all(INSTRUCTIONS[capability][ACTIVATIONS.get(name, 0)] in kernel["instructions"] for kernel in own)


@pytest.mark.parametrize(("left_running", "expected"), [(1, ["IMAD R9, R2, R3, RZ"]), (0, [])])
def test_an_overwritten_operand_is_found(left_running, expected):
    loop = [
        "IMAD R9, R2, R3, RZ",
        "IMAD R12, R2, R3, RZ",
        "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR20], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_running:#x}",
        "@P3 BRA 0x0",
    ]
    assert overwritten_operands("".join(f"/*{16 * at:04x}*/ {text} ;\n" for at, text in enumerate(loop))) == expected


def test_w4a16_on_hopper():
    check_model(90, "w4a16")


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", configs.CHANGES)
def test_every_form(name, capability):
    check_model(capability, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w4a16", "gemma"])
def test_little_shared_memory(name):
    check_model(86, name)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 100, 120])
def test_ada_and_blackwell(capability):
    kernels = compiled(capability, "layer")["kernels"]
    check_resources(capability, kernels)
    assert set(INSTRUCTIONS[capability]) <= {name for kernel in kernels for name in kernel["instructions"]}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 90])
def test_mixers_at_real_sizes(capability):
    check_kernels(capability, compiled(capability, "mixers"))


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(90, "bfloat16"), (89, "float16"), (80, "float32")])
def test_every_option_compiles(capability, dtype):
    assert len({kernel["name"] for kernel in compiled(capability, dtype)["kernels"]}) == 18


def install_triton(version, pytestconfig):
    folder = pytestconfig.cache.mkdir(f"triton-{version}")
    if not (folder / "triton").exists():
        python("-m", "pip", "install", "--no-deps", "--target", folder, f"triton=={version}")
    assert python("-c", "import triton; print(triton.__version__)", path=folder).decode().strip() == version
    return folder


@pytest.fixture(scope="module")
def oldest_triton(pytestconfig):
    return install_triton(OLDEST_TRITON, pytestconfig)


@pytest.mark.slow
def test_the_images_triton_is_tested(pytestconfig):
    (version,) = re.findall(r"triton==(\S+)", (ROOT / "docker/Dockerfile").read_text())
    if version != triton.__version__:  # otherwise every other test runs on it
        folder = install_triton(version, pytestconfig)
        check_model(90, "w4a16", folder)
        python("-m", "pytest", "-x", Path(__file__).with_name("test_operations.py"), path=folder, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", configs.CHANGES)
def test_oldest_triton_compiles(name, capability, oldest_triton):
    check_model(capability, name, oldest_triton)


@pytest.mark.slow
def test_oldest_triton_compiles_mixers(oldest_triton):
    check_kernels(90, compiled(90, "mixers", oldest_triton))


@pytest.mark.slow
def test_oldest_triton_interprets(oldest_triton):
    python("-m", "pytest", "-x", Path(__file__).with_name("test_operations.py"), path=oldest_triton, interpret=True)
