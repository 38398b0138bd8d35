"""The error and the speed of `tailgate plan`."""
