"""Graph rewrites that save time or memory. lowering.py applies them in order."""
