"""One module for each framework, with the functions of `interop._frameworks.Adapter`."""
