"""Distillation losses: divergences between a student's and a teacher's softmax, from logits or from two heads.

Throughout, `s` and `q` are the student's logits and softmax, and `t` and `p` are the teacher's.

    op.py                         the public functions, and autograd on logits
    objective.py                  the gradients, and the per-token sums that they need; read this first
    exact.py, triton_utils.py     formulas that do not cancel when q is near p, in PyTorch and in Triton
    forward_kernel.py             reduces whole rows to their sums
    backward_kernel.py            turns any block of classes into its gradient
    kernels.py                    launches those two on materialised logits

For two linear heads:

    linear.py                     checks and autograd
    schedule.py                   plans the tiles, on the linear loss's schedules
    scores_kernel.py              each head's matmul, with fp32 results
    kept_gradient.py              backward, where forward has kept the scores' gradient
    stages.py                     the sums in two stages, for sharded heads and for PyTorch code
    stage_kernels.py, plain.py    those stages as kernels, and as PyTorch code
"""
