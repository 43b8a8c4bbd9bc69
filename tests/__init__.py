"""A package, so that its folders cannot hide the libraries named `kernels` and `distributed`."""
