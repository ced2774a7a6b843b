"""The functions that generated stage programs call, besides torch's own operators.

The compiler refers to them by name in strings, and `Op.name` is the function's name. Before renaming one,
search csrun/compiler for it.
"""
