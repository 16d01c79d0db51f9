"""From files to tables, examples and batches. It knows no model."""
