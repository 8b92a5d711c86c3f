"""Reading a Hugging Face snapshot: which files count, and what they hold."""
