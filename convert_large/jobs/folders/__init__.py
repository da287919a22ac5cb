"""What lies beside a model, so that its runtime can load the folder."""
