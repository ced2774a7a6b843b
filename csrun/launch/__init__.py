"""The host side: from a site file and flags to a command running in a container."""
