"""What works on gradients outside a step."""
