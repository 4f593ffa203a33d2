"""Scripts that use a framework and never import tritonsafe. `support.scenario` runs them."""
