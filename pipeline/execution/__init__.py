"""Running a model one node at a time, with only the weights of that node."""
