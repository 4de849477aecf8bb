from paley.models.decoder import Decoder as NormalizedDecoder  # noqa: F401
from paley.models.families.ngpt import ngpt, ngpt_ckpt  # noqa: F401
from paley.models.spec import DecoderSpec as NormalizedSpec  # noqa: F401
