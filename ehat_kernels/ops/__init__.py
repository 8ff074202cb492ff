"""One file per op: its contract, its argument checks, its passes over the kernels, its autograd."""
