"""The Method interface and the trainer."""
