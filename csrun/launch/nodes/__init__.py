"""How the nodes of a multi-node job connect and stop together. Uses plain sockets, to avoid torch."""
