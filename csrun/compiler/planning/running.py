from csrun.compiler.planning.interpreter import run_ops, value_of  # noqa: F401  # ALIAS
