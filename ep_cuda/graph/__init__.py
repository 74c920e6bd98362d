"""Loading, validation and passes over the model. Private."""
