"""Cases, float64 formulas and launchers for the plugins' kernels. Most need only torch."""
