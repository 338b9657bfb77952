"""The Program that a model is traced to: its nodes, the table of operations, lowering and rewriting."""
