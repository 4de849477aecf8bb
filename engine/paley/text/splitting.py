"""How each byte-level tokenizer cuts text into words. A GGUF file holds only a name for it, `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    composed: bool = False  # text is normalized to NFC
    starts_with_bos: bool = False  # where the file does not say


CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # one space or sign that a word takes with it
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    return rf"{CONTRACTION}|{LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def _by_case(number: str, ending: str = "", but: str = "", after_signs: str = r"\r\n/") -> str:
    """A capital after a small letter starts a new word."""
    upper, lower = f"[{UPPER}{but}]", f"[{LOWER}{but}]"
    words = f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{SPACES}"


_KIMI = r"\p{Han}+|" + _by_case(THREE_DIGITS, f"{CONTRACTION}?", but=r"&&[^\p{Han}]", after_signs=r"\r\n")
_DEEPSEEK_V3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", DIGIT)

_NAMES = {
    Splitting((GPT2,)): "gpt-2 phi-2 granite-docling",
    Splitting((GPT2,), composed=True): "olmo",
    Splitting((DIGIT, GPT2)): "smollm starcoder refact",
    Splitting((_by_letters(THREE_DIGITS),)): "dbrx smaug-bpe chatglm-bpe",
    Splitting((_by_letters(THREE_DIGITS),), whole_words=True): "glm4 glm5",
    Splitting((_by_letters(THREE_DIGITS),), whole_words=True, starts_with_bos=True): "llama-bpe llama3 llama-v3 lfm2",
    Splitting((_by_letters(DIGIT),), composed=True): "qwen2 deepseek-r1-qwen",
    Splitting((_by_letters(DIGIT, r"\p{L}\p{M}"),), composed=True): "qwen35",
    Splitting((_by_case(DIGIT),), whole_words=True, starts_with_bos=True): "tekken pixtral",
    Splitting((_by_case(THREE_DIGITS, f"{CONTRACTION}?"),), whole_words=True): "gpt-4o llama4",
    Splitting((_by_case(THREE_DIGITS, f"{CONTRACTION}?"),), composed=True): "minimax-m2",
    Splitting((_KIMI,), whole_words=True): "kimi-k2",
    Splitting(_DEEPSEEK_V3): "deepseek-v3",
    Splitting(_DEEPSEEK_CODER): "deepseek-coder",
}
SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names.split()}
