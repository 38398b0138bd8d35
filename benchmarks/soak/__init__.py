"""Traffic through a real gateway while everything around it fails. `command` runs it."""
