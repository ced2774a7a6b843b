"""The internals of convert_checkpoint.py.

`convert` runs one conversion. `bert`, `gpt2`, `llama` and `t5` each describe a model, as a subclass of
`base.Converter`. In names, "zoo" is the Model Zoo's side and "hf" is Hugging Face's.
"""
