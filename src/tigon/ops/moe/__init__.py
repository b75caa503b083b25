"""A mixture-of-experts layer, as grouped matmuls over rows that are sorted by expert.

A "choice" is one of a token's top-k experts. Its "slot" is its index in the flattened `expert_ids`, and its "row" is
its index after the sort. `packed` holds each row's gate and up, and `low` its rank-sized LoRA intermediate.

    op.py                 the public function
    routing.py            sorts the choices by expert
    operators.py          the registered operators, and autograd
    kernels.py            their bodies, and the small kernels around the matmuls
    matmuls.py            the grouped matmuls that give one row per choice
    weight_gradient.py    the grouped matmuls that sum over an expert's rows
    lora.py               adapters on the experts
"""
