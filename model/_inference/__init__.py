"""Using a saved model on texts."""
