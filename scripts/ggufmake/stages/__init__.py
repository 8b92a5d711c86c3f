"""The pipeline: one module or folder for each file of rules/, under the same name."""
