"""Makes the unquantized file: the converter plans it, repairs/ corrects the plan, and checks/ judges the result."""
