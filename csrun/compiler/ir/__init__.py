"""The compiler's intermediate representation (IR): a graph of ops on views of buffers."""
