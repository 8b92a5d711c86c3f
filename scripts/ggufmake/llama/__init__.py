"""Everything that knows llama.cpp: its source, its build, its command lines and its library."""
