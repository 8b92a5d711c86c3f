"""Makes a file of a stock type, with stock llama-quantize's bytes."""
