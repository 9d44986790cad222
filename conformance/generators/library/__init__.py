"""jax's public functions and the libraries' stock layers, each with arguments, to be tried in every sharded setting."""
