"""Llama. Its files import each other by bare name when run as scripts, so a copy uses its own."""
