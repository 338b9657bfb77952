"""What runs a Program. `base` states the contract."""
