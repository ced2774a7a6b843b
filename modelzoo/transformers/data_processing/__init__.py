"""Writing and reading data sets in the GPT HDF5 layout."""
