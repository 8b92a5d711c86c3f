"""One module for each command of `ggufmake`. Each has `main(arguments)`."""
