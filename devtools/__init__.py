"""The GPU checks, kernel cases and synthetic models that scripts and tests share."""
