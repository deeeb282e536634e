"""The duration ops in standard operators, for saved and exported graphs."""
