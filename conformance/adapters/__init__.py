"""One module for each framework. Each is a program, and runs in an environment that has its framework."""
