"""What a filter returns, and how results are shown as text, DataFrames and plots."""
