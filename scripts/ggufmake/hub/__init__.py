"""All that knows the Hugging Face Hub."""
