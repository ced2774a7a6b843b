"""The compiler: turns a PyTorch model into a plan and a program for each pipeline stage.

Start with compilation.py. The packages run in this order: tracing, microbatching, passes and liveness,
planning, codegen. They all work on the IR in ir/.
"""
