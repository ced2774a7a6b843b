"""Batches from the user's DataLoader, in an order that is repeatable and can be resumed."""
