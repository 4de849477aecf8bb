import os

# With two workers on two cores, PyTorch's idle threads would spin on the other's. It reads this when it is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

# Triton reads this when it is first imported, which transformers may do before the Triton tests are collected.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
