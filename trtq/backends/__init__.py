"""The libraries that turn a plan into engines. Only this package knows them by name."""
