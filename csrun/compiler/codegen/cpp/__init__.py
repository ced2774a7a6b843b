"""Generated C++ kernels. The Python files write small functions that call the kernels in the headers."""
