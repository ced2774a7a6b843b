"""Runs a plan: input workers, stages and the streams between them."""
