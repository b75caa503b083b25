"""The ops, with a folder for each family.

In a folder, `reference` defines the op in plain PyTorch, `kernels` computes it in Triton, `op` has the checks, autograd
and the public function, and `spec` lists the inputs on which it is tested and timed.
"""
