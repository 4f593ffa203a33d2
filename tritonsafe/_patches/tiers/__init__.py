"""How a `Substitute` chooses between our code and the framework's."""
