"""Round weights so that their products err least on the inputs that they really get."""
