"""From text to tokens and back. Nothing here imports PyTorch."""
