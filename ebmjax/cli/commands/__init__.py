"""One module for each command. A command imports JAX only once it runs."""
