import os

import torch

# Triton reads this when it is first imported, which transformers may do before the Triton tests are collected.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
