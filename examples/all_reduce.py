"""Sums an array over the ranks of any launcher: torchrun --nproc-per-node 2 examples/all_reduce.py"""

import numpy as np

import ringops

ring = ringops.world()
gradients = np.full(4, ring.rank + 1, "float32")
ring.all_reduce(gradients)
print(f"rank {ring.rank} of {ring.size}: {gradients}")
