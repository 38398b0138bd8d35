"""Traffic through a real gateway while everything around it fails. See docs/soak.md."""
