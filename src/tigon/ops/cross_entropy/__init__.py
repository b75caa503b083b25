"""Cross entropy on logits, and the parts that every loss over classes shares.

op.py              the public functions, and autograd
objective.py       the loss as a function of four sums and four coefficients per token; read this first
targets.py         checks the targets and computes the coefficients
kernels.py         the passes over the logits
token_kernels.py   the small kernels before and after those passes
dtensor.py         DTensor inputs
collectives.py     the all-reduces for logits that are sharded by class
"""
