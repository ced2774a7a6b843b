"""Read and validate what users provide (flags, YAML, JSON and HDF5 files), with clear error messages."""
