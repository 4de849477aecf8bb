"""The options of `paley serve`, and reading them from flags, variables and a file."""
