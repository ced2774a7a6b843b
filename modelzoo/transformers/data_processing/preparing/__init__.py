"""From text to a data set's files, before a run. These modules are internal."""
