"""Per-token statistics of a softmax, such as log-probabilities and entropy, from logits or from a linear head.

op.py                   the public functions
sums.py                 the statistics and their gradient, from five sums per token; read this first
logits.py, linear.py    autograd, on logits and on a linear head
kernels.py, plain.py    the two passes over a tile, as Triton kernels and as PyTorch code
token_kernels.py        the per-token steps of `sums.py`, as kernels
"""
