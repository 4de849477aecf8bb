import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paley.formats.hqq import PACKINGS
from paley.formats.packing import pack_slabs, pack_stream, unpack_slabs, unpack_stream, unpack_words

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
cases = given(
    rows=st.integers(1, 23),
    columns=st.integers(1, 70),
    seed=st.integers(0, 99),
    layout=st.sampled_from(["contiguous", "transposed", "offset", "strided"]),
)


def random_codes(rows, columns, bits, seed):
    return torch.randint(2**bits, (rows, columns), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def viewed(tensor, layout):
    """The same values, laid out otherwise in a buffer that is full of other bits."""
    rows, columns = tensor.shape
    buffer = tensor.new_full((2 * rows + 1, 2 * columns + 3), 0x7F)
    view = {
        "contiguous": tensor.clone(),
        "transposed": tensor.T.contiguous().T,
        "offset": buffer.flatten()[3 : 3 + tensor.numel()].view(rows, columns),
        "strided": buffer[1::2, 3::2],
    }[layout]
    return view.copy_(tensor)


def unchanged_by(function, tensor, *arguments):
    before = tensor.clone()
    result = function(tensor, *arguments)
    kept = result.clone()
    result.zero_()  # the loader changes codes in place
    assert torch.equal(tensor, before)
    return kept


@pytest.mark.parametrize("bits", range(1, 9))
@quick
@cases
def test_a_bit_stream_is_one_little_endian_number(bits, rows, columns, seed, layout):
    codes = random_codes(rows, columns, bits, seed)
    packed = unchanged_by(pack_stream, viewed(codes, layout), bits)
    assert packed.shape == (rows, -(-columns * bits // 32))
    for row, words in zip(codes.tolist(), packed.numpy(), strict=True):
        assert int.from_bytes(words.tobytes(), "little") == sum(code << i * bits for i, code in enumerate(row))
    assert torch.equal(unchanged_by(unpack_stream, viewed(packed, layout), bits, columns), codes)


@pytest.mark.parametrize("bits", range(1, 9))
@quick
@cases
def test_words_of_whole_codes(bits, rows, columns, seed, layout):
    codes, per_word = random_codes(rows, columns, bits, seed), 32 // bits
    pieces = codes.long().split(per_word, dim=1)
    words = torch.stack([(piece << bits * torch.arange(piece.shape[1])).sum(dim=1) for piece in pieces], dim=1).int()
    assert torch.equal(unchanged_by(unpack_words, viewed(words, layout), bits, columns), codes)


@pytest.mark.parametrize("packing", PACKINGS)
@quick
@cases
def test_slabs_round_trip_with_the_first_row_highest(packing, rows, columns, seed, layout):
    bits, dtype = PACKINGS[packing]
    codes = random_codes(rows, columns, bits, seed)
    packed = unchanged_by(pack_slabs, viewed(codes, layout), bits, dtype)
    assert torch.equal(packed[0] >> (27 if bits == 3 else 8 - bits), codes[0].to(dtype))
    assert torch.equal(unchanged_by(unpack_slabs, viewed(packed, layout), bits, rows), codes)
