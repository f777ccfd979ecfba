"""Views of the model, one for each kind of generated file."""
