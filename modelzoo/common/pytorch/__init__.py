"""The API that a model's code calls, under the import paths of the Model Zoo's 1.x releases."""
