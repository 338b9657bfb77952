"""What the user is told when a filter's answer cannot be trusted, or it meets a NaN."""
