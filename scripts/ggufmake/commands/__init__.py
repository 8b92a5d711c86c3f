"""One module for each command of `ggufmake`, with a click command of the same name."""
