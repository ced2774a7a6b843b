"""Rewrites of a split graph that leave its result alone and save time or memory."""
