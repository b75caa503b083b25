"""Cross entropy fused with the linear head, without materialising all [tokens, classes] logits.

A "score" is an element of `hidden @ weight.T + bias`, and a "logit" is a score after scale, softcap and temperature. A
call goes through these files, from top to bottom:

    op.py                     the public functions
    problem.py                the inputs and options, as one `Problem`
    eager.py, traced.py       autograd, in eager mode and under torch.compile
    ignored_tokens.py         decides whether to drop ignored tokens before the matmuls
    plan.py                   chooses a schedule and its tile sizes from the memory budget
    engine.py                 runs one of the three schedules:
      by_vocabulary.py          keeps or recomputes logits, and forms the gradients in backward
      by_token.py               forms the gradients in forward, a chunk of tokens at a time
      plain.py                  PyTorch code, where no kernel runs
    logits_kernel.py          the logits matmul, with the softmax's sums in its epilogue
    folding.py                turns its output into the gradient matmuls' operand, with no further pass
    matmuls.py, kernels.py    the two gradient matmuls, and the small kernels around them

`token_stats` and `divergence` use the same schedules, through the `TileConsumer` of `tiles.py`.
"""
