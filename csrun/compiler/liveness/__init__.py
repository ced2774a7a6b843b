"""Dead-token elimination: proves which rows of each tensor a batch needs, so that kernels skip the rest.

Tensors keep their padded shapes. The batch's setup computes boolean masks from its own attention masks and
labels, and each op gets those of them that say where it has work to do. Memory outside them holds garbage.
"""
