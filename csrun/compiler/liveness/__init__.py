"""Dead-token elimination: proves which rows of each tensor a batch needs, so that kernels skip the rest.

Tensors keep their padded shapes. The batch's setup computes boolean masks from its own attention masks and
labels, and each op gets those of them that say where it has work to do. Memory outside them holds garbage.

An element of a tensor is

- needed, if it must have its true value;
- read, if it is needed or must at least be finite, as a factor of zero must;
- computed, if its op gives it its true value. What is read but not computed is zeroed ("cleared") afterwards.

A tensor is given if the setup computes it without the weights, so that masks can be made from its values. An
attention score is hidden if it is -inf or near finfo.min, and visible otherwise.
"""
