"""From a data set's files to examples, during a run. These modules are internal."""
