"""Generated C++ for runs of ops, specialised to their shapes."""
