"""The ops, one folder to a family: `reference` defines, `kernels` computes, `op` exposes, `spec` describes."""
