"""The checked config, the one train and eval loop, and the executors that it drives."""
