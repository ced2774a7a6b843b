"""Graph rewrites that save time or memory. lowering.py and then reordering.py apply them."""
