"""The processes that run a compiled plan: a coordinator, input workers and stage workers."""
