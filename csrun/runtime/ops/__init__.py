"""The functions that generated stage programs call, besides torch's own operators."""
