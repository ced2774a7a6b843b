"""Dead-token skipping: proves which rows of each tensor a batch needs, so that kernels skip the rest.

Tensors keep their padded shapes. The batch's setup computes boolean masks from its attention masks and
labels, and each op gets the masks that say where it has work to do. Memory outside them holds garbage.
Start at `analysis.py`. The rules for each kind of op are in `rules/`.

An element of a tensor is

- needed, if it must have its true value;
- read, if it is needed or must at least be finite, as one that is multiplied by zero must;
- computed, if its op gives it its true value. What is read but not computed is cleared to zero afterwards.
"""
